package gate

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

// Visit is one request under one middleware. While it lasts, a call that its
// goroutine makes with a context of no request is adopted: it gets the request's
// labels and place in the queue, but neither its deadline nor its cancellation.
//
// The middleware fills in the exported fields before [Gate.Begin].
type Visit struct {
	Tags *tags.Tags
	// Class is the one that the server gave. What a client asks for never applies to an adopted call.
	Class string
	// Client ends when the client leaves.
	Client context.Context
	// Handler is the context that the handler is given.
	Handler context.Context
	// Deadline is zero for none.
	Deadline time.Time
	// Mount is set if Tags.Operation may stand for several routes.
	Mount *Mount

	gate      *Gate
	outer     *Visit // of the same request, under a middleware further out
	goroutine uint64
	next      *Visit // in its bucket
	due       sched.Time
	stay      *stay // its own, or that of an outer visit to the same gate
	own       stay
}

// stay is what one gate knows of one request.
type stay struct {
	first  *Visit
	began  sched.Time
	leased atomic.Bool

	// Guarded by the gate's mu.
	route  *route
	used   sched.Time // the usual holds of its leases so far
	inGate sched.Time // the time that they took in fact, waits included
	voted  bool       // on its route's patience
	late   bool       // it has been counted as late
	waited bool       // a survey has seen it
	excess bool       // it came to a standing queue that was long enough
	served bool       // it has been set aside, and had its turn
}

// VisitKey is the key for which a middleware's context returns its *Visit.
type VisitKey struct{}

// visits finds a visit by its goroutine. All gates share it, since a handler may use several pools.
var visits [1024]bucket

type bucket struct {
	mu   sync.Mutex
	head atomic.Pointer[Visit] // the newest
}

func bucketOf(goroutine uint64) *bucket { return &visits[goroutine%uint64(len(visits))] }

// Begin starts v on the goroutine that will run its handler. outer may be nil.
func (g *Gate) Begin(v, outer *Visit) {
	v.gate, v.outer, v.goroutine, v.due = g, outer, stack.Goroutine(), g.timeOf(v.Deadline)
	if outer = outer.at(g); outer != nil {
		v.stay = outer.stay
	} else {
		v.stay, v.own.first, v.own.began = &v.own, v, g.now()
	}
	if !g.door.guarded.Load() {
		g.door.guarded.Store(true)
	}
	if v.goroutine != 0 {
		b := bucketOf(v.goroutine)
		b.mu.Lock()
		v.next = b.head.Swap(v)
		b.mu.Unlock()
	}
}

// End says that the handler has returned.
func (v *Visit) End() {
	b := bucketOf(v.goroutine)
	b.mu.Lock()
	if !b.head.CompareAndSwap(v, v.next) {
		for before := b.head.Load(); before != nil; before = before.next {
			if before.next == v {
				before.next = v.next
			}
		}
	}
	v.next = nil
	b.mu.Unlock()

	if v.Mount != nil {
		v.Mount.Pattern = nil // whatever keeps the context need not keep the request too
	}
	if g, s := v.gate, &v.own; s.leased.Load() {
		answered := v.Client.Err() == nil
		g.mu.Lock()
		s.route.learn(g.now(), s, answered)
		g.mu.Unlock()
	}
}

// CurrentVisit returns the innermost visit on the calling goroutine, or nil.
func CurrentVisit() *Visit { return visitOn(stack.Goroutine()) }

func visitOn(goroutine uint64) *Visit {
	b := bucketOf(goroutine)
	if b.head.Load() == nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	v := b.head.Load()
	for v != nil && v.goroutine != goroutine {
		v = v.next
	}
	return v
}

// at returns v, or the nearest visit further out, that is to g.
func (v *Visit) at(g *Gate) *Visit {
	for v != nil && v.gate != g {
		v = v.outer
	}
	return v
}

// member is the part of a lease that ties it to a visit.
type member struct {
	visit   *Visit
	path    uint32 // tells its route from others with its operation and call stack
	adopted bool
	aside   bool // guarded by the gate's mu
}

// findVisit ties l to its request's visit, if it has one. It runs before the gate's lock is taken.
func (l *Lease) findVisit(ctx context.Context) {
	if l.tags.Request != nil {
		if v, _ := ctx.Value(VisitKey{}).(*Visit); v != nil && v.Tags.Request == l.tags.Request {
			l.visit = v
		}
		return
	}
	v := visitOn(l.goroutine)
	if v == nil {
		return
	}
	l.visit, l.adopted = v, true
	if t := v.Tags; l.tags.IsNone() && t.Class == "" && t.KeyLimit == 0 && t.Budget.IsZero() { // as usual, so nothing is copied
		l.tags = t
		return
	}
	own := *l.tags
	own.Request, own.Operation, own.Tenant = v.Tags.Request, cmp.Or(own.Operation, v.Tags.Operation), cmp.Or(own.Tenant, v.Tags.Tenant)
	if own.Labels == nil {
		own.Labels = v.Tags.Labels
	}
	l.tags = &own
}

// joinVisitLocked settles the class and the name of a call that has a visit.
func (l *Lease) joinVisitLocked(now sched.Time) {
	v := l.visit
	// Config.Callers knows more about an adopted call than its request does.
	if l.adopted && v.Class != "" && l.tags.Class == "" && l.class.Name == defaultClass {
		l.class = l.policy.class(v.Class)
	}
	if v.Mount == nil || l.tags.Operation != v.Tags.Operation {
		return
	}
	name, shared := l.routeNameLocked()
	if name != l.tags.Operation {
		own := *l.tags
		own.Operation, l.tags = name, &own
	}
	// Routes that share a call, such as a login lookup, must not share its queue.
	if s := l.stay(); shared && s != nil {
		if r := l.gate.door.routes.of(s, now); r != nil && r.finished >= routeSettled {
			l.path = r.id
		}
	}
}

// stay returns nil unless the request of l came through this gate's middleware.
func (l *Lease) stay() *stay {
	if v := l.visit.at(l.gate); v != nil {
		return v.stay
	}
	return nil
}

// chargeLocked adds a lease that has ended to the cost of its request.
func (l *Lease) chargeLocked(now sched.Time) {
	d, t := &l.gate.door, &l.ticket
	d.moved = true
	s := l.stay()
	if s == nil || d.routes.of(s, now) == nil {
		return
	}
	if !t.Unsheddable {
		s.route.first = t.Op
	}
	s.used += t.UsualHold()
	s.inGate += now - t.Arrived
	s.leased.Store(true)
}
