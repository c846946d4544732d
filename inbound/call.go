package inbound

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

// Call is one request from Door.Enter to End, and its handler's context.
type Call struct {
	context.Context
	deadline deadlineContext
	tags     tags.Tags
	class    *class
	given    string       // the class before the client lowered it
	request  tags.Request // unless one was begun further out
	key      heldKey
	inFlight bool
	counted  atomic.Bool // as refused

	// earlier is the call of the same request at a door further out.
	earlier    *Call
	idempotent bool
	// repeatable and started are what the Mark functions have said.
	repeatable, started atomic.Bool
	// Forwards says that the call's handler is only another door. Set it before Enter.
	Forwards bool
}

type callKey struct{}

// Value implements context.Context.
func (c *Call) Value(key any) any {
	switch {
	case tags.Wanted(key):
		return &c.tags
	case key == callKey{}:
		return c
	}
	return c.Context.Value(key)
}

// String keeps package fmt from reading fields that other goroutines write.
func (c *Call) String() string { return "poolgate.Request(" + c.tags.Operation + ")" }

func callOf(ctx context.Context) *Call {
	c, _ := ctx.Value(callKey{}).(*Call)
	return c
}

// End gives up the call's place. Call it once.
func (c *Call) End() {
	c.deadline.end()
	if c.inFlight {
		c.class.inFlight.Add(-1)
	}
	c.key.end()
}

// Verdict is what to tell the client of a request that failed after a refusal.
type Verdict struct {
	Reason poolgate.Reason
	// Replayable says that sending the request again cannot repeat an effect.
	Replayable bool
	// RetryAfter is jittered, so that clients refused together do not return together.
	RetryAfter time.Duration
}

// Message names no call site, holder or address, as the refusal's own text does.
func (v Verdict) Message() string {
	if v.Replayable {
		return "overloaded (" + string(v.Reason) + "); try again later"
	}
	return "overloaded (" + string(v.Reason) + "); the request may have been carried out in part"
}

// Judge explains the failure of the request that ctx belongs to. The handler's
// error may be nil or flattened. It reports false if the gate refused nothing.
func Judge(ctx context.Context, err error) (Verdict, bool) {
	var recorded error
	c := callOf(ctx)
	if c != nil {
		recorded = c.tags.Request.Refusal()
	}
	refusal, ok := errors.AsType[*poolgate.Refusal](err)
	if !ok {
		if refusal, ok = errors.AsType[*poolgate.Refusal](recorded); !ok {
			return Verdict{}, false
		}
	}
	v := Verdict{Reason: refusal.Reason, RetryAfter: refusal.RetryAfter + rand.N(max(refusal.RetryAfter, 1))}
	if c != nil {
		v.Replayable = c.idempotent || c.repeatable.Load() && !c.started.Load()
		if !c.counted.Swap(true) {
			c.class.refusedInside.Add(1)
		}
	}
	return v, true
}

// follow makes c a later call of the request that earlier began.
func (c *Call) follow(earlier *Call) {
	c.earlier = earlier
	c.idempotent = c.idempotent || earlier.idempotent
	c.repeatable.Store(earlier.repeatable.Load())
	c.started.Store(earlier.started.Load())
}

// outermost reports whether no handler of the request has run before that of c.
func (c *Call) outermost() bool {
	return c.earlier == nil || c.earlier.Forwards && c.earlier.outermost()
}

// Guarded reports whether the request of ctx has been through a door.
func Guarded(ctx context.Context) bool { return callOf(ctx) != nil }

// MarkRepeatable is httpgate.MarkRepeatable.
func MarkRepeatable(ctx context.Context) {
	if c := callOf(ctx); c != nil {
		c.repeatable.Store(true)
	}
}

// MarkStarted is httpgate.MarkStarted.
func MarkStarted(ctx context.Context) {
	c := callOf(ctx)
	if c != nil {
		c.tags.Request.CountLease() // the gate does not shed a request that has had one
	}
	for ; c != nil; c = c.earlier {
		c.started.Store(true)
	}
}
