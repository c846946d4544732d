package sched

import "maps"

// Share: no kind of work takes more than its share of the connections while
// others want theirs. Each tenant has an account, and so has each flow of work
// with no tenant. A free connection goes to the account that holds the fewest.
// An account also adds up the connection time that it has had, which breaks ties
// between tenants and tells who asks for more than a share.

const (
	// An account can fall this many holds behind and catch up. With less, modest
	// work is shed at each small burst of its own.
	credit = 2 * memory
	// A pick looks at no more queues than this, which bounds its cost.
	queuesSearched = 64
	// Idle tenants are forgotten once a class has this many more than it needs.
	spareTenants = 1024
)

type account struct {
	running, waiting int
	used             [tiers]Time // on the class's clocks
	tenant           bool
}

// shares holds the accounts of a class's tenants.
type shares struct {
	clock   [tiers]Time // the most that an account had used when it was served
	tenants map[string]*account
	pruneAt int
}

func (sh *shares) accountOf(t *Ticket) *account {
	if t.Tenant == "" {
		return &t.flow.account
	}
	if sh.tenants[t.Tenant] == nil {
		if sh.tenants == nil {
			sh.tenants = map[string]*account{}
		}
		if len(sh.tenants) > sh.pruneAt+spareTenants {
			maps.DeleteFunc(sh.tenants, func(_ string, a *account) bool { return a.running+a.waiting == 0 })
			sh.pruneAt = 2 * len(sh.tenants)
		}
		sh.tenants[t.Tenant] = &account{tenant: true}
	}
	return sh.tenants[t.Tenant]
}

// charge bills a lease's expected hold in advance. Release settles the rest.
func (t *Ticket) charge() {
	used, clock := &t.account.used[t.lane.tier], &t.Class.clock[t.lane.tier]
	t.cost = max(t.flow.mean, 1)
	if *used = max(*used, *clock-credit*t.cost); !t.lane.started {
		*clock = max(*clock, *used)
	}
	*used += t.cost
}

// greedy reports whether what an account has had and waits for is its share or more.
// Its first waiter always has a place.
func (l *lane) greedy(f *flow, a *account) bool {
	clock := l.class.clock[l.tier]
	return a.waiting > 1 && max(a.used[l.tier], clock-credit*f.mean)+Time(a.waiting)*f.mean > clock
}

// neediest returns the queue of a lane that is to be served next.
func (l *lane) neediest(now Time) *queue {
	best, step := l.first, func(q *queue) *queue { return q.next }
	if l.newestFirst {
		best, step = l.last, func(q *queue) *queue { return q.prev }
	}
	for q, n := step(best), 1; q != nil && n < queuesSearched && (best.account.running > 0 || best.debt() > 0); q, n = step(q), n+1 {
		if l.newestFirst && now-q.tail.Arrived > l.freshFor() {
			break // the callers from here on are no longer fresh
		}
		if q.needier(best) {
			best = q
		}
	}
	return best
}

func (q *queue) debt() Time {
	if !q.account.tenant {
		return 0
	}
	return max(0, q.account.used[q.lane.tier]-q.lane.class.clock[q.lane.tier])
}

func (q *queue) needier(other *queue) bool {
	if a, b := q.account.running, other.account.running; a != b {
		return a < b
	}
	return q.debt() < other.debt()
}

// before orders the queues of two lanes.
func (q *queue) before(other *queue) bool {
	if first := q.cutsIn(other); first || other.cutsIn(q) {
		return first
	}
	return q.needier(other) || !other.needier(q) && q.head.serial < other.head.serial
}

// cutsIn reports whether q holds started requests that go ahead of the other's new
// ones. Slow ones do not go ahead of quick work, nor a flood of them ahead of needier work.
func (q *queue) cutsIn(other *queue) bool {
	flood := q.lane.waiting > q.lane.class.running+slack && other.flow.site.next != q.flow // or the other would only add to it
	return q.started && !other.started && (q.lane.tier == quick || other.lane.tier != quick) && (!flood || !other.needier(q))
}
