// Package virtual builds a *sql.DB whose connections cost nothing and lease a
// real one for each use. Callers thus queue in the gate, never in database/sql,
// which hands a freed connection to a random waiter.
package virtual

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/hook"
	"github.com/poolgate/poolgate/internal/peek"
)

// Source lends real connections.
type Source interface {
	// Get returns a connection that has been lent to the lease in the state
	// InSQL. On an error the lease is released.
	Get(ctx context.Context, lease hook.Lease) (*Real, error)
	// Put takes back a sound connection.
	Put(*Real)
	// Dispose frees the driver's side of a connection that was seized.
	Dispose(*Real)
}

// Real is a driver's connection.
type Real struct {
	*conns.Conn
	Driver driver.Conn
	// Alive reports whether the driver thinks that the connection works.
	Alive func() bool

	holder atomic.Pointer[conn]
	bound  map[*text]*binding
	swept  uint64
}

const (
	// Idle virtual connections are kept only to spare allocations.
	keepIdle = 256
	// Stands in for no limit once the user has set one, so that a later
	// SetMaxOpenConns(0) shows too.
	unlimited = math.MaxInt32
)

// DB is the driver.Connector behind a gated *sql.DB.
type DB struct {
	SQL     *sql.DB
	pool    *conns.Pool
	source  Source
	group   hook.Group
	driver  driver.Driver
	onClose func() error
	texts   texts

	mu      sync.Mutex
	maxOpen int // what SQL.Stats showed after the last adoption
}

var gates sync.Map // *sql.DB to *poolgate.Gate

// Open returns a handle on the pool. Closing its SQL calls onClose.
func Open(pool *conns.Pool, source Source, d driver.Driver, onClose func() error) *DB {
	db := &DB{
		pool: pool, source: source, driver: d, onClose: onClose,
		group: hook.Of(pool.Gate()).NewGroup(pool.Group()),
	}
	db.SQL = sql.OpenDB(db)
	db.SQL.SetMaxIdleConns(keepIdle)
	gates.Store(db.SQL, pool.Gate())
	return db
}

// GateOf returns the gate of an open handle, or nil.
func GateOf(db *sql.DB) *poolgate.Gate {
	found, _ := gates.Load(db)
	g, _ := found.(*poolgate.Gate)
	return g
}

// Connect implements driver.Connector.
func (db *DB) Connect(context.Context) (driver.Conn, error) {
	db.Tend()
	return &conn{db: db}, nil
}

// Driver implements driver.Connector.
func (db *DB) Driver() driver.Driver { return db.driver }

// Close is called by the Close of SQL.
func (db *DB) Close() error {
	gates.Delete(db.SQL)
	return db.onClose()
}

// Tend carries the values of the handle's setters over to the gate and the pool.
func (db *DB) Tend() {
	db.mu.Lock()
	defer db.mu.Unlock()
	if n := db.SQL.Stats().MaxOpenConnections; n != db.maxOpen {
		db.group.SetLimit(n)
		db.maxOpen = unlimited
		db.SQL.SetMaxOpenConns(unlimited)
		go db.wakeWaiters()
		if maxConns := db.pool.Gate().Config().MaxConns; n > maxConns {
			db.pool.Warn("SetMaxOpenConns", "poolgate: SetMaxOpenConns cannot raise the cap; set Config.MaxConns or call Resize",
				slog.Int("asked", n), slog.Int("max_conns", maxConns))
		}
	}
	db.SQL.SetMaxIdleConns(keepIdle)
	db.pool.SetLifetimes(peek.Lifetimes(db.SQL))
}

// wakeWaiters moves the callers that queued in database/sql on to the gate. A
// raised limit does not wake them, but a connection that closes does.
func (db *DB) wakeWaiters() {
	if c, err := db.SQL.Conn(context.Background()); err == nil { //poolgate:ignore ErrBadConn closes it
		_ = c.Raw(func(any) error { return driver.ErrBadConn })
	}
}
