package gate

import (
	"slices"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

// Waited reports whether the call had to queue for its lease.
func (l *Lease) Waited() bool { return l.ready != nil }

// Carry takes calls that wait in the same group, class and tenant out of the queue,
// for the holder to do their work on its connection. Each call that may ride is
// offered to take, under the gate's lock, until that wants no more. Their Acquire
// returns a lease that is Carried, at the latest when Wake is called on that.
//
// If it has taken any, l no longer counts as held by its goroutine.
func (l *Lease) Carry(take func(tags.Rider, *Lease) (more bool)) {
	g := l.gate
	g.mu.Lock()
	defer g.unlock()
	if l.ticket.State != sched.Running {
		return
	}
	now := g.now()
	g.sched.Carry(now, &l.ticket, func(t *sched.Ticket) (taken, more bool) {
		w := t.Owner.(*Lease)
		if w.tags.Rider == nil || !w.tags.Rider.MayRide() {
			return false, true
		}
		return true, take(w.tags.Rider, w)
	})
	if len(g.wake) > 0 {
		*g.holders.counter(l.goroutine)--
		l.goroutine, l.carries = 0, true
		*g.holders.counter(l.goroutine)++
	}
	g.wake = slices.DeleteFunc(g.wake, func(w *Lease) bool {
		if !w.Carried() {
			return false
		}
		w.finishCarriedLocked(now)
		// One that has no hook to call and no time limit to start is spared waking up twice.
		c := w.class
		w.asleep.Store(w.policy.OnWait == nil && c.MaxStatement == 0 && c.MaxHold == 0 && c.Margin == 0)
		return w.asleep.Load()
	})
}

// Wake lets the Acquire of a carried call return, if it has not. Any goroutine may call it.
func (l *Lease) Wake() {
	if l.asleep.Swap(false) {
		l.ready <- struct{}{}
	}
}

// finishCarriedLocked counts l as admitted, with no hold: that is its carrier's.
func (l *Lease) finishCarriedLocked(now sched.Time) {
	l.op.Running--
	l.gate.holders.remove(l)
	l.gate.operations.record(finished{op: l.op, wait: now - l.ticket.Arrived})
	if l.ticket.Repeat {
		l.op.Repeats++
	}
	l.noteRequestLocked(now)
}

// Carried reports whether another's lease does the work. There is then nothing to
// release. Only the goroutine that called Acquire may ask.
func (l *Lease) Carried() bool { return l.ticket.State == sched.Carried }

// CountAbandoned counts a caller that left while its work was with a carrier.
func (l *Lease) CountAbandoned() {
	l.gate.mu.Lock()
	defer l.gate.mu.Unlock()
	l.op.Abandoned++
}
