// Package inbound is what the HTTP middleware and the gRPC interceptors have in
// common: it labels and admits a request, and says afterwards whether the
// client may send it again.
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
	"github.com/poolgate/poolgate/internal/hook"
	"github.com/poolgate/poolgate/internal/tags"
)

// Work is what the server says about a request. The public types of the same
// name explain the fields.
type Work struct {
	Class      poolgate.Class
	Operation  string
	Route      string // the operation, unless it or the context names another
	Tenant     string
	Timeout    time.Duration
	Idempotent bool
	Degrades   bool
}

// Counts describes the requests of one class. Totals count from the start.
type Counts struct {
	// InFlight is how many handlers are running.
	InFlight int
	// Every request is one of an original, a retry, and a hedge: a copy that
	// arrived while another with its idempotency key was in flight.
	Originals, Retries, Hedges uint64
	// RefusedEarly counts the requests whose handler never ran, and
	// RefusedInside those whose handler failed after a refusal.
	RefusedEarly, RefusedInside uint64
}

// Door admits the requests of one server. It is safe for concurrent use.
type Door struct {
	gate    hook.Gate
	bounds  map[poolgate.Class]int
	classes sync.Map // of *class by name, for classes that the gate knows
	keys    keys
}

type class struct {
	bound                       int64 // zero for none
	inFlight                    atomic.Int64
	attempts                    [attemptKinds]atomic.Uint64
	refusedEarly, refusedInside atomic.Uint64
}

// New checks the settings that both protocols have. Its errors begin with pkg.
func New(pkg string, gate *poolgate.Gate, timeout time.Duration, bounds map[poolgate.Class]int) (*Door, error) {
	if gate == nil {
		return nil, fmt.Errorf("%s: the gate is nil; pass pool.Gate()", pkg)
	}
	d := &Door{gate: hook.Of(gate), bounds: maps.Clone(bounds)}
	var errs []error
	if timeout < 0 {
		errs = append(errs, fmt.Errorf("%s: Config.Timeout is %v; want zero or more", pkg, timeout))
	}
	for _, name := range slices.Sorted(maps.Keys(bounds)) {
		if d.gate.Class(string(name)).Name != string(name) {
			errs = append(errs, fmt.Errorf("%s: Config.MaxInFlight names the class %q; want a built-in class or one in the gate's Config.Classes", pkg, name))
		}
		if bounds[name] < 0 {
			errs = append(errs, fmt.Errorf("%s: Config.MaxInFlight[%q] is %d; want zero or more", pkg, name, bounds[name]))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	return d, nil
}

// Enter starts c, which the caller allocates so that it can be part of
// something larger. It returns the handler's context, or the refusal if the
// handler must not run. Either way the caller must call c.End.
func (d *Door) Enter(ctx context.Context, c *Call, w Work, header Header) (context.Context, error) {
	outer := tags.From(ctx)
	w.Class = cmp.Or(w.Class, poolgate.Class(outer.Class))
	w.Operation = cmp.Or(w.Operation, outer.Operation, w.Route)
	w.Tenant = cmp.Or(w.Tenant, outer.Tenant)
	w.Class, c.class = d.classOf(w.Class, first(header, classHeader))
	c.idempotent = w.Idempotent

	// A request that was begun further out keeps its record, or what it has
	// already done would be forgotten.
	c.request = cmp.Or(outer.Request, &c.own)
	kind := declaredAttempt(header)
	if key := first(header, keyHeader); key != "" && (outer.Request == nil || callOf(ctx) == nil) {
		kind = max(kind, d.keys.begin(&c.key, w.Tenant, w.Operation, key))
	}
	if kind != original {
		c.request.Repeat = true
	}
	c.class.attempts[kind].Add(1)

	c.Context, c.tags = ctx, *outer
	c.tags.Class, c.tags.Operation, c.tags.Tenant, c.tags.Request = string(w.Class), w.Operation, w.Tenant, c.request
	if w.Timeout > 0 {
		c.deadline.start(c.Context, w.Timeout)
		c.Context = &c.deadline
	}
	if err := d.admit(c, w.Degrades); err != nil {
		c.class.refusedEarly.Add(1)
		c.counted.Store(true)
		return c, err
	}
	return c, nil
}

func (d *Door) admit(c *Call, degrades bool) error {
	bound := c.class.bound
	if c.request.Repeat {
		// The last quarter is for originals.
		bound -= bound / 4
	}
	if !c.class.take(bound) {
		// It is admitted all the same unless the gate enforces.
		if err := d.gate.Crowded(c); err != nil {
			return err
		}
		c.class.inFlight.Add(1)
	}
	c.inFlight = true
	if degrades {
		return nil
	}
	return d.gate.Shedding(c)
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

// classOf returns the class for the gate, and the one that the request counts
// in. A client gets the class it asks for only if that gains it nothing: no
// priority, no reserve and no way round a bound, cap, pause or time limit.
func (d *Door) classOf(given poolgate.Class, asked string) (poolgate.Class, *class) {
	own := d.gate.Class(string(given))
	counted := d.class(own.Name)
	if asked == "" {
		return given, counted
	}
	other := d.gate.Class(asked)
	if other.Name != asked {
		asked = strings.ToLower(asked)
		other = d.gate.Class(asked)
	}
	if other.Name != asked || other.Priority >= own.Priority || other.Reserve > 0 ||
		own.Confined || looser(other.MaxStatement, own.MaxStatement) || looser(other.MaxHold, own.MaxHold) {
		return given, counted
	}
	if lower := d.class(other.Name); lower.bound > 0 || counted.bound == 0 {
		counted = lower
	}
	return poolgate.Class(other.Name), counted
}

// looser compares limits of which zero is none.
func looser(limit, than time.Duration) bool { return than > 0 && (limit == 0 || limit > than) }

func (d *Door) class(name string) *class {
	c, ok := d.classes.Load(name)
	if !ok {
		c, _ = d.classes.LoadOrStore(name, &class{bound: int64(d.bounds[poolgate.Class(name)])})
	}
	return c.(*class)
}

// Stats returns the counts of each class that has been named by a request.
func (d *Door) Stats() map[poolgate.Class]Counts {
	stats := map[poolgate.Class]Counts{}
	for name, value := range d.classes.Range {
		c := value.(*class)
		stats[poolgate.Class(name.(string))] = Counts{
			InFlight:  int(c.inFlight.Load()),
			Originals: c.attempts[original].Load(), Retries: c.attempts[retry].Load(), Hedges: c.attempts[hedge].Load(),
			RefusedEarly: c.refusedEarly.Load(), RefusedInside: c.refusedInside.Load(),
		}
	}
	return stats
}
