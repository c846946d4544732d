package sched

import "slices"

// Statements: work is known by its SQL and its arguments too. Each statement of a
// call site is a flow of its own, and so is an argument that overdue leases share
// and that those on time do not have, such as a hot row's key.
//
// A statement is seen only once it has its lease. Until then it is taken for the
// quickest common one of its site. If it turns out to be slow work over its
// limit, it goes back to wait. Where it cannot, it runs all the same, unless quick
// work is being starved: then it is refused, unsent.

const (
	// Bounds on memory. Past them, work stays in the flow that it came in.
	flowsPerSite, mostFlows = 24, 8192
	// An argument is hot once this many overdue leases have it, and none of this
	// many that ended on time. With fewer, chance makes arguments hot.
	hotLeases, recentKept = 3, 8
	// Quick work is starved once a waiter has used this share of its patience.
	starvedAt = 2
)

// Mark is the hash of one argument or literal of a statement. Zero is none.
type Mark uint32

// Marks has those of one statement.
type Marks [6]Mark

// Statement describes SQL without holding any of it.
type Statement struct {
	// ID is the same for SQL that differs only in its values. It is never zero.
	ID uint64
	// Tables has a bit for each table and what is done to it.
	Tables uint64
	Marks  Marks
}

// Recourse is what may be done with a statement that is over its limit. Each
// allows those before it. After any but Run, the owner releases the ticket as Unused.
type Recourse uint8

// The recourses.
const (
	Run    Recourse = iota
	Refuse          // as Shed
	Wait            // arrive again, with the statement
)

// Expects returns the ID of a statement that t need not declare, or zero.
func (t *Ticket) Expects() uint64 {
	if t.flow.site.hot > 0 && t.Statement == nil {
		return 0
	}
	return t.flow.statement
}

// Watched reports whether later statements of t are to be declared too.
func (t *Ticket) Watched() bool { return t.flow.site.hot > 0 && t.flow.mark == 0 }

// Declare names a statement that a running ticket is about to send, and says what
// to do with it. Its ID is that of the ticket's first.
func (s *Scheduler) Declare(now Time, t *Ticket, st *Statement, most Recourse) Recourse {
	if t.flow.mark != 0 && t.flow != t.flow.site.lobby || t.parked {
		return Run
	}
	c, f := t.Class, s.flowFor(t.flow.site, st)
	switch f.tables |= st.Tables; {
	case f != t.flow:
		s.move(now, t, f)
	case s.alarm.spare == t && s.alarm.suspect(f.tables): // it would only get stuck too
		s.setTier(now, f, slow)
		c.regroup()
	default:
		return Run
	}
	t.lane = t.wantedLane()
	if s.passive || t.lane.tier == quick || c.running <= c.Reserve || s.slowBound(c).room() >= 0 {
		t.lane.arrive(now, 0)
		t.lane.served++
		return Run
	}
	t.Why = s.whyIn(t.lane, f.expected())
	t.Why.Bound = s.slowBound(c)
	t.Why.InUse--
	switch {
	case most == Wait:
		return Wait
	case most == Run || t.Deadline == Never:
		// Nothing stops such calls here. If they are stuck, or have half of the room,
		// their whole site must wait as slow work.
		if f.stuck() || 2*c.slowRunning > s.SlowLimit(c)+s.Limit() {
			f.site.lobby, f.site.escaped = f, true
		}
		return Run
	case now >= c.starved || s.demand < fitsUpTo*float64(s.limit) && !c.contended(now):
		return Run
	}
	c.starved = now + pressureLasts // it would be again
	t.lane.arrive(now, 0)
	t.lane.lose(now)
	return Refuse
}

// flowFor returns the flow of a statement: that of its slowest hot argument, or else its own.
func (s *Scheduler) flowFor(at *site, st *Statement) *flow {
	if at.lobby.statement == 0 {
		at.lobby.statement = st.ID
	}
	var own, hot *flow
	for _, f := range at.flows {
		if f.mark == 0 && f.statement == st.ID {
			own = f
		} else if f.mark != 0 && slices.Contains(st.Marks[:], f.mark) && (hot == nil || f.expected() > hot.expected()) {
			hot = f
		}
	}
	switch {
	case hot != nil:
		return hot
	case own != nil:
		return own
	case len(at.flows)-at.hot < flowsPerSite*2/3 && s.maySplit(at):
		return at.newFlow(st.ID, 0)
	}
	return at.lobby
}

func (s *Scheduler) maySplit(at *site) bool {
	return len(at.flows) < flowsPerSite && len(s.flows) < mostFlows && s.uses(Statements)
}

// move puts a running ticket in another flow, as if it had arrived there.
func (s *Scheduler) move(now Time, t *Ticket, to *flow) {
	from := t.flow
	s.see(now, to, t)
	from.arrivals--
	to.arrivals++
	from.running.remove(inQueue, t)
	to.running.push(inQueue, t)
	from.addHeld(-1)
	to.addHeld(+1)
	if t.flow = to; t.account == &from.account {
		from.account.running--
		from.account.used[t.lane.tier] -= t.cost
		t.account, t.cost = &to.account, 0
		to.account.running++
	}
}

// chooseLobby makes f the lobby if it is quicker and not rare, or if the lobby is stuck.
func (s *Scheduler) chooseLobby(f *flow) {
	at := f.site
	lobby := at.lobby
	if at.escaped = at.escaped && s.slowBound(at.class).room() <= 0; at.escaped || f.mark != 0 {
		return
	}
	common := f.rate >= lobby.rate/memory || lobby.stuck()
	if lobby.mark != 0 || lobby.rate < f.rate/memory && !f.stuck() || common && f.count > 0 && 2*f.expected() < lobby.expected() {
		if at.lobby = f; !lobby.active {
			at.forget(lobby)
		}
	}
}

// brief is the longest hold that no hot argument has caused. The mean may include such holds.
func (f *flow) brief() Time { return max(farLonger*f.quickest(), youngestStuck) }

// findHotArgument gives a flow of its own to an argument that explains the overdue leases of f.
func (s *Scheduler) findHotArgument(now Time, f *flow) {
	if f.mark != 0 {
		f.cool(now)
	}
	long := now - f.brief()
	if f.held < hotLeases || f.quickEnds < hotLeases || 2*s.running < s.limit || f.running.head.Granted > long || !s.maySplit(f.site) {
		return
	}
	// A holder may change its statement at any time, so each is read once.
	counts, hot := map[Mark]int{}, Mark(0)
	var leases []*Ticket
	var marks []Marks
	for t := f.running.head; t != nil; t = t.links[inQueue].next {
		own := t.Owner.Statement().Marks
		if t.parked {
			continue
		}
		leases, marks = append(leases, t), append(marks, own)
		for i, m := range own {
			if t.Granted <= long && m != 0 && slices.Index(own[:], m) == i && !f.knows(m) {
				if counts[m]++; counts[m] > counts[hot] {
					hot = m
				}
			}
		}
	}
	if counts[hot] < hotLeases {
		return
	}
	to := f.site.newFlow(f.statement, hot)
	f.site.hot++
	for i, t := range leases {
		if slices.Contains(marks[i][:], hot) {
			s.move(now, t, to)
		}
	}
	to.firstSeen, to.tables = to.running.head.Granted, f.tables
	to.warm, to.usual, to.settled = now, f.usual, true
}

// knows reports whether an argument was lately on time, or has a flow already.
func (f *flow) knows(m Mark) bool {
	return slices.ContainsFunc(f.recent[:], func(ms Marks) bool { return slices.Contains(ms[:], m) }) ||
		slices.ContainsFunc(f.site.flows, func(other *flow) bool { return other.mark == m })
}

// cool stops sending calls to the flow of an argument that has long made no difference.
func (f *flow) cool(now Time) {
	if f.expected() > 2*f.site.lobby.expected() {
		f.warm = now
	} else if now-f.warm > idleAfter {
		f.mark = ^Mark(0)
	}
}
