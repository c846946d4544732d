package sched

import (
	"math"
	"time"
)

// Give way: Share and Room must cost no call that a plain queue would finish. Once
// a waiter has used an eighth of its patience, and as long as nobody is being lost
// and the work fits, the oldest waiter goes first, and each slow lease that ends
// on time lends slow work one more connection. Stuck work ends none, so it gets none.

const (
	// The share of its patience after which a waiter is given way to.
	agedAt = 8
	// A caller with no deadline is taken to want its answer in this time.
	nominalPatience = time.Second
	// Work fits while its measured demand is at most this many times the pool.
	// The measure is noisy, and at less it fails work that does fit.
	fitsUpTo = 1.25
)

// leeway is how far a class gives way.
type leeway struct {
	inOrder        bool
	lent, lendable int
}

func (w *leeway) lend() { w.lent = min(w.lent+1, w.lendable) }

func nominal(patience Time) Time {
	if patience > Never/2 {
		return nominalPatience
	}
	return patience
}

func (t *Ticket) aged(now Time) bool { return now-t.Arrived > nominal(t.Deadline-t.Arrived)/agedAt }

// prefers reports whether q is served before the other, which is in another lane.
func (c *Class) prefers(now Time, q, other *queue) bool {
	if aged := q.head.aged(now); c.inOrder && aged != other.head.aged(now) && q.band != other.band {
		return aged
	}
	return q.before(other)
}

func (s *Scheduler) giveWay(now Time, c *Class, fast, rest *part, usable int) {
	var aged, slowAged, due, losing, reordered bool
	for _, l := range c.lanes {
		losing = losing || l.strikes > 0
		reordered = reordered || l.newestFirst
		for q := l.first; q != nil; q = q.next {
			t := q.head
			if t.aged(now) {
				aged, slowAged = true, slowAged || l.tier != quick
				due = due || l.tier != quick && t.Deadline != Never
			}
			if l.tier == quick && (l.strikes > 0 || now-t.Arrived > (t.Deadline-t.Arrived)/starvedAt) {
				c.starved = now + pressureLasts
			}
			reordered = reordered || q.account.tenant
		}
	}
	patience := rest.patience
	if fast.patience > 0 {
		patience = min(patience, fast.patience)
	}
	drains := (fast.backlog+rest.backlog)/Time(usable)+rest.hold/2 < patience
	c.inOrder, c.lendable = aged && drains && !losing && !reordered && s.uses(GiveWay), 0
	spare := usable - c.slowCap
	switch {
	case c.slowCap == 0 || losing || !s.uses(GiveWay) || s.outranked(c):
	case !slowAged:
		if rest.backlog > 0 {
			c.lendable = c.lent
		}
	case drains:
		c.lendable = spare
	case fast.load+rest.load < fitsUpTo*float64(usable):
		kept := int(fast.load)
		if rest.hold > fast.patience { // quick work could not wait for a slow lease to end
			kept++
		}
		c.lendable = max(0, spare-kept)
	}
	c.lent = min(c.lent, c.lendable)
	// No lease need end first if all the slow work fits beside what the quick work needs.
	if due && c.slowCap > 0 && float64(rest.present)+max(1, math.Round(withMargin(fast.load))) <= float64(usable) && s.uses(GiveWay) {
		c.lent = max(c.lent, rest.present-c.slowCap)
	}
}

// outranked reports whether the room is kept for a higher class, too.
func (s *Scheduler) outranked(c *Class) bool {
	for _, f := range s.flows {
		if f.tier == quick && f.site.class.Priority > c.Priority && f.load >= 1 {
			return true
		}
	}
	return false
}
