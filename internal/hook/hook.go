// Package hook is the side of a gate that only this module's own packages see.
package hook

import (
	"context"
	"time"

	"github.com/poolgate/poolgate/internal/gate/stack"
)

// Handle is embedded in poolgate.Gate. Its method is unexported, so it adds
// nothing to the public API.
type Handle struct{ gate Gate }

// NewHandle returns a Handle that leads to g.
func NewHandle(g Gate) Handle { return Handle{g} }

func (h Handle) hooks() Gate { return h.gate }

// Of returns the hooks of a *poolgate.Gate.
func Of(g interface{ hooks() Gate }) Gate { return g.hooks() }

// Gate is safe for concurrent use.
type Gate interface {
	// NewGroup returns a way in for one pool or handle, with no limit of its
	// own yet. The parent may be nil; its limit covers its children together.
	NewGroup(parent Group) Group
	// Attach makes p part of the gate's stats and tells it of changes until
	// detach is called.
	Attach(p Pool) (detach func())
	// Refuse counts and returns a refusal of a call that never queued.
	Refuse(ctx context.Context, o Obstacle) error
	// Shedding returns the refusal that a new request with this context can
	// expect, counted in the stats, or nil if it has a fair chance.
	Shedding(ctx context.Context) error
	// Crowded counts and returns the refusal of a request that is over a bound
	// on requests in flight. It returns nil unless the gate enforces.
	Crowded(ctx context.Context) error
	// Class describes the class that work with this name falls in. It takes no lock.
	Class(name string) Class
	// SetShare caps the gate at its share of a fleet's budget. A negative
	// share lifts the cap.
	SetShare(conns int)
	// Cap returns the most real connections that the gate's pools may have together.
	Cap() int
	// Load returns a few of the stats, at a cost that does not grow with the
	// number of operations.
	Load() Load
}

// Load is a part of poolgate.Stats, which explains the fields.
type Load struct {
	// Configured is Config.MaxConns, whatever a fleet's share is.
	Configured                        int
	MaxConns, Limit, RecommendedConns int
	Demand                            float64
	Running, Waiting                  int
	Open, Hijacked, Control           int
}

// Class is the standing of a class under the present policy.
type Class struct {
	Name              string
	Priority, Reserve int
	// Confined means that the class is paused or has a cap.
	Confined bool
	// MaxStatement and MaxHold are zero for no limit.
	MaxStatement, MaxHold time.Duration
}

// Group admits the callers of one pool or handle.
type Group interface {
	// Acquire waits for a lease. It must run on the caller's goroutine, whose
	// stack names the operation. The error is a *poolgate.Refusal, or the
	// context's own error if that had ended before the call.
	Acquire(ctx context.Context) (Lease, error)
	// SetLimit caps the group's leases. Zero lifts the cap.
	SetLimit(leases int)
}

// Pool is a set of real connections behind a gate. The gate calls it without
// holding its own lock.
type Pool interface {
	// Changed says that the config or Gate.Cap has changed. It must not block.
	Changed()
	// Status must not block or use a connection.
	Status() PoolStatus
}

// PoolStatus is a pool's part of poolgate.ConnStats, which explains the fields.
type PoolStatus struct {
	Open, Idle, Connecting, Stopping int
	Control, Hijacked, WrittenOff    int
	Dials, DialErrors                uint64
	ClosedIdle, ClosedLifetime       uint64
	ClosedBroken                     uint64
	Breaker                          Breaker
	LastDialError                    error
}

// Breaker is the state of a circuit breaker. A higher value is worse.
type Breaker int

// The states of a breaker.
const (
	BreakerClosed Breaker = iota
	BreakerHalfOpen
	BreakerOpen
)

// Obstacle is why a pool has no connection to give.
type Obstacle struct {
	// Connecting means that a dial was still under way when the caller's time
	// ran out. Otherwise the database is unavailable.
	Connecting bool
	// Cause is the dial's error or the context's. The refusal matches it with
	// errors.Is and errors.As, and prints it, so it must hold no password.
	Cause      error
	RetryAfter time.Duration
}

// Lease is one hold of one connection. Its methods do not block, and do
// nothing once it is released. Only Release, Abandon, SetState and Sample may be
// called from several goroutines at once.
type Lease interface {
	// WaitBy returns when the caller's wait for a real connection must end, or
	// the zero time if its context alone decides.
	WaitBy() time.Time
	// Inherited returns the backend of the lease whose end let this one in, or nil.
	Inherited() *Backend
	// Connected ends a wait for a dial: the time so far counts as wait, not as
	// hold. A lease that found an idle connection does not call it.
	Connected()
	// Refuse releases a lease that got no connection, and returns the refusal.
	Refuse(o Obstacle) error
	// Discard releases a lease that got no connection for a reason that is no refusal.
	Discard()

	// StatementBy returns when a statement that starts now must end, or the
	// zero time if ctx alone decides. A commit may spend the class's margin.
	StatementBy(ctx context.Context, commit bool) time.Time
	// SetBackend says which session the holder has. b must never change.
	SetBackend(b *Backend)
	// SetState says what the holder is doing. Time in InSQL is time in SQL.
	SetState(s State)
	// SetReading says whether the holder is waiting for a row. It is too
	// frequent to read the clock, so it takes effect at the next Sample.
	SetReading(bool)
	// Sample works out the states that a holder does not report: a long read of
	// rows, and a connection that is kept between statements. One goroutine
	// calls it, ten times a second.
	Sample()
	// Abandon says that the work was cut short by its context or a limit.
	Abandon()
	// RolledBack says that a transaction on the lease did not commit.
	RolledBack()
	// OnHoldLimit has r called, once and on another goroutine, if the lease
	// outlives its class's MaxHold. It costs nothing without that limit.
	OnHoldLimit(r Reclaimer)
	// Site returns the holder's function, file and line.
	Site() string
	// Entry returns how the holder asked for its connection.
	Entry() stack.Entry

	// Release frees the slot. Call it once the connection is idle in its pool,
	// or its backend has stopped or been written off.
	Release()
}

// Backend is poolgate.Backend.
type Backend struct {
	ID         uint64
	ClientAddr string
}

// Reclaimer takes a connection from its holder, and then releases the lease.
type Reclaimer interface{ Reclaim() }

// State is what the holder of a lease is doing.
type State int32

// The states of a lease. It starts as Held.
const (
	Held       State = iota // between statements, outside a transaction
	InSQL                   // waiting for the server
	RowsUnread              // a result is open
	IdleInTx                // between the statements of a transaction
	Pinned                  // kept on purpose, as a sql.Conn or pgxpool.Conn is
	Stopping                // its caller left, and the backend has yet to stop
)
