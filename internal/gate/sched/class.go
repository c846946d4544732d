package sched

import (
	"cmp"
	"slices"

	"github.com/poolgate/poolgate/internal/gate/knee"
)

const (
	// A waiting class is owed one connection in this many.
	guaranteedShare = 20
	// It is owed nothing until it has been passed over this often or this
	// long, so that a short queue is served strictly by priority.
	passesBeforeTurn = 8
	waitBeforeTurn   = StallLimit / 3
)

// ClassPolicy holds the limits of a class. A zero Cap means no cap.
type ClassPolicy struct {
	Priority, Reserve, Cap int
	Paused                 bool
}

// Class is a class's state. Name must be set, and unique.
type Class struct {
	Name string
	ClassPolicy

	running int
	waiters list
	bands   [bandForever + 1]band
	lanes   []*lane // those with waiters, or a verdict on overload to keep
	longest *queue  // about the longest queue

	passed   int  // how often it was passed over since it began to wait
	nextTurn Time // when it has paid for its last turn
	turns    int  // picks while its oldest waiter was very old

	shares
	room
	leeway
	lostUntil Time        // until when it counts as losing callers
	finder    knee.Finder // for its slow work
	lateUntil Time        // until when that counts as ending late
}

// Shedding reports whether a lane of the class is in lasting overload.
func (c *Class) Shedding() bool {
	return slices.ContainsFunc(c.lanes, func(l *lane) bool { return l.shedding })
}

func (s *Scheduler) setClasses(policies map[*Class]ClassPolicy) {
	s.classes = slices.DeleteFunc(s.classes, func(c *Class) bool {
		_, kept := policies[c]
		if !kept {
			c.Reserve, c.Paused = 0, false
		}
		return !kept && c.running+c.waiters.len == 0
	})
	for c, policy := range policies {
		c.ClassPolicy = policy
		if !slices.Contains(s.classes, c) {
			s.classes = append(s.classes, c)
		}
	}
	slices.SortFunc(s.classes, func(a, b *Class) int {
		return cmp.Or(cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.Name, b.Name))
	})
	s.reserved, s.beyondReserve = 0, 0
	for _, c := range s.classes {
		s.reserved += c.Reserve
		s.beyondReserve += max(0, c.running-c.Reserve)
	}
}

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

// leastDeserving picks who leaves a queue that the arrival of t has overfilled,
// so that a flood cannot lock out a higher class or other work.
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
	if t.queue == nil {
		return t
	}
	q := t.Class.longest
	switch t.Class.bands[q.band].high = 0; { // it would have grown
	case q.lane.newestFirst:
		return q.head
	case q.len > t.queue.len+1:
		return q.tail
	}
	return t
}

// Group is a pool or handle that may have a cap of its own.
type Group struct {
	Parent *Group

	limit, running int
	lanes          map[laneKey]*lane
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
