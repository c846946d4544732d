package reads

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

const (
	// A group has at most this many reads. Larger ones save little more.
	mostSeats = 32
	// It takes no more once they are expected to keep the server this long.
	mostWork = 5 * time.Millisecond
)

// seat is the place of one read in a group, where its caller and the group's
// goroutine meet. It is also the context with which the caller waits at the gate.
type seat struct {
	context.Context
	tags  tags.Tags
	query query // the group's to use

	// mu is held while the group runs the caller's code or reads its arguments,
	// which it must not do once the caller has left.
	mu sync.Mutex

	carried  *gate.Lease // nil for the one whose lease the group has
	answered atomic.Bool // nobody else may answer
	outcome  outcome
	settled  atomic.Bool // outcome may be read
	// done is made by a caller that has to wait for that. Most still sleep in the gate.
	done atomic.Pointer[chan struct{}]

	trace trace // under mu
}

// outcome is a group's answer to one caller. The zero value hands the read back, to be run alone.
type outcome struct {
	rows     *buffer
	panicked any // what the caller's own code panicked with
}

func newSeat(r *read) *seat {
	s := &seat{Context: r.ctx, tags: *tags.From(r.ctx), query: query{read: *r}}
	s.tags.Rider = s
	return s
}

func (s *seat) Value(key any) any {
	if tags.Wanted(key) {
		return &s.tags
	}
	return s.Context.Value(key)
}

// MayRide implements tags.Rider. A statement may have proved slow while this read waited.
func (s *seat) MayRide() bool { return s.query.profile.mayRide() }

// gather takes waiters along on the lease. It returns nil for none, and otherwise s and them.
func (s *seat) gather(lease *gate.Lease, session *Session) (seats []*seat) {
	work := s.query.profile.expected()
	if !s.MayRide() || work > mostWork/2 || !session.copyTypes() {
		return nil
	}
	seats = append(make([]*seat, 0, mostSeats), s)
	lease.Carry(func(rider tags.Rider, carried *gate.Lease) bool {
		other := rider.(*seat)
		other.carried = carried
		seats, work = append(seats, other), work+other.query.profile.expected()
		return len(seats) < mostSeats && work < mostWork
	})
	if len(seats) == 1 {
		return nil
	}
	return seats
}

// answer gives the caller its outcome, unless it has had one or has left.
func (s *seat) answer(o outcome) {
	if s.answered.Swap(true) {
		return
	}
	s.outcome = o
	s.settled.Store(true)
	if done := s.done.Load(); done != nil {
		close(*done)
	}
	if s.carried != nil {
		s.carried.Wake()
	}
}

// wait returns once there is an outcome, or with an error when the context ends or a time limit of the class is reached.
func (s *seat) wait(lease *gate.Lease) error {
	if s.settled.Load() {
		return nil
	}
	done := make(chan struct{})
	if s.done.Store(&done); s.settled.Load() {
		return nil
	}
	var timeout <-chan time.Time
	if by := lease.StatementBy(s.Context, false); !by.IsZero() {
		timer := time.NewTimer(time.Until(by))
		defer timer.Stop()
		timeout = timer.C
	}
	select {
	case <-done:
		return nil
	case <-s.Done():
		return s.Err()
	case <-timeout:
		return context.DeadlineExceeded
	}
}

// await returns the rows, or nil if the read is handed back.
func (s *seat) await(lease *gate.Lease) pgx.Rows {
	err := s.wait(lease)
	s.answered.Store(true)
	if err != nil {
		lease.CountAbandoned()
	}
	s.endTrace(pgx.TraceQueryEndData{Err: cmp.Or(err, errHandedBack)}) // which also waits out a visit
	switch {
	case err != nil:
		return failedRows(err)
	case s.outcome.panicked != nil:
		panic(s.outcome.panicked)
	case s.outcome.rows == nil:
		return nil
	}
	return s.outcome.rows
}

// endTrace may be called by both sides. A caller that leaves does not wait for the group to do
// it, since a tracer may keep the arguments until then, and they are the caller's to change.
func (s *seat) endTrace(end pgx.TraceQueryEndData) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trace.end(end)
}

// finish gives the caller its rows, which may be an error. With nil it hands the read back.
func (s *seat) finish(rows *buffer) {
	end := pgx.TraceQueryEndData{Err: errHandedBack}
	if rows != nil && !s.answered.Load() {
		end = pgx.TraceQueryEndData{CommandTag: rows.tag, Err: rows.err}
	}
	s.guard(func() { s.endTrace(end) })
	s.answer(outcome{rows: rows})
}

// visit calls f if the caller still waits, and keeps it from leaving meanwhile.
// It reports whether f ran and returned.
func (s *seat) visit(f func()) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.answered.Load() && s.Err() == nil && s.guard(f)
}

// guard passes a panic of the user's code on to the caller, as if it had run on that goroutine.
func (s *seat) guard(f func()) (returned bool) {
	defer func() {
		if !returned {
			s.answer(outcome{panicked: recover()})
		}
	}()
	f()
	return true
}
