package sched

// room returns how many more leases a lane could take now.
func (s *Scheduler) room(l *lane) int {
	room := s.limit - s.running
	for g := l.shelf.group; g != nil; g = g.Parent {
		if g.limit > 0 {
			room = min(room, g.limit-g.running)
		}
	}
	if s.passive {
		return room
	}
	c := l.shelf.class
	if c.Paused {
		return 0
	}
	room = min(room, s.Limit()-s.running, max(0, c.Reserve-c.running)+max(0, s.unreserved()-s.beyondReserve))
	if c.Cap > 0 {
		room = min(room, c.Cap-c.running)
	}
	if !l.quick && c.room > 0 {
		room = min(room, c.mainLimit(s.limit)-c.mainRunning)
	}
	// No learned limit takes a reserve away.
	if c.running < c.Reserve && room <= 0 && s.running < s.limit && l.shelf.group.hasRoom() {
		return 1
	}
	return room
}

// capacity returns how many leases a lane could hold if it were alone.
func (s *Scheduler) capacity(l *lane) int {
	if l.quick {
		return s.Limit()
	}
	return l.shelf.class.mainLimit(s.Limit())
}

// unreserved is at least one, so that every class can have its turn.
func (s *Scheduler) unreserved() int { return max(1, s.limit-s.reserved) }

func (g *Group) hasRoom() bool {
	for ; g != nil; g = g.Parent {
		if g.limit > 0 && g.running >= g.limit {
			return false
		}
	}
	return true
}

// dispatch grants connections until no waiter has room.
func (s *Scheduler) dispatch(now Time) {
	for s.waiting > 0 && s.running < s.limit {
		if s.passive {
			if !s.serveOldest(now) {
				return
			}
			continue
		}
		l := s.nextLane(now)
		if l == nil {
			return
		}
		s.serve(now, l)
	}
}

func (s *Scheduler) serveOldest(now Time) bool {
	var oldest *Ticket
	for _, c := range s.classes {
		t := c.waiters.head
		for t != nil && !t.Group.hasRoom() {
			t = t.links[inClass].next
		}
		if t != nil && (oldest == nil || t.serial < oldest.serial) {
			oldest = t
		}
	}
	if oldest == nil {
		return false
	}
	if oldest.flow.cannotFinish(now, oldest, 0) {
		s.objects(oldest, Doomed)
	}
	s.grant(now, oldest, oldest.wantedLane())
	return true
}

// nextLane picks by priority, except for a class that is owed its share.
func (s *Scheduler) nextLane(now Time) *lane {
	var best *lane
	for _, c := range s.classes {
		var own *lane
		for _, l := range c.lanes {
			if l.waiting > 0 && s.room(l) > 0 && (own == nil || l.before(now, own)) {
				own = l
			}
		}
		switch {
		case own == nil:
		case c.running < c.Reserve:
			return own
		case best == nil:
			best = own
		case c.owed(now, s.Limit()):
			return own
		case c.Priority == best.shelf.class.Priority && own.before(now, best):
			best = own
		default:
			c.passed++
		}
	}
	return best
}

// serve takes one waiter out of l.
func (s *Scheduler) serve(now Time, l *lane) {
	q := l.nextQueue()
	t := q.head
	if q != &l.express && (l.probing() || l.stale(now, t)) && !t.flow.hopeless(now, t) {
		t = q.tail
	}
	switch {
	case t.wantedLane() != l:
		t.requeue()
	case t.flow.hopeless(now, t):
		l.lose(now, t)
		s.refuse(now, t, Doomed)
	default:
		s.grant(now, t, l)
	}
}

// Deadlocked returns the waiters that can never run. Each waiter maps to the
// leases that its caller holds and cannot release while it waits; lost holds
// other leases that are not expected back.
func (s *Scheduler) Deadlocked(holding map[*Ticket][]*Ticket, lost []*Ticket) []*Ticket {
	stuck := make([]*Ticket, 0, len(holding))
	for w := range holding {
		stuck = append(stuck, w)
	}
	for {
		held := append([]*Ticket(nil), lost...)
		for _, w := range stuck {
			held = append(held, holding[w]...)
		}
		still := stuck[:0]
		for _, w := range stuck {
			if s.shutOut(w, held) {
				still = append(still, w)
			}
		}
		if len(still) == len(stuck) {
			return still
		}
		stuck = still
	}
}

// shutOut reports whether the leases in held alone leave w no room.
func (s *Scheduler) shutOut(w *Ticket, held []*Ticket) bool {
	classes := map[*Class]int{}
	groups := map[*Group]int{}
	onKey, beyondReserve := 0, 0
	for _, t := range held {
		if classes[t.Class]++; classes[t.Class] > t.Class.Reserve {
			beyondReserve++
		}
		for g := t.Group; g != nil; g = g.Parent {
			groups[g]++
		}
		if w.parked != nil && (t.keys[0] == w.parked || t.keys[1] == w.parked) {
			onKey++
		}
	}
	for g := w.Group; g != nil; g = g.Parent {
		if g.limit > 0 && groups[g] >= g.limit {
			return true
		}
	}
	c := w.Class
	return len(held) >= s.limit ||
		c.Cap > 0 && classes[c] >= c.Cap ||
		classes[c] >= c.Reserve && beyondReserve >= s.unreserved() ||
		w.parked != nil && onKey >= w.parked.limit
}
