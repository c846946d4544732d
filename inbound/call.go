package inbound

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	engine "github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

// call is one request at one guard, and its handler's context.
type call struct {
	context.Context
	cancel   context.CancelFunc // nil without a timeout
	expires  time.Time          // when that runs out
	visit    engine.Visit
	mount    engine.Mount
	tags     tags.Tags
	class    *class
	given    string       // the class before the client lowered it
	request  tags.Request // unless one was begun further out
	key      heldKey
	inFlight bool
	counted  atomic.Bool // as refused

	// earlier is the call of the same request at a guard further out.
	earlier              *call
	idempotent, forwards bool
	// repeatable and started are what the Mark functions have said.
	repeatable, started atomic.Bool
}

type callKey struct{}

// Value implements context.Context.
func (c *call) Value(key any) any {
	switch {
	case tags.Wanted(key):
		return &c.tags
	case key == callKey{}:
		return c
	case key == engine.VisitKey{}:
		return &c.visit
	}
	return c.Context.Value(key)
}

// String keeps package fmt from reading fields that other goroutines write.
func (c *call) String() string { return "poolgate.Request(" + c.tags.Operation + ")" }

func callOf(ctx context.Context) *call {
	c, _ := ctx.Value(callKey{}).(*call)
	return c
}

func (c *call) end() {
	c.visit.End()
	if c.cancel != nil {
		c.cancel()
	}
	if c.inFlight {
		c.class.inFlight.Add(-1)
	}
	c.key.end()
}

// Advice is what to tell the client of a request that failed after a refusal.
type Advice struct {
	Reason poolgate.Reason
	// Repeatable says that sending the request again cannot repeat an effect.
	Repeatable bool
	// RetryAfter is jittered, so that clients refused together do not return together.
	RetryAfter time.Duration
}

// Message is fit to show to a client. It names no call site, holder or address.
func (a Advice) Message() string {
	if a.Repeatable {
		return "overloaded (" + string(a.Reason) + "); try again later"
	}
	return "overloaded (" + string(a.Reason) + "); the request may have been carried out in part"
}

// Explain says what to tell the client of a request that failed, and reports false
// if the gate refused none of its calls. ctx is the one from [Guard.Enter], or one
// derived from it. Refusals are recorded there, so err may be nil or wrap nothing.
func Explain(ctx context.Context, err error) (Advice, bool) {
	var recorded error
	c := callOf(ctx)
	if c != nil {
		recorded = c.tags.Request.Refusal()
	}
	refusal, ok := errors.AsType[*poolgate.Refusal](err)
	if !ok {
		refusal, ok = errors.AsType[*poolgate.Refusal](recorded)
	}
	if !ok {
		if !errors.Is(err, poolgate.ErrOverloaded) {
			return Advice{}, false
		}
		refusal = &poolgate.Refusal{Reason: poolgate.ReasonShedding, RetryAfter: time.Second} // as from a mock
	}
	a := Advice{Reason: refusal.Reason, RetryAfter: refusal.RetryAfter + rand.N(max(refusal.RetryAfter, 1))}
	if c != nil {
		a.Repeatable = c.idempotent || c.repeatable.Load() && !c.started.Load()
		if !c.counted.Swap(true) {
			c.class.refusedInside.Add(1)
		}
	}
	return a, true
}

// TimedOut reports whether a request that failed had run out of time: a guard's timeout
// has passed, or err is a deadline's. Drivers have errors of their own for a statement
// that was stopped, so err may be any, or nil. Ask [Explain] first.
func TimedOut(ctx context.Context, err error) bool {
	for c := callOf(ctx); c != nil; c = c.earlier {
		if c.cancel != nil && !time.Now().Before(c.expires) {
			return true
		}
	}
	return errors.Is(err, context.DeadlineExceeded)
}

// follow makes c a later call of the request that earlier began.
func (c *call) follow(earlier *call) {
	c.earlier = earlier
	c.idempotent = c.idempotent || earlier.idempotent
	c.repeatable.Store(earlier.repeatable.Load())
	c.started.Store(earlier.started.Load())
}

// outermost reports whether no handler of the request has run before that of c.
func (c *call) outermost() bool {
	return c.earlier == nil || c.earlier.forwards && c.earlier.outermost()
}

// MarkRepeatable says that the handler has done nothing that a repeat of its request
// would do twice. [Explain] then treats the request as idempotent.
func MarkRepeatable(ctx context.Context) {
	if c := callOf(ctx); c != nil {
		c.repeatable.Store(true)
	}
}

// MarkStarted says that the request is about to have an effect outside the database.
// The gate then does not shed it, and [MarkRepeatable] no longer counts for it. If ctx
// belongs to no request, it marks the one whose handler runs on this goroutine.
func MarkStarted(ctx context.Context) {
	c := callOf(ctx)
	if v := engine.CurrentVisit(); c == nil && v != nil {
		c = callOf(v.Handler)
	}
	if c != nil {
		c.tags.Request.CountLease() // the gate does not shed a request that has had one
		c.tags.Request.Committed.Store(true)
	}
	for ; c != nil; c = c.earlier {
		c.started.Store(true)
	}
}
