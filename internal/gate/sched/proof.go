package sched

import "time"

// Proof: once a quarter of the pool is stuck, work must prove itself. Whatever has
// not finished since then is held to the slow work's limit, which now leaves at
// least the last quarter free. So a locked table cannot take the pool, however
// many call sites use it. One call at a time may try beyond that limit, unless
// it does the same to a table as the stuck work of several sites. Nobody is refused.

// No lease is stuck before this age, which a busy machine's scheduler can add to any.
const youngestStuck = 10 * time.Millisecond

type alarm struct {
	on       bool
	lastOne  bool // one connection is left, and work that has proved itself uses it
	blocked  bool // some of the stuck leases wait for the database
	since    Time
	cleared  int     // tries in a row that went well
	suspects uint64  // tables, as in Statement
	spare    *Ticket // the try that is beyond the limit
}

// reviseAge finds the leases of f that its history does not explain. One that a
// later lease has overtaken is only unlucky, unless there are many.
func (s *Scheduler) reviseAge(now Time, f *flow) {
	f.age, f.overdue = 0, 0
	var newest *Ticket
	for t := f.running.head; t != nil && now-t.Granted > 2*f.mean; t = t.links[inQueue].next {
		if t.parked {
			continue
		}
		if f.age == 0 && t.Granted >= f.lastStart {
			f.age = now - t.Granted
		}
		if f.mean > 0 && now-t.Granted > f.overdueAfter() {
			f.overdue++
			newest = t
		}
	}
	switch {
	case newest == nil:
	case newest.Granted >= f.lastStart:
		f.tables |= newest.Owner.Statement().Tables
	case 2*f.overdue > s.limit:
		f.age = max(f.age, now-newest.Granted)
	default:
		f.overdue = 0
	}
}

func (f *flow) stuck() bool { return f.overdue > 0 }

// learn counts a try by work that had yet to prove itself.
func (a *alarm) learn(f *flow) {
	if a.on && f.finished <= a.since {
		if a.cleared++; f.stuck() {
			a.cleared = 0
		}
	}
}

func (s *Scheduler) reviseAlarm() {
	a, stuck, began := &s.alarm, 0, Time(0)
	once, untried, proven := uint64(0), false, false
	a.suspects, a.blocked = 0, false
	for _, f := range s.flows {
		if !f.stuck() {
			untried = untried || f.waiting > 0 && f.finished <= a.since
			proven = proven || f.finished > a.since
			continue
		}
		if stuck += f.held; f.held > 0 {
			began = max(began, f.running.head.Granted)
			a.blocked = a.blocked || f.running.head.Owner.InSQL()
		}
		a.suspects |= once & f.tables
		once |= f.tables
	}
	switch a.lastOne = proven && a.blocked && stuck+1 >= s.limit; {
	case (8*stuck < s.limit || stuck < 2) && (!untried || a.cleared >= holdsToJudge) || !s.uses(Proof):
		a.on = false
	case 4*stuck >= s.limit && stuck >= 2 && !a.on:
		a.on, a.since, a.cleared = true, began, 0
	}
}

// judge returns the tier of a flow that looks quick.
func (a *alarm) judge(f *flow) tier {
	switch {
	case !a.on || f.finished > a.since:
		return quick
	case f.tables&a.suspects != 0, a.lastOne && f.count < holdsToJudge && f.patience > Never/2: // it can wait
		return slow
	}
	return onTrial
}
