package gate

import (
	"cmp"
	"context"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// The gate's own reasons for a refusal, numbered on from the scheduler's.
const (
	CodeBlocked = sched.Other + iota
	CodeDeadlock
	CodeConnecting
	CodeUnavailable
	CodeDraining
	CodeClosed
	CodeInFlight
	CodeCount
)

// Reasons has the poolgate.Reason of each code.
var Reasons = [CodeCount]string{
	sched.QueueFull: "queue_full", sched.Stalled: "stalled", sched.Doomed: "deadline", sched.Shed: "shedding",
	sched.Paused: "paused", sched.Expired: "expired", sched.MaxWait: "max_wait",
	CodeBlocked: "blocked", CodeDeadlock: "deadlock", CodeConnecting: "connecting", CodeUnavailable: "unavailable",
	CodeDraining: "draining", CodeClosed: "closed", CodeInFlight: "in_flight",
}

// Refusal holds what becomes a poolgate.Refusal, which explains the fields.
type Refusal struct {
	Reason                  sched.Reason
	Class, Operation, Site  string
	Named                   bool // Operation was given by the caller, and is no call site
	Waited, RetryAfter      time.Duration
	Running, Limit, Waiting int
	Why                     sched.Why
	Holders                 []Holder
	Cause                   error
}

const (
	shortestRetryAfter, longestRetryAfter = 10 * time.Millisecond, sched.StallLimit
	// The least after a refusal that an operator or a fault caused, which a shorter queue does not cure.
	lastingRetryAfter = time.Second
)

// refuseLocked counts the refusal of l and describes it.
func (g *Gate) refuseLocked(l *Lease, code sched.Reason) {
	now := g.now()
	l.op.Refused[code]++
	if l.ticket.Repeat {
		l.op.Repeats++
	}
	l.op.WaitedInVain = saturatingAdd(l.op.WaitedInVain, now-l.ticket.Arrived)
	l.refusal = &Refusal{
		Reason: code, Class: l.class.Name, Operation: l.name(), Waited: now - l.ticket.Arrived,
		RetryAfter: min(max(g.sched.RetryAfter(), shortestRetryAfter), longestRetryAfter),
		Running:    g.sched.Running(), Limit: g.sched.Limit(), Waiting: g.sched.Waiting(),
		Site: l.site.Long, Named: l.tags.Operation != "",
	}
	if code >= sched.Other || code == sched.Paused || code == sched.Stalled {
		l.refusal.RetryAfter = max(l.refusal.RetryAfter, lastingRetryAfter)
	}
	if code < sched.Other || code == CodeDeadlock {
		l.refusal.Why, g.holders.refusedAt = l.ticket.Why, now
	}
	if code != sched.Paused {
		tally(&l.op.bounds, &l.op.sizes, l.refusal.Why.Bound)
	}
	g.watchLocked()
	l.refusal.Holders = g.holders.oldest(now)
}

// refused returns the error for the refusal of l, if it has one. It runs on the caller's goroutine.
func (l *Lease) refused(ctx context.Context) error {
	r := l.refusal
	switch {
	case r == nil:
		return nil
	case r.Cause != nil:
	case r.Reason == sched.Expired, r.Reason == sched.Paused && ctx.Err() != nil:
		r.Cause = cmp.Or(ctx.Err(), context.DeadlineExceeded) // a budget does not end its context
	case r.Reason == sched.Doomed, r.Reason == sched.Paused && r.Waited < max(sched.StallLimit, l.class.MaxWait) && l.deadlineBinds():
		r.Cause = context.DeadlineExceeded
	}
	err := l.policy.Error(r)
	if request := l.tags.Request; request != nil {
		request.SetRefusal(err)
	}
	return err
}

func (l *Lease) deadlineBinds() bool {
	limit, code := l.waitLimit()
	return code == sched.Doomed && limit != sched.Never
}

// Shedding returns the refusal that a new request with this context can expect,
// counted in the stats, or nil if it has a fair chance.
func (g *Gate) Shedding(ctx context.Context) error {
	if !g.troubled.Load() {
		return nil
	}
	l := g.direct.arrive(ctx)
	l.op.Waiting--
	code := g.ruleAgainstLocked(l)
	if l.ticket.Op = l.firstOpLocked(); code == sched.None && g.sched.Sheds(g.now(), &l.ticket) {
		code = sched.Shed
	}
	if code != sched.None {
		g.refuseLocked(l, code)
	}
	g.unlock() // asking lets time pass, which may decide waiters
	return l.refused(ctx)
}

// Crowded counts and returns the refusal of a request that is over a bound on
// requests in flight. It returns nil unless the gate enforces.
func (g *Gate) Crowded(ctx context.Context) error { return g.turnAway(ctx, CodeInFlight, sched.Why{}) }

func (g *Gate) turnAway(ctx context.Context, code sched.Reason, why sched.Why) error {
	l := g.direct.arrive(ctx)
	l.op.Waiting--
	if l.ticket.Why = why; l.policy.Enforce {
		g.refuseLocked(l, code)
	} else if l.policy.Observe {
		l.op.WouldRefuse[code]++
		g.watchLocked()
	}
	g.mu.Unlock()
	return l.refused(ctx)
}
