// Package sched decides who gets a connection. It is a state machine that is
// handed the time: it does no I/O, starts no goroutine and takes no lock, so
// that any run can be replayed.
//
// A ticket belongs to a flow, which learns how long one piece of code holds a
// connection (flow.go). It passes its keys (key.go) and waits in a lane with
// callers of its class that are about as patient and as quick (lane.go). A lane
// in lasting overload sheds (shed.go). Slow work is capped to keep room for
// quick work (room.go), and a finder looks for the concurrency beyond which the
// database does no more work (finder.go).
package sched

import (
	"math"
	"slices"
	"time"
)

const (
	// StallLimit is how long callers with no deadline wait while nothing moves.
	StallLimit = 30 * time.Second
	// TickEvery is how often Tick must be called while anyone waits.
	TickEvery = 5 * time.Millisecond

	stallSweepEvery = 250 * time.Millisecond
	// Planning visits every flow, so it is spaced out to cost each the same.
	// A pool that is mostly free needs it less.
	planTimePerFlow, calmPlanTimePerFlow = 20 * time.Microsecond, 500 * time.Microsecond
)

// Policy is what the user decides.
type Policy struct {
	Limit    int
	MaxQueue int
	// Passive serves in arrival order up to Limit and refuses nobody.
	Passive bool
	// Classes has an entry for each class in use. A class that is left out
	// keeps its limits until its last ticket ends.
	Classes map[*Class]ClassPolicy
	// FirstKeys has the limits of the keys in the first position, for the
	// tickets that already wait for one.
	FirstKeys map[string]int
}

// Scheduler is not safe for concurrent use.
type Scheduler struct {
	progressed      Time
	limit, maxQueue int
	passive         bool
	classes         []*Class // by falling priority
	reserved        int      // the sum of the classes' reserves

	running, waiting int
	beyondReserve    int // running leases that no reserve covers
	arrivals         uint64
	dormant          int
	shedding         bool

	flows  []*flow // those with recent traffic
	keys   [2]map[string]*key
	finder finder

	meanHold  Time
	demand    float64
	released  Time // when a lease last ended
	planned   Time
	nextSweep Time
	epoch     int
}

// SetPolicy replaces the policy. Leases above a lowered limit run to their end.
func (s *Scheduler) SetPolicy(now Time, p Policy) {
	s.limit, s.maxQueue, s.passive = p.Limit, p.MaxQueue, p.Passive
	s.classes = slices.DeleteFunc(s.classes, func(c *Class) bool {
		_, kept := p.Classes[c]
		if !kept {
			c.Reserve, c.Paused = 0, false
		}
		return !kept && c.running+c.waiters.len == 0
	})
	for c, policy := range p.Classes {
		c.ClassPolicy = policy
		if !slices.Contains(s.classes, c) {
			s.classes = append(s.classes, c)
		}
	}
	slices.SortFunc(s.classes, compareClasses)
	s.reserved, s.beyondReserve = 0, 0
	for _, c := range s.classes {
		s.reserved += c.Reserve
		s.beyondReserve += max(0, c.running-c.Reserve)
	}
	s.reviseFirstKeys(now, p.FirstKeys)
	s.plan(now)
	s.dispatch(now)
}

// Arrive grants, refuses or queues t.
func (s *Scheduler) Arrive(now Time, t *Ticket) {
	s.Tick(now)
	s.arrivals++
	t.Arrived, t.serial = now, s.arrivals
	t.flow = s.flowOf(now, t)
	if !t.Unsheddable {
		t.Op.first = t.flow
	}
	t.flow.arrivals++
	t.flow.tenanted = t.Tenant != ""
	t.flow.waiting++
	t.Class.wait(t)
	s.waiting++

	if reason := s.admit(now, t); reason != None {
		s.refuse(now, t, reason)
	}
	if t.State == Waiting && s.waiting > s.maxQueue {
		if victim := s.leastDeserving(t); s.objects(victim, QueueFull) {
			s.Leave(now, victim, QueueFull)
		}
	}
	if t.Keys != [2]Key{} {
		s.dispatch(now)
	}
}

// admit takes a new ticket as far as it can go, or says why it must be refused.
func (s *Scheduler) admit(now Time, t *Ticket) Reason {
	if k := s.passKeys(now, t); k != nil {
		if t.flow.cannotFinish(now, t, k.expectedWait(t)) && s.objects(t, Doomed) {
			return Doomed
		}
		return None
	}
	l := t.wantedLane()
	room := s.room(l)
	l.arrive(now, room)
	if room > 0 {
		if t.flow.hopeless(now, t) && s.objects(t, Doomed) {
			l.lose(now, t)
			return Doomed
		}
		s.grant(now, t, l)
		return None
	}

	express := t.Started || t.Nested
	wait := l.expectedWait(t, s.limit)
	// Work that asks for little does not pay for a queue that others made.
	if !express && l.favours(t, s.capacity(l)) && (l.shedding || wait > l.budget(t)/2) {
		express, t.modest = true, true
	}
	if express && !s.passive {
		wait = 0
	}
	if t.flow.cannotFinish(now, t, wait) && s.objects(t, Doomed) {
		l.lose(now, t)
		return Doomed
	}
	if !express && l.sheds(t, s.capacity(l)) {
		l.lose(now, t)
		return Shed
	}
	l.add(t, express)
	return None
}

// objects reports whether a reason to refuse t is acted on, and notes it if not.
func (s *Scheduler) objects(t *Ticket, reason Reason) bool {
	if s.passive && t.Would == None {
		t.Would = reason
	}
	return !s.passive
}

// leastDeserving picks who leaves a queue that the arrival of t has overfilled,
// so that a flood cannot lock out a higher class or another tenant.
func (s *Scheduler) leastDeserving(t *Ticket) *Ticket {
	if s.passive {
		return t
	}
	for _, c := range slices.Backward(s.classes) {
		// Its last waiter stays, or the class would never get its turn.
		if c.waiters.len > 1 && (c.Priority < t.Class.Priority || c != t.Class && c.waiters.len > 2*t.Class.waiters.len+1 && c.Priority == t.Class.Priority) {
			return c.waiters.tail
		}
	}
	if t.tenant != nil && t.lane.tenants.longest.queue.len > t.tenant.queue.len+1 {
		return t.lane.tenants.longest.queue.tail
	}
	return t
}

// Leave refuses a waiting ticket for a reason of its owner's.
func (s *Scheduler) Leave(now Time, t *Ticket, reason Reason) {
	if l := t.lane; l != nil && (reason == Expired || reason == MaxWait) {
		l.giveUp(now, t)
	}
	s.refuse(now, t, reason)
	s.dispatch(now)
}

// Restart discounts the time that a running ticket has spent on a dial.
func (s *Scheduler) Restart(now Time, t *Ticket) {
	t.Granted = now
	t.flow.running.remove(inQueue, t)
	t.flow.running.push(inQueue, t)
}

// Release ends a running ticket and hands its connection on.
func (s *Scheduler) Release(now Time, t *Ticket, outcome Outcome) {
	hold := now - t.Granted
	if outcome != Unused {
		s.learn(now, t, hold, outcome)
	}
	s.SetDormant(t, false)
	t.State = Done
	t.flow.running.remove(inQueue, t)
	t.lane.count(t, -1)
	t.tenant.settle(t, hold)
	t.Class.release(now, hold, s.limit)
	s.count(t, -1)
	s.released = now
	s.leaveKeys(now, t)
	if s.planDue(now) {
		s.plan(now)
	}
	s.dispatch(now)
}

func (s *Scheduler) learn(now Time, t *Ticket, hold Time, outcome Outcome) {
	f := t.flow
	if outcome == Cut && hold < f.median && now < t.Deadline && t.Granted-t.Arrived < hold {
		return // a caller that hung up early says nothing about the work or the queue
	}
	defer f.record(now, t, hold, outcome)
	if t.dormant {
		return
	}
	late := outcome == Cut || outcome != Outlived && now > t.Deadline
	if s.finder.wants(t) {
		s.finder.record(hold, f.weight(s.epoch), late)
	}
	if c := t.Class; c.finder.wants(t) && !t.lane.quick {
		c.finder.record(hold, f.weight(s.epoch), late)
	}
	if late {
		t.lane.cut(now, t)
	}
	s.meanHold = average(s.meanHold, hold, 16)
	t.lane.meanHold = average(t.lane.meanHold, hold, 16)
}

// SetDormant marks a running ticket whose holder has left it unused, such as a
// leak. It still takes a connection, but says nothing about its operation.
func (s *Scheduler) SetDormant(t *Ticket, dormant bool) {
	if t.dormant == dormant {
		return
	}
	t.lane.count(t, -1)
	t.dormant = dormant
	t.lane.count(t, +1)
	if dormant {
		s.dormant++
	} else {
		s.dormant--
	}
}

// Tick lets time pass.
func (s *Scheduler) Tick(now Time) {
	if s.planDue(now) {
		s.plan(now)
		s.dispatch(now)
	}
}

func (s *Scheduler) planDue(now Time) bool {
	perFlow := planTimePerFlow
	if s.waiting == 0 && 2*s.running < s.limit && !s.shedding {
		perFlow = calmPlanTimePerFlow
	}
	return now-s.planned >= TickEvery/2+Time(len(s.flows))*perFlow
}

// plan revises everything that is learned.
func (s *Scheduler) plan(now Time) {
	s.reviseFlows(now)
	s.planned = now
	s.shedding = false
	for _, c := range s.classes {
		for _, l := range c.lanes {
			s.reviseLane(now, l)
			s.shedding = s.shedding || l.shedding
		}
		c.dropIdleLanes(now)
	}
	s.keepRoom(now)
	s.reviseFinders(now)
	if s.waiting > 0 && now >= s.nextSweep {
		s.nextSweep = now + stallSweepEvery
		s.refuseStalled(now)
	}
}

// Progress says that a holder began or ended a statement at the given time.
func (s *Scheduler) Progress(at Time) { s.progressed = max(s.progressed, at) }

func (s *Scheduler) refuseStalled(now Time) {
	var stalled []*Ticket
	for _, c := range s.classes {
		for t := c.waiters.head; t != nil && now-t.Arrived >= StallLimit; t = t.links[inClass].next {
			limited := t.Deadline != Never || now-t.Arrived-stallSweepEvery <= c.MaxWait
			if !limited && now-max(t.queueMoved(), s.progressed) >= StallLimit && s.objects(t, Stalled) {
				stalled = append(stalled, t)
			}
		}
	}
	// Newest first, so that a key passed on does not look like movement.
	for _, t := range slices.Backward(stalled) {
		s.refuse(now, t, Stalled)
	}
}

func (t *Ticket) queueMoved() Time {
	if t.parked != nil {
		return t.parked.moved
	}
	if t.lane.quick {
		return max(t.lane.shelf.moved[0], t.lane.shelf.moved[1])
	}
	return t.lane.shelf.moved[0]
}

func (s *Scheduler) grant(now Time, t *Ticket, l *lane) {
	s.stopWaiting(t)
	t.State, t.Granted, t.lane = Running, now, l
	t.flow.running.push(inQueue, t)
	l.count(t, +1)
	l.shelf.moved[l.index()] = now
	t.tenant.charge(t)
	s.count(t, +1)
	s.finder.peak = max(s.finder.peak, s.running)
	t.Class.finder.peak = max(t.Class.finder.peak, t.Class.mainRunning)
	t.Owner.Decided(t)
}

func (s *Scheduler) refuse(now Time, t *Ticket, reason Reason) {
	s.stopWaiting(t)
	if t.Class.Paused && !s.passive && (reason == Doomed || reason == Stalled || reason == MaxWait || reason == Expired) {
		reason = Paused
	}
	t.State, t.Reason, t.lane, t.tenant = Refused, reason, nil, nil
	s.leaveKeys(now, t)
	t.Owner.Decided(t)
}

func (s *Scheduler) stopWaiting(t *Ticket) {
	switch {
	case t.parked != nil:
		t.parked.queue.remove(inQueue, t)
		t.parked, t.in = nil, nil
	case t.in != nil:
		t.lane.remove(t)
	}
	t.Class.stopWaiting(t)
	t.flow.waiting--
	s.waiting--
}

func (s *Scheduler) count(t *Ticket, delta int) {
	c := t.Class
	s.running += delta
	s.beyondReserve += max(0, c.running+delta-c.Reserve) - max(0, c.running-c.Reserve)
	c.running += delta
	for g := t.Group; g != nil; g = g.Parent {
		g.running += delta
	}
}

// Running returns the number of leases.
func (s *Scheduler) Running() int { return s.running }

// Waiting returns the number of waiters.
func (s *Scheduler) Waiting() int { return s.waiting }

// Limit returns how many leases the policy and the finder allow.
func (s *Scheduler) Limit() int { return s.finder.cap(s.limit) }

// Demand returns how many connections the present arrivals would keep busy.
func (s *Scheduler) Demand() float64 { return s.demand }

// Recommended returns a pool size at which the present arrivals rarely wait,
// or the size beyond which the database was found to do no more.
func (s *Scheduler) Recommended() int {
	return s.finder.cap(max(1, int(math.Ceil(s.demand+2*math.Sqrt(s.demand)))))
}

// RetryAfter estimates how long the present queue takes to clear.
func (s *Scheduler) RetryAfter() Time {
	return s.meanHold + s.meanHold/Time(max(1, s.Limit()))*Time(s.waiting)
}

// average moves a running mean one nth of the way to a sample.
func average(mean, sample, n Time) Time {
	if mean == 0 {
		return sample
	}
	return mean + (sample-mean)/n
}

func scale(d Time, by float64) Time { return Time(float64(d) * by) }
