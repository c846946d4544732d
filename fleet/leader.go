package fleet

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// reign is one unbroken run of a leader's writes to the head, each on top of
// the one before and within its grace. No other instance can have led in
// between, even in a history that the store has since lost: it would have had
// to see one of these heads unchanged for longer than that.
//
// Whatever breaks the run starts a new term with an empty ledger, which only
// renews shares until every lease from before it has run out.
type reign struct {
	ledger
	head  head
	value string        // the head as last written
	wrote time.Duration // when that write began
	since time.Duration // when the first write had ended
}

// follows reports whether a write on top of value, ended by now, continues the run.
func (r *reign) follows(value string, now time.Duration) bool {
	return value == r.value && now-r.wrote < graceOf(r.head.Lease.duration())
}

// mayLead reports whether to try for the head that was just read.
func (n *node) mayLead(now time.Duration) bool {
	h, unchanged := n.seen.head, now-n.seen.since
	switch {
	case now < n.noLeadUntil:
		return false
	case n.seen.value == "" || h.Leader == n.id:
		return true
	case !h.valid():
		return unchanged >= outlast(n.cfg.Lease)
	}
	var wait time.Duration
	if h.Leader != "" {
		wait = outlast(graceOf(h.Lease.duration()))
	}
	if h.Heir != n.id {
		wait += tickOf(h.Lease.duration())
	}
	return unchanged >= wait
}

// lead does a leader's round, and returns this instance's own grant. Everything
// that it decides on is read before the head is swapped, so a leader that has
// been replaced decides nothing, and what it decided before runs out in time.
func (n *node) lead(ctx context.Context) (grant, error) {
	records, err := n.store.List(ctx, string(n.keys))
	if err != nil {
		return grant{}, err
	}
	now := n.host.now()
	r := n.reign
	if r == nil || !r.follows(n.seen.value, now) {
		r = &reign{ledger: ledger{
			term:     fmt.Sprintf("%s.%d", n.id, n.swaps),
			accounts: map[string]*account{},
			longest:  max(n.cfg.Lease, n.seen.head.Lease.duration()),
		}}
	}
	for _, record := range under(records, n.keys.members()) {
		// An instance whose report cannot be read gets no grant, and so stays at its floor.
		if report, ok := decode[report](record.Value); ok {
			r.hear(strings.TrimPrefix(record.Key, n.keys.members()), report, now)
		}
	}
	closed, censusErr := n.takeCensus(ctx, r, now)
	if censusErr != nil && now-n.censusFailingSince > n.cfg.Lease && r.head.Heir != "" {
		// Perhaps another instance can reach the database.
		n.noLeadUntil = now + n.cfg.Lease
		return grant{}, errors.Join(censusErr, n.resign(ctx))
	}

	n.swaps++
	next := head{
		Format: format, Term: r.term, Round: n.swaps, Leader: n.id, Heir: r.heir(n.id, now),
		Lease: millisOf(r.shortest(n.cfg.Lease, now)), Overrides: digest(under(records, n.keys.overrides())),
	}
	value, began := encode(next), n.host.now()
	won, err := n.store.Swap(ctx, n.keys.head(), n.seen.value, value)
	if err != nil {
		return grant{}, err
	}
	if !won {
		n.reign = nil
		return grant{}, nil
	}
	ended := n.host.now()
	unbroken := r.follows(n.seen.value, ended)
	if n.reign = r; r.value == "" {
		r.since = ended
	} else if !unbroken {
		n.reign = nil
	}
	r.head, r.value, r.wrote = next, value, began
	n.seen = sighting{value, next, ended}

	grants := r.answer(n.cfg, now, unbroken)
	return grants[n.id], errors.Join(censusErr, n.publish(ctx, r, grants, closed, under(records, n.keys.pages())))
}

// takeCensus asks the server for the connections of the instances whose leases
// have run out, once those of earlier terms all have.
func (n *node) takeCensus(ctx context.Context, r *reign, now time.Duration) (closed []string, err error) {
	if r.value == "" || now-r.since < outlast(r.longest) || !r.needsCensus(now) {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, graceOf(n.cfg.Lease))
	defer cancel()
	shown, err := n.host.census(ctx, r.ids())
	if err != nil {
		if n.censusFailingSince == 0 {
			n.censusFailingSince = now
		}
		return nil, fmt.Errorf("counting connections on the server: %w", err)
	}
	n.censusFailingSince = 0
	return r.count(shown, now), nil
}

// publish writes the pages that differ from those stored, and clears away the
// pages that are no longer used and the reports of closed accounts.
func (n *node) publish(ctx context.Context, r *reign, grants map[string]grant, closed []string, stored []Record) error {
	pages := map[string]page{}
	for id, g := range grants {
		key := n.keys.page(r.accounts[id].Page)
		if pages[key].Grants == nil {
			pages[key] = page{Format: format, Grants: map[string]grant{}}
		}
		pages[key].Grants[id] = g
	}
	var changed []Record
	for _, key := range slices.Sorted(maps.Keys(pages)) {
		if value := encode(pages[key]); value != valueOf(stored, key) {
			changed = append(changed, Record{Key: key, Value: value})
		}
	}
	var unused []string
	for _, record := range stored {
		if pages[record.Key].Grants == nil {
			unused = append(unused, record.Key)
		}
	}
	for _, id := range closed {
		unused = append(unused, n.keys.members()+id)
	}
	if len(changed) > 0 {
		if err := n.store.Put(ctx, changed...); err != nil {
			return err
		}
	}
	if len(unused) == 0 {
		return nil
	}
	return n.store.Delete(ctx, unused...)
}

// resign lets the heir take over without waiting out the grace.
func (n *node) resign(ctx context.Context) error {
	r := n.reign
	if n.reign, n.censusFailingSince = nil, 0; r == nil {
		return nil
	}
	last := r.head
	last.Leader = ""
	_, err := n.store.Swap(ctx, n.keys.head(), r.value, encode(last))
	return err
}
