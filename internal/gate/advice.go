package gate

import (
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// Advice is given when at least this many calls wait, the oldest of them for this long.
const adviceWaiters, adviceAfter = 8, time.Second

// hint is a change that would let the gate do more about a long queue.
type hint uint8

const (
	noHint hint = iota
	hintDeadline
	hintTimeout
	hintContext
	hintCount
)

var hints = [hintCount]string{
	hintDeadline: "poolgate: most waiting calls have no deadline, so the gate cannot refuse what is too late to be of use; " +
		"put httpgate or the gRPC interceptors in front of your handlers, pass contexts with a deadline, or set Config.MaxWait",
	hintTimeout: "poolgate: most waiting requests have no deadline, so none can be refused until clients are seen to give up; " +
		"set the middleware's Config.Timeout to how long your clients wait",
	hintContext: "poolgate: most waiting calls have no deadline and run outside any handler's goroutine, where the middleware cannot see them; " +
		"pass them the request's context, or give background work a class in Config.Callers",
}

// advisor gives each hint once in the life of a gate.
type advisor struct {
	given  [hintCount]bool
	looked sched.Time
}

// hintLocked returns what would help a waiter.
func (l *Lease) hintLocked() hint {
	switch {
	case l.deadline != sched.Never, l.class.MaxWait > 0, l.class.Paused, l.class.Name != defaultClass && l.visit == nil:
	case l.visit == nil && !l.gate.door.guarded.Load():
		return hintDeadline
	case l.visit == nil:
		return hintContext
	case l.visit.due == sched.Never:
		return hintTimeout
	}
	return noHint
}

// adviseLocked returns a function that logs a hint, or nil. Call that without mu.
func (g *Gate) adviseLocked(now sched.Time) func() {
	a, p, waiting := &g.advisor, g.policy.Load(), g.sched.Waiting()
	if waiting < adviceWaiters || now-g.waiters.head.ticket.Arrived < adviceAfter || now-a.looked < adviceAfter || p.off() {
		return nil
	}
	a.looked = now
	var counts [hintCount]int
	for l := g.waiters.head; l != nil; l = l.next {
		h := l.hintLocked()
		if counts[h]++; h != noHint && !a.given[h] && 2*counts[h] > waiting {
			a.given[h] = true
			return func() { p.Logger().Info(hints[h], "waiting", waiting, "example", l.site.Long) }
		}
	}
	return nil
}
