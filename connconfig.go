package poolgate

import (
	"errors"
	"fmt"
	"time"
)

// ConnConfig governs the life of a pool's real connections. Where several
// pools share a gate, it applies to each of them.
type ConnConfig struct {
	// Min is how many connections are opened ahead of need, and kept.
	// Zero means the pgx config's MinConns, and elsewhere none.
	Min int
	// ConnectTimeout limits one dial, handshake and hooks included. Zero means
	// that only the caller's context and the driver's own timeout do.
	ConnectTimeout time.Duration
	// MaxDials is the most dials under way at once. Zero means 16 or a quarter
	// of MaxConns, whichever is greater.
	MaxDials int
	// MaxLifetime is the greatest age at which a connection is lent out. Each
	// one retires at a random point in the last quarter of it. Zero means the
	// pgx config's or SetConnMaxLifetime's value, if any.
	MaxLifetime time.Duration
	// MaxIdleTime closes a connection above Min that has been unused for this
	// long. Zero means the pgx config's or SetConnMaxIdleTime's value, if any.
	MaxIdleTime time.Duration
	// Grace is how long a statement that has been sent may go on after its
	// context has ended. One that finishes in that time returns its real result
	// and keeps its connection. Zero means 30 milliseconds.
	Grace time.Duration
	// StopTimeout is how long a closed connection counts against MaxConns
	// while its backend has not been seen to stop. Zero means 2 seconds.
	// Behind a pooler it may count for longer.
	StopTimeout time.Duration
	// DiscardChanged closes every connection whose session settings were
	// changed. Without it, a change made in a transaction or on a pinned
	// connection is undone, and one made by a statement on the pool is logged.
	DiscardChanged bool
	// Multiplexed says that a proxy shares MySQL sessions among its clients. The
	// pool then takes no named lock, and leaves abandoned statements to the
	// proxy. RDS Proxy's own host names, ProxySQL and Vitess are known without it.
	Multiplexed bool
	// ControlDSN is the data source of the control connection, which stops
	// abandoned MySQL statements, reaches a fleet's table and is outside
	// MaxConns. It is read only when a pool is made. Empty means the pool's own.
	ControlDSN string `json:"-"`
}

// String hides ControlDSN, so that a config can be logged.
func (c ConnConfig) String() string {
	if c.ControlDSN != "" {
		c.ControlDSN = "(hidden)"
	}
	type fields ConnConfig
	return fmt.Sprintf("%+v", fields(c))
}

func (c ConnConfig) validate() error {
	return errors.Join(
		checkCount("Config.Conns.Min", c.Min),
		checkDuration("Config.Conns.ConnectTimeout", c.ConnectTimeout),
		checkCount("Config.Conns.MaxDials", c.MaxDials),
		checkDuration("Config.Conns.MaxLifetime", c.MaxLifetime),
		checkDuration("Config.Conns.MaxIdleTime", c.MaxIdleTime),
		checkDuration("Config.Conns.Grace", c.Grace),
		checkDuration("Config.Conns.StopTimeout", c.StopTimeout),
	)
}
