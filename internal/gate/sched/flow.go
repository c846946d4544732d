package sched

import (
	"slices"
	"time"
)

const (
	// Enough holds for a steady median, and few enough to follow a change.
	holdsKept = 15
	// Fewer holds than this condemn nobody.
	holdsToJudge = 3
	// A flow that cannot finish in time is tried again this long after its
	// last lease ended, or it would never be measured again.
	trialPause = 200 * time.Millisecond
	// Rates are averaged over this time, or two holds if that is longer.
	rateWindow = 500 * time.Millisecond
	// A young flow's rate is averaged over its life, which over time counts its
	// first arrival 1 + ln 11 times. It is weighted to count once, or a service
	// with many rare operations would seem to need three times the connections.
	firstArrival = 0.3
	// One lease that outlives its deadline unharmed speaks for this many more.
	outlivedFor = 64
	// The usual hold follows a lasting rise by this share a second.
	usualRise = 0.03
	// An Op remembers this many idle flows.
	idleFlowsKept = 8
)

// flowKey includes patience because one call site often runs quick SQL under
// a short deadline and slow SQL under a long one.
type flowKey struct {
	class *Class
	group *Group
	path  uint32
	band  uint8
}

// flow learns the arrival rate and hold time of one kind of call.
type flow struct {
	flowKey
	history
	op    *Op
	shelf *shelf

	running  list // in order of their start
	waiting  int
	arrivals float64 // since the last plan
	active   bool
	tenanted bool
	borrowed bool // its history is that of another flow of its Op

	firstSeen   Time // since it was last idle
	lastSeen    Time
	lookedQuick Time
	lastEnd     Time
	lastStart   Time // of the latest-started lease that has ended
	patience    Time
	// span is about the longest that requests which begin here have taken.
	span Time

	rate    float64 // arrivals a second
	aged    Time    // the age of the oldest lease that no later one has overtaken
	load    float64 // connections that its arrivals would keep busy
	quick   bool
	light   bool // it asks for much less than the heaviest flow beside it
	modest  bool // it is among the lightest, which together ask for half the pool or less
	outlive int  // above zero if its deadlines cover only the wait

	usual       Time // its hold when all is well
	inherited   bool // usual began as that of another flow
	fixedWeight Time
	weightEpoch int
}

// history sums up recent holds.
type history struct {
	holds   [holdsKept]Time
	count   int
	changed bool

	mean, least, median, high Time
	// settled follows the median, but takes a sharp rise only after a lease
	// that started later has borne it out. A stall passes without a trace.
	settled Time
	roseAt  Time
	risen   bool
}

func (s *Scheduler) flowOf(now Time, t *Ticket) *flow {
	k := flowKey{t.Class, t.Group, t.Path, bandOf(now, t)}
	f := t.Op.latest
	if f == nil || f.flowKey != k {
		if f = t.Op.flows[k]; f == nil {
			f = t.Op.newFlow(k)
			// Its own first holds would take a busy database for the usual one.
			if t.Op.latest != nil && s.running >= s.Limit() {
				f.usual, f.inherited = t.Op.latest.usual, true
			}
		}
		t.Op.latest = f
	}
	if !f.active {
		f.active, f.firstSeen, f.arrivals = true, now, firstArrival-1
		f.quick = f.class.quickBelow > 0 && f.mean < f.class.quickBelow
		f.light, f.modest = true, true
		s.flows = append(s.flows, f)
	}
	f.lastSeen = now
	f.patience = t.Deadline - now
	return f
}

func (op *Op) newFlow(k flowKey) *flow {
	f := &flow{flowKey: k, op: op, shelf: k.group.shelf(k.class)}
	if op.latest != nil {
		f.history, f.outlive, f.borrowed = op.latest.history, op.latest.outlive, true
	}
	if op.flows == nil {
		op.flows = map[flowKey]*flow{}
	}
	op.flows[k] = f
	return f
}

func (f *flow) record(now Time, t *Ticket, hold Time, outcome Outcome) {
	overtaken := t.Granted < f.lastStart
	f.lastEnd, f.lastStart = now, max(f.lastStart, t.Granted)
	if first := t.Request.first; first != nil && t.Started {
		first.span = max(now-t.Request.began, first.span-first.span/128)
	}
	if f.outlive = max(f.outlive-1, 0); outcome == Outlived {
		f.outlive = outlivedFor
	}
	if outcome == Cut {
		if hold < f.median {
			f.borrowed = f.borrowed && now < t.Deadline
			return
		}
		hold += hold / 2 // all that is known is that it needed longer
	}
	if f.borrowed {
		f.history, f.borrowed = history{}, false
	}
	f.holds[f.count%holdsKept] = hold
	f.count++
	f.changed = true
	// The mean looks back about as far in time for a rare call as for a common one.
	weight := min(f.count, max(3, int(2*f.rate*f.window().Seconds())), 16)
	if !overtaken && hold > 8*f.mean {
		weight = 1 // not one slow call among quick ones, but a change
	}
	f.mean = average(f.mean, hold, Time(weight))
	f.least = min(f.least, hold)
	f.risen = f.risen || f.roseAt > 0 && t.Granted >= f.roseAt && hold > 2*f.settled
}

func (h *history) summarise(now Time) {
	h.changed = false
	sorted := h.holds
	holds := sorted[:min(h.count, holdsKept)]
	slices.Sort(holds)
	h.least, h.median = holds[0], holds[(len(holds)-1)/2]
	h.high = min(holds[len(holds)*9/10], 2*h.median)
	// The mean is what counts for load, but it must not outlast its samples.
	h.mean = min(h.mean, holds[len(holds)-1])
	switch {
	case h.median <= 2*h.settled || h.risen:
		h.settled, h.roseAt, h.risen = h.median, 0, false
	case h.roseAt == 0:
		h.roseAt = now
	}
}

// hold is the best guess at the next hold. Leases that have not come back
// count, since a query that turns slow fills the pool before the first one ends.
func (f *flow) hold() Time {
	if f.aged > 2*f.mean {
		return f.aged
	}
	return f.mean
}

func (f *flow) window() Time { return max(rateWindow, 2*f.hold()) }

// overdue reports whether the flow's leases have run far past anything known.
func (f *flow) overdue() bool { return f.aged > 3*f.mean }

// cannotFinish reports whether t would miss its deadline after waiting that
// long, even with the shortest recent hold.
func (f *flow) cannotFinish(now Time, t *Ticket, wait Time) bool {
	var need Time
	if f.count >= holdsToJudge && f.outlive == 0 {
		need = min(f.least, f.settled)
	}
	return now+wait+need >= t.Deadline
}

// hopeless reports whether a free connection would be wasted on t.
func (f *flow) hopeless(now Time, t *Ticket) bool {
	if !f.cannotFinish(now, t, 0) {
		return false
	}
	// Only a caller with most of its time left makes a fair trial.
	fresh := t.Deadline-now > now-t.Arrived
	return !fresh || !f.borrowed && (f.running.len > 0 || now-f.lastEnd < trialPause)
}

// tight reports whether a lease, or the request that it begins, may well take
// longer than the time left.
func (f *flow) tight(left Time) bool {
	need := max(f.high, f.span+f.span/4)
	if f.aged > f.high {
		need = max(need, f.aged+f.aged/2)
	}
	return f.outlive == 0 && left < need
}

// weight is the worth of one lease to a finder. It is fixed for an epoch, which
// lasts as long as an overload does, so that a long one cannot shift it.
func (f *flow) weight(epoch int) Time {
	if f.weightEpoch != epoch || f.fixedWeight == 0 {
		f.weightEpoch, f.fixedWeight = epoch, f.usual
	}
	return f.fixedWeight
}

func (s *Scheduler) reviseFlows(now Time) {
	elapsed := now - s.planned
	s.demand = 0
	s.flows = slices.DeleteFunc(s.flows, func(f *flow) bool {
		f.revise(now, elapsed)
		if f.active {
			s.demand += f.load
		} else if len(f.op.flows) > idleFlowsKept {
			delete(f.op.flows, f.flowKey)
		}
		return !f.active
	})
}

func (f *flow) revise(now, elapsed Time) {
	if f.changed {
		f.summarise(now)
	}
	if f.usual == 0 || f.count <= holdsToJudge*holdsToJudge && !f.inherited {
		f.usual = f.mean
	} else if f.mean < f.usual {
		f.usual -= scale(f.usual-f.mean, min(1, elapsed.Seconds()))
	} else {
		f.usual = min(f.mean, f.usual+scale(f.usual, usualRise*elapsed.Seconds()))
	}
	f.aged = 0
	for t := f.running.head; t != nil; t = t.links[inQueue].next {
		if t.Granted >= f.lastStart && !t.dormant {
			f.aged = now - t.Granted
			break
		}
	}
	window := f.window()
	// A young flow is averaged over its life, or it would look too light.
	life := now - f.firstSeen
	past, elapsed := min(window, max(0, life-elapsed)+rateWindow/10), min(elapsed, life)
	f.rate = (f.rate*past.Seconds() + f.arrivals) / (past + elapsed).Seconds()
	f.arrivals = 0
	f.load = f.rate * f.hold().Seconds()
	if f.active = f.running.len+f.waiting > 0 || now-f.lastSeen < 10*window; !f.active {
		f.rate = 0
	}
}

// setQuick moves the flow's leases to its other lane. Its waiters follow in
// regroup.
func (f *flow) setQuick(quick bool) {
	if f.quick == quick {
		return
	}
	// A flood takes the verdict on it along.
	if from, to := f.lane(f.quick), f.lane(quick); from.shedding && !to.shedding && !f.light {
		to.overload, to.meanHold = from.overload, f.mean
		to.probe.due = 0
		to.list()
	}
	f.quick = quick
	f.class.misplaced = f.class.misplaced || f.waiting > 0
	for t := f.running.head; t != nil; t = t.links[inQueue].next {
		t.lane.count(t, -1)
		t.lane = t.wantedLane()
		t.lane.count(t, +1)
	}
}
