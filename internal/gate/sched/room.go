package sched

import (
	"math"
	"slices"
)

// Room: slow work leaves free the connections that quick work needs. A lease
// cannot be taken back, so the order of the queue is not enough: slow work would
// take each connection that is idle for a moment. Slow work that wants half of
// the pool or less gets what it wants.

const (
	// Work is quick when the work that fills the pool holds a connection this many
	// times longer. It stays quick down to the second ratio, so as not to flap.
	quickRatio, quickRatioKept = 3.5, 1.5
	// Spare connections kept for a load, in units of its square root, which is
	// how far the number in use strays from it.
	marginRoots = 1.4
)

// tier is how a flow stands towards the room.
type tier uint8

const (
	slow    tier = iota // it stays out; all work is slow while none is quicker
	quick               // the room is for it
	onTrial             // see proof.go
	tiers
)

// room is a class's limit on its work that is not quick.
type room struct {
	slowRunning int
	slowCap     int // zero if no room is kept
	keptUntil   Time
	starved     Time // until when the quick work counts as starved
}

// SlowLimit returns how many connections the slow work of a class may hold, beside
// that of the others. It is never less than the share that every class is owed.
func (s *Scheduler) SlowLimit(c *Class) int {
	if c.slowCap == 0 {
		return s.Limit()
	}
	left := c.slowCap + c.lent
	for _, other := range s.classes {
		if other != c {
			left -= other.slowRunning
		}
	}
	return min(s.Limit(), c.finder.Cap(max(left, min(c.slowCap, owedOf(s.Limit())))))
}

func owedOf(conns int) int { return (conns + guaranteedShare - 1) / guaranteedShare }

func (s *Scheduler) slowBound(c *Class) Bound {
	if s.alarm.on {
		return boundOf(StuckLimit, c.slowRunning, s.SlowLimit(c))
	}
	return boundOf(SlowLimit, c.slowRunning, s.SlowLimit(c))
}

// sortIntoTiers finds the work that fills the pool: a quarter of the load is at
// least that slow.
func (s *Scheduler) sortIntoTiers(now Time) {
	total := 0.0
	for _, f := range s.flows {
		total += f.weight()
	}
	slower, share := 0.0, 0.25
	if len(s.flows) > 0 && s.flows[0].tier == quick {
		share /= 4 // so as not to flap
	}
	for _, f := range slices.Backward(s.flows) {
		s.filling = f.expected()
		if slower += f.weight(); slower >= total*share {
			break
		}
	}
	for _, f := range s.flows {
		s.setTier(now, f, s.tierOf(f))
	}
	for _, c := range s.classes {
		c.regroup()
	}
}

// weight is the load of f, or what it holds if that is more.
func (f *flow) weight() float64 { return max(f.load, float64(f.held)) }

// ratio returns how many times quicker than the work that fills the pool f must be.
func (s *Scheduler) ratio(f *flow) float64 {
	switch {
	case f.tier == quick:
		return quickRatioKept
	case f.count == 0:
		return quickRatio
	case s.alarm.on && f.proved > s.alarm.since: // the stuck leases will only get older
		return min(quickRatioKept*f.doubt(), 2*quickRatio)
	}
	return quickRatio * f.doubt()
}

// doubt allows for a few holds being quick by chance.
func (f *flow) doubt() float64 { return 1 + memory/float64(f.count) }

func (s *Scheduler) tierOf(f *flow) tier {
	if f.stuck() || scale(f.expected(), s.ratio(f)) >= s.filling || !s.uses(Room) {
		return slow
	}
	if next := s.leadsTo(f.site); next != nil && next.tier == slow {
		return slow
	}
	return s.alarm.judge(f)
}

func (s *Scheduler) setTier(now Time, f *flow, to tier) {
	if held := f.held; f.tier != to {
		f.addHeld(-held)
		f.tier = to
		f.addHeld(held)
		f.sparedUntil = now + windowsToStand*window
	}
}

// part sums up some flows.
type part struct {
	load     float64
	present  int  // running or waiting
	backlog  Time // the expected holds of its waiters
	hold     Time // the longest
	patience Time // the least
}

func (p *part) add(f *flow, load float64) {
	p.load += load
	p.present += f.held + f.waiting
	p.backlog += Time(f.waiting) * f.expected()
	p.hold = max(p.hold, f.expected())
	if patience := nominal(f.patience); p.patience == 0 || patience < p.patience {
		p.patience = max(1, patience)
	}
}

func withMargin(load float64) float64 { return load + marginRoots*math.Sqrt(load) }

// keepRoom limits the slow work of each class, for the quick work of that class
// and of those above it.
func (s *Scheduler) keepRoom(now Time) {
	usable, slowSince := 0, now
	for _, f := range s.flows {
		usable = max(usable, f.site.group.ceiling(s.Limit()))
		if f.tier != quick && f.held > 0 {
			slowSince = min(slowSince, f.running.head.Granted)
		}
	}
	usable = max(1, usable-s.parked)
	for _, c := range s.classes {
		var fast, rest part
		important := 0.0
		for _, f := range s.flows {
			other := f.site.class
			if other == c && f.tier != quick {
				rest.add(f, f.load)
			}
			if other.Priority >= c.Priority && s.deservesRoom(f) && f.current(now, slowSince) {
				load := f.rate * f.mean.Seconds()
				if s.alarm.judge(f) != quick {
					load = 0
				}
				if fast.add(f, load); other.Priority > c.Priority {
					important += load
				}
			}
		}
		switch {
		case fast.patience > 0 && rest.patience > 0:
			c.slowCap, c.keptUntil = s.capSlow(&fast, &rest, important, usable), now+idleAfter
		// A connection that work blocked in the database takes does not come back,
		// so beside such work the room outlasts the quick work.
		case !s.alarm.blocked || now >= c.keptUntil:
			c.slowCap = 0
		}
		s.giveWay(now, c, &fast, &rest, usable)
	}
}

// deservesRoom reports whether f is known to be quick. That includes work that has
// only just come to look stuck, since a pause of the process makes all work look so.
func (s *Scheduler) deservesRoom(f *flow) bool {
	if f.count == 0 || f.tier == slow && f.held == 0 && !s.alarm.on || s.leadsTo(f.site) != nil || !s.uses(Room) {
		return false
	}
	return scale(f.mean, min(s.ratio(f), quickRatio)*f.doubt()) < s.filling && scale(f.expected(), quickRatioKept) < s.filling
}

// current reports whether f still has traffic. Room for work that has gone would
// only hold up code that wants the whole pool.
func (f *flow) current(now, slowSince Time) bool {
	silence := now - f.lastSeen
	steady := f.count >= memory/2 && silence < memory/2*f.gap
	return f.held+f.waiting > 0 || f.count >= holdsToJudge && (f.lastSeen > slowSince || steady) && silence < nominalPatience
}

// capSlow returns how many connections the slow work may hold, or zero for all.
// Of the quick load, important belongs to higher classes.
func (s *Scheduler) capSlow(fast, rest *part, important float64, usable int) int {
	pool, room := float64(usable), withMargin(fast.load)
	// Rare quick work can wait for a slow lease to end, if one soon will.
	if room >= 1 || rest.hold/Time(usable) > fast.patience/memory {
		room = max(1, math.Round(room))
	} else {
		room = 0
	}
	least := 0.0
	switch half := max(0, pool-withMargin(important)) / 2; {
	case s.alarm.on:
		room = max(room+1, math.Ceil(pool/4))
	default:
		wanted := rest.load
		if fast.present <= usable { // workers show what they want only by waiting
			wanted = max(wanted, float64(rest.present)/2)
		}
		// The more that it wants beyond half, the less it keeps.
		least = math.Round(withMargin(min(wanted, half)) * math.Pow(min(1, half/max(wanted, 1e-9)), 3))
	}
	if limit := max(int(max(pool-room, least)), owedOf(usable)); limit < usable {
		return limit
	}
	return 0
}
