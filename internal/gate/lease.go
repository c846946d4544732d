package poolgate

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/internal/gate/tags"
	"github.com/poolgate/poolgate/internal/hook"
)

// Lease is one hold of one slot, from [Gate.Acquire].
type Lease lease

// Release frees the slot. Calling it again does nothing.
func (l *Lease) Release() { (*lease)(l).Release() }

// lease is a call from its arrival to its end. It implements hook.Lease.
type lease struct {
	gate      *Gate
	tags      *tags.Tags
	done      <-chan struct{}
	goroutine uint64
	deadline  sched.Time
	site      *site
	policy    *policy
	class     *classPolicy
	op        *operation
	ready     chan struct{} // set if it had to wait
	refusal   *Refusal
	inherited *hook.Backend

	// The holder writes these without the gate's lock.
	mark       atomic.Int64 // the state, and above it the time since which it has held
	inSQL      atomic.Int64
	row        atomic.Int32 // noRow, inRow or afterRow
	sampled    atomic.Int64 // the mark, if Sample took the holder to be in SQL
	backend    atomic.Pointer[hook.Backend]
	used       atomic.Bool
	abandoned  atomic.Bool
	rolledBack atomic.Bool
	bound      atomic.Bool // a statement ran under the deadline of the wait
	unbound    atomic.Bool // one ran under a later deadline, or none

	// Guarded by the gate's mu.
	ticket     sched.Ticket
	prev, next *lease // among the waiters or the holders
	holdLimit  *time.Timer
	leaked     bool
	reported   bool
}

func (l *lease) SetBackend(b *hook.Backend) { l.backend.Store(b) }
func (l *lease) Inherited() *hook.Backend   { return l.inherited }

func (l *lease) Abandon()     { l.abandoned.Store(true) }
func (l *lease) RolledBack()  { l.rolledBack.Store(true) }
func (l *lease) Site() string { return l.site.Long }

func (l *lease) Entry() stack.Entry { return l.site.Entry }

func (l *lease) WaitBy() time.Time {
	limit := l.deadline
	if l.policy.enforcing() {
		limit, _ = l.waitLimit()
	}
	if limit == sched.Never || limit == l.deadline && l.tags.Budget.IsZero() {
		return time.Time{}
	}
	return l.gate.epoch.Add(limit)
}

func (l *lease) Connected() {
	g := l.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if l.ticket.State == sched.Running {
		g.sched.Restart(g.now(), &l.ticket)
	}
}

var unlimited classPolicy

func (l *lease) StatementBy(ctx context.Context, commit bool) time.Time {
	c, g := l.class, l.gate
	// A statement's context need not be the one that took the lease.
	budget := tags.From(ctx)
	deadline := budget.Deadline(ctx)
	if l.deadline != sched.Never {
		if deadline.IsZero() || deadline.Sub(g.epoch) > l.deadline {
			l.unbound.Store(true)
		} else {
			l.bound.Store(true)
		}
	}
	if !l.policy.enforcing() {
		c = &unlimited // a budget is the caller's own limit, and still holds
	}
	if c.MaxStatement == 0 && c.MaxHold == 0 && c.Margin == 0 && budget.Budget.IsZero() {
		return time.Time{}
	}
	by := sched.Never
	if !deadline.IsZero() {
		if by = deadline.Sub(g.epoch); !commit {
			by -= c.Margin
		}
	}
	if now := g.now(); c.MaxStatement > 0 && c.MaxStatement < by-now {
		by = now + c.MaxStatement
	}
	if c.MaxHold > 0 && c.MaxHold < by-l.ticket.Granted {
		by = l.ticket.Granted + c.MaxHold
	}
	if own, ok := ctx.Deadline(); by >= sched.Never || ok && own.Sub(g.epoch) <= by {
		return time.Time{}
	}
	return g.epoch.Add(by)
}

func (l *lease) OnHoldLimit(r hook.Reclaimer) {
	if l.class.MaxHold == 0 || !l.policy.enforcing() {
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
		report := held && g.watch.mayReport(g.now())
		g.mu.Unlock()
		if !held || !g.policy.Load().enforcing() {
			return
		}
		l.Abandon()
		r.Reclaim()
		if report {
			g.report("poolgate: took back a connection held past its limit", holder)
		}
	})
}

func (l *lease) Release() {
	g := l.gate
	outcome := sched.Finished
	switch {
	case l.abandoned.Load():
		outcome = sched.Cut
	case l.outlived():
		outcome = sched.Outlived
	case l.bare() && l.deadline != sched.Never && g.now() >= l.deadline:
		// All that a bare gate can see of work that was cut short.
		outcome = sched.Cut
	}
	g.mu.Lock()
	defer g.unlock()
	t := &l.ticket
	if t.State != sched.Running {
		return
	}
	now, op := g.now(), l.op
	inSQL := sched.Time(l.inSQL.Load())
	if state, since := l.state(); state == hook.InSQL {
		inSQL += now - since
	}
	g.operations.record(finished{op, t.Granted - t.Arrived, now - t.Granted, inSQL})
	if l.rolledBack.Load() {
		op.rolledBack++
	}
	if t.Repeat {
		op.repeats++
	}
	if outcome == sched.Cut {
		op.abandoned++
	} else {
		g.requests.finished(now, l)
	}
	l.endLocked(now, outcome)
}

// outlived reports whether the caller's deadline covered only the wait: its
// statements ran under later ones, all of them or past the first.
func (l *lease) outlived() bool {
	return l.unbound.Load() && !l.rolledBack.Load() && (!l.bound.Load() || l.gate.now() > l.deadline)
}

func (l *lease) endLocked(now sched.Time, outcome sched.Outcome) {
	if l.holdLimit != nil {
		l.holdLimit.Stop()
	}
	l.op.running--
	l.gate.holders.remove(l)
	l.gate.sched.Release(now, &l.ticket, outcome)
	for _, next := range l.gate.wake {
		next.inherited = l.backend.Load()
	}
}

// takeBack turns a grant on which nothing was sent into a refusal.
func (l *lease) takeBack(code sched.Reason) {
	g := l.gate
	g.mu.Lock()
	defer g.unlock()
	g.refuseLocked(l, code)
	if l.ticket.State == sched.Running {
		l.endLocked(g.now(), sched.Unused)
	}
}

func (l *lease) Refuse(o hook.Obstacle) error {
	l.takeBack(obstacleCode(o))
	if request := l.tags.Request; request != nil {
		request.UncountLease()
	}
	return l.refusedFor(o)
}

func (l *lease) Discard() {
	g := l.gate
	g.mu.Lock()
	defer g.unlock()
	if l.ticket.State == sched.Running {
		l.endLocked(g.now(), sched.Unused)
	}
}

func obstacleCode(o hook.Obstacle) sched.Reason {
	if o.Connecting {
		return codeConnecting
	}
	return codeUnavailable
}

func (l *lease) refusedFor(o hook.Obstacle) error {
	l.refusal.Cause, l.refusal.Holders = o.Cause, nil
	if o.RetryAfter > 0 {
		l.refusal.RetryAfter = o.RetryAfter
	}
	return l.refused(context.Background())
}

// leaseList is intrusive and in order of insertion.
type leaseList struct{ head, tail *lease }

func (list *leaseList) push(l *lease) {
	if l.prev = list.tail; list.tail == nil {
		list.head = l
	} else {
		list.tail.next = l
	}
	list.tail = l
}

func (list *leaseList) remove(l *lease) {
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
