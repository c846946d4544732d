package sched

// SetAside takes a waiting ticket out of its queue, so that it gets no connection
// until [Scheduler.Resume]. It still counts as waiting, and may Leave. SetAside
// reports false for a ticket with a key, since others may be waiting for that.
func (s *Scheduler) SetAside(t *Ticket) bool {
	if t.queue == nil || t.keyed() {
		return false
	}
	t.queue.drop(t)
	t.flow.arrivals-- // or room would be kept for it
	return true
}

// Resume puts a ticket that was set aside, and still waits, at the end of its queue.
func (s *Scheduler) Resume(now Time, t *Ticket) {
	t.flow.arrivals++
	t.wantedLane().add(t)
	s.dispatch(now)
}

// Standing reports whether t waits in a queue that keeps growing, and is served newest first.
func (t *Ticket) Standing() bool { return t.queue != nil && t.queue.lane.newestFirst }

// Unopposed reports whether no work like that of t, which was set aside, is queued.
func (t *Ticket) Unopposed() bool {
	own := t.wantedLane()
	for _, l := range t.Class.lanes {
		if l.waiting > 0 && l.tier == own.tier && l.band == own.band && l.group == own.group {
			return false
		}
	}
	return true
}
