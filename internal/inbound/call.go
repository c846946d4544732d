package inbound

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/tags"
)

// Call is one request from Door.Enter to End, and its handler's context.
type Call struct {
	context.Context
	deadline   deadlineContext
	tags       tags.Tags
	class      *class
	given      string       // the class before the client lowered it
	request    tags.Request // unless one was begun further out
	key        heldKey
	idempotent bool
	inFlight   bool
	counted    atomic.Bool // as refused
}

type callKey struct{}

// Value implements context.Context.
func (c *Call) Value(key any) any {
	switch {
	case tags.Wanted(key):
		return &c.tags
	case key == callKey{}:
		return c
	case key == outboundKey:
		c.tags.Request.CalledOut.Store(true)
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
		// A refusal that is not on the record came from some other context,
		// and nothing is known of what else was done with that.
		v.Replayable = c.idempotent || recorded != nil && c.tags.Request.Leases() == 0 && !c.tags.Request.CalledOut.Load()
		if !c.counted.Swap(true) {
			c.class.refusedInside.Add(1)
		}
	}
	return v, true
}

// MarkStarted makes the request of ctx count as one that has had a connection.
func MarkStarted(ctx context.Context) {
	if c := callOf(ctx); c != nil {
		c.tags.Request.CountLease()
	}
}
