package gate

import (
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

const (
	// A request is let in if it should finish with this share of its time to spare.
	spareShare = 5
	// It is never refused for a wait of less than this share of its time: the queue is then not what makes it late.
	leastWaitShare = 10

	// A backlog's pace is the mean of this many surveys. It starts from the whole pool, with
	// the weight of the second number, so that a burst is judged by the most that it can get.
	paceMemory, paceGuess = 64, 2

	// Late requests raise the estimate of the wait up to this many times. More would leave connections idle.
	mostCaution = 4
	// Caution falls by this much a second. It stands still when one request in a hundred is late, at the second number.
	cautionFades, cautionPerLate = 0.125, 12.5

	// While a queue stands and its clients' patience is unknown, this much of it is kept. Less leaves connections
	// to the calls that are aside, and more is a wait that people notice.
	standingKept = 200 * time.Millisecond
	// A backlog is a surge once it takes this much longer to clear than it did at the second age. Until then
	// it may be a burst or workers, and none of it is excess.
	surgeGrowth, burstLasts = 500 * time.Millisecond, 100 * time.Millisecond

	// Calls that were set aside this long ago get one part in this many of the pool.
	asideLongest, asideShare = 10 * time.Second, 20
)

// backlog is the adopted calls of one route that wait for a connection.
//
// A request that can no longer be on time must still run, as it may have a write to
// finish. But during an overload its call is set aside for those that can be.
//
// The scheduler serves a standing queue newest first, which strands requests between
// their calls. So there the excess is set aside too, each request at its first wait.
type backlog struct {
	// These are as of the last survey.
	owed         sched.Time // the connection time that the requests in the queue still need
	owedAside    sched.Time // the same of those that are aside
	onTime, held int
	late, aside  []*Lease // oldest first
	recovered    []*Lease // set aside, but no longer taken to be late
	bound        sched.Bound

	seen         sched.Time
	pressedUntil sched.Time // the door has lately refused its requests
	standsUntil  sched.Time // its queue has lately grown
	began, burst sched.Time // when it was last empty, and how long it took to clear at burstLasts
	surge        bool
	mostAside    int
	pace         float64 // the connections that it holds while it has waiters
	samples      int
	caution      float64
	credit       sched.Time // towards a turn for the calls that are aside
}

func (b *backlog) clear() {
	b.owed, b.owedAside, b.onTime, b.held = 0, 0, 0, 0
}

// need returns the connection time that the request of a waiter has yet to use.
func (l *Lease) need() sched.Time {
	s := l.stay()
	return max(s.route.cost-s.used, l.ticket.UsualHold())
}

func (b *backlog) addWaiter(now sched.Time, l *Lease) {
	b.seen = now
	if l.class.Paused && !l.aside { // it waits for an operator, not for the pool
		return
	}
	v, s, need, left := l.visit.at(l.gate), l.stay(), l.need(), l.visit.Client.Err() != nil
	// A client that leaves at its deadline says nothing about those with another.
	if now-s.began < (v.due-s.began)/10*9 {
		s.route.watch(now, s, left)
	}
	due := s.route.due(now, v)
	b.findExcess(now, l, due == v.due)
	late := left || now+need > due
	if late && !s.late && !l.aside && now < b.pressedUntil {
		b.caution = min(mostCaution, b.caution+cautionPerLate*need.Seconds()/max(b.pace, 1))
	}
	s.late, late = s.late || late, late || s.excess
	switch {
	case l.aside && late:
		b.aside, b.owedAside = append(b.aside, l), b.owedAside+need
		return
	case l.aside:
		b.recovered = append(b.recovered, l)
	case !late:
		b.onTime++
	case l.mayYield():
		b.late = append(b.late, l)
	}
	b.owed, b.bound = b.owed+need, l.ticket.Why.Bound
}

// findExcess decides whether a standing queue is better off without l. A request with a
// deadline is excess only while it has ample time to wait for all the others.
func (b *backlog) findExcess(now sched.Time, l *Lease, patienceUnknown bool) {
	if b.surge && l.ticket.Standing() {
		b.standsUntil = now + overloadLasts
	}
	s := l.stay()
	age, ample := now-s.began, (l.visit.at(l.gate).due-s.began)/3
	switch {
	case age > ample:
		s.excess = false
	case s.excess || now >= b.standsUntil || !patienceUnknown || b.clears(b.owed+b.owedAside) > ample:
	case !s.waited:
		s.excess = b.clears(b.owed) > standingKept
	default: // it may have been stranded as the queue began to stand
		s.excess = now-l.ticket.Arrived > 2*standingKept && 2*s.used < s.route.cost
	}
	s.waited = true
}

// mayYield reports whether a longer wait can cost l nothing but time.
func (l *Lease) mayYield() bool {
	return l.deadline == sched.Never && l.done == nil && l.class.MaxWait == 0 &&
		!l.ticket.Nested && !l.tags.Request.Committed.Load() && !l.stay().served
}

// revise ends a survey. moved says that some lease has ended since the last: a stall is no measure of the pace.
func (b *backlog) revise(now, elapsed sched.Time, moved bool, limit int) {
	b.caution = max(1, b.caution-cautionFades*elapsed.Seconds())
	if b.owed == 0 || b.samples == 0 {
		b.pace, b.samples = float64(limit), paceGuess
	}
	if moved && b.owed > 0 {
		b.samples = min(b.samples+1, paceMemory)
		b.pace += (float64(b.held) - b.pace) / float64(b.samples)
	}
	switch total := b.clears(b.owed + b.owedAside); {
	case total == 0:
		b.began, b.burst, b.surge = now, 0, false
	case now-b.began <= burstLasts:
		b.burst = total
	case total > b.burst+surgeGrowth:
		b.surge = true
	}
}

// clears returns how long it takes to get this much connection time.
func (b *backlog) clears(owed sched.Time) sched.Time {
	const leastPace = 0.01
	return sched.Time(float64(owed) / max(b.pace, float64(b.held), leastPace))
}

// admits reports whether a request that takes span when it need not wait should finish in the time left.
func (b *backlog) admits(left, span sched.Time, repeat bool) bool {
	allowed := sched.Time(float64(left-left/spareShare-span) / b.caution)
	if repeat {
		allowed /= 2
	}
	return b.clears(b.owed) <= max(allowed, left/leastWaitShare)
}

// reorder sets late calls aside, and puts them back when that costs no other. turn is the
// connection time that those which are aside may have even if it does.
func (b *backlog) reorder(g *Gate, now, turn sched.Time) {
	if now >= b.standsUntil {
		b.mostAside = 0
	} else if len(b.aside) > b.mostAside {
		b.mostAside, b.standsUntil = len(b.aside), now+overloadLasts
	}
	pressed := now < max(b.pressedUntil, b.standsUntil)
	mayWait := g.policy.Load().Enforce && g.life == open
	for _, l := range b.late {
		if pressed && mayWait && l.ticket.State == sched.Waiting && g.sched.SetAside(&l.ticket) {
			l.aside, b.owed = true, b.owed-l.need()
		}
	}
	for _, l := range b.recovered {
		l.resumeLocked(now)
	}
	if len(b.aside) > 0 && (!pressed || now-b.aside[0].ticket.Arrived > asideLongest) {
		b.credit += turn
	}
	for _, l := range b.aside {
		if mayWait && (b.onTime > 0 || !l.ticket.Unopposed()) {
			if b.credit < l.need() {
				break
			}
			b.credit -= l.need()
		}
		l.stay().served = true
		l.resumeLocked(now)
	}
	b.late, b.aside, b.recovered = nil, nil, nil
}

func (l *Lease) resumeLocked(now sched.Time) {
	if l.aside = false; l.ticket.State == sched.Waiting {
		l.gate.sched.Resume(now, &l.ticket)
	}
}
