package sched

import (
	"math"
	"time"
)

// Give way: Share and Room must cost no call that a plain queue would finish. Once a
// waiter has used an eighth of its patience, and as long as nobody is being lost and
// the backlog can clear in time, waiters go in the order in which they fell due. Those
// past half of their patience go first, by their deadlines. Then, and whenever all
// the work fits the pool, each slow lease that ends on time lends slow work one more
// connection. Stuck work ends none, so it gets none.

const (
	// The share of its patience after which a waiter is given way to.
	agedAt = 8
	// A caller with no deadline is taken to want its answer in this time. No
	// waiter falls due later, or the patient would pile up and go all at once.
	nominalPatience = time.Second
	// Work fits while its measured demand is at most this many times the pool.
	// The measure is noisy, and at less it fails work that does fit.
	fitsUpTo = 1.25
)

// leeway is how far a class gives way.
type leeway struct {
	givesWay       bool
	reversed       bool // a lane serves the newest first, so only the urgent are given way to
	lent, lendable int
}

func (w *leeway) lend() { w.lent = min(w.lent+1, w.lendable) }

func nominal(patience Time) Time {
	if patience > Never/2 {
		return nominalPatience
	}
	return patience
}

func (t *Ticket) patience() Time { return t.Deadline - t.Arrived }

func (t *Ticket) aged(now Time) bool { return now-t.Arrived > nominal(t.patience())/agedAt }

// mostOverdue returns the waiter that is to be given way to, or nil.
func (s *Scheduler) mostOverdue(now Time, c *Class, neediest *queue) (first *Ticket) {
	if !c.givesWay {
		return nil
	}
	earliest := now
	for i := range bandLongest + 1 {
		t := c.bands[i].head
		if t == nil {
			continue
		}
		due := t.Arrived + min(t.patience()/agedAt, nominalPatience)
		if now-t.Arrived > t.patience()/2 {
			due = t.Deadline - Never
		} else if c.reversed {
			continue
		}
		if l := t.queue.lane; due < earliest && !l.newestFirst && s.hasRoom(l) {
			first, earliest = t, due
		}
	}
	if first != nil && neediest.cutsIn(first.queue) && neediest.band <= first.band {
		return nil
	}
	return first
}

func (s *Scheduler) giveWay(now Time, c *Class, fast, rest *part, usable int) {
	var slowAged, slowDue, losing, tenants bool
	var longest, backlog Time // of the aged waiters that have a deadline
	c.reversed = false
	for _, l := range c.lanes {
		losing = losing || l.strikes > 0
		c.reversed = c.reversed || l.newestFirst
		for q := l.first; q != nil; q = q.next {
			t, aged := q.head, q.head.aged(now)
			slowAged = slowAged || aged && l.tier != quick
			if aged && t.Deadline != Never {
				backlog += Time(q.len) * q.flow.expected()
				longest, slowDue = max(longest, t.patience()), slowDue || l.tier != quick
			}
			if l.tier == quick && (l.strikes > 0 || now-t.Arrived > t.patience()/starvedAt) {
				c.starved = now + pressureLasts
			}
			tenants = tenants || q.account.tenant
		}
	}
	patience := rest.patience
	if fast.patience > 0 {
		patience = min(patience, fast.patience)
	}
	c.givesWay, c.lendable = backlog/Time(usable) < longest && !losing && !tenants && s.uses(GiveWay), 0
	spare, fits := usable-c.slowCap, fast.load+rest.load < fitsUpTo*float64(usable)
	switch {
	case c.slowCap == 0 || losing || !s.uses(GiveWay) || s.outranked(c):
	case !slowAged && (!fits || s.alarm.on):
		if rest.backlog > 0 {
			c.lendable = c.lent
		}
	case (fast.backlog+rest.backlog)/Time(usable)+rest.hold/2 < patience:
		c.lendable = spare
	case fits:
		kept := int(fast.load)
		if rest.hold > fast.patience { // quick work could not wait for a slow lease to end
			kept++
		}
		c.lendable = max(0, spare-kept)
	}
	c.lent = min(c.lent, c.lendable)
	// No lease need end first if all the slow work fits beside what the quick work needs.
	if slowDue && c.slowCap > 0 && float64(rest.present)+max(1, math.Round(withMargin(fast.load))) <= float64(usable) && s.uses(GiveWay) {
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
