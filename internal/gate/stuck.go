package gate

import (
	"maps"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// This file picks the leases that a pool should ask its server about. Asking costs
// a session, so age alone is not enough: a long statement may be healthy.

const (
	// An operation is timing out if timeoutsToSuspect of its calls, within
	// timeoutsWithin, were cut short after briefWait or more in SQL.
	timeoutsToSuspect = 3
	timeoutsWithin    = 10 * time.Second
	briefWait         = 100 * time.Millisecond

	// A statement is late after longWait and lateFactor times its usual hold. That
	// counts if late statements fill a quarter of the pool and callers suffer for it.
	longWait   = 2 * time.Second
	lateFactor = 3
	// A refusal is a sign of suffering for this long.
	refusalLingers = time.Second

	// With no such sign, it takes a known statement at farFactor times its usual
	// hold, and either a second one or a wait of loneWait.
	farFactor = 50
	loneWait  = 10 * time.Second
)

// symptoms is what an operation's finished leases tell of its running ones.
type symptoms struct {
	// known has a bit for each first statement of a lease that ended well.
	known    uint64
	timeouts [timeoutsToSuspect]sched.Time // newest first
	timedOut uint64                        // leases that the server timed out, and that were not cut short as well
}

// statementBit needs mu.
func (l *Lease) statementBit() uint64 { return 1 << (l.declared.expects >> 58) }

func (s *symptoms) note(now sched.Time, l *Lease, outcome sched.Outcome, inSQL time.Duration) {
	if outcome != sched.Cut && l.timedOut.Load() {
		s.timedOut++
	}
	switch {
	case outcome == sched.Unused:
	case outcome != sched.Cut && !l.timedOut.Load():
		s.known |= l.statementBit()
	case !l.timedOut.Load() && now < l.deadline && s.known&l.statementBit() != 0 && inSQL < lateFactor*l.ticket.UsualHold():
		// Its caller hung up on a statement that was not late, as some do all day.
	case inSQL >= briefWait:
		copy(s.timeouts[1:], s.timeouts[:])
		s.timeouts[0] = now
	}
}

func (s *symptoms) timingOut(now sched.Time) bool {
	oldest := s.timeouts[len(s.timeouts)-1]
	return oldest != 0 && now-oldest < timeoutsWithin
}

// TimedOut says that the server ended a statement for taking too long.
func (l *Lease) TimedOut() { l.timedOut.Store(true) }

// Stuck is a lease in one long wait for the server.
type Stuck struct {
	Lease *Lease
	// For is how long it had waited when it was found.
	For  time.Duration
	mark int64
}

// Still reports whether the wait has gone on without a break, given that the lease has not ended.
func (s Stuck) Still() bool { return s.Lease.mark.Load() == s.mark }

// Stuck returns the leases that are worth asking the server about, oldest first.
func (g *Gate) Stuck() (stuck []Stuck) {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := g.now()
	var waiting []Stuck
	late, far := 0, 0
	for l := g.holders.head; l != nil; l = l.next {
		mark := l.mark.Load()
		if state, since := unmark(mark); state == InSQL && now-since >= briefWait {
			s := Stuck{l, now - since, mark}
			if waiting = append(waiting, s); s.late() {
				late++
				if g.farLocked(s) {
					far++
				}
			}
		}
	}
	suffering := g.waiters.head != nil || g.holders.refusedAt != 0 && now-g.holders.refusedAt < refusalLingers
	for _, s := range waiting {
		switch {
		case s.Lease.cause().Lock != "", // the lock may have passed to another session, or to the lease
			s.Lease.op.symptoms.timingOut(now),
			s.late() && suffering && 4*late >= g.holders.count,
			s.late() && (far > 1 || s.For >= loneWait) && g.farLocked(s):
			stuck = append(stuck, s)
		}
	}
	return stuck
}

func (s Stuck) late() bool { return s.For >= max(longWait, lateFactor*s.Lease.ticket.UsualHold()) }

// farLocked consults the operation too, since the scheduler guesses the hold of work that it has forgotten.
func (g *Gate) farLocked(s Stuck) bool {
	op := s.Lease.op
	if g.operations.flush(); op.symptoms.known&s.Lease.statementBit() == 0 {
		return false
	}
	return s.For/farFactor >= max(s.Lease.ticket.UsualHold(), op.Times.Hold.Sum/time.Duration(op.Admitted))
}

// Operation returns the name under which the lease is counted.
func (l *Lease) Operation() string { return l.name() }

// Explain has each of the holders show its cause for as long as its wait goes on.
func (g *Gate) Explain(causes map[Stuck]Cause) {
	g.mu.Lock()
	defer g.mu.Unlock()
	h := &g.holders
	maps.DeleteFunc(h.causes, func(l *Lease, e explained) bool { return l.ticket.State != sched.Running || !e.Still() })
	if h.causes == nil {
		h.causes = map[*Lease]explained{}
	}
	for s, cause := range causes {
		h.causes[s.Lease] = explained{s, cause}
	}
}

type explained struct {
	Stuck
	cause Cause
}

// cause needs mu.
func (l *Lease) cause() Cause {
	if e, ok := l.gate.holders.causes[l]; ok && e.Still() {
		return e.cause
	}
	return Cause{}
}
