package sched

// carrySteps bounds the queues and waiters that one Carry looks at, and so its time.
const carrySteps = 1024

// Carry lets waiters of the same class, group and tenant as the running ticket t go
// without a connection. It offers each to take, which answers whether it is carried
// and whether to go on. A waiter under a key's limit is never offered, since it must
// count as running.
func (s *Scheduler) Carry(now Time, t *Ticket, take func(*Ticket) (taken, more bool)) {
	if t.Class.Paused && !s.passive {
		return
	}
	steps := carrySteps
	for _, l := range t.Class.lanes {
		if l.group != t.Group {
			continue
		}
		for next := l.first; next != nil && steps > 0; steps-- {
			q := next
			if next = q.next; q.head.Tenant == t.Tenant && !s.carryFrom(now, q, &steps, take) {
				return
			}
		}
	}
}

// carryFrom reports whether take wants more.
func (s *Scheduler) carryFrom(now Time, q *queue, steps *int, take func(*Ticket) (taken, more bool)) bool {
	l, next := q.lane, q.head
	if l.newestFirst {
		next = q.tail
	}
	for ; next != nil && *steps > 0; *steps-- {
		w := next
		if next = w.links[inQueue].next; l.newestFirst {
			next = w.links[inQueue].prev
		}
		if w.keyed() || s.doomed(now, w) {
			continue
		}
		taken, more := take(w)
		if taken {
			s.stopWaiting(w)
			w.State, w.Granted = Carried, now
			w.flow.arrivals-- // a flow's load is that on the connections
			l.served++
			w.Owner.Decided(w)
		}
		if !more {
			return false
		}
	}
	return true
}
