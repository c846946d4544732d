package fleet

import "time"

// seating is what a leader reserves before it lends: a floor and a control
// connection, together a seat, for each of MaxInstances, by the strictest of the instances' configs.
type seating struct {
	// unreserved is the budget less the empty seats and the connections outside
	// the caps. The floors of the accounts have yet to come out of it.
	unreserved int
	// half is half of an even split, or zero if every floor is fixed.
	half int
	// unknown is the floor of an instance that has no report. It may be one that
	// is cut from the store and has no connection open, and so looks dead.
	unknown int
	// mixed means that an instance of the first release could become the leader.
	mixed bool
}

func seatingOf(cfg Config, accounts map[string]*account) seating {
	s := seating{unknown: cfg.firstFloor()}
	budget, seats, outside, halves := cfg.Budget, cfg.MaxInstances, 0, cfg.floorRule() == halfSplit
	for _, a := range accounts {
		if outside += a.Outside; a.Beat == 0 || a.Leaving {
			continue
		}
		budget, seats = min(budget, a.Budget), max(seats, a.MaxInstances)
		if a.FloorRule == halfSplit {
			halves = true
		} else {
			s.unknown, s.mixed = max(s.unknown, a.Floor), s.mixed || a.FloorRule == firstRelease
		}
	}
	if halves {
		// It is rounded up, unless that many floors would not fit.
		s.half = min((budget+2*seats-1)/(2*seats), (budget-outside)/seats-controlConns)
		s.unknown = max(s.unknown, s.half)
	}
	s.unreserved = budget - outside - len(accounts)*controlConns - max(0, seats-len(accounts))*(s.unknown+controlConns)
	return s
}

// floorOf returns the floor to reserve for an account.
func (s seating) floorOf(a *account, now time.Duration) int {
	switch {
	case a.Beat == 0:
		return s.unknown
	case a.FloorRule != halfSplit || a.Leaving:
		return a.Floor
	case a.active(now):
		return max(a.Floor, min(s.half, a.Max))
	}
	return max(a.Floor, s.half) // a grant may have raised it since its last report
}

// grantedFloor returns how much of its share an instance may keep without a lease.
func (s seating) grantedFloor(a *account) int {
	if a.FloorRule != halfSplit || s.mixed {
		return 0
	}
	return max(0, s.half)
}
