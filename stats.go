package poolgate

import (
	"fmt"
	"log/slog"
	"time"
)

// Stats is a snapshot of a gate. Totals count from the gate's start.
type Stats struct {
	Mode Mode
	// MaxConns is the cap on connections: Config.MaxConns, or less under a
	// fleet's budget.
	MaxConns int
	// Limit is how many leases the gate now allows. It is below MaxConns when
	// more would only slow the database down.
	Limit int
	// Demand is how many connections the work now arriving would keep busy,
	// refused work included.
	Demand float64
	// RecommendedConns is the pool size at which that work would rarely wait.
	RecommendedConns int
	// Draining is true under Config.Draining, and from Shutdown or Close on.
	Draining bool

	Usage
	Classes map[Class]ClassStats
	// Operations is ranked by total time held, most first. Past 2,000
	// operations, further ones are counted together as "other".
	Operations []OperationStats
	Conns      ConnStats
	// Unmatched lists the rules that have matched no call since they were set.
	// Their work may be rare, or their names may be wrong.
	Unmatched []Rule
}

// Rule names an entry of [Config.Operations] or [Config.Callers].
type Rule struct {
	// Section is "operations" or "callers".
	Section string `json:"section"`
	Name    string `json:"name"`
}

// Usage is what some part of the work has asked of the gate. A call ends up
// in exactly one of Admitted, Refused and Expired.
type Usage struct {
	Running, Waiting int
	Admitted         uint64
	// Refused counts refusals, other than those in Expired.
	Refused map[Reason]uint64
	// Expired counts callers whose context ended while they waited.
	Expired uint64
	// WaitedInVain is the time that refused and expired calls had waited.
	WaitedInVain time.Duration
	// WouldRefuse counts the calls that observe mode let through and enforce
	// mode would have refused.
	WouldRefuse map[Reason]uint64
	// Abandoned counts leases whose work was cut short by a context or a limit.
	Abandoned uint64
	// RolledBack counts leases with a transaction that did not commit.
	RolledBack uint64
	// Repeats counts finished and refused calls of requests that the middleware
	// knew for a retry or a hedge.
	Repeats uint64
	// Wait, Hold and SQL describe finished leases: the wait for a connection,
	// the time it was held, and the part of that spent waiting for the server.
	Wait, Hold, SQL Distribution
}

// ClassStats describes one class.
type ClassStats struct {
	Usage
	Paused bool
	// Shedding is true while lasting overload keeps a queue of the class short.
	Shedding bool
	// SlowLimit is how many connections the class's slow or stuck work may hold. It
	// is below Stats.Limit while room is kept for quick work.
	SlowLimit int
}

// OperationStats describes one operation within one class.
type OperationStats struct {
	// Name is the one given with [WithOperation], or else the calling function,
	// such as "shop.(*Orders).Ship". A closure goes by the function around it.
	Name  string
	Class Class
	// Site is the function, file and line where it was first seen.
	Site string
	// HeldBack is true while some of its work is held to [ClassStats.SlowLimit].
	HeldBack bool
	Usage
}

// OutsideSQL returns the share of the time held, from 0 to 1, in which the
// connection was not waiting for the server.
func (u Usage) OutsideSQL() float64 {
	if u.Hold.Sum <= 0 {
		return 0
	}
	return max(0, 1-float64(u.SQL.Sum)/float64(u.Hold.Sum))
}

// ConnStats counts the real connections of every pool on a gate.
type ConnStats struct {
	// Open counts the connections under the cap. Idle, Connecting and Stopping
	// (still finishing an abandoned statement) are among them.
	Open, Idle, Connecting, Stopping int
	// Control, Hijacked and WrittenOff (given up behind a dead network, and
	// perhaps alive on the server) are outside the cap.
	Control, Hijacked, WrittenOff int

	Dials, DialErrors                        uint64
	ClosedIdle, ClosedLifetime, ClosedBroken uint64

	Breaker BreakerState
	// LastDialError is the latest dial's error, and empty after a success.
	LastDialError string
}

// BreakerState is the state of the circuit breaker.
type BreakerState string

// The states of the breaker.
const (
	BreakerClosed   BreakerState = "closed"    // work flows
	BreakerHalfOpen BreakerState = "half_open" // work is returning gradually
	BreakerOpen     BreakerState = "open"      // work is refused at once
)

// Holder describes a live lease.
type Holder struct {
	// Site is the function, file and line that took the connection.
	Site      string
	Operation string
	Class     Class
	Tenant    string
	Labels    []slog.Attr
	State     LeaseState
	// Age is how long the connection has been held.
	Age time.Duration
	// Leaked is true once it has been unused for Config.LeakAfter. A running
	// statement is slow, not leaked.
	Leaked bool
	// Backend is zero until the lease has its connection, and for [Gate.Acquire].
	Backend Backend

	// The rest is zero unless the lease is stuck and the pool has asked the server why.

	// Statement is the SQL that the holder is running, with ? for each value.
	Statement string
	// Lock is what the statement waits for, such as "row" or "table metadata lock".
	// It is empty if the server showed no such wait.
	Lock string
	// Blocker is the session at the root of the chain of waits, or nil if none was found.
	Blocker *Blocker
	// Unseen says what the server did not show, and why.
	Unseen string
}

// Blocker is a session on the server that holds a lock which a lease waits for.
// What the server did not show is zero.
type Blocker struct {
	// ID is PostgreSQL's backend pid or MySQL's connection id.
	ID                uint64
	User, Application string
	// State is "running", "idle", "idle in tx", "aborted tx", or "hidden" if the pool's role may not see it.
	State string
	// TxAge is how long its transaction had been open when the server was asked.
	TxAge time.Duration
	// Operation and Site are set if the session is a lease of the same pool.
	Operation, Site string
}

// Backend identifies a connection's session on the server.
type Backend struct {
	// ID is PostgreSQL's backend pid or MySQL's connection id, and zero for other
	// databases. A pooler such as PgBouncer gives a made-up one.
	ID uint64
	// ClientAddr is this process's end of the socket, such as "10.0.0.7:51234".
	ClientAddr string
}

func (h Holder) String() string {
	return fmt.Sprintf("%s, %s for %v", h.Site, h.State, h.Age.Round(time.Millisecond))
}

// LeaseState is what the holder of a connection is doing.
type LeaseState string

// The states of a lease.
const (
	StateHeld       LeaseState = "held"        // between statements, outside a transaction
	StateInSQL      LeaseState = "in_sql"      // waiting for the server
	StateRowsUnread LeaseState = "rows_unread" // a result is open
	StateIdleInTx   LeaseState = "idle_in_tx"  // between the statements of a transaction
	StatePinned     LeaseState = "pinned"      // kept on purpose, as a sql.Conn is
	StateStopping   LeaseState = "stopping"    // its caller left, and the backend has yet to stop
)
