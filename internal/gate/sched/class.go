package sched

import (
	"cmp"
	"slices"
	"time"
)

const (
	// A waiting class is owed one connection in this many.
	guaranteedShare = 20
	// It is owed nothing until it has been passed over this often or this
	// long, so that a short queue is served strictly by priority.
	passesBeforeTurn = 8
	waitBeforeTurn   = StallLimit / 3
	// Regrouping visits every waiter, so it is spaced out to cost each the same.
	regroupTimePerWaiter = 10 * time.Microsecond
)

// ClassPolicy holds the limits of a class. A zero Cap means no cap.
type ClassPolicy struct {
	Priority, Reserve, Cap int
	Paused                 bool
	// MaxWait is the owner's to enforce. No stall ends a wait before it.
	MaxWait Time
}

// Class is a class's state. Name must be set, and unique.
type Class struct {
	Name string
	ClassPolicy

	running int
	waiters list
	lanes   []*lane // those with waiters, or a verdict on overload to keep

	passed   int  // how often it was passed over since it began to wait
	nextTurn Time // when it has paid for its last turn

	mainRunning int
	room        int  // connections that its main lanes leave to quicker work
	mainCap     int  // the most leases in its main lanes, if room is kept
	mainLosing  Time // until when its main lanes count as overloaded
	misplaced   bool // some waiters are in the lane that their flow has left
	regrouped   Time
	quickBelow  Time
	finder      finder
	flows       []*flow // scratch space for planning
}

// Shedding reports whether a lane of the class is in lasting overload.
func (c *Class) Shedding() bool {
	return slices.ContainsFunc(c.lanes, func(l *lane) bool { return l.shedding })
}

func compareClasses(a, b *Class) int {
	return cmp.Or(cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.Name, b.Name))
}

func (c *Class) wait(t *Ticket) { c.waiters.push(inClass, t) }

func (c *Class) stopWaiting(t *Ticket) {
	c.waiters.remove(inClass, t)
	if c.waiters.len == 0 {
		c.passed = 0
	}
}

// release spaces a class's turns in a pool too small to give it a whole
// connection, so that it holds its share of the time however slow it is.
func (c *Class) release(now, hold Time, limit int) {
	// The wait for the next free connection comes on top, hence the fifth off.
	pause := scale(hold, 0.8*guaranteedShare/float64(max(1, limit))-1)
	c.nextTurn = now + min(pause, StallLimit-waitBeforeTurn)
}

func (c *Class) owed(now Time, limit int) bool {
	if c.passed < passesBeforeTurn && now-c.waiters.head.Arrived < waitBeforeTurn {
		return false
	}
	return c.running*guaranteedShare < limit && now >= c.nextTurn
}

// regroup moves waiters to the lanes of their flows. Requeueing them all, oldest
// first, keeps every lane in arrival order.
func (c *Class) regroup(now Time) {
	if !c.misplaced || now-c.regrouped < Time(c.waiters.len)*regroupTimePerWaiter {
		return
	}
	c.misplaced, c.regrouped = false, now
	for t := c.waiters.head; t != nil; t = t.links[inClass].next {
		if t.lane != nil {
			t.requeue()
		}
	}
}

func (c *Class) dropIdleLanes(now Time) {
	c.lanes = slices.DeleteFunc(c.lanes, func(l *lane) bool {
		l.listed = l.waiting > 0 || l.shedding || l.lost > 0 || l.badWindows > 0 || now < l.pressedUntil
		return !l.listed
	})
}

// Group is a pool or handle that may have a cap of its own.
type Group struct {
	Parent *Group

	limit, running int
	shelves        map[*Class]*shelf
}

// SetGroupLimit caps a group's leases. Zero lifts the cap.
func (s *Scheduler) SetGroupLimit(now Time, g *Group, limit int) {
	g.limit = limit
	s.plan(now)
	s.dispatch(now)
}

// ceiling returns the least limit of g and its parents, and of most.
func (g *Group) ceiling(most int) int {
	for ; g != nil; g = g.Parent {
		if g.limit > 0 {
			most = min(most, g.limit)
		}
	}
	return most
}
