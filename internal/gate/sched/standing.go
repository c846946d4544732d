package sched

// Standing queue: while a lane's queue keeps growing, the newest caller goes first,
// and so it stays until the backlog is gone. Fresh work is then served at once, and
// nobody is refused. Workers and bursts make no such queue, and keep their order.
// So do callers with a deadline, once the oldest needs its turn to finish in time.

const (
	// A queue stands once it has reached a new length in this many windows, with any
	// other counting half against. A burst is over sooner.
	windowsToStand = 3
	// A new length must add this share to what is beyond the pool's size, until the wait has grown this long.
	// Other work that joins a queue of workers lengthens it by less, and then settles.
	growthShare, waitBeforeAnyGrowth = 8, 2 * nominalPatience
	// Nor does it stand before its oldest caller has waited this long, which few mind.
	standingWait = 4 * window
	// It no longer does after as many windows with no new high or low as it had with a
	// new high, up to this many: those are workers.
	windowsToSettle = 2 * memory
	// Nobody waits for ever: a waiter that has had this long gets one turn in guaranteedShare.
	waitBeforeOldest = StallLimit / 3
)

// trend follows the length of a lane's queue.
type trend struct {
	checked      Time
	high, low    int
	rising, flat int
}

func (tr *trend) standing() bool { return tr.rising >= 2*windowsToStand }

// note takes a length. A new one that passes the last only slightly counts as none.
func (tr *trend) note(length, slight int) {
	switch {
	case length > tr.high && length <= tr.high+slight:
		tr.high, tr.rising = length, max(0, tr.rising-1)
	case length > tr.high:
		tr.high, tr.low, tr.flat, tr.rising = length, length, 0, min(tr.rising+2, 2*windowsToSettle)
	case !tr.standing():
		tr.rising, tr.high = max(0, tr.rising-1), min(tr.high, 2*length)
	case length < tr.low:
		tr.low, tr.flat = length, 0
	default:
		if tr.flat++; 2*tr.flat >= tr.rising {
			tr.rising = 0
		}
	}
}

// reviseStanding follows whole bands, since work that changes lanes is no growth.
func (s *Scheduler) reviseStanding(now Time, c *Class) {
	var every [len(c.bands)]Time
	var usual [len(c.bands)]int
	for _, l := range c.lanes {
		if capacity := s.capacity(l); l.waiting > capacity {
			usual[l.band] = max(usual[l.band], capacity)
			every[l.band] = max(every[l.band], window, memory/2*l.meanHold/Time(capacity))
		}
	}
	for i := range c.bands {
		if b := &c.bands[i]; every[i] == 0 {
			b.trend = trend{checked: now}
		} else if now-b.checked >= every[i] {
			b.checked = now
			slight := max(0, b.high-usual[i]) / growthShare
			if b.standing() || now-b.head.Arrived >= waitBeforeAnyGrowth {
				slight = 0
			}
			b.note(b.len, slight)
		}
	}
	for _, l := range c.lanes {
		capacity := s.capacity(l)
		l.standing = c.bands[l.band].standing() && l.waiting > capacity
		l.newestFirst = l.standing && s.uses(Standing) && s.mayReverse(now, l) ||
			l.probing() || l.strikes > 0 && l.waiting > l.short+capacity+slack
	}
}

// mayReverse reports whether the wait in l has grown long, and every waiter could
// still finish behind all the others.
func (s *Scheduler) mayReverse(now Time, l *lane) bool {
	long := 2*l.waiting > s.maxQueue
	for q := l.first; q != nil; q = q.next {
		t := q.head
		if now-t.Arrived+Time(l.waiting)*l.pace > q.patience/3*2 {
			return false
		}
		long = long || now-t.Arrived >= standingWait
	}
	return long
}

func (s *Scheduler) oldestTurn(now Time, oldest *Ticket) bool {
	c := oldest.Class
	if now-oldest.Arrived < waitBeforeOldest {
		return false
	}
	c.turns++
	return c.turns%guaranteedShare == 0
}
