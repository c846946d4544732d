package sched

import (
	"math"
	"time"
)

// Shedding: a lane that keeps losing callers is in lasting overload, where a long
// queue only adds delay. It keeps one just long enough to leave no connection idle,
// and refuses on arrival the work that asks for more than its share. It stops when
// what it refuses would fit.
//
// Workers that come straight back after a refusal would look like overload for
// ever. So now and then a probe refuses nobody: a queue of workers stops growing,
// and one under real overload does not.

const (
	// A lane is judged in windows of this length, or longer if it has too few arrivals.
	window         = 100 * time.Millisecond
	windowArrivals = 20
	// It sheds once it has lost this share of its arrivals in windowsToStand windows.
	lostShare = 0.04
	// The short queue grows while it leaves more than this share of the
	// connections idle, and shrinks while it leaves less than a fifth of that.
	idleToGrow = 0.005
	// Bounds in proportion to the pool get this much more, for a small one.
	slack = 4
	// Overload counts as present for this long after its last sign.
	pressureLasts = 1500 * time.Millisecond

	// A probe first gives workers this long to come back. It delays refusals, so
	// probes are spaced to keep that to one in 200.
	briefProbe, probeEvery = 6 * time.Millisecond, 2400 * time.Millisecond
	// One in this many waits for a whole window, for workers that pause for longer.
	// So does one after arrivals have fallen, when only workers may be left.
	longProbeEvery = 4
)

type overload struct {
	strikes  int // it sheds from the most until there is none
	shedding bool
	short    int // the queue's length while shedding

	windowStart            Time
	arrivals, served, lost int
	idle                   int // free connections, summed over the arrivals

	arrivalRate, excessRate float64 // a second, in the last window
	pressedUntil            Time
	busyUntil               Time // when passive: the end of the work that enforcing would have let in
	probe                   probe
}

type probe struct {
	start, checked, due, next Time
	arrivalRate               float64 // at the last one
	count                     int
}

func (o *overload) probing() bool { return o.probe.due > 0 }

func (o *overload) restart(now Time) {
	o.windowStart, o.arrivals, o.served, o.lost, o.idle = now, 0, 0, 0, 0
}

func (l *lane) arrive(now Time, room int) {
	if !l.listed {
		l.restart(now)
	}
	l.arrivals++
	l.idle += max(0, room)
}

// lose counts a caller that the lane could not serve in time.
func (l *lane) lose(now Time) {
	if !l.class.Paused {
		l.list()
		until := now + max(pressureLasts, 2*l.meanHold)
		l.class.lostUntil = max(l.class.lostUntil, until)
		if l.lost++; l.shedding {
			l.pressedUntil = until
		}
	}
}

// sheds reports whether the short queue has no place for a call of f.
func (s *Scheduler) sheds(now Time, l *lane, f *flow, a *account, repeat bool) bool {
	switch {
	// Work that has just changed lanes, perhaps in a pause of the process, has not caused the overload.
	case !l.shedding || l.probing() || now < f.sparedUntil:
		return false
	case repeat:
		return true // it gets a connection only if one is free
	case s.passive:
		each := f.expected() / Time(s.capacity(l))
		if l.busyUntil-now > Time(l.short)*each {
			return true
		}
		l.busyUntil = max(l.busyUntil, now) + each
		return false
	}
	return l.waiting >= l.short && (l.greedy(f, a) || !s.uses(Share) || l.waiting >= l.short+s.capacity(l)+2*slack)
}

// Shedding reports whether any lane was shedding at the last plan.
func (s *Scheduler) Shedding() bool { return s.shedding }

func (s *Scheduler) reviseShedding(now Time, l *lane) {
	elapsed, length := now-l.windowStart, l.meanHold/4
	if l.shedding {
		length = l.meanHold // leases that began together end together
	}
	switch {
	case l.class.Paused || !s.uses(Shedding):
		l.overload = overload{}
	case l.probing():
		s.checkProbe(now, l)
	case elapsed >= max(window, length) && (l.arrivals >= windowArrivals || elapsed >= max(10*window, 4*l.meanHold)):
		l.arrivalRate, l.excessRate = float64(l.arrivals)/elapsed.Seconds(), float64(min(l.lost, l.arrivals-l.served))/elapsed.Seconds()
		if l.shedding {
			s.adjust(now, l)
		} else {
			s.judge(now, l)
		}
		l.restart(now)
	}
}

// judge ends a window in a lane that is not shedding.
func (s *Scheduler) judge(now Time, l *lane) {
	if l.lost < 2 || float64(l.lost) < lostShare*float64(l.arrivals) {
		l.strikes = max(0, l.strikes-1)
	} else if l.strikes += 2; l.strikes >= 2*windowsToStand {
		l.shedding, l.short, l.probe = true, s.shortest(l), probe{next: now + window}
		s.shorten(now, l)
	}
}

// shortest is a queue that bridges most gaps between arrivals.
func (s *Scheduler) shortest(l *lane) int { return max(1, int(0.75*math.Sqrt(float64(s.capacity(l))))) }

// adjust ends a window in a shedding lane.
func (s *Scheduler) adjust(now Time, l *lane) {
	idle := float64(l.idle) / float64(max(1, l.arrivals))
	switch {
	case l.excessRate*l.meanHold.Seconds() > idle:
		l.strikes = 2 * windowsToStand
	case l.lost == 0:
		l.strikes -= windowsToStand
	default:
		l.strikes -= 1 + min(l.arrivals/(4*windowArrivals), 2)
	}
	if l.strikes <= 0 {
		l.overload = overload{}
		return
	}
	switch share := idle / float64(s.capacity(l)); {
	case share > idleToGrow:
		l.short += 1 + l.short/2
	case share < idleToGrow/5:
		l.short = max(s.shortest(l), l.short-1-l.short/8)
	}
	if p := &l.probe; now >= p.next && l.excessRate > 0 && !s.passive {
		p.start, p.checked, p.due = now, 0, now+briefProbe
		if p.count++; p.count%longProbeEvery == 0 || l.arrivalRate < 0.75*p.arrivalRate {
			p.due += window
		}
		p.arrivalRate = l.arrivalRate
	}
}

// checkProbe watches the queue for twice as long each time, until chance is ruled out.
func (s *Scheduler) checkProbe(now Time, l *lane) {
	p := &l.probe
	if now < p.due {
		return
	}
	watched := (now - p.checked).Seconds()
	expected, noise := l.excessRate*watched, math.Sqrt(2*l.arrivalRate*watched)
	switch {
	case p.checked > 0 && float64(l.arrivals-l.served) > expected/2:
		p.due, p.next = 0, now+probeEvery
		l.restart(now)
		s.shorten(now, l)
	case p.checked > 0 && expected > 5*noise && now-p.start > 2*l.meanHold:
		l.overload = overload{windowStart: now}
	default:
		p.checked, p.due = now, now+(now-p.start)
		l.restart(now)
	}
}

// shorten refuses the oldest waiters of the work that asks for more than its share.
func (s *Scheduler) shorten(now Time, l *lane) {
	for next := l.class.waiters.head; next != nil && l.waiting > l.short && !s.passive; {
		t := next
		next = t.links[inClass].next
		if t.queue != nil && t.queue.lane == l && !t.Unsheddable && s.sheds(now, l, t.flow, t.account, false) {
			s.refuse(now, t, Shed)
		}
	}
}
