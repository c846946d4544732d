// Package virtual builds a *sql.DB whose connections cost nothing and lease a
// real one each time that database/sql takes them from its pool. Callers thus
// queue in the gate, never in database/sql, which hands a freed connection to a
// random waiter.
package virtual

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/peek"
)

// Source lends real connections.
type Source interface {
	// Get has the caller admitted by a group, and lends it a connection. After
	// an error or a panic, no lease is left. tried is how many dead connections
	// database/sql has just met.
	Get(ctx context.Context, group *gate.Group, tried int) (*Real, *gate.Lease, error)
	// Put takes one back. bad means that database/sql would close it.
	Put(r *Real, lease *gate.Lease, bad bool)
}

// Real is a driver's connection.
type Real struct {
	*conns.Conn
	Driver driver.Conn
	// Alive reports whether the connection works, and is cheap.
	Alive func() bool
	// Forgets has statements closed as each lease ends, since they would change
	// how the next holder's are sent.
	Forgets bool
	// Lingers means that database/sql would keep the connection among the idle
	// ones after its death, since the driver is no driver.Validator.
	Lingers bool

	holder atomic.Pointer[conn]
	bound  map[*text]*binding
	swept  uint64
}

// Options describes a new handle.
type Options struct {
	Pool   *conns.Pool
	Source Source
	Driver driver.Driver
	// Owner applies the handle's setters to the pool's connections, and Sole
	// reports whether no other handle uses those.
	Owner bool
	Sole  func() bool
	// OnClose is called by the handle's Close.
	OnClose func() error
}

const (
	// Idle virtual connections are kept only to spare allocations. The number
	// is odd enough to show that SetMaxIdleConns has not been called.
	keepIdle = 1021
	// Stands in for no limit once the user has set one, so that a later
	// SetMaxOpenConns(0) shows too.
	unlimited = math.MaxInt32
)

// DB is the driver.Connector behind a gated *sql.DB.
type DB struct {
	SQL     *sql.DB
	opts    Options
	group   *gate.Group
	setters func() peek.Setters
	texts   texts
	script  atomic.Pointer[script]
	failed  failures
	closed  atomic.Bool
	// How many virtual connections are dead, and how many of those were met since the last lease.
	dead, met atomic.Int32

	mu      sync.Mutex
	shown   int // the MaxOpen that SQL had after the last adoption
	maxOpen int
}

// Open returns a handle on a pool.
func Open(o Options) *DB {
	db := &DB{opts: o, group: (*gate.Gate)(o.Pool.Gate()).NewGroup(o.Pool.Group())}
	db.SQL = sql.OpenDB(db)
	db.SQL.SetMaxIdleConns(keepIdle)
	db.setters = peek.SettersOf(db.SQL)
	return db
}

// GateOf returns the gate of an open handle, or nil.
func GateOf(db *sql.DB) *poolgate.Gate {
	connector, ok := peek.Field[driver.Connector](db, "connector")
	if !ok {
		return nil
	}
	if gated, ok := (*connector).(*DB); ok && !gated.closed.Load() {
		return gated.opts.Pool.Gate()
	}
	return nil
}

// Connect implements driver.Connector.
func (db *DB) Connect(ctx context.Context) (driver.Conn, error) {
	db.tend(1) // this one has no real connection yet
	v := &conn{db: db}
	switch {
	case ctx == waking:
		return v, nil
	case stack.Entered() == stack.NoEntry:
		// database/sql dials for a caller that queued there before Tend saw the
		// limit. This has it ask again, with its own context.
		return nil, driver.ErrBadConn
	}
	if err := db.failed.take(ctx); err != nil {
		return nil, err
	}
	if err := v.acquire(ctx); err != nil {
		return nil, err
	}
	return v, nil
}

// Driver implements driver.Connector.
func (db *DB) Driver() driver.Driver { return db.opts.Driver }

// Close is called by the Close of SQL.
func (db *DB) Close() error {
	db.closed.Store(true)
	db.endScript()
	return db.opts.OnClose()
}

// Tend carries the values of the handle's setters over to the gate and the pool.
func (db *DB) Tend() { db.tend(0) }

// tend is Tend for a caller that has that many virtual connections with no use for a real one.
func (db *DB) tend(empty int) {
	pool := db.opts.Pool
	db.mu.Lock()
	set := db.setters()
	if set.MaxOpen != db.shown {
		db.group.SetLimit(set.MaxOpen)
		db.maxOpen, db.shown = set.MaxOpen, unlimited
		db.SQL.SetMaxOpenConns(unlimited)
		go db.wakeWaiters()
		if maxConns := pool.Gate().Config().MaxConns; set.MaxOpen > maxConns {
			pool.Warn("SetMaxOpenConns", "poolgate: SetMaxOpenConns cannot raise the cap; set Config.MaxConns or call Resize",
				slog.Int("asked", set.MaxOpen), slog.Int("max_conns", maxConns))
		}
	} else if db.maxOpen > 0 && set.MaxIdle > db.maxOpen && set.MaxIdle != keepIdle {
		defer db.SQL.SetMaxIdleConns(db.maxOpen) // as database/sql would have, had it known the limit
	}
	most := db.maxOpen
	if db.opts.Owner {
		pool.SetLimits(conns.Limits{Lifetime: set.Lifetime, IdleTime: set.IdleTime, Single: most == 1 && db.opts.Sole()})
	}
	db.mu.Unlock()
	if !db.opts.Owner || most == 0 && (set.MaxIdle == keepIdle || set.MaxIdle == 0) {
		return
	}
	// A caller that waits has a virtual connection in use, so a real one is kept for it.
	if allowed := db.SQL.Stats().InUse - empty + max(0, set.MaxIdle) - int(db.dead.Load()); most == 0 || allowed < most {
		most = allowed
	}
	pool.Trim(most)
}

// waking is the context of wakeWaiters, whose connection needs no lease.
var waking context.Context = &struct{ context.Context }{context.Background()}

// wakeWaiters moves the callers that queued in database/sql on to the gate. A
// raised limit does not wake them, but a connection that closes does.
func (db *DB) wakeWaiters() {
	if db.SQL.Stats().WaitCount == 0 {
		return
	}
	if c, err := db.SQL.Conn(waking); err == nil { //poolgate:ignore ErrBadConn closes it
		_ = c.Raw(func(any) error { return driver.ErrBadConn })
	}
}

// plainError turns the error of a closed pool into that of a closed *sql.DB.
func (db *DB) plainError(err error) error {
	refusal, _ := errors.AsType[*poolgate.Refusal](err)
	if errors.Is(err, poolgate.ErrClosed) && refusal == nil || refusal != nil && db.opts.Pool.Closed() {
		return errDBClosed()
	}
	return err
}

// errDBClosed returns database/sql's own error, which it does not export.
var errDBClosed = sync.OnceValue(func() error {
	db := sql.OpenDB(nil)
	_ = db.Close() // it has nothing to close
	return db.PingContext(context.Background())
})
