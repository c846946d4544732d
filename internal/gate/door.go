package gate

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// The door: an adopted call has no deadline by which the scheduler could refuse it,
// so its request is judged before the handler runs. It is refused if the waiting
// requests of its route would keep it from finishing in time (backlog.go). The time is
// its deadline, or else how long the route's clients have been seen to wait (route.go).

const (
	// A survey visits every waiter, so surveys are spaced out to cost each the same.
	surveyTimePerWaiter = 2 * time.Microsecond
	// Overload counts as present for this long after its last sign.
	overloadLasts = 1500 * time.Millisecond
)

type door struct {
	// busyUntil is when the latest backlog is out of date. The door then takes no lock.
	busyUntil atomic.Int64
	guarded   atomic.Bool // some request has come through a middleware

	// Guarded by the gate's mu.
	routes   routes
	backlogs map[backlogKey]*backlog
	handlers map[*site]handler
	surveyed sched.Time
	moved    bool // a lease has ended since then
}

// backlogKey keeps classes and tenants apart, as the scheduler serves them apart.
type backlogKey struct {
	route         *route
	class, tenant string
}

func (v *Visit) backlogKey(r *route) backlogKey {
	first := v.stay.first
	return backlogKey{r, first.Class, first.Tags.Tenant}
}

// TooLate counts and returns the refusal of a request that would not finish in time.
// ctx is that of its handler. It returns nil unless the gate enforces.
func (g *Gate) TooLate(ctx context.Context, v *Visit) error {
	d := &g.door
	if v.stay.began >= sched.Time(d.busyUntil.Load()) {
		return nil
	}
	// A middleware further out has judged it by the same deadline.
	if outer := v.outer.at(g); outer != nil && outer.due <= v.due {
		return nil
	}
	g.mu.Lock()
	why, late := d.judge(g.now(), v)
	g.mu.Unlock()
	if !late {
		return nil
	}
	return g.turnAway(ctx, sched.Doomed, why)
}

func (d *door) judge(now sched.Time, v *Visit) (sched.Why, bool) {
	r := d.routes.find(v.stay.first, false)
	b := d.backlogs[v.backlogKey(r)]
	if b == nil {
		return sched.Why{}, false
	}
	due := r.due(now, v)
	if due == sched.Never || b.admits(due-now, r.span, v.Tags.Request.Repeat) {
		return sched.Why{}, false
	}
	b.pressedUntil = now + overloadLasts
	return sched.Why{Bound: b.bound, Wait: b.clears(b.owed), Hold: r.cost}, true
}

// firstOpLocked returns the operation with which the request of l is likely to begin.
// Under a mount, that is not the one that the request is named after.
func (l *Lease) firstOpLocked() *sched.Op {
	if v := l.visit; v != nil && v.Mount != nil && v.Tags.Operation != "" {
		if r := l.gate.door.routes.find(v.stay.first, false); r != nil && r.first != nil {
			return r.first
		}
		return new(sched.Op)
	}
	return l.ticket.Op
}

// surveyLocked brings the backlogs up to date, and lets each reorder its calls.
func (g *Gate) surveyLocked(now sched.Time) {
	d := &g.door
	elapsed := now - d.surveyed
	if g.waiters.head == nil && len(d.backlogs) == 0 || elapsed < sched.Time(g.sched.Waiting())*surveyTimePerWaiter {
		return
	}
	for key, b := range d.backlogs {
		if b.clear(); now-b.seen > overloadLasts+elapsed {
			delete(d.backlogs, key)
		}
	}
	for l := g.waiters.head; l != nil; l = l.next {
		if b := d.backlogOf(now, l, true); b != nil {
			b.addWaiter(now, l)
		}
	}
	for l := g.holders.head; l != nil && len(d.backlogs) > 0; l = l.next {
		if b := d.backlogOf(now, l, false); b != nil {
			b.held++
		}
	}
	withAside := 0
	for _, b := range d.backlogs {
		withAside += min(1, len(b.aside))
	}
	turn := elapsed * sched.Time(g.sched.Limit()) / sched.Time(asideShare*max(1, withAside))
	for _, b := range d.backlogs {
		b.revise(now, elapsed, d.moved, g.sched.Limit())
		b.reorder(g, now, turn)
		if b.seen == now {
			d.busyUntil.Store(int64(now + overloadLasts))
		}
	}
	d.surveyed, d.moved = now, false
}

// backlogOf returns nil for a call that the scheduler can judge by itself.
func (d *door) backlogOf(now sched.Time, l *Lease, add bool) *backlog {
	s := l.stay()
	if !l.adopted || s == nil || d.routes.of(s, now) == nil {
		return nil
	}
	key := s.first.backlogKey(s.route)
	if d.backlogs[key] == nil && add {
		if d.backlogs == nil {
			d.backlogs = map[backlogKey]*backlog{}
		}
		d.backlogs[key] = &backlog{caution: 1, began: now}
	}
	return d.backlogs[key]
}
