package sched

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
	"time"
)

const (
	// Work is quick when the work that fills the pool holds a connection this
	// many times longer. It stays quick down to the second ratio, unless its
	// leases are overdue: then it may be about to turn out as slow.
	quickRatio, quickRatioKept, quickRatioOverdue = 3.5, 1.5, 10
	// Spare connections kept for a load, in units of its square root, which is
	// how far the number in use strays from it.
	marginRoots = 1.4
	// The longest that a busy machine is expected to pause the process.
	hiccup = 120 * time.Millisecond
	// Even a rare quick call gets a connection kept if it would otherwise wait
	// longer than this.
	tolerableWait = 5 * time.Millisecond
)

// spread sums weights by the size of a value, in half-doublings.
type spread struct {
	weight, sum [96]float64
	total       float64
}

func spreadIndex(v uint64) int {
	shift := max(bits.Len64(v)-2, 0)
	return min(2*shift+int(v>>shift), 95)
}

func (sp *spread) add(v uint64, weight float64) {
	i := spreadIndex(v)
	sp.weight[i] += weight
	sp.sum[i] += weight * float64(v)
	sp.total += weight
}

// reach returns the index at which the weights from the smallest value up
// pass the given sum.
func (sp *spread) reach(sum float64) int {
	for i, w := range &sp.weight {
		if sum -= w; sum < 0 {
			return i
		}
	}
	return len(sp.weight)
}

// part sums up the flows on one side of a class's split.
type part struct {
	load     float64
	present  int  // running or waiting
	backlog  Time // the expected holds of its waiters
	hold     Time // the longest
	patience Time // the least
	overdue  bool
	rising   bool
	tenanted bool
}

func (p *part) add(f *flow) {
	if p.patience == 0 || f.patience < p.patience {
		p.patience = max(1, f.patience)
	}
	p.load += f.load
	p.present += f.running.len + f.waiting
	p.backlog += Time(f.waiting) * f.hold()
	p.hold = max(p.hold, f.hold())
	p.overdue = p.overdue || f.overdue() && f.running.len > 1
	p.rising = p.rising || f.running.len > 1 && f.hold() > 3*f.usual
	p.tenanted = p.tenanted || f.tenanted
}

func (p *part) empty() bool { return p.patience == 0 }

// keepRoom caps each class's slow work. A lease cannot be taken back, so
// ordering the queue is not enough: slow work would take every connection that
// is idle for a moment.
func (s *Scheduler) keepRoom(now Time) {
	usable := 0
	for _, f := range s.flows {
		f.class.flows = append(f.class.flows, f)
		usable = max(usable, f.group.ceiling(s.Limit()))
	}
	usable = max(1, usable-s.dormant)
	for i, c := range s.classes {
		if len(c.flows) == 0 || len(s.flows) == 1 || s.passive {
			c.room, c.quickBelow = 0, 0
			for _, f := range c.flows {
				f.setQuick(false)
				f.light, f.modest = false, false
			}
			continue
		}
		s.split(now, c, s.classes[:i], usable)
		markModest(c.flows, true, usable)
		markModest(c.flows, false, c.mainLimit(usable))
	}
	for _, c := range s.classes {
		c.regroup(now)
	}
	for _, f := range s.flows {
		f.class.flows = f.class.flows[:0]
	}
}

// mainLimit returns how many of the given connections the main lanes may hold.
func (c *Class) mainLimit(limit int) int {
	if c.room > 0 {
		return min(limit, c.finder.cap(c.mainCap))
	}
	return limit
}

// markModest finds, among the quick flows or the others, those that ask for
// least, up to half of the connections, and for much less than the heaviest.
func markModest(flows []*flow, quick bool, conns int) {
	const unit = 1e6
	var loads spread
	heaviest := 0.0
	for _, f := range flows {
		if f.quick == quick {
			loads.add(uint64(f.demand()*unit), f.demand())
			heaviest = max(heaviest, f.demand())
		}
	}
	edge := loads.reach(float64(conns) / 2)
	for _, f := range flows {
		if f.quick == quick {
			f.light = f.demand() < heaviest/2
			f.modest = f.light && spreadIndex(uint64(f.demand()*unit)) < edge
		}
	}
}

// demand also sees workers, whose rate is only what they are given.
func (f *flow) demand() float64 { return max(f.load, float64(f.running.len+f.waiting)/2) }

// fillingHold returns the hold of the work that fills the pool: a quarter of
// the load is at least this slow, or an eighth once the class is split.
func fillingHold(flows []*flow, split bool) Time {
	quicker := 0.75
	if split {
		quicker = 0.875
	}
	var holds spread
	for _, f := range flows {
		holds.add(uint64(f.hold()), f.load)
	}
	i := holds.reach(quicker * holds.total)
	if i == len(holds.weight) {
		return 0
	}
	return Time(holds.sum[i] / holds.weight[i])
}

func (s *Scheduler) split(now Time, c *Class, above []*Class, usable int) {
	filling := fillingHold(c.flows, c.quickBelow > 0)
	slowest := slices.MaxFunc(c.flows, func(a, b *flow) int { return cmp.Compare(a.load*a.hold().Seconds(), b.load*b.hold().Seconds()) })
	var quick, slow part
	isQuick := func(f *flow) bool {
		ratio := quickRatio
		if f.overdue() {
			ratio = quickRatioOverdue
		} else if f.quick {
			ratio = quickRatioKept
		}
		return scale(f.hold(), ratio) < filling && !f.twins(slowest)
	}
	// What more important work holds is gone, and its quick part needs room too.
	for _, other := range above {
		taken := 0.0
		for _, f := range other.flows {
			switch {
			case other.Priority == c.Priority:
			case isQuick(f):
				quick.add(f)
			default:
				taken += f.load
			}
		}
		usable -= int(min(taken, float64(other.mainRunning)))
	}
	important := quick.load
	for _, f := range c.flows {
		switch f.setQuick(f.staysQuick(now, isQuick(f))); {
		case !f.quick:
			slow.add(f)
		// Room that is lent to brief work is back soon enough.
		case filling > tolerableWait || !f.away(now):
			quick.add(f)
		}
	}
	c.room, c.quickBelow = 0, scale(filling, 1/quickRatio)
	if quick.empty() || slow.empty() {
		c.quickBelow = 0
		return
	}
	usable = max(1, usable)
	c.mainCap = c.capSlow(now, &quick, &slow, important, usable)
	if c.mainCap < usable {
		c.room = usable - c.mainCap
	}
}

// twins reports whether f and a slower flow are the same work, parted only because
// a process short of CPU asked late and so with less time left.
func (f *flow) twins(other *flow) bool {
	return f.op == other.op && f.path == other.path && f.class == other.class &&
		(other.band < f.band || f.band < other.band && f.inherited && other.usual < 2*f.usual)
}

// staysQuick keeps a hiccup of the whole process, which stretches every lease,
// from putting quick work in a queue with the flood.
func (f *flow) staysQuick(now Time, looksQuick bool) bool {
	if looksQuick {
		f.lookedQuick = now
	}
	return looksQuick || f.quick && f.hold() < hiccup && now-f.lookedQuick < 3*hiccup
}

// away reports whether f comes in bursts and is between two: it has been silent
// for too long for that to be chance.
func (f *flow) away(now Time) bool {
	return f.running.len+f.waiting == 0 && f.rate*(now-f.lastSeen).Seconds() > 10
}

func withMargin(load float64) float64 { return load + marginRoots*math.Sqrt(load) }

// capSlow returns how many connections the slow part of a class may hold. Of
// the quick load, important belongs to higher classes.
func (c *Class) capSlow(now Time, quick, slow *part, important float64, usable int) int {
	pool := float64(usable)
	room := withMargin(quick.load)
	if slow.hold/Time(usable) > tolerableWait {
		room = max(room, 1)
	}
	// Slow work that wants no more than its fair part gets it. The more it
	// wants beyond that, the less it keeps.
	fair := max(0, pool-withMargin(important)) / 2
	wanted := slow.load
	// Workers show what they want only by waiting. But beside a flood of quick
	// work, a backlog must not cost modest work its part, or it never clears.
	if quick.load < pool {
		wanted = max(wanted, float64(slow.present)/2)
	}
	least := withMargin(min(wanted, fair))
	switch {
	case slow.tenanted && quick.present > usable:
		least = 2 * fair // both sides queue, so the tenants share by turns
	case slow.overdue:
		least = 0
	case wanted > fair:
		share := fair / wanted
		least *= share * share * share
	}
	floor := max(1, (usable+guaranteedShare-1)/guaranteedShare)
	limit := max(floor, int(math.Round(max(pool-room, least))))

	if slow.backlog == 0 || now < c.mainLosing {
		return limit
	}
	// The cap gives way where it would be the cause of a refusal, or where quick
	// work queues anyway, if a plain queue would serve everybody. It gives
	// nothing to work that is being lost, and nothing of a higher class's.
	pressed := slow.backlog/Time(limit) > (slow.patience-slow.hold)/4
	drain := (slow.backlog+quick.backlog)/Time(usable) + slow.hold
	if !slow.overdue && !slow.rising && (pressed || quick.present > usable) && drain < min(quick.patience, slow.patience) {
		return max(limit, int(2*fair))
	}
	if pressed && slow.load+quick.load < 1.25*pool {
		return max(limit, int(2*fair-quick.load+important))
	}
	return limit
}
