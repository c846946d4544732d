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
	"github.com/poolgate/poolgate/internal/gate/tags"
	"github.com/poolgate/poolgate/internal/hook"
)

// Work has the fields of httpgate.Work, which explains them.
type Work struct {
	Class                poolgate.Class
	Operation, Tenant    string
	Timeout              time.Duration
	Idempotent, Degrades bool
}

// Door admits the requests of one server. It is safe for concurrent use.
type Door struct {
	gate    hook.Gate
	bounds  map[poolgate.Class]int
	classes sync.Map // of *class by name, for classes that the gate knows
	keys    keys
	untied  untied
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
// something larger. The route names the operation unless w or ctx does. Unless
// Enter returns a refusal, the handler runs with c for its context. Either way
// the caller must call c.End.
func (d *Door) Enter(ctx context.Context, c *Call, w Work, route string, header Header) error {
	outer := tags.From(ctx)
	c.Context, c.tags, c.idempotent = ctx, *outer, w.Idempotent
	// A request that was begun further out keeps its record, or what it has
	// already done would be forgotten.
	c.tags.Request = cmp.Or(outer.Request, &c.request)
	c.tags.Operation = cmp.Or(w.Operation, outer.Operation, route)
	c.tags.Tenant = cmp.Or(w.Tenant, outer.Tenant)
	c.given = cmp.Or(string(w.Class), outer.Class)

	var earlier *Call // of the same request, if it has been through a door already
	if outer.Request != nil {
		earlier = callOf(ctx)
	}
	if earlier != nil {
		c.follow(earlier)
	}
	if earlier != nil && w.Class == "" && outer.Class == earlier.tags.Class {
		c.given = earlier.given
	}
	own := d.gate.Class(c.given)
	c.class, c.tags.Class = d.class(own.Name), cmp.Or(d.lower(own, first(header, classHeader)), c.given)

	kind := declaredAttempt(header)
	if key := first(header, keyHeader); key != "" && earlier == nil {
		kind = max(kind, d.keys.begin(&c.key, c.tags.Tenant, c.tags.Operation, key))
	}
	if kind != original && !c.tags.Request.Repeat {
		c.tags.Request.Repeat = true
	}
	if w.Timeout > 0 {
		c.deadline.start(ctx, w.Timeout, &d.untied)
		c.Context = &c.deadline
	}

	var err error
	if earlier == nil || earlier.class != c.class {
		c.class.attempts[kind].Add(1)
		err = d.place(c)
	}
	if err == nil && !w.Degrades {
		err = d.gate.Shedding(c)
	}
	if err != nil {
		c.class.refusedEarly.Add(1)
		c.counted.Store(true)
		if c.outermost() {
			c.repeatable.Store(true)
		}
	}
	return err
}

// place counts c as in flight. It counts in the class that the server gave it,
// so a client that lowers its class neither escapes one bound nor fills another.
func (d *Door) place(c *Call) error {
	bound := c.class.bound
	if c.tags.Request.Repeat || c.tags.Class != c.given {
		// These wait longest in the gate, so the last quarter is kept from them.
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
func (d *Door) lower(own hook.Class, asked string) string {
	if asked == "" {
		return ""
	}
	other := d.gate.Class(asked)
	if other.Name != asked {
		asked = strings.ToLower(asked)
		other = d.gate.Class(asked)
	}
	if other.Name != asked || other.Priority >= own.Priority || other.Reserve > 0 ||
		own.Confined || looser(other.MaxStatement, own.MaxStatement) || looser(other.MaxHold, own.MaxHold) {
		return ""
	}
	return other.Name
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

// Stats returns the counts of each class that has had a request. S is
// httpgate.ClassStats, which explains the fields.
func Stats[S ~struct {
	InFlight                                                int
	Originals, Retries, Hedges, RefusedEarly, RefusedInside uint64
}](d *Door) map[poolgate.Class]S {
	stats := map[poolgate.Class]S{}
	for name, value := range d.classes.Range {
		c := value.(*class)
		stats[poolgate.Class(name.(string))] = S{
			InFlight:  int(c.inFlight.Load()),
			Originals: c.attempts[original].Load(), Retries: c.attempts[retry].Load(), Hedges: c.attempts[hedge].Load(),
			RefusedEarly: c.refusedEarly.Load(), RefusedInside: c.refusedInside.Load(),
		}
	}
	return stats
}
