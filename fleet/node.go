package fleet

import (
	"context"
	"errors"
	"time"
)

// host is the process around a node: a gate and a database, or a simulation.
type host interface {
	// now reads a monotonic clock that started with the node.
	now() time.Duration
	// setShare returns once the pools open no connection beyond share.
	setShare(share int)
	// lapseIn has the holder's lapse called after d, in place of any earlier request.
	lapseIn(d time.Duration)
	usage() usage
	// census returns how many connections the server shows for each instance
	// of the fleet. Instances that are not among known may be counted together.
	census(ctx context.Context, known []string) (map[string]int, error)
	// follow obeys the published overrides, unless those in force have this digest.
	follow(ctx context.Context, digest string) error
}

// node is one instance's part in the protocol. It starts no goroutine and reads
// no clock but its host's, so a simulation can replay any run. One goroutine
// calls its methods.
type node struct {
	cfg    Config
	id     string
	page   int
	keys   keys
	store  Store
	host   host
	holder *holder

	seen sighting

	// The latest report, when it was made, and whether the store took it.
	said   report
	saidAt time.Duration
	stored bool

	reign              *reign        // nil unless it leads
	swaps              uint64        // tries at the head, which number its terms and rounds
	censusFailingSince time.Duration // when censuses began to fail, or zero
	noLeadUntil        time.Duration // set when it gives up the lead because censuses fail
}

// sighting is a head, and when it was first read.
type sighting struct {
	value string
	head  head
	since time.Duration
}

func newNode(cfg Config, id string, h host) *node {
	pages := (cfg.MaxInstances + pageSize - 1) / pageSize
	n := &node{
		cfg: cfg, id: id, page: int(hash(id) % uint64(pages)), keys: keysOf(cfg.Name), store: cfg.Store, host: h,
		holder: &holder{host: h, firstFloor: cfg.firstFloor(), lease: cfg.Lease, made: map[uint64]time.Duration{}},
	}
	n.holder.surrender()
	return n
}

// tick returns the time from the start of one round to the start of the next.
func (n *node) tick() time.Duration {
	if n.reign != nil {
		return tickOf(n.reign.head.Lease.duration())
	}
	return tickOf(n.cfg.Lease)
}

// round reads this instance's grant, leads if it may, and reports if that is due.
func (n *node) round(ctx context.Context) error {
	records, err := n.store.Get(ctx, n.keys.head(), n.keys.page(n.page))
	if err != nil {
		return err
	}
	now := n.host.now()
	if value := valueOf(records, n.keys.head()); value != n.seen.value {
		h, _ := decode[head](value)
		n.seen = sighting{value, h, now}
	}
	var leadErr error
	p, _ := decode[page](valueOf(records, n.keys.page(n.page)))
	n.holder.accept(p.Grants[n.id])
	if n.mayLead(now) {
		var own grant
		own, leadErr = n.lead(ctx)
		n.holder.accept(own)
	} else {
		n.reign = nil
	}
	var reportErr error
	if n.reportDue() {
		reportErr = n.report(ctx, false)
	}
	return errors.Join(leadErr, reportErr, n.host.follow(ctx, n.seen.head.Overrides))
}

// reportDue is true when the lease needs renewing, and sooner when the leader
// is waiting for news. A new beat voids any raise that is on its way, so an
// unanswered one gets more time.
func (n *node) reportDue() bool {
	h := n.holder.state()
	// Half a tick keeps a round that comes a little early from missing its turn.
	age := n.host.now() - n.saidAt + tickOf(n.cfg.Lease)/2
	switch renew := renewOf(n.cfg.Lease); {
	case !n.stored || n.said.Term != n.seen.head.Term:
		return true
	case !h.answered:
		return age >= 2*renew
	case age >= renew:
		return true
	}
	u := n.host.usage()
	return max(h.share, u.Open) < n.said.Held || u.Want > max(h.share, n.said.Want)
}

func (n *node) report(ctx context.Context, leaving bool) error {
	// In this order: once the share is known to be in force, Open can only fall toward it.
	beat, share, floor := n.holder.nextBeat()
	u := n.host.usage()
	n.saidAt = n.host.now()
	n.said = report{
		Format: format, Beat: beat, Term: n.seen.head.Term, Page: n.page,
		Instance: n.cfg.Instance, Service: n.cfg.Service, Weight: n.cfg.Weight, Floor: floor, FloorRule: n.cfg.floorRule(),
		Budget: n.cfg.Budget, MaxInstances: n.cfg.MaxInstances, Lease: millisOf(n.cfg.Lease), Uptime: millisOf(n.saidAt),
		Share: share, Held: max(share, u.Open), usage: u, Leaving: leaving,
	}
	err := n.store.Put(ctx, Record{Key: n.keys.members() + n.id, Value: encode(n.said)})
	n.stored = err == nil
	return err
}

// leave gives up the share and the lead. No round may follow.
func (n *node) leave(ctx context.Context) error {
	n.holder.surrender()
	return errors.Join(n.report(ctx, true), n.resign(ctx))
}
