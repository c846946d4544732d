// Package inbound admits a server's requests, and says afterwards whether the
// client may send a failed one again. It knows no protocol: use it to write an
// adapter for a web or RPC framework. httpgate and contrib/grpc are two such
// adapters.
package inbound

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	engine "github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

// Config configures a [Guard]. The zero value is ready to use.
type Config struct {
	// Adapter is the name that the errors of [New] begin with. Empty means "inbound".
	Adapter string
	// Timeout gives a deadline to a request whose Work has none. It never
	// extends one that the request already has. Zero means none.
	Timeout time.Duration
	// MaxInFlight bounds the handlers that run at once in each class. Retries,
	// hedges and clients that lowered their class may fill only three quarters
	// of a bound. A class with no entry is bounded only by the gate's queue.
	MaxInFlight map[poolgate.Class]int
}

// Guard admits the requests of one server. It is safe for concurrent use.
type Guard struct {
	gate    *engine.Gate
	bounds  map[poolgate.Class]int
	classes sync.Map // of *class by name, for classes that the gate knows
	keys    keys
	timeout time.Duration
}

type class struct {
	bound                       int64 // zero for none
	inFlight                    atomic.Int64
	attempts                    [attemptKinds]atomic.Uint64
	refusedEarly, refusedInside atomic.Uint64
}

// New returns a guard for handlers that use gate.
func New(gate *poolgate.Gate, cfg Config) (*Guard, error) {
	pkg, timeout, bounds := cmp.Or(cfg.Adapter, "inbound"), cfg.Timeout, cfg.MaxInFlight
	if gate == nil {
		return nil, fmt.Errorf("%s: the gate is nil; pass pool.Gate()", pkg)
	}
	g := &Guard{gate: (*engine.Gate)(gate), bounds: maps.Clone(bounds), timeout: timeout}
	var errs []error
	if timeout < 0 {
		errs = append(errs, fmt.Errorf("%s: Config.Timeout is %v; want zero or more", pkg, timeout))
	}
	for _, name := range slices.Sorted(maps.Keys(bounds)) {
		if g.gate.Class(string(name)).Name != string(name) {
			errs = append(errs, fmt.Errorf("%s: Config.MaxInFlight names the class %q; want a built-in class or one in the gate's Config.Classes", pkg, name))
		}
		if bounds[name] < 0 {
			errs = append(errs, fmt.Errorf("%s: Config.MaxInFlight[%q] is %d; want zero or more", pkg, name, bounds[name]))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	return g, nil
}

// Enter labels a request, and returns the context for its handler. If the error
// is not nil the request is refused: do not run the handler, and pass the context
// and the error to [Explain]. Either way, call end once, after the reply. Enter
// never waits.
//
// Call it on the goroutine that runs the handler. Until end, the calls that this
// goroutine makes to a database count as the request's, whatever their context.
func (g *Guard) Enter(ctx context.Context, w Work, r Request) (_ context.Context, end func(), _ error) {
	outer := tags.From(ctx)
	c := &call{Context: ctx, tags: *outer, forwards: r.Forwards}
	c.idempotent = w.Idempotent || r.ReadOnly && callOf(ctx) == nil
	// A request that was begun further out keeps its record, or what it has
	// already done would be forgotten.
	c.tags.Request = cmp.Or(outer.Request, &c.request)
	c.tags.Tenant = cmp.Or(w.Tenant, outer.Tenant)
	c.given = cmp.Or(string(w.Class), outer.Class)

	var earlier *call // of the same request, if it has been through a guard already
	if outer.Request != nil {
		earlier = callOf(ctx)
	}
	var outerVisit *engine.Visit
	if earlier != nil {
		c.follow(earlier)
		outerVisit = &earlier.visit
	}
	c.name(&w, &r)
	if earlier != nil && w.Class == "" && outer.Class == earlier.tags.Class {
		c.given = earlier.given
	}
	own := g.gate.Class(c.given)
	c.class, c.tags.Class = g.class(own.Name), cmp.Or(g.lower(own, r.header(classHeader)), c.given)

	kind := declaredAttempt(&r)
	if key := r.header(keyHeader); key != "" && earlier == nil {
		kind = max(kind, g.keys.begin(&c.key, c.tags.Tenant, c.tags.Operation, key))
	}
	if kind != original && !c.tags.Request.Repeat {
		c.tags.Request.Repeat = true
	}
	if timeout := cmp.Or(w.Timeout, g.timeout); timeout > 0 {
		c.expires = time.Now().Add(timeout)
		c.Context, c.cancel = context.WithDeadline(ctx, c.expires)
	}
	v := &c.visit
	v.Tags, v.Class, v.Client, v.Handler, v.Deadline = &c.tags, c.given, ctx, c, c.tags.Deadline(c.Context)
	g.gate.Begin(v, outerVisit)

	var err error
	if earlier == nil || earlier.class != c.class {
		c.class.attempts[kind].Add(1)
		err = g.place(c)
	}
	if err == nil && !w.Degrades {
		if err = g.gate.Shedding(c); err == nil {
			err = g.gate.TooLate(c, v)
		}
	}
	if err != nil {
		c.class.refusedEarly.Add(1)
		c.counted.Store(true)
		if c.outermost() {
			c.repeatable.Store(true)
		}
	}
	return c, c.end, err
}

// place counts c as in flight. It counts in the class that the server gave it,
// so a client that lowers its class neither escapes one bound nor fills another.
func (g *Guard) place(c *call) error {
	bound := c.class.bound
	if c.tags.Request.Repeat || c.tags.Class != c.given {
		// Repeats and lowered requests wait longest in the gate, so they may not
		// take the last quarter of the places.
		bound -= bound / 4
	}
	if !c.class.take(bound) {
		// It is admitted all the same unless the gate enforces.
		if err := g.gate.Crowded(c); err != nil {
			return err
		}
		c.class.inFlight.Add(1)
	}
	c.inFlight = true
	return nil
}

// take claims a place unless bound are taken. Requests that are being turned
// away never count, so a flood cannot lock out the places that come free.
func (c *class) take(bound int64) bool {
	for {
		n := c.inFlight.Load()
		if bound > 0 && n >= bound {
			return false
		}
		if c.inFlight.CompareAndSwap(n, n+1) {
			return true
		}
	}
}

// lower returns the class that a client asks for, or "" if that would gain it
// anything: priority, a reserve, or a way round a cap, pause or time limit.
func (g *Guard) lower(own *engine.Class, asked string) string {
	if asked == "" {
		return ""
	}
	other := g.gate.Class(asked)
	if other.Name != asked {
		asked = strings.ToLower(asked)
		other = g.gate.Class(asked)
	}
	if other.Name != asked || other.Priority >= own.Priority || other.Reserve > 0 ||
		own.Paused || own.MaxConns > 0 || looser(other.MaxStatement, own.MaxStatement) || looser(other.MaxHold, own.MaxHold) {
		return ""
	}
	return other.Name
}

// looser compares limits of which zero is none.
func looser(limit, than time.Duration) bool { return than > 0 && (limit == 0 || limit > than) }

func (g *Guard) class(name string) *class {
	c, ok := g.classes.Load(name)
	if !ok {
		c, _ = g.classes.LoadOrStore(name, &class{bound: int64(g.bounds[poolgate.Class(name)])})
	}
	return c.(*class)
}

// ClassStats describes the requests of one class. Totals count from the start.
type ClassStats struct {
	// InFlight is how many handlers are running.
	InFlight int
	// Every request is one of an original, a retry, and a hedge: a copy that
	// arrived while another with its idempotency key was in flight.
	Originals, Retries, Hedges uint64
	// RefusedEarly counts the requests whose handler never ran, and
	// RefusedInside those whose handler failed after a refusal.
	RefusedEarly, RefusedInside uint64
}

// Stats returns the counts of each class that has had a request.
func (g *Guard) Stats() map[poolgate.Class]ClassStats {
	stats := map[poolgate.Class]ClassStats{}
	for name, value := range g.classes.Range {
		c := value.(*class)
		stats[poolgate.Class(name.(string))] = ClassStats{
			InFlight:  int(c.inFlight.Load()),
			Originals: c.attempts[original].Load(), Retries: c.attempts[retry].Load(), Hedges: c.attempts[hedge].Load(),
			RefusedEarly: c.refusedEarly.Load(), RefusedInside: c.refusedInside.Load(),
		}
	}
	return stats
}
