package gate

import (
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/stack"
)

const (
	inspectEvery = 100 * time.Millisecond
	// The scheduler stops expecting a pinned connection back once it has been unused for this long.
	parkedAfter = time.Second
	// A pinned connection is often kept on purpose.
	pinnedLeakFactor = 6
	// Reports come in a burst of this many, and then one at this interval.
	reportBurst, reportEvery = 10, 5 * time.Second
)

// inspector is the timer that looks for leaks, deadlocks and lasting
// waits, and lets the scheduler's time pass. It runs only while there are leases or waiters.
type inspector struct {
	timer  *time.Timer
	period time.Duration // zero while it is stopped

	inspected sched.Time
	deadlocks
	reportDebt sched.Time // each report moves it reportEvery further ahead of now
	breaker    waitBreaker
}

func (in *inspector) mayReport(now sched.Time) bool {
	if in.reportDebt-now > (reportBurst-1)*reportEvery {
		return false
	}
	in.reportDebt = max(in.reportDebt, now) + reportEvery
	return true
}

// setTimerLocked makes sure that the timer fires soon enough.
func (g *Gate) setTimerLocked() {
	in, period := &g.inspector, inspectEvery
	if g.waiters.head != nil {
		period = sched.TickEvery
	}
	if in.period != 0 && in.period <= period || g.life == closed || g.waiters.head == nil && g.holders.count == 0 {
		return
	}
	g.watchLocked()
	if in.period = period; in.timer == nil {
		in.timer = time.AfterFunc(period, g.tick)
	} else {
		in.timer.Reset(period)
	}
}

func (g *Gate) tick() {
	g.mu.Lock()
	now := g.now()
	var leaks []Holder
	tripped, frozen := false, false
	if now-g.inspector.inspected >= inspectEvery {
		g.inspector.inspected = now
		leaks, tripped = g.inspectLocked(now), g.inspectBreakerLocked(now)
		if g.inspector.nested > 0 && g.policy.Load().Enforce {
			g.breakDeadlockLocked(now, nil)
		}
		frozen = g.waiters.head != nil && g.policy.Load().Enforce && g.frozenLocked(now)
	}
	g.sched.Tick(now)
	g.surveyLocked(now)
	advise := g.adviseLocked(now)
	g.inspector.period = 0
	g.setTimerLocked()
	g.unlock()
	if advise != nil {
		advise()
	}
	if frozen {
		all := stack.Family()
		g.mu.Lock()
		g.breakDeadlockLocked(g.now(), all)
		g.unlock()
	}
	if tripped {
		g.policy.Load().Logger().Warn("poolgate: " + errBreakerOpen.Error())
	}
	for _, h := range leaks {
		g.policy.Load().Report("poolgate: connection looks leaked", h)
	}
}

// unusedFor returns how long the holder of l has run no statement.
func (l *Lease) unusedFor(now sched.Time) time.Duration {
	state, since := l.state()
	if state == InSQL || state == Stopping || !l.used() {
		return 0
	}
	return now - since
}

// direct reports whether l came from Gate.Acquire, whose caller does not say
// when it is in use.
func (l *Lease) direct() bool { return l.ticket.Group == &l.gate.direct.sched }

// inspectLocked looks for unused leases, and returns the leaks to report.
func (g *Gate) inspectLocked(now sched.Time) []Holder {
	p := g.policy.Load()
	g.warnUnmatchedLocked(now)
	var leaks []Holder
	for l := g.holders.head; l != nil; l = l.next {
		unused, leakAfter := l.unusedFor(now), p.LeakAfter
		state, since := l.state()
		if state != Pinned {
			g.sched.Progress(since)
		} else if g.waiters.head == nil && !l.leaked {
			unused /= pinnedLeakFactor
		}
		l.leaked = unused >= leakAfter
		// A direct caller does not say when it works, so its long holds may be all work.
		g.sched.SetParked(&l.ticket, state == Pinned && l.unusedFor(now) >= parkedAfter || l.leaked && (!l.direct() || unused > 4*l.ticket.UsualHold()))
		if l.leaked && !l.reported && !p.off() && g.inspector.mayReport(now) {
			l.reported = true
			leaks = append(leaks, l.holder(now))
		}
	}
	return leaks
}
