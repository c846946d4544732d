package sched

import (
	"cmp"
	"slices"
	"time"
)

// Proof: once a quarter of the pool is stuck, work must prove itself. Whatever has
// not begun and finished since then is held to the slow work's limit, which now
// leaves at least the last quarter free. So a locked table cannot take the pool,
// however many call sites use it. Work also counts as proved once other work has done the
// same to all its tables, if no stuck work does. One call at a time may try beyond the
// limit, unless it uses all the tables that the stuck work of several sites shares.
// Nobody is refused.

const (
	// No lease is stuck before this age, which a busy machine's scheduler can add to any.
	youngestStuck = 10 * time.Millisecond
	// A false alarm gives leases this much more time, and this many that end in time take it back.
	allowanceStep, allowanceLasts = 0.25, 300
)

type alarm struct {
	on       bool
	lastOne  bool // one connection is left, and work that has proved itself uses it
	blocked  bool // some of the stuck leases wait for the database
	since    Time
	cleared  int      // tries in a row that went well
	suspects []uint64 // sets of tables, as in Statement, that stuck flows share
	sound    uint64   // those that proved work uses, and no stuck work
	spare    *Ticket  // the try that is beyond the limit

	allowance float64 // the share by which a lease may be overdue and not stuck
	misled    Time    // when it last grew
}

func (a *alarm) stuckAfter(f *flow) Time { return scale(f.overdueAfter(), 1+a.allowance) }

// calibrate takes a lease that ended by itself. Where holds vary widely, some always
// look stuck. Only an alarm that kept callers waiting counts as false, since the
// allowance delays a true one, and leases that were stuck together count once.
func (a *alarm) calibrate(now Time, t *Ticket, waiting bool) {
	switch step := (1 + a.allowance) * allowanceStep; {
	case now-t.Granted <= a.stuckAfter(t.flow):
		a.allowance = max(0, a.allowance-step/allowanceLasts)
	case a.on && waiting && t.Granted > a.misled:
		a.allowance, a.misled = a.allowance+step, now
	}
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
		if f.mean > 0 && now-t.Granted > s.alarm.stuckAfter(f) {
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
	if a.on && f.proved <= a.since {
		if a.cleared++; f.stuck() {
			a.cleared = 0
		}
	}
}

// silentTables returns when the latest work got stuck, and those tables of the stuck work
// on which nothing later has finished. Leases on them need not be overdue to count as stuck.
func (s *Scheduler) silentTables() (tables uint64, began Time) {
	for _, f := range s.flows {
		if f.stuck() && f.held > 0 {
			tables, began = tables|f.tables, max(began, f.running.head.Granted)
		}
	}
	for _, f := range s.flows {
		if f.proved > began {
			tables &^= f.tables
		}
	}
	return tables, began
}

func (s *Scheduler) reviseAlarm() {
	a, stuck := &s.alarm, 0
	silent, began := s.silentTables()
	once, untried, proven := uint64(0), false, false
	a.suspects, a.sound, a.blocked = a.suspects[:0], 0, false
	for _, f := range s.flows {
		proven = proven || f.proved > a.since
		if !f.stuck() && (f.held == 0 || f.tables&silent == 0) {
			untried = untried || f.waiting > 0 && f.proved <= a.since
			continue
		}
		stuck += f.held
		a.blocked = a.blocked || f.stuck() && f.held > 0 && f.running.head.Owner.InSQL()
		// A table on which other work finishes is blamed only if the flow has no other.
		blamed := cmp.Or(f.tables&silent, f.tables)
		if shared := once & blamed; shared != 0 && !a.suspect(shared) {
			a.suspects = append(a.suspects, shared)
		}
		once |= blamed
	}
	switch a.lastOne = proven && a.blocked && stuck+1 >= s.limit; {
	case (8*stuck < s.limit || stuck < 2) && (!untried || a.cleared >= holdsToJudge) || !s.uses(Proof):
		a.on = false
	case 4*stuck >= s.limit && stuck >= 2 && !a.on:
		a.on, a.since, a.cleared = true, began, 0
		for _, c := range s.classes {
			c.lent = 0
		}
	}
	for _, f := range s.flows {
		if a.on && f.proved > a.since {
			a.sound |= f.tables &^ once
		}
	}
}

// suspect reports whether tables has all of some set that stuck flows share.
func (a *alarm) suspect(tables uint64) bool {
	return slices.ContainsFunc(a.suspects, func(set uint64) bool { return set&^tables == 0 })
}

// judge returns the tier of a flow that looks quick.
func (a *alarm) judge(f *flow) tier {
	switch {
	case !a.on, f.proved > a.since, f.tables != 0 && f.tables&^a.sound == 0:
		return quick
	case a.suspect(f.tables), a.lastOne && f.count < holdsToJudge && f.patience > Never/2: // it can wait
		return slow
	}
	return onTrial
}
