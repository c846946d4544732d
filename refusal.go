package poolgate

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"
)

// ErrOverloaded matches every [Refusal]. Its Reason tells load from other
// causes, such as a closed pool, that a retry does not cure.
var ErrOverloaded = errors.New("poolgate: overloaded")

// Reason says why a call was refused.
type Reason string

// The reasons for a refusal.
const (
	ReasonQueueFull   Reason = "queue_full"  // MaxQueue callers were waiting
	ReasonMaxWait     Reason = "max_wait"    // it waited for MaxWait
	ReasonStalled     Reason = "stalled"     // it had no deadline, and no holder made progress for 30 seconds
	ReasonDeadline    Reason = "deadline"    // it could not finish before its deadline
	ReasonShedding    Reason = "shedding"    // lasting overload keeps the queue short
	ReasonExpired     Reason = "expired"     // its context ended while it waited
	ReasonPaused      Reason = "paused"      // its class stayed paused for as long as it could wait
	ReasonBlocked     Reason = "blocked"     // its operation is blocked, or retries are frozen
	ReasonDeadlock    Reason = "deadlock"    // it held a connection and waited for another that could never come
	ReasonConnecting  Reason = "connecting"  // its time ran out while a connection was being opened
	ReasonUnavailable Reason = "unavailable" // the database cannot be reached, or the breaker is open
	ReasonDraining    Reason = "draining"    // the gate is draining or shutting down
	ReasonClosed      Reason = "closed"      // the gate is closed
	ReasonInFlight    Reason = "in_flight"   // the middleware's bound on requests in flight was reached
)

// Refusal is the error of a call that the gate turned away. Nothing of it was sent
// to the database, so that call is safe to repeat, though the request around it
// may not be. A transaction in which a statement is refused can only roll back.
//
// It matches [ErrOverloaded]. If the caller's context ended the wait it also
// matches that context's error, and one that its deadline caused matches
// [context.DeadlineExceeded].
type Refusal struct {
	Reason    Reason
	Class     Class
	Operation string
	// Site is the function, file and line that made the call.
	Site string
	// Waited is how long the call had waited.
	Waited time.Duration
	// RetryAfter estimates when a repeat has a chance.
	RetryAfter time.Duration
	// Running, Limit and Waiting are the gate's counts at the refusal.
	Running, Limit, Waiting int
	// Bound is the limit that held the call back, if one did.
	Bound Bound
	// Holders lists the oldest leases, as of a moment before the refusal. For
	// [ReasonDeadlock] it is the caller's own.
	Holders []Holder
	// Cause is the context's or the dial's error, if there is one.
	Cause error

	named bool // Operation was given by the caller, and is no call site
}

// Error describes the refusal in words that are fit to send to a client. Call
// sites and holders are in the fields and in [Refusal.LogValue].
func (r *Refusal) Error() string {
	var b strings.Builder
	b.WriteString("poolgate: ")
	if r.named {
		fmt.Fprintf(&b, "%q ", r.Operation)
	}
	fmt.Fprintf(&b, "refused after %v: %s (%d/%d in use, %d waiting)",
		r.Waited.Round(time.Millisecond), r.Reason, r.Running, r.Limit, r.Waiting)
	if r.Bound.Kind != "" {
		fmt.Fprintf(&b, "; %v", r.Bound)
	}
	if r.Reason == ReasonDeadlock {
		b.WriteString("; the caller asked for a connection while holding one")
	}
	if r.Cause != nil {
		fmt.Fprintf(&b, ": %v", r.Cause)
	}
	return b.String()
}

// LogValue implements [slog.LogValuer]. It adds the call site and the longest
// holder to the message.
func (r *Refusal) LogValue() slog.Value {
	attrs := []slog.Attr{
		slog.String("message", r.Error()), slog.String("reason", string(r.Reason)), slog.String("class", string(r.Class)),
		slog.String("operation", r.Operation), slog.String("site", r.Site),
	}
	if len(r.Holders) > 0 {
		h := r.Holders[0]
		attrs = append(attrs, slog.String("holder", h.String()), slog.String("holder_operation", h.Operation))
	}
	return slog.GroupValue(attrs...)
}

// Unwrap returns [ErrOverloaded] and the cause.
func (r *Refusal) Unwrap() []error {
	if r.Cause == nil {
		return []error{ErrOverloaded}
	}
	return []error{ErrOverloaded, r.Cause}
}
