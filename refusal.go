package poolgate

import (
	"errors"
	"fmt"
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
	ReasonStalled     Reason = "stalled"     // its queue did not move for 30 seconds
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

// Refusal is the error of a call that got no connection. Nothing was sent to
// the database, so that call is safe to repeat, though the request around it
// may not be.
//
// It matches [ErrOverloaded]. If the caller's context ended the wait it also
// matches that context's error, and one that its deadline caused matches
// [context.DeadlineExceeded].
type Refusal struct {
	Reason    Reason
	Class     Class
	Operation string
	// Waited is how long the call had waited.
	Waited time.Duration
	// RetryAfter estimates when a repeat has a chance.
	RetryAfter time.Duration
	// Running, Limit and Waiting are the gate's counts at the refusal.
	Running, Limit, Waiting int
	// Holders lists the oldest leases, as of a moment before the refusal. For
	// [ReasonDeadlock] it is the caller's own. The slice is shared: do not
	// change it.
	Holders []Holder
	// Cause is the context's or the dial's error, if there is one.
	Cause error

	site string
}

func (r *Refusal) Error() string {
	var b strings.Builder
	fmt.Fprintf(&b, "poolgate: %q refused after %v: %s (%d/%d in use, %d waiting)",
		r.Operation, r.Waited.Round(time.Millisecond), r.Reason, r.Running, r.Limit, r.Waiting)
	switch {
	case len(r.Holders) == 0:
	case r.Reason == ReasonDeadlock:
		fmt.Fprintf(&b, "; %s asked for a connection while holding the one taken by %s", r.site, r.Holders[0].Site)
	default:
		fmt.Fprintf(&b, "; longest holder: %v", r.Holders[0])
	}
	if r.Cause != nil {
		fmt.Fprintf(&b, ": %v", r.Cause)
	}
	return b.String()
}

// Unwrap returns [ErrOverloaded] and the cause.
func (r *Refusal) Unwrap() []error {
	if r.Cause == nil {
		return []error{ErrOverloaded}
	}
	return []error{ErrOverloaded, r.Cause}
}
