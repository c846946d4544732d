package poolgate

import (
	"cmp"
	"context"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// Reasons are counted by number. These go on from the scheduler's.
const (
	codeBlocked = sched.Other + iota
	codeDeadlock
	codeConnecting
	codeUnavailable
	codeDraining
	codeClosed
	codeInFlight
	codeCount
)

var reasons = [codeCount]Reason{
	sched.QueueFull: ReasonQueueFull,
	sched.Stalled:   ReasonStalled,
	sched.Doomed:    ReasonDeadline,
	sched.Shed:      ReasonShedding,
	sched.Paused:    ReasonPaused,
	sched.Expired:   ReasonExpired,
	sched.MaxWait:   ReasonMaxWait,
	codeBlocked:     ReasonBlocked,
	codeDeadlock:    ReasonDeadlock,
	codeConnecting:  ReasonConnecting,
	codeUnavailable: ReasonUnavailable,
	codeDraining:    ReasonDraining,
	codeClosed:      ReasonClosed,
	codeInFlight:    ReasonInFlight,
}

const (
	shortestRetryAfter, longestRetryAfter = 10 * time.Millisecond, sched.StallLimit
	// What an operator did or a fault caused does not clear with the queue.
	lastingRetryAfter = time.Second
)

// refuseLocked counts the refusal of l and describes it.
func (g *Gate) refuseLocked(l *lease, code sched.Reason) {
	now := g.now()
	l.op.refused[code]++
	if l.ticket.Repeat {
		l.op.repeats++
	}
	l.op.waitedInVain = saturatingAdd(l.op.waitedInVain, now-l.ticket.Arrived)
	l.refusal = &Refusal{
		Reason: reasons[code], Class: l.class.name, Operation: l.name(), Waited: now - l.ticket.Arrived,
		RetryAfter: min(max(g.sched.RetryAfter(), shortestRetryAfter), longestRetryAfter),
		Running:    g.sched.Running(), Limit: g.sched.Limit(), Waiting: g.sched.Waiting(),
		Site: l.site.Long, named: l.tags.Operation != "",
	}
	if code >= sched.Other || code == sched.Paused || code == sched.Stalled {
		l.refusal.RetryAfter = max(l.refusal.RetryAfter, lastingRetryAfter)
	}
	if code == codeDeadlock {
		for _, held := range g.holders.of(l.goroutine) {
			l.refusal.Holders = append(l.refusal.Holders, held.holder(now))
		}
		return
	}
	l.refusal.Holders = g.holders.oldest(now)
}

// refused completes the refusal of l on its caller's goroutine.
func (l *lease) refused(ctx context.Context) error {
	r := l.refusal
	switch {
	case r.Cause != nil:
	case r.Reason == ReasonExpired, r.Reason == ReasonPaused && ctx.Err() != nil:
		r.Cause = cmp.Or(ctx.Err(), context.DeadlineExceeded) // a budget does not end its context
	case r.Reason == ReasonDeadline, r.Reason == ReasonPaused && r.Waited < max(sched.StallLimit, l.class.MaxWait) && l.deadlineBinds():
		r.Cause = context.DeadlineExceeded
	}
	if request := l.tags.Request; request != nil {
		request.SetRefusal(r)
	}
	return r
}

func (l *lease) deadlineBinds() bool {
	limit, code := l.waitLimit()
	return code == sched.Doomed && limit != sched.Never
}
