package poolgate

import "time"

// Class says what a piece of work is for. Classes share one pool. Define
// your own by giving it an entry in [Config.Classes]; a class with no entry
// is treated as [Default], with a warning in the log.
type Class string

// The built-in classes, with their default priorities.
const (
	Admin    Class = "admin"    // 500: an operator's way in
	Critical Class = "critical" // 400: payments, heartbeats
	Default  Class = "default"  // 300: work with no class
	Monitor  Class = "monitor"  // 200: probes and metrics, capped at a tenth of the pool
	Batch    Class = "batch"    // 100: work that can wait
)

// ClassConfig holds the limits of one class. No limit outlasts the caller's
// deadline.
type ClassConfig struct {
	// Priority orders waiting classes, highest first. Zero means the built-in
	// priority, which for a class of your own is that of Default. However low
	// it is, a class that is not paused gets one connection in twenty, or a
	// turn on one.
	Priority int
	// Reserve is how many connections stay free for this class alone.
	Reserve int
	// MaxConns caps the connections that the class holds at once. Zero means
	// no cap, except for Monitor.
	MaxConns int
	// MaxWait limits the wait for a connection. Zero means [Config.MaxWait].
	MaxWait time.Duration
	// MaxStatement limits each statement. Zero means no limit.
	MaxStatement time.Duration
	// MaxHold limits a lease. Past it, or past the deadline of the context that
	// took the lease if that is sooner, the connection is taken from its holder
	// and an open transaction rolls back. Zero means that it never is.
	MaxHold time.Duration
	// Margin is the end of the caller's deadline that waits and statements may
	// not use, kept for the commit and the reply.
	Margin time.Duration
	// Paused makes the class's callers wait, within their limits, until it is
	// resumed. Leases already held go on.
	Paused bool
}

var builtinPriority = map[Class]int{Admin: 500, Critical: 400, Default: 300, Monitor: 200, Batch: 100}
