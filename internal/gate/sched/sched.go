// Package sched decides who gets a connection. It is a state machine that is
// handed the time: it does no I/O, starts no goroutine and takes no lock, so
// that any run can be replayed.
//
// A ticket belongs to a flow, which learns how long one kind of work holds a
// connection (flow.go). It passes the user's keys (key.go) and waits in a lane
// with callers that are much like it (lane.go), until no limit binds (bound.go)
// and its class has its turn (class.go). All else is one of the rules, each in
// the file of its name.
package sched

import (
	"math"
	"time"

	"github.com/poolgate/poolgate/internal/gate/knee"
)

const (
	// StallLimit is how long callers with no deadline wait while nothing moves.
	StallLimit = 30 * time.Second
	// TickEvery is how often Tick must be called while anyone waits.
	TickEvery = 5 * time.Millisecond

	// Planning visits every flow, so it is spaced out to cost each the same.
	planTimePerFlow = 20 * time.Microsecond
)

// Rules is a set of the scheduler's rules.
type Rules uint16

// The rules.
const (
	Deadline Rules = 1 << iota
	Share
	Room
	GiveWay
	Proof
	Statements
	Standing
	Shedding
	Pricing
	Knee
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
	// Without switches rules off, so that a test can show what each is for.
	Without Rules
}

// Scheduler is not safe for concurrent use.
type Scheduler struct {
	limit, maxQueue int
	passive         bool
	without         Rules
	classes         []*Class // by falling priority
	latest          *Class   // of the latest ticket
	reserved        int      // the sum of the classes' reserves

	running, waiting int
	beyondReserve    int // running leases that no reserve covers
	parked           int // running leases that are not expected back
	arrivals         uint64
	meanHold         Time
	progressed       Time
	planned          Time

	flows    []*flow // those with recent traffic, quickest first
	keys     [2]map[string]*key
	demand   float64
	filling  Time // the hold of the work that fills the pool
	alarm    alarm
	shedding bool
	pressed  bool // some finder is at work
	finder   knee.Finder
}

func (s *Scheduler) uses(r Rules) bool { return s.without&r == 0 }

// SetPolicy replaces the policy. Leases above a lowered limit run to their end.
func (s *Scheduler) SetPolicy(now Time, p Policy) {
	s.limit, s.maxQueue, s.passive, s.without = p.Limit, p.MaxQueue, p.Passive, p.Without
	s.setClasses(p.Classes)
	s.reviseKeys(now, p.FirstKeys)
	s.plan(now)
	s.dispatch(now)
}

// Arrive grants, refuses or queues t.
func (s *Scheduler) Arrive(now Time, t *Ticket) {
	s.Tick(now)
	s.arrivals++
	s.latest = t.Class
	t.Arrived, t.serial, t.band = now, s.arrivals, bandOf(now, t)
	t.flow = s.flowOf(now, t)
	t.account = t.Class.accountOf(t)
	s.followRequest(t)
	t.flow.waiting++
	t.account.waiting++
	t.Class.waiters.push(inClass, t)
	s.waiting++

	if reason := s.admit(now, t); reason != None {
		s.refuse(now, t, reason)
	}
	if t.State == Waiting && s.waiting > s.maxQueue {
		if victim := s.leastDeserving(t); s.objects(victim, QueueFull) {
			s.Leave(now, victim, QueueFull)
		}
	}
	if t.keyed() {
		s.dispatch(now)
	}
}

// admit takes a new ticket as far as it can go, or says why it must be refused.
func (s *Scheduler) admit(now Time, t *Ticket) Reason {
	if !s.passKeys(t) {
		if t.Why = s.why(t); s.doomed(now, t) {
			return Doomed
		}
		return None
	}
	l := t.wantedLane()
	room := s.bound(l).room()
	l.arrive(now, room)
	if room > 0 && now < t.Deadline {
		s.grant(now, t, l)
		return None
	}
	reason := None
	if s.doomed(now, t) {
		reason = Doomed
	} else if !t.Unsheddable && s.sheds(now, l, t.flow, t.account, t.Repeat) {
		reason = Shed
	}
	if reason != None && s.objects(t, reason) {
		l.lose(now)
		return reason
	}
	t.Why = s.why(t)
	l.add(t)
	if room > 0 {
		s.dispatch(now)
	}
	return None
}

// objects reports whether a reason to refuse t is acted on, and notes it if not.
func (s *Scheduler) objects(t *Ticket, reason Reason) bool {
	if s.passive && t.Would == None {
		t.Would = reason
	}
	return !s.passive
}

// Leave refuses a waiting ticket for a reason of its owner's.
func (s *Scheduler) Leave(now Time, t *Ticket, reason Reason) {
	// A caller that leaves long before others in its queue was merely impatient.
	if q, waited := t.queue, now-t.Arrived; q != nil && (reason == QueueFull && t.band != bandForever ||
		(reason == Expired || reason == MaxWait) && waited >= (now-q.head.Arrived)/2 && waited > t.flow.mean) {
		q.lane.lose(now)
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
	if outcome != Unused && !t.parked {
		s.learn(now, t, hold, outcome)
	}
	s.SetParked(t, false)
	t.State = Done
	t.flow.running.remove(inQueue, t)
	t.account.used[t.lane.tier] += hold - t.cost
	if t.payer != nil {
		t.payer.used[t.lane.tier] += hold
	}
	t.Class.release(now, hold, s.limit)
	s.count(t, -1)
	if s.alarm.spare == t {
		s.alarm.spare = nil
	}
	s.leaveKeys(now, t)
	if s.planDue(now) {
		s.plan(now)
	}
	s.dispatch(now)
}

func (s *Scheduler) learn(now Time, t *Ticket, hold Time, outcome Outcome) {
	f, c := t.flow, t.Class
	if outcome == Cut && hold < f.mean && now < t.Deadline && t.Granted-t.Arrived < hold {
		return // a caller that hung up early says nothing about the work or the queue
	}
	late := outcome == Cut || outcome != Outlived && now > t.Deadline
	if s.pressed {
		lease := knee.Lease{Start: t.Granted, Hold: hold, Usual: f.usual, Patience: t.patience(), Late: late}
		if s.finder.Record(lease); f.tier != quick {
			c.finder.Record(lease)
		}
	}
	if late {
		t.lane.lose(now)
		if f.rising() {
			c.lateUntil = now + pressureLasts
		}
	} else if s.meanHold = Average(s.meanHold, hold); t.lane.tier != quick && f.tier == slow && !f.rising() {
		c.lend()
	}
	t.lane.meanHold = Average(t.lane.meanHold, s.price(t, hold))
	if s.alarm.learn(f); outcome != Cut && f.mean > 0 {
		s.alarm.calibrate(now, t, s.waiting > 0)
	}
	t.endRequest(hold)
	f.record(now, t, hold, outcome)
}

// SetParked marks a running ticket that is not expected back, such as a leak.
// It still takes a connection, but says nothing about its operation.
func (s *Scheduler) SetParked(t *Ticket, parked bool) {
	if t.parked == parked {
		return
	}
	delta := -1
	if parked {
		delta = 1
	}
	t.parked = parked
	s.parked += delta
	t.flow.addHeld(-delta)
}

// Progress says that a holder began or ended a statement at the given time.
func (s *Scheduler) Progress(at Time) { s.progressed = max(s.progressed, at) }

// Tick lets time pass.
func (s *Scheduler) Tick(now Time) {
	if s.planDue(now) {
		s.plan(now)
		s.dispatch(now)
	}
}

func (s *Scheduler) planDue(now Time) bool {
	return now-s.planned >= TickEvery/2+Time(len(s.flows))*planTimePerFlow
}

// plan revises everything that is learned.
func (s *Scheduler) plan(now Time) {
	s.reviseFlows(now)
	s.planned = now
	s.reviseAlarm()
	s.sortIntoTiers(now)
	s.shedding = false
	for _, c := range s.classes {
		for _, l := range c.lanes {
			s.refuseDoomed(now, l)
			s.reviseShedding(now, l)
			s.shedding = s.shedding || l.shedding
		}
		s.reviseStanding(now, c)
		c.dropIdleLanes(now)
		s.refuseStalled(now, c)
	}
	s.keepRoom(now)
	s.reviseFinders(now)
}

func (s *Scheduler) grant(now Time, t *Ticket, l *lane) {
	s.stopWaiting(t)
	if l.tier == onTrial && s.slowBound(t.Class).room() <= 0 {
		s.alarm.spare = t
	}
	t.State, t.Granted, t.lane, s.progressed = Running, now, l, now
	t.flow.running.push(inQueue, t)
	l.served++
	t.charge()
	s.count(t, +1)
	t.Owner.Decided(t)
}

func (s *Scheduler) refuse(now Time, t *Ticket, reason Reason) {
	if t.Why.Limit == NoLimit || t.Arrived < now {
		t.Why = s.why(t)
	}
	s.stopWaiting(t)
	if t.Class.Paused && !s.passive && (reason == Doomed || reason == Stalled || reason == MaxWait || reason == Expired) {
		reason = Paused
	}
	t.State, t.Reason = Refused, reason
	s.leaveKeys(now, t)
	t.Owner.Decided(t)
}

func (s *Scheduler) stopWaiting(t *Ticket) {
	switch {
	case t.behind != nil:
		t.behind.queue.remove(inQueue, t)
		t.behind = nil
	case t.queue != nil:
		t.queue.drop(t)
	}
	t.Class.stopWaiting(t)
	t.flow.waiting--
	t.account.waiting--
	s.waiting--
}

func (s *Scheduler) count(t *Ticket, delta int) {
	c := t.Class
	s.running += delta
	s.beyondReserve += max(0, c.running+delta-c.Reserve) - max(0, c.running-c.Reserve)
	c.running += delta
	t.account.running += delta
	if t.payer != nil {
		t.payer.running += delta
	}
	t.flow.addHeld(delta)
	for g := t.Group; g != nil; g = g.Parent {
		g.running += delta
	}
}

// Running returns the number of leases.
func (s *Scheduler) Running() int { return s.running }

// Waiting returns the number of waiters.
func (s *Scheduler) Waiting() int { return s.waiting }

// Limit returns how many leases the policy and the finder allow.
func (s *Scheduler) Limit() int { return s.finder.Cap(s.limit) }

// Demand returns how many connections the present arrivals would keep busy.
func (s *Scheduler) Demand() float64 { return s.demand }

// Recommended returns a pool size at which the present arrivals rarely wait,
// or the size beyond which the database was found to do no more.
func (s *Scheduler) Recommended() int {
	return s.finder.Cap(max(1, int(math.Ceil(s.demand+2*math.Sqrt(s.demand)))))
}

// RetryAfter estimates how long the present queue takes to clear.
func (s *Scheduler) RetryAfter() Time {
	return s.meanHold + s.meanHold/Time(max(1, s.Limit()))*Time(s.waiting)
}

// Running means look back over about this many samples. Fewer make them jump,
// and more make them slow to follow a change.
const memory = 16

// Average returns a running mean after one more sample. A zero mean has had none.
func Average(mean, sample Time) Time {
	if mean == 0 {
		return sample
	}
	return mean + (sample-mean)/memory
}

func scale(d Time, by float64) Time { return Time(float64(d) * by) }
