package sched

// dispatch grants connections until no waiter has room.
func (s *Scheduler) dispatch(now Time) {
	for s.waiting > 0 && s.running < s.limit {
		t := s.next(now)
		switch {
		case t == nil:
			return
		case !s.doomed(now, t):
		case s.passive && t.queue.lane.shedding: // enforcing would have kept its wait short
		case s.objects(t, Doomed):
			t.queue.lane.lose(now)
			s.refuse(now, t, Doomed)
			continue
		}
		l := t.queue.lane
		l.pace, l.moved = Average(l.pace, now-max(l.moved, t.queue.head.Arrived)), now
		s.grant(now, t, l)
	}
}

// next picks by priority, except for a class that is owed its share.
func (s *Scheduler) next(now Time) *Ticket {
	if s.passive {
		return s.oldest()
	}
	if c := s.latest; c.waiters.len == s.waiting { // as usual, so the others need not be read
		return s.nextOf(now, c)
	}
	var best *Ticket
	for _, c := range s.classes {
		switch own := s.nextOf(now, c); {
		case own == nil:
		case c.running < c.Reserve:
			return own
		case best == nil:
			best = own
		case c.owed(now, s.Limit()):
			return own
		case c.Priority == best.Class.Priority && own.queue.before(best.queue):
			best = own
		default:
			c.passed++
		}
	}
	return best
}

// nextOf returns the waiter of a class that is to run next, or nil if none has room.
func (s *Scheduler) nextOf(now Time, c *Class) *Ticket {
	var best *queue
	for _, l := range c.lanes {
		if l.waiting > 0 && s.hasRoom(l) {
			if q := l.neediest(now); best == nil || q.before(best) {
				best = q
			}
		}
	}
	if best == nil {
		return nil
	}
	if t := s.turn(now, c, best); t != nil {
		if best = t.queue; !s.tight(now, t) && s.uses(Share) {
			return t
		}
	}
	if best.lane.newestFirst || s.tight(now, best.head) {
		return best.tail
	}
	return best.head
}

// turn returns the waiter of a class that goes ahead of the neediest queue, or nil.
func (s *Scheduler) turn(now Time, c *Class, neediest *queue) *Ticket {
	if t := c.waiters.head; t.queue != nil && (s.oldestTurn(now, t) || !s.uses(Share)) && s.hasRoom(t.queue.lane) {
		return t
	}
	return s.mostOverdue(now, c, neediest)
}

func (s *Scheduler) hasRoom(l *lane) bool { return s.bound(l).room() > 0 }

// oldest returns the first waiter to have arrived whose group has room.
func (s *Scheduler) oldest() *Ticket {
	var oldest *Ticket
	for _, c := range s.classes {
		t := c.waiters.head
		for t != nil && (t.queue == nil || !s.hasRoom(t.queue.lane)) {
			t = t.links[inClass].next
		}
		if t != nil && (oldest == nil || t.serial < oldest.serial) {
			oldest = t
		}
	}
	return oldest
}
