package sched

import (
	"cmp"
	"slices"
	"time"
)

const (
	// Rates are averaged over this time, or two holds if that is longer.
	rateWindow = 500 * time.Millisecond
	// A flow is idle after this long with no call. Room is kept for it until then.
	idleAfter = 10 * time.Second
	// Holds this many times longer than others are not so by chance.
	farLonger = 3
	// A young flow's rate is averaged over its life, which over time counts its first
	// arrival 1 + ln 11 times. This weight undoes that, or many rare operations
	// would seem to need three times the connections.
	firstArrival = 0.3
	// The usual hold follows a lasting rise by this share a second.
	usualRise = 0.03
	// An Op remembers this many call stacks that have fallen idle.
	idleSitesKept = 8
)

type siteKey struct {
	class *Class
	group *Group
	path  uint32
}

// site is one call stack of an operation. It has one flow, and more if its
// statements or their arguments differ.
type site struct {
	siteKey
	op      *Op
	flows   []*flow
	lobby   *flow // takes the calls whose statement is not yet known
	hot     int   // its flows that stand for one argument
	escaped bool  // its lobby is slow work that could be neither put back nor refused
	pricing
}

// flow learns the arrival rate and hold time of one kind of work.
type flow struct {
	site      *site
	statement uint64 // zero until one is known
	mark      Mark   // set if it stands for one argument
	tables    uint64
	recent    [recentKept]Marks // of its latest leases that ended quickly
	quickEnds uint
	warm      Time // when its argument last made a difference

	account account
	running list // in order of their start
	held    int  // the same without the parked
	waiting int
	queue   *queue              // the latest in use
	queues  map[queueKey]*queue // any others that have waiters
	lane    *lane               // the latest in use

	active    bool
	arrivals  float64 // since the last plan
	rate      float64 // arrivals a second
	load      float64 // connections that its arrivals would keep busy
	firstSeen Time    // since it was last idle
	lastSeen  Time
	gap       Time // between arrivals
	patience  Time // of the latest caller

	history
	overdue     int  // leases that are stuck
	age         Time // of those, or of any that is older than its history explains
	tier        tier
	sparedUntil Time // from shedding
}

// history sums up the leases that have ended.
type history struct {
	count       int
	mean, usual Time
	spread      Time    // the mean distance of a hold from the mean
	settled     bool    // usual is known
	least       [2]Time // of the last few holds, and of the few before
	outlive     int     // above zero if its deadlines cover only the wait
	lastStart   Time    // of the latest-started lease that was no surprise
	lastEnd     Time
	proved      Time // when the latest lease began that ended without being cut

	// A sharp rise counts only once a lease that began after it bears it out,
	// so that a stall passes without a trace.
	surprise, surprisedAt Time
}

func (s *Scheduler) flowOf(now Time, t *Ticket) *flow {
	at := t.Op.siteOf(siteKey{t.Class, t.Group, t.Path})
	f := at.lobby
	if t.Statement != nil {
		f = s.flowFor(at, t.Statement)
	}
	s.see(now, f, t)
	if t.Statement == nil { // or Declare has counted it
		f.arrivals++
	}
	return f
}

func (op *Op) siteOf(k siteKey) *site {
	if op.latest == nil || op.latest.siteKey != k {
		if op.sites[k] == nil {
			if op.sites == nil {
				op.sites = map[siteKey]*site{}
			}
			at := &site{siteKey: k, op: op}
			at.lobby = at.newFlow(0, 0)
			op.sites[k] = at
		}
		op.latest = op.sites[k]
	}
	return op.latest
}

func (at *site) newFlow(statement uint64, mark Mark) *flow {
	f := &flow{site: at, statement: statement, mark: mark, tier: slow}
	at.flows = append(at.flows, f)
	return f
}

// see notes that a call has come for f.
func (s *Scheduler) see(now Time, f *flow, t *Ticket) {
	if f.patience = t.patience(); f.active {
		f.gap = Average(f.gap, now-f.lastSeen)
	} else {
		f.active, f.firstSeen, f.gap, f.rate = true, now, 0, 0
		f.arrivals += firstArrival - 1
		if f.count == 0 {
			f.mean, f.spread = s.meanHold, s.meanHold // a guess, which its first hold replaces
		}
		f.tier = s.tierOf(f)
		s.flows = append(s.flows, f)
	}
	f.lastSeen = now
}

func (f *flow) addHeld(delta int) {
	if f.held += delta; f.tier != quick {
		f.site.class.slowRunning += delta
	}
}

func (f *flow) record(now Time, t *Ticket, hold Time, outcome Outcome) {
	overtaken, statement := t.Granted < f.lastStart, t.Owner.Statement()
	f.lastEnd = now
	f.tables |= statement.Tables
	if f.outlive = max(f.outlive-1, 0); outcome == Outlived {
		f.outlive = 4 * memory
	}
	if outcome != Cut {
		f.proved = max(f.proved, t.Granted)
	} else {
		hold = max(hold+hold/2, f.expected()) // all that is known is that it needed longer
	}
	if hold <= f.brief() {
		f.recent[f.quickEnds%recentKept] = statement.Marks
		f.quickEnds++
	}
	switch {
	case overtaken:
	case hold <= f.overdueAfter() || f.count == 0:
		f.lastStart, f.surprise = t.Granted, 0
	case f.surprise == 0:
		f.surprise, f.surprisedAt = hold, now
		return
	case t.Granted < f.surprisedAt:
		f.surprise = hold
		return
	default:
		f.lastStart, f.count, f.surprise = t.Granted, 0, 0
	}
	// The leases that a stall held up end together, and must not hide the later, quick one that overtook them.
	if f.count%(memory/2) == 0 && (!overtaken || f.count == 0) {
		f.least = [2]Time{hold, f.least[0]}
	}
	f.count++
	f.least[0] = min(f.least[0], hold)
	// The mean looks back a fixed time, but over no fewer holds than show a typical one.
	ending := min(f.rate, float64(f.held)/max(f.mean, 1).Seconds()) * (rateWindow / 2).Seconds()
	if n := Time(min(f.count, max(int(min(ending, memory*memory)), memory/2))); n == 1 {
		f.mean, f.spread = hold, hold
	} else {
		f.spread += ((hold - f.mean).Abs() - f.spread) / n
		f.mean += (hold - f.mean) / n
	}
}

// quickest returns the shortest of the last 8 or more holds.
func (h *history) quickest() Time {
	if h.count <= memory/2 {
		return h.least[0]
	}
	return min(h.least[0], h.least[1])
}

// expected is the best guess at the next hold. Leases that have not come back
// count, since a query that turns slow fills the pool before the first one ends.
func (f *flow) expected() Time { return max(f.mean, f.surprise, f.age) }

// overdueAfter is the hold that the flow's history does not explain, as TCP times a lost packet.
func (f *flow) overdueAfter() Time { return max(f.mean+max(f.mean, 4*f.spread), youngestStuck) }

// rising reports whether its holds have lately grown far past the usual.
func (f *flow) rising() bool { return f.mean > farLonger*f.usual }

func (f *flow) window() Time { return max(rateWindow, 2*f.expected()) }

func (s *Scheduler) reviseFlows(now Time) {
	elapsed := now - s.planned
	s.demand = 0
	// A flow that splits adds one to the list.
	for i := 0; i < len(s.flows); i++ {
		f := s.flows[i]
		s.findHotArgument(now, f)
		s.reviseAge(now, f)
		f.reviseLoad(now, elapsed)
		s.demand += f.load
		f.reviseUsual(now, elapsed, s.pressed)
		s.chooseLobby(f)
	}
	s.flows = slices.DeleteFunc(s.flows, func(f *flow) bool {
		if f.active = f.running.len+f.waiting > 0 || now-f.lastSeen < idleAfter; !f.active {
			f.site.forget(f)
		}
		return !f.active
	})
	slices.SortFunc(s.flows, func(a, b *flow) int { return cmp.Compare(a.expected(), b.expected()) })
}

// reviseUsual follows what the work takes when all is well. A finder compares with
// that, so it stands still while one is pressed.
func (f *flow) reviseUsual(now, elapsed Time, pressed bool) {
	// Of leases that began together, the quickest end first.
	life := now - f.firstSeen
	f.settled = f.settled || f.count > 0 && (life > memory/2*f.mean || pressed && life > farLonger*f.mean)
	switch {
	case !f.settled || f.count < memory && f.mark == 0 && !f.rising() && !pressed:
		f.usual = f.mean
	case pressed:
	case f.mean < f.usual:
		f.usual -= scale(f.usual-f.mean, min(1, elapsed.Seconds()))
	default:
		f.usual = min(f.mean, f.usual+scale(f.usual, usualRise*elapsed.Seconds()))
	}
}

func (at *site) forget(f *flow) {
	if f != at.lobby {
		at.flows = slices.DeleteFunc(at.flows, func(other *flow) bool { return other == f })
		if f.mark != 0 {
			at.hot--
		}
	}
	if len(at.flows) == 1 && !at.lobby.active && len(at.op.sites) > idleSitesKept {
		delete(at.op.sites, at.siteKey)
	}
}

func (f *flow) reviseLoad(now, elapsed Time) {
	// A young flow is averaged over its life, or it would look too light.
	life := now - f.firstSeen
	past, elapsed := min(f.window(), max(0, life-elapsed)+rateWindow/10), min(elapsed, life)
	f.rate = max(0, (f.rate*past.Seconds()+f.arrivals)/(past+elapsed).Seconds())
	f.arrivals = 0
	f.load = f.rate * f.expected().Seconds()
}
