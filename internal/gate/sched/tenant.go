package sched

import (
	"container/heap"
	"maps"
)

const (
	// Idle tenants are forgotten once a lane has this many more than it needs.
	spareTenants = 1024
	// A tenant can fall this many holds behind and catch up.
	tenantCredit = 8
)

// tenant is one tenant's queue in a lane.
type tenant struct {
	of    *tenants
	queue list
	work  Time
	// used is the connection time it has had, on the lane's clock.
	used    Time
	running int
	place   int // in turns, while it has waiters
}

// tenants gives each tenant of a lane equal connection time: whoever has used
// the least goes next. Work with no tenant counts as one tenant.
type tenants struct {
	nobody  tenant
	named   map[string]*tenant
	turns   turns
	clock   Time // what the last tenant served had used
	longest *tenant
	pruneAt int
}

func (ts *tenants) find(name string) *tenant {
	if name == "" {
		return &ts.nobody
	}
	return ts.named[name]
}

func (ts *tenants) add(t *Ticket) {
	own := ts.find(t.Tenant)
	if own == nil {
		own = ts.create(t.Tenant)
	}
	own.of, t.tenant = ts, own
	own.queue.enqueue(t)
	own.work += t.cost
	if own.queue.len > ts.longest.queue.len {
		ts.longest = own
	}
	if own.queue.len == 1 {
		// Idle time earns only the credit that bridges the gaps in a short queue.
		own.used = max(own.used, ts.clock-tenantCredit*t.cost)
		heap.Push(&ts.turns, own)
	}
}

func (ts *tenants) create(name string) *tenant {
	if ts.named == nil {
		ts.named = map[string]*tenant{}
	}
	if len(ts.named) > ts.pruneAt+spareTenants {
		maps.DeleteFunc(ts.named, func(_ string, t *tenant) bool { return t.queue.len+t.running == 0 })
		ts.pruneAt = 2 * len(ts.named)
	}
	ts.named[name] = &tenant{}
	return ts.named[name]
}

func (ts *tenants) removed(t *Ticket) {
	t.tenant.work -= t.cost
	if t.tenant.queue.len == 0 {
		heap.Remove(&ts.turns, t.tenant.place)
	}
}

// charge bills a lease's expected hold in advance, or a tenant could take
// every connection before its first lease ends.
func (own *tenant) charge(t *Ticket) {
	if own == nil {
		return
	}
	own.of.clock = max(own.of.clock, own.used)
	own.running++
	t.cost = max(t.flow.hold(), 1)
	own.bill(t.cost)
}

func (own *tenant) settle(t *Ticket, hold Time) {
	if own != nil {
		own.running--
		own.bill(hold - t.cost)
	}
}

func (own *tenant) bill(d Time) {
	own.used += d
	if own.queue.len > 0 {
		heap.Fix(&own.of.turns, own.place)
	}
}

// turns is a heap of the tenants that have waiters.
type turns []*tenant

func (h *turns) Len() int { return len(*h) }

func (h *turns) Less(i, j int) bool {
	a, b := (*h)[i], (*h)[j]
	if a.used != b.used || a.queue.len == 0 || b.queue.len == 0 {
		return a.used < b.used
	}
	return a.queue.head.serial < b.queue.head.serial
}

func (h *turns) Swap(i, j int) {
	s := *h
	s[i], s[j] = s[j], s[i]
	s[i].place, s[j].place = i, j
}

func (h *turns) Push(x any) {
	if t, ok := x.(*tenant); ok {
		t.place = len(*h)
		*h = append(*h, t)
	}
}

func (h *turns) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return t
}
