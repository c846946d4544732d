package sched

import (
	"math/bits"
	"slices"
	"time"
)

// Bands of patience are a factor of four wide, with edges (1.3, 5, 21, 83,
// 333 ms and so on) that fall between the round numbers that people choose.
const (
	bandUnit    = 650 * time.Microsecond
	bandLongest = 8
	bandCancels = bandLongest + 1 // no deadline, but the caller may leave
	bandForever = bandLongest + 2
)

// band holds a class's callers of one patience, whatever lanes they are in.
type band struct {
	list
	trend
}

func bandOf(now Time, t *Ticket) uint8 {
	switch {
	case t.Deadline != Never:
		return uint8(min(bits.Len64(uint64(max(0, t.Deadline-now)/bandUnit))/2, bandLongest))
	case t.Cancellable:
		return bandCancels
	}
	return bandForever
}

type laneKey struct {
	class   *Class
	tier    tier
	band    uint8
	started bool
}

// lane holds the callers who are alike enough to share a fate: if some are
// lost, the others will be.
type lane struct {
	laneKey
	group *Group

	first, last *queue // those with waiters
	waiting     int
	listed      bool
	meanHold    Time
	pace, moved Time // between the turns of its waiters, and the last of them
	standing    bool
	newestFirst bool

	overload
}

// wantedLane puts a nested caller with the quick, where no learned limit can
// deadlock it.
func (t *Ticket) wantedLane() *lane {
	if t.Nested {
		return t.flow.laneFor(laneKey{t.Class, quick, t.band, true})
	}
	return t.flow.laneFor(laneKey{t.Class, t.flow.tier, t.band, t.Started})
}

func (f *flow) laneFor(k laneKey) *lane {
	if g := f.site.group; f.lane == nil || f.lane.laneKey != k {
		if g.lanes[k] == nil {
			if g.lanes == nil {
				g.lanes = map[laneKey]*lane{}
			}
			g.lanes[k] = &lane{laneKey: k, group: g}
		}
		f.lane = g.lanes[k]
	}
	return f.lane
}

func (l *lane) list() {
	if !l.listed {
		l.listed = true
		l.class.lanes = append(l.class.lanes, l)
	}
}

func (c *Class) dropIdleLanes(now Time) {
	c.lanes = slices.DeleteFunc(c.lanes, func(l *lane) bool {
		l.listed = l.waiting > 0 || l.lost > 0 || l.strikes > 0 || now < l.pressedUntil
		return !l.listed
	})
}

type queueKey struct {
	account         *account
	band            uint8
	started, nested bool
}

// queue holds the waiters of one flow and one account in a lane, oldest first.
type queue struct {
	queueKey
	list
	flow       *flow
	lane       *lane
	prev, next *queue
	patience   Time // the least of its callers since it was last empty
}

func (l *lane) add(t *Ticket) {
	f, k := t.flow, queueKey{t.account, t.band, l.started, t.Nested}
	q := f.queue
	if q == nil || q.queueKey != k {
		if q != nil && q.len > 0 {
			if f.queues == nil {
				f.queues = map[queueKey]*queue{}
			}
			f.queues[q.queueKey] = q
		}
		if q = f.queues[k]; q == nil {
			q = &queue{queueKey: k, flow: f}
		}
		delete(f.queues, k)
		f.queue = q
	}
	if q.len == 0 {
		l.join(q)
	} else if l.newestFirst {
		l.sendBack(q)
	}
	if q.push(inQueue, t); q.len == 1 || t.patience() < q.patience {
		q.patience = t.patience()
	}
	l.class.bands[l.band].push(inBand, t)
	t.queue = q
	l.waiting++
	if c := l.class; c.longest == nil || q.len > c.longest.len {
		c.longest = q
	}
}

func (q *queue) drop(t *Ticket) {
	l := q.lane
	q.remove(inQueue, t)
	l.class.bands[l.band].remove(inBand, t)
	t.queue = nil
	l.waiting--
	switch {
	case q.len == 0:
		l.leave(q)
		delete(q.flow.queues, q.queueKey)
	case !l.newestFirst:
		l.sendBack(q)
	case t.Arrived-q.tail.Arrived > l.freshFor(): // it has no fresh caller left
		l.leave(q)
		l.insert(q, nil, l.first)
	}
}

// freshFor returns how long a caller counts as new.
func (l *lane) freshFor() Time { return max(window, l.meanHold) }

func (l *lane) sendBack(q *queue) {
	if l.last != q {
		l.leave(q)
		l.join(q)
	}
}

// join puts q last in the lane.
func (l *lane) join(q *queue) { l.insert(q, l.last, nil) }

func (l *lane) insert(q, prev, next *queue) {
	l.list()
	l.waiting += q.len
	q.lane = l
	l.link(prev, q)
	l.link(q, next)
}

func (l *lane) leave(q *queue) {
	l.waiting -= q.len
	l.link(q.prev, q.next)
	q.prev, q.next = nil, nil
}

func (l *lane) link(a, b *queue) {
	if a == nil {
		l.first = b
	} else {
		a.next = b
	}
	if b == nil {
		l.last = a
	} else {
		b.prev = a
	}
}

// regroup moves the queues of flows that have changed their tier.
func (c *Class) regroup() {
	for _, from := range c.lanes {
		for next := from.first; next != nil; {
			q := next
			next = q.next
			if to := q.head.wantedLane(); to != from {
				from.leave(q)
				to.join(q)
			}
		}
	}
}
