package gate

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

// Lease is a call from its arrival until it gives its connection back. Its
// methods do not block, and do nothing once it is released. Only Release,
// Abandon, SetState and Sample may be called from several goroutines at once.
type Lease struct {
	gate      *Gate
	tags      *tags.Tags
	done      <-chan struct{}
	goroutine uint64
	deadline  sched.Time
	site      *site
	policy    *policy
	class     *Class
	op        *operation
	request   *requestSlot  // nil if the call belongs to no request
	ready     chan struct{} // set if it had to wait
	refusal   *Refusal
	inherited *Backend
	member

	// The holder writes these without the gate's lock.
	mark       atomic.Int64 // see unmark; zero until the lease is used
	inSQL      atomic.Int64
	sampled    atomic.Int64 // the mark, if Sample took the holder to be in SQL
	backend    atomic.Pointer[Backend]
	row        atomic.Int32 // noRow, inRow or afterRow
	abandoned  atomic.Bool
	rolledBack atomic.Bool
	timedOut   atomic.Bool
	bound      atomic.Bool // a statement ran under the deadline of the wait
	unbound    atomic.Bool // one ran under a later deadline, or none
	declared   declared
	asleep     atomic.Bool // it is Carried, and its caller has yet to be told

	// Guarded by the gate's mu.
	ticket     sched.Ticket
	prev, next *Lease // among the waiters or the holders
	holdLimit  *time.Timer
	leaked     bool
	reported   bool
	counted    bool // in WouldRefuse
	carries    bool // the work of other calls
}

// Backend converts to poolgate.Backend.
type Backend struct {
	ID         uint64
	ClientAddr string
}

// SetBackend says which session the holder has. b must never change.
func (l *Lease) SetBackend(b *Backend) { l.backend.Store(b) }

// Inherited returns the backend of the lease whose end let this one in, or nil.
func (l *Lease) Inherited() *Backend { return l.inherited }

// Abandon says that the work was cut short by its context or a limit.
func (l *Lease) Abandon() { l.abandoned.Store(true) }

// RolledBack says that a transaction on the lease did not commit.
func (l *Lease) RolledBack() { l.rolledBack.Store(true) }

// Site returns the holder's function, file and line.
func (l *Lease) Site() string { return l.site.Long }

// Entry returns how the holder asked for its connection.
func (l *Lease) Entry() stack.Entry { return l.site.Entry }

// WaitBy returns when the caller's wait for a real connection must end, or
// the zero time if its context alone decides.
func (l *Lease) WaitBy() time.Time {
	limit := l.deadline
	if l.policy.Enforce {
		limit, _ = l.waitLimit()
	}
	if limit == sched.Never || limit == l.deadline && l.tags.Budget.IsZero() {
		return time.Time{}
	}
	return l.gate.epoch.Add(limit)
}

// Connected ends a wait for a dial: the time so far counts as wait, not as
// hold. A lease that found an idle connection does not call it.
func (l *Lease) Connected() {
	g := l.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if l.ticket.State == sched.Running {
		g.sched.Restart(g.now(), &l.ticket)
	}
}

var unlimited Class

// StatementBy returns when a statement that starts now must end, or the
// zero time if ctx alone decides. A commit may spend the class's margin.
func (l *Lease) StatementBy(ctx context.Context, commit bool) time.Time {
	c, g := l.class, l.gate
	// A statement's context need not be the one that took the lease.
	t := tags.From(ctx)
	by := g.timeOf(t.Deadline(ctx))
	if by > l.deadline {
		l.unbound.Store(true)
	} else if l.deadline != sched.Never {
		l.bound.Store(true)
	}
	if !l.policy.Enforce {
		c = &unlimited // a budget is the caller's own limit, and still holds
	}
	if c.MaxStatement == 0 && c.MaxHold == 0 && c.Margin == 0 && t.Budget.IsZero() {
		return time.Time{}
	}
	if by != sched.Never && !commit {
		by -= c.Margin
	}
	if c.MaxStatement > 0 {
		now := g.now()
		by = now + min(c.MaxStatement, by-now)
	}
	if c.MaxHold > 0 && c.MaxHold < by-l.ticket.Granted {
		by = l.ticket.Granted + c.MaxHold
	}
	if own, ok := ctx.Deadline(); by == sched.Never || ok && g.timeOf(own) <= by {
		return time.Time{}
	}
	return g.epoch.Add(by)
}

// OnHoldLimit has reclaim called, once and on another goroutine, if the lease
// outlives its class's MaxHold. It costs nothing without that limit.
func (l *Lease) OnHoldLimit(reclaim func()) {
	if l.class.MaxHold == 0 || !l.policy.Enforce {
		return
	}
	g := l.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if l.ticket.State != sched.Running {
		return
	}
	limit := min(l.class.MaxHold, l.deadline-l.ticket.Granted)
	l.holdLimit = time.AfterFunc(limit-(g.now()-l.ticket.Granted), func() {
		g.mu.Lock()
		held, holder := l.ticket.State == sched.Running, l.holder(g.now())
		report := held && g.inspector.mayReport(g.now())
		g.mu.Unlock()
		if !held || !g.policy.Load().Enforce {
			return
		}
		l.Abandon()
		reclaim()
		if report {
			g.policy.Load().Report("poolgate: took back a connection held past its limit", holder)
		}
	})
}

// Release frees the slot. Call it once the connection is idle in its pool,
// or its backend has stopped or been written off.
func (l *Lease) Release() {
	g := l.gate
	g.mu.Lock()
	defer g.unlock()
	t := &l.ticket
	if t.State != sched.Running {
		return
	}
	now, op := g.now(), l.op
	inSQL := sched.Time(l.inSQL.Load())
	if state, since := l.state(); state == InSQL {
		inSQL += now - since
	}
	g.operations.record(finished{op, t.Granted - t.Arrived, now - t.Granted, inSQL})
	if l.rolledBack.Load() {
		op.RolledBack++
	}
	if t.Repeat {
		op.Repeats++
	}
	outcome := l.outcome(now)
	op.symptoms.note(now, l, outcome, inSQL)
	op.noteEnd(now, l, outcome)
	if outcome == sched.Cut {
		op.Abandoned++
	} else if outcome != sched.Unused {
		l.noteRequestLocked(now)
	}
	l.endLocked(now, outcome)
	if outcome != sched.Unused {
		l.chargeLocked(now)
	}
}

func (l *Lease) outcome(now sched.Time) sched.Outcome {
	switch {
	case l.declared.withdrawn:
		return sched.Unused
	case l.abandoned.Load(), now >= l.deadline && l.direct(): // a direct caller does not say that it gave up
		return sched.Cut
	case l.unbound.Load() && !l.rolledBack.Load() && (!l.bound.Load() || now > l.deadline):
		return sched.Outlived // the deadline covered the wait, and the statements ran under later ones
	}
	return sched.Finished
}

func (l *Lease) endLocked(now sched.Time, outcome sched.Outcome) {
	if l.holdLimit != nil {
		l.holdLimit.Stop()
	}
	l.op.Running--
	l.gate.holders.remove(l)
	l.gate.sched.Release(now, &l.ticket, outcome)
	for _, next := range l.gate.wake {
		next.inherited = l.backend.Load()
	}
}

// takeBack ends a lease on which nothing was sent, as a refusal unless code is None.
func (l *Lease) takeBack(code sched.Reason) {
	g := l.gate
	g.mu.Lock()
	defer g.unlock()
	if code != sched.None {
		g.refuseLocked(l, code)
	}
	if l.ticket.State == sched.Running {
		l.endLocked(g.now(), sched.Unused)
	}
}

// Discard releases a lease that got no connection for a reason that is no refusal.
func (l *Lease) Discard() { l.takeBack(sched.None) }

// Refuse releases a lease that got no connection, and returns the refusal. The
// code is CodeConnecting or CodeUnavailable. The refusal matches cause and prints
// it, so that must hold no password. A zero retryAfter leaves the gate's estimate.
func (l *Lease) Refuse(code sched.Reason, cause error, retryAfter time.Duration) error {
	l.takeBack(code)
	if request := l.tags.Request; request != nil {
		request.UncountLease()
	}
	r := l.refusal
	r.Cause, r.Holders, r.RetryAfter = cause, nil, cmp.Or(retryAfter, r.RetryAfter)
	return l.refused(context.Background())
}

// leaseList is intrusive and in order of insertion.
type leaseList struct{ head, tail *Lease }

func (list *leaseList) push(l *Lease) {
	if l.prev = list.tail; list.tail == nil {
		list.head = l
	} else {
		list.tail.next = l
	}
	list.tail = l
}

func (list *leaseList) remove(l *Lease) {
	if l.prev == nil {
		list.head = l.next
	} else {
		l.prev.next = l.next
	}
	if l.next == nil {
		list.tail = l.prev
	} else {
		l.next.prev = l.prev
	}
	l.prev, l.next = nil, nil
}
