package sched

import (
	"math"
	"time"
)

const (
	// A lane sheds once it has lost this share of its arrivals in this many
	// windows, with a good one counting half against. A burst is over sooner.
	lostShare     = 0.04
	windowsToShed = 3
	// A window lasts a quarter of a hold within these bounds, and longer if it has too
	// few arrivals to judge.
	shortestWindow, longestWindow = 100 * time.Millisecond, time.Second
	windowArrivals                = 20

	// The short queue grows while it leaves more than the first share of the
	// lane's connections idle, and shrinks while it leaves less than the second.
	idleToGrow, idleToShrink = 0.005, 0.001

	// A probe delays refusals, so after each this many times as many are made
	// without one.
	probeSpacing = 200
	briefProbe   = 6 * time.Millisecond
	// The long kind finds callers who pause for longer. It comes when the
	// arrivals fall, and at intervals that double between these two.
	longProbe                      = 120 * time.Millisecond
	longProbeFirst, longProbeEvery = 8 * time.Second, 30 * time.Second
)

// overload tells a burst from lasting overload, in which a long queue only
// adds delay.
type overload struct {
	shedding bool
	short    int // the queue's length while shedding

	windowStart    Time
	arrivals, lost int
	idle           int // free connections, summed over the arrivals
	badWindows     int

	arrivalRate, lossRate float64 // a second, while shedding
	fitted                Time    // how long the load has seemed to fit
	fittedArrivals        int
	peakRate              float64
	probe                 probe
}

// probe stops refusing for a moment. Workers that come straight back after a
// refusal look like overload for ever, but once they may wait, the queue stops
// growing. Real overload makes it grow as fast as callers were being refused.
type probe struct {
	start, checked, due Time
	length              int // waiters, and callers lost all the same
	nextBrief, nextLong Time
	lastLong, longEvery Time
}

func (o *overload) probing() bool { return o.probe.due > 0 }

func (l *lane) arrive(now Time, room int) {
	if !l.listed {
		l.windowStart, l.arrivals, l.idle = now, 0, 0
	}
	l.arrivals++
	l.idle += max(0, room)
}

// lose counts a caller that the lane could not serve in time.
// A request that fails half done counts where it was let in.
func (l *lane) lose(now Time, t *Ticket) {
	if first := t.Request.first; first != nil && t.Started {
		l = first.lane(first.quick)
	}
	if !l.shelf.class.Paused {
		l.list()
		l.lost++
		if l.shedding {
			l.pressedUntil = now + max(pressureLasts, 2*l.meanHold)
		}
		if !l.quick && (l.shedding || l.badWindows > 0) {
			l.shelf.class.mainLosing = now + pressureLasts
		}
	}
}

// giveUp counts a caller that left the queue, unless others have waited much
// longer: then it was that caller's patience that was short.
func (l *lane) giveUp(now Time, t *Ticket) {
	if waited := now - t.Arrived; waited >= (now-t.in.head.Arrived)/2 && waited > t.flow.settled {
		l.lose(now, t)
		l.learnPatience(now, t)
	}
}

func (l *lane) cut(now Time, t *Ticket) {
	l.lose(now, t)
	if t.Granted-t.Arrived > now-t.Granted {
		l.learnPatience(now, t)
	}
}

func (l *lane) learnPatience(now Time, t *Ticket) {
	if t.Deadline == Never {
		l.patience, l.patienceSeen = average(l.patience, now-t.Arrived, 8), now
	}
}

// sheds reports whether the short queue has no place for t.
func (l *lane) sheds(t *Ticket, limit int) bool {
	if !l.shedding || l.probing() || t.Unsheddable {
		return false
	}
	if t.Repeat {
		return true // it gets a connection only if one is free
	}
	own := l.tenants.find(t.Tenant)
	if own == nil || own.used <= l.tenants.clock && l.waiting-l.express.len > own.queue.len {
		// This tenant is owed a turn.
		if own == nil || own.queue.len == 0 {
			return l.waiting >= l.short+limit+2*slack
		}
		return own.queue.len >= l.short+slack || l.waiting >= l.short+limit+slack
	}
	return own.queue.len >= l.short || l.waiting >= l.short+limit/2
}

// Shedding reports whether any lane was shedding at the last plan.
func (s *Scheduler) Shedding() bool { return s.shedding }

// Sheds reports whether a request, described by a ticket that will not arrive,
// would be shed at its first call, and if so counts it as lost. It goes by how
// the last request of its operation began, and lets an unknown one pass.
func (s *Scheduler) Sheds(now Time, t *Ticket) bool {
	f := t.Op.first
	if s.passive || f == nil || f.class != t.Class {
		return false
	}
	s.Tick(now)
	t.flow = f
	l := t.wantedLane()
	if s.room(l) > 0 || l.favours(t, s.capacity(l)) || !l.sheds(t, s.capacity(l)) {
		return false
	}
	f.arrivals++
	l.arrive(now, 0)
	l.lose(now, t)
	return true
}

func (s *Scheduler) reviseLane(now Time, l *lane) {
	if s.passive || l.shelf.class.Paused {
		l.overload, l.pressedUntil = overload{}, 0
		return
	}
	for l.waiting > 0 {
		t := l.nextQueue().head
		if !t.flow.hopeless(now, t) {
			break
		}
		l.lose(now, t)
		s.refuse(now, t, Doomed)
	}
	if !l.shedding && now-l.patienceSeen > patienceFades {
		l.patience = 0
	}
	if l.probing() {
		s.checkProbe(now, l)
		return
	}
	elapsed := now - l.windowStart
	if elapsed < min(max(l.meanHold/4, shortestWindow), longestWindow) ||
		l.arrivals < windowArrivals && elapsed < max(longestWindow, 4*l.meanHold) {
		return
	}
	if l.shedding {
		l.adjust(now, elapsed)
	} else if l.judge(now, elapsed) {
		s.shorten(now, l)
	}
	l.windowStart, l.arrivals, l.lost, l.idle = now, 0, 0, 0
}

// judge ends a window in a lane that is not shedding, and reports whether it
// has begun to.
func (l *lane) judge(now, elapsed Time) bool {
	if l.lost < 2 || float64(l.lost) < lostShare*float64(l.arrivals) {
		l.badWindows = max(0, l.badWindows-1)
		return false
	}
	if l.badWindows += 2; l.badWindows < 2*windowsToShed {
		return false
	}
	rate := float64(l.arrivals) / elapsed.Seconds()
	l.overload = overload{
		shedding: true, short: l.shortest(),
		arrivalRate: rate, lossRate: float64(l.lost) / elapsed.Seconds(),
		probe: probe{longEvery: longProbeFirst, nextLong: now + longProbeFirst},
	}
	return true
}

// shortest is a queue that bridges most gaps between arrivals.
func (l *lane) shortest() int { return max(1, int(0.75*math.Sqrt(float64(l.running)))) }

// adjust ends a window in a shedding lane.
func (l *lane) adjust(now, elapsed Time) {
	idle := float64(l.idle) / float64(max(1, l.arrivals))
	lossRate := float64(l.lost) / elapsed.Seconds()
	// It stops once what it refuses would fit into what stands idle, for long
	// enough to rule out chance.
	if lossRate*l.meanHold.Seconds() > idle {
		l.fitted, l.fittedArrivals = 0, 0
	} else {
		l.fitted, l.fittedArrivals = l.fitted+elapsed, l.fittedArrivals+l.arrivals
		if l.fitted >= max(2*shortestWindow, 3*l.meanHold) && (l.fittedArrivals >= 8*windowArrivals || l.lost == 0 && l.waiting == 0) {
			l.overload = overload{}
			return
		}
	}
	switch share := idle / (idle + float64(max(1, l.running))); {
	case share > idleToGrow:
		l.short += 1 + l.short/2
	case share < idleToShrink:
		l.short = max(l.shortest(), l.short-1-l.short/8)
	}

	l.arrivalRate += (float64(l.arrivals)/elapsed.Seconds() - l.arrivalRate) / 2
	l.lossRate += (lossRate - l.lossRate) / 2
	l.peakRate += max(0, l.arrivalRate-l.peakRate) / 2
	p := &l.probe
	// A rate that has fallen may mean that only workers are left.
	noise := math.Sqrt(l.peakRate / elapsed.Seconds())
	fallen := l.peakRate-l.arrivalRate > max(0.15*l.peakRate, 3*noise) && (p.lastLong == 0 || now-p.lastLong >= longProbeFirst/2)
	if now >= p.nextLong || fallen {
		p.start, p.checked, p.due = now, 0, now+longProbe
		p.longEvery = min(2*p.longEvery, longProbeEvery)
		p.lastLong, p.nextLong, l.peakRate = now, now+p.longEvery, l.arrivalRate
	} else if now >= p.nextBrief {
		p.start, p.checked, p.due = now, 0, now+briefProbe
	}
}

// checkProbe gives refused callers time to come back, and then watches the
// queue for twice as long each time, until chance is ruled out.
func (s *Scheduler) checkProbe(now Time, l *lane) {
	p := &l.probe
	if now < p.due {
		return
	}
	expected := l.lossRate * (now - p.checked).Seconds()
	noise := math.Sqrt(2 * l.arrivalRate * (now - p.checked).Seconds())
	switch {
	case p.checked > 0 && float64(l.waiting+l.lost-p.length) > expected/2:
		pause := Time(probeSpacing * float64(l.waiting) / max(1, l.lossRate) * float64(time.Second))
		p.due, p.nextBrief = 0, now+min(pause, probeSpacing*3*briefProbe)
		l.windowStart, l.arrivals, l.lost, l.idle = now, 0, 0, 0
		s.shorten(now, l)
	case p.checked > 0 && expected > 5*noise && now-p.start > 2*l.meanHold:
		l.overload = overload{windowStart: now}
	default:
		p.checked, p.due, p.length = now, now+(now-p.start), l.waiting+l.lost
	}
}

// shorten refuses the oldest waiters, who have the least time left. Those of
// modest flows go express.
func (s *Scheduler) shorten(now Time, l *lane) {
	var excess []*Ticket
	for _, own := range l.tenants.turns {
		t := own.queue.head
		for range own.queue.len - l.short {
			if !t.Unsheddable {
				excess = append(excess, t)
			}
			t = t.links[inQueue].next
		}
	}
	for _, t := range excess {
		if l.favours(t, s.capacity(l)) {
			l.remove(t)
			t.modest = true
			l.add(t, true)
			continue
		}
		s.refuse(now, t, Shed)
	}
}
