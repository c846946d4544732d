package gate

import (
	"cmp"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/gate/breaker"
	"github.com/poolgate/poolgate/internal/gate/sched"
)

// BreakerConfig is poolgate.BreakerConfig. It is zero if the breaker is forced closed.
type BreakerConfig struct {
	Wait, For  time.Duration
	ForcedOpen bool
}

const (
	defaultBreakerFor  = 30 * time.Second
	breakerHalfOpenFor = 10 * time.Second
	// Inspections stop only while the gate is idle, which ends any run of waits.
	breakerIdle = 10 * inspectEvery
)

var (
	errBreakerForced = errors.New("the circuit breaker is forced open")
	errBreakerOpen   = errors.New("the circuit breaker opened on lasting waits for a connection")
)

// waitBreaker is the breaker that opens on lasting waits. The gate's mu guards it.
type waitBreaker struct {
	cfg     BreakerConfig
	machine *breaker.Breaker
	trials  []trial

	// Waits are judged a window at a time.
	inspected, windowStart sched.Time
	long, short            int
	lasted                 time.Duration
}

// trial is a call that was let through to see whether the waits are over.
type trial struct {
	ticket *sched.Ticket
	round  breaker.Round
}

// breakerLocked returns the breaker, which starts afresh when its config changes.
func (g *Gate) breakerLocked() *waitBreaker {
	b, cfg := &g.inspector.breaker, g.policy.Load().Breaker
	if b.machine == nil || b.cfg != cfg {
		pause := 2 * min(cfg.Wait, time.Hour)
		*b = waitBreaker{cfg: cfg, machine: breaker.New(breaker.Config{
			Trip: 1, Base: pause, Max: max(pause, defaultBreakerFor), Settle: breakerHalfOpenFor,
			// A pause near zero would give the queue no time to clear.
			Rand: func() float64 { return (1 + rand.Float64()) / 2 },
		})}
	}
	return b
}

func (g *Gate) breakerStateLocked() breaker.State {
	switch p := g.policy.Load(); {
	case !p.breaks || !p.Enforce:
		return breaker.Closed
	case p.Breaker.ForcedOpen:
		return breaker.Open
	}
	return g.breakerLocked().machine.State(time.Now())
}

// stops reports whether an open breaker refuses l.
func (b *waitBreaker) stops(l *Lease) bool {
	if l.started() || l.class.Name == adminClass {
		return false
	}
	return b.cfg.ForcedOpen || l.class.Priority <= l.policy.class(defaultClass).Priority
}

// waitCounts is false for classes that are meant to wait: low and paused ones.
func (l *Lease) waitCounts() bool {
	p := l.gate.policy.Load()
	return l.class.Priority >= p.class(defaultClass).Priority && !p.class(l.class.Name).Paused
}

// breakLocked refuses l if the breaker has no place for it, and reports whether it did.
func (g *Gate) breakLocked(now sched.Time, l *Lease) bool {
	b, t := g.breakerLocked(), &l.ticket
	if !b.stops(l) || !b.cfg.ForcedOpen && b.lets(g.epoch, now, l) {
		return false
	}
	if !l.policy.Enforce {
		t.Would = cmp.Or(t.Would, CodeUnavailable)
		return false
	}
	t.State, t.Reason = sched.Refused, CodeUnavailable
	l.Decided(t)
	b.explain(l.refusal)
	return true
}

func (b *waitBreaker) explain(r *Refusal) {
	if r.Cause = errBreakerOpen; b.cfg.ForcedOpen {
		r.Cause = errBreakerForced
	}
	r.RetryAfter = max(r.RetryAfter, time.Until(b.machine.RetryAt()))
}

func (b *waitBreaker) lets(epoch time.Time, now sched.Time, l *Lease) bool {
	if len(b.trials) >= b.machine.Allowed(epoch.Add(now)) {
		b.judgeTrials(epoch, now)
	}
	allowed := b.machine.Allowed(epoch.Add(now))
	switch {
	case allowed == math.MaxInt:
		return true
	case len(b.trials) >= allowed:
		return false
	}
	b.trials = append(b.trials, trial{&l.ticket, b.machine.Round()})
	return true
}

// judgeTrials tells the breaker of each trial that has waited too long or has
// succeeded. A running one stays a trial, so that load returns only as fast as work gets done.
func (b *waitBreaker) judgeTrials(epoch time.Time, now sched.Time) {
	b.trials = slices.DeleteFunc(b.trials, func(tr trial) bool {
		t, waitEnded := tr.ticket, tr.ticket.Granted
		if t.State == sched.Waiting {
			waitEnded = now
		}
		l, _ := t.Owner.(*Lease)
		switch {
		case t.State == sched.Refused, tr.round != b.machine.Round():
		case waitEnded-t.Arrived >= b.cfg.Wait:
			if l.waitCounts() {
				b.machine.Fail(epoch.Add(now), tr.round)
			}
		case t.State == sched.Waiting, t.State == sched.Running && now-t.Granted < b.cfg.Wait:
			return false
		case l.refusal == nil:
			b.machine.Succeed(epoch.Add(now))
		}
		return true
	})
}

// granted counts the wait of l in the present window.
func (b *waitBreaker) granted(l *Lease) {
	switch {
	case !l.waitCounts():
	case l.ticket.Granted-l.ticket.Arrived >= b.cfg.Wait:
		b.long++
	default:
		b.short++
	}
}

// inspectBreakerLocked opens the breaker on lasting waits, and reports whether
// it did. An open breaker also refuses those who were already waiting.
func (g *Gate) inspectBreakerLocked(now sched.Time) bool {
	p := g.policy.Load()
	if !p.breaks {
		g.inspector.breaker = waitBreaker{}
		return false
	}
	b, opened := g.breakerLocked(), false
	if !b.cfg.ForcedOpen {
		b.judgeTrials(g.epoch, now)
		if opened = b.waitsHaveLasted(now, g.waiters.head); opened {
			b.machine.Open(g.epoch.Add(now), b.machine.Round())
		}
	}
	if g.breakerStateLocked() == breaker.Open {
		g.clearQueueLocked(now, b)
	}
	return opened && p.Enforce
}

func (b *waitBreaker) waitsHaveLasted(now sched.Time, oldest *Lease) bool {
	idle := now-b.inspected > breakerIdle || b.windowStart == 0
	b.inspected = now
	if !idle && now-b.windowStart < b.cfg.Wait {
		return false
	}
	long := b.long > b.short
	if b.long+b.short == 0 { // the queue stands still
		for l := oldest; l != nil && !long && now-l.ticket.Arrived >= b.cfg.Wait; l = l.next {
			long = l.waitCounts()
		}
	}
	if b.lasted += now - b.windowStart; idle || !long {
		b.lasted = 0
	}
	b.windowStart, b.long, b.short = now, 0, 0
	if b.lasted < cmp.Or(b.cfg.For, defaultBreakerFor) {
		return false
	}
	b.lasted = 0
	return true
}

func (g *Gate) clearQueueLocked(now sched.Time, b *waitBreaker) {
	var stopped []*Lease
	for l := g.waiters.tail; l != nil; l = l.prev {
		if b.stops(l) && !slices.ContainsFunc(b.trials, func(tr trial) bool { return tr.ticket == &l.ticket }) {
			stopped = append(stopped, l)
		}
	}
	for _, l := range stopped {
		// One that leaves may pass a key or a turn to another.
		if l.ticket.State == sched.Waiting {
			g.sched.Leave(now, &l.ticket, CodeUnavailable)
			b.explain(l.refusal)
		}
	}
}
