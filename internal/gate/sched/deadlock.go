package sched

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
		if w.behind != nil && (t.keys[0] == w.behind || t.keys[1] == w.behind) {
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
		w.behind != nil && onKey >= w.behind.limit
}
