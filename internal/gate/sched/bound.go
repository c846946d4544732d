package sched

// Limit is a kind of limit on leases.
type Limit uint8

// The limits.
const (
	NoLimit        Limit = iota
	PoolLimit            // Policy.Limit
	LearnedLimit         // the finder's
	GroupLimit           // that of a pool or handle
	ClassLimit           // ClassPolicy.Cap, or a pause
	ReserveLimit         // what other classes' reserves leave
	SlowLimit            // slow work leaves room for quick work
	StuckLimit           // the same, while leases are stuck
	OperationLimit       // the first key
	KeyLimit             // the second
)

// Bound is the tightest limit on some work, and how much of it is in use.
type Bound struct {
	Limit       Limit
	InUse, Size int32
}

func (b Bound) room() int { return int(b.Size - b.InUse) }

func (b *Bound) tighten(other Bound) {
	if other.room() < b.room() {
		*b = other
	}
}

func boundOf(limit Limit, inUse, size int) Bound { return Bound{limit, int32(inUse), int32(size)} }

// Why explains a wait or a refusal.
type Why struct {
	Bound
	// Wait and Hold are what the ticket could expect.
	Wait, Hold Time
}

// bound returns the limit that leaves a lane the fewest more leases.
func (s *Scheduler) bound(l *lane) Bound {
	b := boundOf(PoolLimit, s.running, s.limit)
	for g := l.group; g != nil; g = g.Parent {
		if g.limit > 0 {
			b.tighten(boundOf(GroupLimit, g.running, g.limit))
		}
	}
	switch c := l.class; {
	case s.passive:
	case c.Paused:
		b = boundOf(ClassLimit, c.running, 0)
	case c.running < c.Reserve: // no learned limit takes a reserve away
	default:
		b.tighten(boundOf(LearnedLimit, s.running, s.Limit()))
		b.tighten(boundOf(ReserveLimit, s.beyondReserve, s.unreserved()))
		if c.Cap > 0 {
			b.tighten(boundOf(ClassLimit, c.running, c.Cap))
		}
		if l.tier == slow || l.tier == onTrial && s.alarm.spare != nil {
			b.tighten(s.slowBound(c))
		}
	}
	return b
}

// unreserved is at least one, so that every class can have its turn.
func (s *Scheduler) unreserved() int { return max(1, s.limit-s.reserved) }

// capacity returns how many leases a lane could hold if it were alone.
func (s *Scheduler) capacity(l *lane) int {
	most := l.group.ceiling(s.Limit())
	if c := l.class; c.Cap > 0 {
		most = min(most, c.Cap)
	}
	if l.tier != quick {
		most = min(most, s.SlowLimit(l.class))
	}
	return max(1, most)
}

// why explains why t cannot run now.
func (s *Scheduler) why(t *Ticket) Why {
	hold := t.flow.expected()
	if k := t.behind; k != nil {
		limit := KeyLimit
		if t.keys[0] == nil && t.Keys[0].Limit > 0 {
			limit = OperationLimit
		}
		return Why{boundOf(limit, k.passed, k.limit), hold / Time(k.limit) * Time(k.queue.len), hold}
	}
	return s.whyIn(t.wantedLane(), hold)
}

func (s *Scheduler) whyIn(l *lane, hold Time) Why {
	return Why{s.bound(l), max(hold, l.meanHold) / Time(s.capacity(l)) * Time(l.waiting+1), hold}
}
