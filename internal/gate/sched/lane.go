package sched

import (
	"math/bits"
	"time"
)

// Bands of patience are a factor of four wide, with edges (1.3, 5, 21, 83,
// 333 ms and so on) that fall between the round numbers that people choose.
const (
	bandUnit      = 650 * time.Microsecond
	bandLongest   = 8
	bandCancels   = bandLongest + 1 // no deadline, but the caller may leave
	bandForever   = bandLongest + 2
	bandCount     = bandLongest + 3
	patienceFades = 10 * time.Second
	// Bounds in proportion to the pool get this much more, for a small one.
	slack = 4
)

func bandOf(now Time, t *Ticket) uint8 {
	switch {
	case t.Deadline != Never:
		return uint8(min(bits.Len64(uint64(max(0, t.Deadline-now)/bandUnit))/2, bandLongest))
	case t.Cancellable:
		return bandCancels
	}
	return bandForever
}

// shelf holds the lanes of one class in one group: main lanes, then quick ones.
type shelf struct {
	class *Class
	group *Group
	lanes [2][bandCount]*lane
	moved [2]Time
}

func (g *Group) shelf(c *Class) *shelf {
	if g.shelves[c] == nil {
		if g.shelves == nil {
			g.shelves = map[*Class]*shelf{}
		}
		g.shelves[c] = &shelf{class: c, group: g}
	}
	return g.shelves[c]
}

// lane is a queue of callers who are alike enough to share a fate.
type lane struct {
	overload
	tenants tenants
	shelf   *shelf
	quick   bool
	listed  bool

	express     list // started requests and modest flows, ahead of the rest
	expressWork Time
	work        Time // the expected holds of all its waiters
	waiting     int
	running     int
	modest      int // modest flows' tickets that went express, waiting or running
	meanHold    Time

	pressedUntil Time // a finder may act until then

	// patience is how long callers with no deadline have stayed.
	patience, patienceSeen Time
}

// wantedLane puts a nested caller with the quick, where no learned cap can
// deadlock it.
func (t *Ticket) wantedLane() *lane {
	return t.flow.lane(t.flow.quick || t.Nested)
}

func (f *flow) lane(quick bool) *lane {
	i := 0
	if quick {
		i = 1
	}
	l := f.shelf.lanes[i][f.band]
	if l == nil {
		l = &lane{shelf: f.shelf, quick: quick}
		l.tenants.longest = &l.tenants.nobody
		f.shelf.lanes[i][f.band] = l
	}
	return l
}

func (l *lane) index() int {
	if l.quick {
		return 1
	}
	return 0
}

func (l *lane) list() {
	if !l.listed {
		l.listed = true
		l.shelf.class.lanes = append(l.shelf.class.lanes, l)
	}
}

func (l *lane) add(t *Ticket, express bool) {
	l.list()
	t.lane, t.cost, t.tenant = l, t.flow.settled, nil
	l.waiting++
	l.work += t.cost
	if t.modest {
		l.modest++
	}
	if express {
		l.expressWork += t.cost
		l.express.enqueue(t)
		return
	}
	l.tenants.add(t)
}

func (l *lane) remove(t *Ticket) {
	l.waiting--
	l.work -= t.cost
	if t.modest {
		l.modest--
	}
	t.in.remove(inQueue, t)
	if t.in == &l.express {
		l.expressWork -= t.cost
	} else {
		l.tenants.removed(t)
	}
	t.in = nil
}

// requeue puts a waiter at the back of the lane where it belongs.
func (t *Ticket) requeue() {
	express := t.in == &t.lane.express
	t.lane.remove(t)
	t.wantedLane().add(t, express)
}

// count adds a running ticket to the lane's counts, or takes it out.
func (l *lane) count(t *Ticket, delta int) {
	if t.dormant {
		return
	}
	l.running += delta
	if t.modest {
		l.modest += delta
	}
	if !l.quick {
		l.shelf.class.mainRunning += delta
	}
}

func (l *lane) nextQueue() *list {
	if l.express.len > 0 {
		return &l.express
	}
	return &l.tenants.turns[0].queue
}

// favours reports whether t may go express because its flow asks for little.
// The count guards against estimates that are wrong.
func (l *lane) favours(t *Ticket, limit int) bool {
	return !t.Repeat && (t.flow.modest && l.modest < limit+slack || t.flow.light && l.modest < limit/2)
}

// expectedWait errs on the short side, since a refusal rests on it.
func (l *lane) expectedWait(t *Ticket, limit int) Time {
	work := l.expressWork
	if own := l.tenants.find(t.Tenant); own != nil {
		work += own.work
	}
	return scale(work, 0.9/float64(max(1, limit)))
}

// budget returns how long the caller of t stays, from its arrival.
func (l *lane) budget(t *Ticket) Time {
	if t.Deadline == Never && l.patience > 0 {
		return l.patience
	}
	return t.Deadline - t.Arrived
}

// stale reports whether a newer caller would make better use of a connection.
// The stale one is passed over, not refused, since the guess may be wrong.
func (l *lane) stale(now Time, t *Ticket) bool {
	return t.flow.tight(l.budget(t) - (now - t.Arrived))
}

// before reports whether l is served ahead of other. Arrival order is the rule
// while everybody can finish; under pressure the lanes share the connections.
func (l *lane) before(now Time, other *lane) bool {
	a, b := l.nextQueue().head, other.nextQueue().head
	if started := a.Started || a.Nested; started != (b.Started || b.Nested) {
		return started
	}
	if a.serial < b.serial {
		return !other.overtakes(now, b, l)
	}
	return l.overtakes(now, a, other)
}

func (l *lane) overtakes(now Time, head *Ticket, older *lane) bool {
	pressed := l.shedding || older.shedding || head.Tenant != "" || now-head.Arrived > l.budget(head)/4
	// A lane counts for as many as it has tenants waiting.
	return pressed && (2*l.running+1)*max(1, len(older.tenants.turns)) < (2*older.running+1)*max(1, len(l.tenants.turns))
}
