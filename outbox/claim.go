package outbox

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/write/txn"
)

const (
	// maxRun is how many messages of one key are claimed together, and
	// maxRunPayload is the size above which a message goes at the head of a run
	// only. They bound a relay's memory, and the duplicates after a crash.
	maxRun        = 32
	maxRunPayload = 64 << 10

	// A row that waits behind its key's first row, the head, is parked: it is not
	// looked at again for as long as it has existed, within these limits. The
	// delivery of the head normally makes it due at once.
	minPark, maxPark = time.Second, time.Hour
)

// run is a claimed head and the messages behind it, and then what became of them.
type run struct {
	claim    int64
	lapses   time.Time
	messages []stored

	// delivered counts from the head. If failure is set, the next one failed.
	delivered int
	failure   *failure
}

func (r *run) head() int64 { return r.messages[0].Seq }

type failure struct {
	attempts int
	text     string
	dead     bool
	delay    time.Duration
}

// stored is a row of the table.
type stored struct {
	Delivery
	// damage is why the row cannot be delivered, if it was not written by Add.
	damage error
}

func scanStored(r txn.Row, more ...any) (stored, error) {
	var (
		m       stored
		created int64
		headers []byte
	)
	dest := []any{&m.Seq, &m.ID, &m.Topic, &m.Key, &created, &m.Attempt, &m.LastError, &headers, &m.Payload}
	if err := r.Scan(append(dest, more...)...); err != nil {
		return m, err
	}
	m.Created = time.UnixMicro(created)
	if len(headers) > 0 {
		if err := json.Unmarshal(headers, &m.Headers); err != nil {
			m.damage = fmt.Errorf("%w: its headers are no JSON object of strings: %w", ErrUndeliverable, err)
		}
	}
	return m, nil
}

// claim takes up to want heads for the given time, and parks the due rows that
// it finds to be no heads. It never waits for a lock, so relays cannot deadlock
// over it.
func (s store) claim(ctx context.Context, from *cursor, want int, lease time.Duration) (runs []*run, err error) {
	candidates, err := from.due(ctx, s, want)
	if err != nil {
		return nil, err
	}
	firsts := map[string]int64{} // no other candidate of a key can be its head
	for _, c := range candidates {
		if first, seen := firsts[c.key]; c.key != "" && (!seen || c.seq < first) {
			firsts[c.key] = c.seq
		}
	}
	// A statement of its own sees every head that was deleted before we had
	// locked the row behind it.
	lines, err := s.lines(ctx, slices.Collect(maps.Values(firsts)))
	if err != nil {
		return nil, err
	}
	var heads, behind []int64
	park := maxPark
	for _, c := range candidates {
		switch {
		case c.key != "" && lines[c.seq].head != c.seq:
			behind = append(behind, c.seq)
			park = min(park, max(c.age, minPark))
		case len(heads) < want:
			heads = append(heads, c.seq)
		}
	}
	from.foundWaiting = len(behind) > 0
	if err := s.update(ctx, s.sql.park, behind, park.Microseconds()); err != nil || len(heads) == 0 {
		return nil, err
	}

	claim, lapses := rand.Int64(), time.Now().Add(lease)
	if err := s.exec(ctx, s.sql.claim, heads, claim, lease.Microseconds()); err != nil {
		return nil, err
	}
	err = s.query(ctx, func(r txn.Row) error {
		m, err := scanStored(r)
		runs = append(runs, &run{claim: claim, lapses: lapses, messages: []stored{m}})
		return err
	}, s.sql.read, heads)
	for _, r := range runs {
		// A head on a later attempt goes alone. If some message crashes its relay,
		// the attempts then add up on that message and no other.
		if err == nil && lines[r.head()].more && r.messages[0].Attempt == 1 {
			err = s.extend(ctx, r)
		}
	}
	return runs, err
}

// line describes the rows of one key.
type line struct {
	head int64
	// more is true if some row is behind the head.
	more bool
}

// lines returns the line that each of the rows is in.
func (s store) lines(ctx context.Context, seqs []int64) (map[int64]line, error) {
	if len(seqs) == 0 {
		return nil, nil
	}
	lines := make(map[int64]line, len(seqs))
	return lines, s.query(ctx, func(r txn.Row) error {
		var (
			seq int64
			l   line
		)
		err := r.Scan(&seq, &l.head, &l.more)
		lines[seq] = l
		return err
	}, s.sql.lines, seqs)
}

// extend adds to r the messages behind its head.
func (s store) extend(ctx context.Context, r *run) error {
	unbroken := true
	return s.Query(ctx, func(row txn.Row) error {
		var fits bool
		m, err := scanStored(row, &fits)
		if unbroken = unbroken && fits; unbroken {
			m.Attempt = 1
			r.messages = append(r.messages, m)
		}
		return err
	}, s.sql.readRun, r.messages[0].Key, r.head())
}

// settle records what became of runs. It skips those whose claim is gone, so it
// is safe to repeat, and a relay that was slow cannot undo another's work.
func (s store) settle(ctx context.Context, runs []*run, skipDead bool) error {
	claims, err := s.claims(ctx, runs)
	if err != nil {
		return err
	}
	var delivered, lasts, untried []int64
	for _, r := range runs {
		if claim, held := claims[r.head()]; !held || claim != r.claim {
			continue
		}
		for _, m := range r.messages[:r.delivered] {
			delivered = append(delivered, m.Seq)
		}
		passed := r.delivered // how many are out of the way of those behind them
		switch {
		case r.failure != nil:
			if err := s.fail(ctx, r.messages[r.delivered].Seq, r.failure); err != nil {
				return err
			}
			if passed++; !r.failure.dead || !skipDead {
				continue
			}
		case r.delivered == 0:
			untried = append(untried, r.head())
			continue
		}
		if last := r.messages[passed-1]; last.Key != "" {
			lasts = append(lasts, last.Seq)
		}
	}
	if err := s.update(ctx, s.sql.release, untried); err != nil {
		return err
	}
	return s.advance(ctx, delivered, lasts)
}

// claims locks the heads of runs, and returns the claim that is on each.
func (s store) claims(ctx context.Context, runs []*run) (map[int64]int64, error) {
	if len(runs) == 0 {
		return nil, nil
	}
	heads := make([]int64, len(runs))
	for i, r := range runs {
		heads[i] = r.head()
	}
	claims := make(map[int64]int64, len(runs))
	return claims, s.query(ctx, func(r txn.Row) error {
		var seq, claim int64
		err := r.Scan(&seq, &claim)
		claims[seq] = claim
		return err
	}, s.sql.claims, heads)
}

func (s store) fail(ctx context.Context, seq int64, f *failure) (err error) {
	if f.dead {
		_, err = s.Exec(ctx, s.sql.markDead, f.attempts, f.text, seq)
	} else {
		_, err = s.Exec(ctx, s.sql.fail, f.attempts, f.text, f.delay.Microseconds(), seq)
	}
	return err
}
