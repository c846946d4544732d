package sched

import (
	"slices"
	"time"
)

// Deadline: a call that would have to wait is refused once it cannot finish in
// time, even with the shortest of its recent holds. One that is unlikely to is
// passed over for a newer one. A free connection is given to any call, so no
// history condemns it while the pool has room. A call with no deadline is
// refused only if nothing at all has moved for StallLimit.

const (
	// Fewer holds than this condemn nobody.
	holdsToJudge = 3
	// Work that cannot finish in time is tried again this long after its last
	// lease ended, or it would never be measured again.
	trialPause = 200 * time.Millisecond
)

// doomed reports whether a connection would be wasted on t.
func (s *Scheduler) doomed(now Time, t *Ticket) bool {
	f, left := t.flow, t.Deadline-now
	if left <= 0 {
		return true
	}
	need := f.shortest()
	if t.Statement == nil && need >= left { // it may be any statement of its site
		for _, other := range f.site.flows {
			need = min(need, other.shortest())
		}
	}
	// Only a caller with most of its time left makes a fair trial.
	trial := left > now-t.Arrived && f.held == 0 && now-f.lastEnd >= trialPause
	return need >= left && !trial && s.uses(Deadline)
}

func (f *flow) shortest() Time {
	if f.count < holdsToJudge || f.outlive > 0 {
		return 0
	}
	return f.quickest()
}

// tight reports whether a lease, or the request that it begins, is likely to take
// longer than the time left. Once callers are being lost, a fair chance is enough.
func (s *Scheduler) tight(now Time, t *Ticket) bool {
	need, span := t.flow.mean, Time(0)
	if !t.Unsheddable && s.uses(Pricing) {
		span = t.flow.site.span
	}
	if now < t.Class.lostUntil || t.flow.surprise > 0 && t.flow.stuck() {
		need, span = t.flow.expected()/2*3, 2*span
	}
	return t.flow.outlive == 0 && t.Deadline-now < need+span && s.uses(Deadline)
}

func (s *Scheduler) refuseDoomed(now Time, l *lane) {
	var doomed []*Ticket
	for q := l.first; q != nil && !s.passive && !l.class.Paused; q = q.next {
		for t := q.head; t != nil && s.doomed(now, t); t = t.links[inQueue].next {
			doomed = append(doomed, t)
		}
	}
	for _, t := range doomed {
		l.lose(now)
		s.refuse(now, t, Doomed)
	}
}

func (s *Scheduler) refuseStalled(now Time, c *Class) {
	var stalled []*Ticket
	for t := c.waiters.head; t != nil && now-max(t.Arrived, s.progressed) >= StallLimit; t = t.links[inClass].next {
		if t.Deadline == Never && now-t.Arrived > t.MaxWait+window && s.objects(t, Stalled) {
			stalled = append(stalled, t)
		}
	}
	// Newest first, so that none is handed a key on the way out.
	for _, t := range slices.Backward(stalled) {
		s.refuse(now, t, Stalled)
	}
}
