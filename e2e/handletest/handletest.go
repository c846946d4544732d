// Package handletest lets one test run through every kind of gated handle.
package handletest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/lib/pq"  // registers "postgres"
	_ "modernc.org/sqlite" // registers "sqlite"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/sqlgate"
)

// Kind is one way to reach a database through a gate.
type Kind struct {
	Name     string
	Database dialect.Database
	// Driver is the database/sql driver of the same handle without a gate.
	Driver string
}

// The kinds of handle.
var (
	Pgx    = Kind{"pgxgate.Pgx", dialect.PostgreSQL, "pgx"}
	PgxDB  = Kind{"pgxgate.DB", dialect.PostgreSQL, "pgx"}
	Stdlib = Kind{"sqlgate.pgx", dialect.PostgreSQL, "pgx"}
	Pq     = Kind{"sqlgate.pq", dialect.PostgreSQL, "postgres"}
	MySQL  = Kind{"sqlgate.mysql", dialect.MySQL, "mysql"}
	SQLite = Kind{"sqlgate.sqlite", dialect.SQLite, "sqlite"}
)

// Sets of kinds.
var (
	All      = []Kind{Pgx, PgxDB, Stdlib, Pq, MySQL, SQLite}
	Servers  = []Kind{Pgx, PgxDB, Stdlib, Pq, MySQL}
	Postgres = []Kind{Pgx, PgxDB, Stdlib, Pq}
	SQL      = []Kind{PgxDB, Stdlib, Pq, MySQL, SQLite}
)

// Each runs test for each kind. The test and its subtests are parallel.
func Each(t *testing.T, kinds []Kind, test func(*testing.T, Kind)) {
	t.Helper()
	t.Parallel()
	for _, k := range kinds {
		t.Run(k.Name, func(t *testing.T) {
			t.Parallel()
			test(t, k)
		})
	}
}

// NewDB returns an empty database and its DSN. For SQLite there is only the DSN.
func (k Kind) NewDB(t testing.TB) (*testdb.DB, string) {
	t.Helper()
	if k == SQLite {
		return nil, newSQLite(t)
	}
	newDB := testdb.Postgres
	if k == MySQL {
		newDB = testdb.MySQL
	}
	db := newDB(t)
	return db, db.DSN()
}

// newSQLite switches to WAL before there is a pool. Of two connections that make the
// switch at once, one fails whatever its busy timeout.
func newSQLite(t testing.TB) (dsn string) {
	dsn = "file:" + filepath.Join(t.TempDir(), "test.db") + "?_pragma=busy_timeout(20000)&_pragma=synchronous(off)"
	db := expect.Got(sql.Open("sqlite", dsn))
	_, err := db.ExecContext(t.Context(), "pragma journal_mode = wal")
	expect.Must(t, errors.Join(err, db.Close()))
	return dsn
}

// RecycledDB is NewDB, but on PostgreSQL it may reuse an earlier test's database.
func (k Kind) RecycledDB(t testing.TB) (*testdb.DB, string) {
	if k.Database != dialect.PostgreSQL {
		return k.NewDB(t)
	}
	db := testdb.RecycledPostgres(t)
	return db, db.DSN()
}

// Sleep returns a statement that takes d on the server. SQLite has none.
func (k Kind) Sleep(d time.Duration) string {
	if k == MySQL {
		return fmt.Sprintf("select sleep(%f)", d.Seconds())
	}
	return fmt.Sprintf("select 0 from pg_sleep(%f)", d.Seconds())
}

// Backend returns a query for the id of the session. SQLite has none.
func (k Kind) Backend() string {
	if k == MySQL {
		return "select connection_id()"
	}
	return "select pg_backend_pid()"
}

// Ended reports whether err is that of a call whose context ended with cause.
// lib/pq gives the server's answer to its cancel request instead.
func (k Kind) Ended(err, cause error) bool {
	return errors.Is(err, cause) || k == Pq && dialect.KindOf(err) == dialect.Cancelled
}

// Bind turns each ? of a query into the database's placeholder.
func (k Kind) Bind(query string) string {
	for n := 1; k.Database == dialect.PostgreSQL && strings.Contains(query, "?"); n++ {
		query = strings.Replace(query, "?", fmt.Sprint("$", n), 1)
	}
	return query
}

// Handle is an open pool. Exactly one of DB and Pgx is set.
type Handle struct {
	Session
	DB   *sql.DB
	Pgx  *pgxpool.Pool
	Gate *poolgate.Gate
	// Shutdown and Close are the pool's own.
	Shutdown func(context.Context) error
	Close    func()
}

// Open opens a pool that closes with the test. A nil cfg.Logger discards.
func (k Kind) Open(t testing.TB, dsn string, cfg poolgate.Config) *Handle {
	t.Helper()
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	if k == Pgx || k == PgxDB {
		pool, err := pgxgate.Open(context.Background(), dsn, cfg)
		return k.OfPgx(t, pool, err)
	}
	pool, err := sqlgate.Open(k.Driver, dsn, cfg)
	return k.OfSQL(t, pool, err)
}

// OpenOn is Open on an existing gate.
func (k Kind) OpenOn(t testing.TB, gate *poolgate.Gate, dsn string) *Handle {
	t.Helper()
	if k == Pgx || k == PgxDB {
		pool, err := pgxgate.OpenOn(context.Background(), gate, dsn)
		return k.OfPgx(t, pool, err)
	}
	pool, err := sqlgate.OpenOn(gate, k.Driver, dsn)
	return k.OfSQL(t, pool, err)
}

// OfPgx wraps the results of a pgxgate constructor.
func (k Kind) OfPgx(t testing.TB, pool *pgxgate.Pool, err error) *Handle {
	t.Helper()
	expect.Must(t, err)
	t.Cleanup(pool.Close)
	var h *Handle
	if k == Pgx {
		h = WrapPgx(pool.Pgx())
	} else {
		h = k.WrapDB(pool.DB())
	}
	h.Gate, h.Shutdown, h.Close = pool.Gate(), pool.Shutdown, pool.Close
	return h
}

// OfSQL wraps the results of a sqlgate constructor.
func (k Kind) OfSQL(t testing.TB, pool *sqlgate.Pool, err error) *Handle {
	t.Helper()
	expect.Must(t, err)
	closePool := func() { expect.OK(t, pool.Close()) }
	t.Cleanup(closePool)
	return &Handle{Session: Session{kind: k, sql: pool.DB()}, DB: pool.DB(), Gate: pool.Gate(), Shutdown: pool.Shutdown, Close: closePool}
}

// WrapPgx returns a handle with no Gate or Shutdown. Its Close does not wait for holders.
func WrapPgx(pool *pgxpool.Pool) *Handle {
	return &Handle{Session: Session{kind: Pgx, pgx: pool}, Pgx: pool, Close: func() { go pool.Close() }}
}

// WrapDB is WrapPgx for a *sql.DB.
func (k Kind) WrapDB(db *sql.DB) *Handle {
	return &Handle{Session: Session{kind: k, sql: db}, DB: db, Close: func() { go db.Close() }}
}

// Plain opens the same kind of handle with no gate, to show that a test's fault is real.
func (k Kind) Plain(t testing.TB, dsn string, maxConns int) (h *Handle) {
	t.Helper()
	if k == Pgx {
		pool, err := pgxpool.NewWithConfig(context.Background(), PgxConfig(t, dsn, maxConns))
		expect.Must(t, err)
		h = WrapPgx(pool)
	} else {
		db, err := sql.Open(k.Driver, dsn)
		expect.Must(t, err)
		db.SetMaxOpenConns(maxConns)
		db.SetMaxIdleConns(maxConns)
		h = k.WrapDB(db)
	}
	t.Cleanup(h.Close)
	return h
}

// PgxConfig returns the config of a pgx pool of the given size.
func PgxConfig(t testing.TB, dsn string, maxConns int) *pgxpool.Config {
	t.Helper()
	config, err := pgxpool.ParseConfig(dsn)
	expect.Must(t, err)
	config.MaxConns = int32(maxConns)
	return config
}

// AwaitQuiet waits until the gate has no holder and no waiter.
func (h *Handle) AwaitQuiet(t testing.TB) poolgate.Stats {
	t.Helper()
	testdb.Eventually(t, "every lease to end", func() bool { s := h.Gate.Stats(); return s.Running+s.Waiting == 0 })
	return h.Gate.Stats()
}

// Warm makes the pool open n connections, and leaves them idle.
func (h *Handle) Warm(t testing.TB, n int) {
	t.Helper()
	for _, pinned := range h.Hold(t, n) {
		pinned.Release()
	}
}

// Hold pins n connections, until the test ends at the latest.
func (h *Handle) Hold(t testing.TB, n int) []*Pinned {
	t.Helper()
	var held []*Pinned
	for range n {
		pinned, err := h.Pin(t.Context())
		expect.Must(t, err)
		t.Cleanup(pinned.Release)
		held = append(held, pinned)
	}
	return held
}
