package gate

import (
	"cmp"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

const (
	inspectEvery = 100 * time.Millisecond
	// A lease is dormant once it has been unused for this long, and for four of
	// its usual holds. The scheduler then leaves it out of its operation's speed.
	dormantAfter = 2 * time.Second
	// A pinned connection is often kept on purpose.
	pinnedLeakFactor = 6
	// A goroutine may have handed its lease to another that will release it,
	// so a deadlock must last this long. One that recurs is broken at once.
	deadlockAfter, deadlockRecurs = time.Second, 10 * time.Second
	// Reports come in a burst of this many, and then one at this interval.
	reportBurst, reportEvery = 10, 5 * time.Second
)

// inspector is the gate's one timer, which looks for leaks, deadlocks and lasting
// waits, and lets the scheduler's time pass. It runs only while there are leases or waiters.
type inspector struct {
	timer  *time.Timer
	period time.Duration // zero while it is stopped

	inspected  sched.Time
	nested     int // waiters that hold a lease
	deadlocked sched.Time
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
	tripped := false
	if now-g.inspector.inspected >= inspectEvery {
		g.inspector.inspected = now
		leaks, tripped = g.inspectLocked(now), g.inspectBreakerLocked(now)
		if g.inspector.nested > 0 && g.policy.Load().Enforce {
			g.breakDeadlockLocked(now)
		}
	}
	g.sched.Tick(now)
	g.inspector.period = 0
	g.setTimerLocked()
	g.unlock()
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
		direct := l.direct()
		g.sched.SetDormant(&l.ticket, !direct && l.unusedFor(now) > max(dormantAfter, 4*l.ticket.UsualHold()) ||
			direct && l.leaked && unused > 4*l.ticket.UsualHold())
		if l.leaked && !l.reported && !p.off() && g.inspector.mayReport(now) {
			l.reported = true
			leaks = append(leaks, l.holder(now))
		}
	}
	return leaks
}

// origin is a call stack on one goroutine.
type origin struct {
	goroutine uint64
	site      *site
}

func (l *Lease) origin() origin { return origin{l.goroutine, l.site} }

// breakDeadlockLocked looks for waiters that each hold a connection and wait
// for one of the others'. It refuses the newest, which lets the rest finish.
func (g *Gate) breakDeadlockLocked(now sched.Time) {
	minAge := deadlockAfter
	if g.inspector.deadlocked > 0 && now-g.inspector.deadlocked < deadlockRecurs {
		minAge = inspectEvery / 2
	}
	waiting, taken := map[uint64]*sched.Ticket{}, map[origin]int{}
	for w := g.waiters.head; w != nil && now-w.ticket.Arrived >= minAge; w = w.next {
		if w.ticket.Nested {
			waiting[w.goroutine] = &w.ticket
			taken[w.origin()]++
		}
	}
	for l := g.holders.head; l != nil; l = l.next {
		taken[l.origin()]++
	}
	holding := map[*sched.Ticket][]*sched.Ticket{}
	var lost []*sched.Ticket
	for l := g.holders.head; l != nil; l = l.next {
		// A loop that takes one lease after another is likely handing them to workers.
		handedOn := l.direct() || taken[l.origin()] > 1
		if w := waiting[l.goroutine]; w != nil && l.unusedFor(now) >= minAge && (l.leaked || !handedOn) {
			holding[w] = append(holding[w], &l.ticket)
		} else if l.leaked {
			lost = append(lost, &l.ticket)
		}
	}
	if stuck := g.sched.Deadlocked(holding, lost); len(stuck) > 0 {
		g.inspector.deadlocked = now
		newest := slices.MaxFunc(stuck, func(a, b *sched.Ticket) int { return cmp.Compare(a.Arrived, b.Arrived) })
		g.sched.Leave(now, newest, CodeDeadlock)
	}
}
