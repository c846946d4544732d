// Package txntest runs one test on every driver that the retry, idempotent,
// outbox and fallback packages support.
package txntest

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/internal/write/txn"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/retry"
	"github.com/poolgate/poolgate/retry/pgxretry"
)

// Handle is a way into a database.
type Handle struct {
	// Driver is "pgxpool", or a driver of database/sql.
	Driver string
	Gated  bool
	// Bounced puts PgBouncer, in transaction mode, before the server.
	Bounced bool
}

// The sets of handles. PerServer suits a test in which the driver plays no part.
var (
	Plain      = []Handle{{Driver: "pgxpool"}, {Driver: "pgx"}, {Driver: "postgres"}, {Driver: "mysql"}}
	Gated      = []Handle{{"pgxpool", true, false}, {"pgx", true, false}, {"postgres", true, false}, {"mysql", true, false}}
	Bounced    = []Handle{{"pgxpool", true, true}, {"pgx", true, true}, {"postgres", true, true}}
	Everywhere = slices.Concat(All, Bounced)
	All        = slices.Concat(Gated, Plain)
	OnPostgres = Gated[:3]
	PerServer  = []Handle{Gated[0], Gated[3]}
)

func (h Handle) String() string {
	name := map[string]string{"pgxpool": "pgx", "pgx": "stdlib", "postgres": "pq", "mysql": "mysql"}[h.Driver]
	if h.Bounced {
		name += "-pgbouncer"
	}
	if !h.Gated {
		return name + "-plain"
	}
	return name
}

func (h Handle) kind() handletest.Kind {
	return map[string]handletest.Kind{"pgxpool": handletest.Pgx, "pgx": handletest.PgxDB, "postgres": handletest.Pq, "mysql": handletest.MySQL}[h.Driver]
}

// Database returns an empty database that suits the handle.
func (h Handle) Database(t testing.TB) *testdb.DB {
	db, _ := h.kind().NewDB(t)
	return db
}

// Unprepared returns the end of a DSN that suits a pooler in transaction mode.
func (h Handle) Unprepared() string {
	if h.Driver == "postgres" {
		return "&binary_parameters=yes"
	}
	return "&default_query_exec_mode=exec"
}

// Quiet is a logger for tests that cause failures on purpose.
var Quiet = slog.New(slog.DiscardHandler)

// Pool is an open handle. One of Pgx and SQL is set.
type Pool struct {
	Pgx  *pgxpool.Pool
	SQL  *sql.DB
	Gate *poolgate.Gate // nil for a plain pool
}

// Open returns a pool of size connections, which the test's end closes.
func (h Handle) Open(t testing.TB, dsn string, size int) Pool {
	t.Helper()
	if h.Gated {
		return poolOf(h.kind().Open(t, dsn, poolgate.Config{MaxConns: size}))
	}
	return poolOf(h.kind().Plain(t, dsn, size))
}

// OpenOn returns a pool behind an existing gate, which the test's end closes.
func (h Handle) OpenOn(t testing.TB, gate *poolgate.Gate, dsn string) Pool {
	t.Helper()
	return poolOf(h.kind().OpenOn(t, gate, dsn))
}

func poolOf(h *handletest.Handle) Pool { return Pool{h.Pgx, h.DB, h.Gate} }

// InUse returns how many connections are held.
func (p Pool) InUse() int {
	switch {
	case p.Gate != nil:
		return p.Gate.Stats().Running
	case p.Pgx != nil:
		return int(p.Pgx.Stat().AcquiredConns())
	}
	return p.SQL.Stats().InUse
}

// Env is one handle on a database of its own, behind a fault relay.
type Env[T any] struct {
	Handle
	Pool
	// Server goes around the relay and the pool.
	Server   *testdb.DB
	Relay    *relay.Relay
	RelayDSN string
	// DSN goes around Relay, but through PgBouncer if there is one.
	DSN string
	// Behind is the relay next to the server: between it and PgBouncer, or else Relay.
	Behind *relay.Relay
	// DB has the default config.
	DB     *retry.DB[T]
	Flavor *dialect.Flavor
}

// Each runs a generic test, given once for each type of transaction, on pools of
// eight connections. All run in parallel.
func Each(t *testing.T, handles []Handle, onPgx func(*testing.T, *Env[pgx.Tx]), onSQL func(*testing.T, *Env[*sql.Tx])) {
	EachHandle(t, handles, func(t *testing.T, h Handle) {
		if h.Driver == "pgxpool" {
			onPgx(t, New[pgx.Tx](t, h))
		} else {
			onSQL(t, New[*sql.Tx](t, h))
		}
	})
}

// EachHandle runs test on all the handles at once. They mostly wait, so they are
// not held to the limit on parallel tests.
func EachHandle(t *testing.T, handles []Handle, test func(*testing.T, Handle)) {
	t.Parallel()
	var wg sync.WaitGroup
	for _, h := range handles {
		wg.Go(func() { t.Run(h.String(), func(t *testing.T) { test(t, h) }) })
	}
	wg.Wait()
}

// New returns the Env of one handle, whose type of transaction T must be.
func New[T any](t testing.TB, h Handle) *Env[T] {
	t.Helper()
	db := h.Database(t)
	return NewAt[T](t, h, db, db.Endpoint)
}

// NewAt is New for a database that the test has made, and a login to it.
func NewAt[T any](t testing.TB, h Handle, db *testdb.DB, login server.Endpoint) *Env[T] {
	t.Helper()
	e := &Env[T]{Handle: h, Server: db, Flavor: dialect.PostgresSQL, DSN: login.DSN()}
	if h.Driver == "mysql" {
		e.Flavor = dialect.MySQLSQL
	}
	next := *db
	next.Endpoint = login
	e.Behind, e.RelayDSN = next.Relay(t)
	e.Relay = e.Behind
	if h.Bounced {
		next.Addr = e.Behind.Addr()
		next.Endpoint = next.PgBouncer(t, server.PgBouncerOptions{Settings: server.Settings{"server_login_retry": "0.1"}}).Endpoint
		e.Relay, e.RelayDSN = next.Relay(t)
		e.DSN, e.RelayDSN = next.DSN()+h.Unprepared(), e.RelayDSN+h.Unprepared()
	}
	e = e.On(t, e.RelayDSN, 8)
	t.Cleanup(e.Relay.Cut) // before the pool closes, which a frozen stream would hold up
	return e
}

// On returns e with a new pool.
func (e *Env[T]) On(t testing.TB, dsn string, size int) *Env[T] {
	t.Helper()
	other := *e
	other.Pool = e.Open(t, dsn, size)
	other.DB = other.NewDB(t, retry.Config{})
	return &other
}

// NewDB returns another retry.DB on the same pool.
func (e *Env[T]) NewDB(t testing.TB, cfg retry.Config) *retry.DB[T] {
	t.Helper()
	var (
		made any
		err  error
	)
	if e.Pgx != nil {
		made, err = pgxretry.New(e.Pgx, cfg)
	} else {
		made, err = retry.New(e.SQL, cfg)
	}
	expect.Must(t, err)
	db, ok := made.(*retry.DB[T])
	if !ok {
		t.Fatalf("%v has transactions of another type than %T", e.Handle, db)
	}
	return db
}

// MySQL reports whether the server is MySQL or MariaDB.
func (e *Env[T]) MySQL() bool { return e.Flavor == dialect.MySQLSQL }

// Pick returns the statement that suits the server.
func (e *Env[T]) Pick(postgres, mysql string) string {
	if e.MySQL() {
		return mysql
	}
	return postgres
}

// Exec runs a statement with ? for its arguments in tx.
func (e *Env[T]) Exec(ctx context.Context, tx T, query string, args ...any) error {
	_, err := e.driver().Within(tx).Exec(ctx, e.Flavor.SQL(query), args...)
	return err
}

// Scan runs a query for one row in tx.
func (e *Env[T]) Scan(ctx context.Context, tx T, query string, dest ...any) error {
	return e.driver().Within(tx).Query(ctx, txn.ScanInto(dest...), query)
}

// ExecOnPool runs a statement outside any transaction.
func (e *Env[T]) ExecOnPool(ctx context.Context, query string) error {
	_, err := e.driver().Exec(ctx, query)
	return err
}

func (e *Env[T]) driver() txn.Driver[T] { return (*txn.DB[T])(e.DB).Driver() }

// Conflict is a statement that fails as a serialization failure or a deadlock does.
func (e *Env[T]) Conflict() string {
	return e.Pick("DO $$ BEGIN RAISE serialization_failure; END $$", "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213")
}

// Numbers is a table whose column seq runs from 1 to n, which is at most 100,000.
func (e *Env[T]) Numbers(n int) string {
	const digits = "(SELECT 0 d UNION SELECT 1 UNION SELECT 2 UNION SELECT 3 UNION SELECT 4 UNION SELECT 5 UNION SELECT 6 UNION SELECT 7 UNION SELECT 8 UNION SELECT 9)"
	return e.Pick(fmt.Sprintf("generate_series(1, %d) seq", n), fmt.Sprintf(`(SELECT * FROM (
		SELECT 1 + a.d + 10*b.d + 100*c.d + 1000*e.d + 10000*f.d seq FROM %[1]s a, %[1]s b, %[1]s c, %[1]s e, %[1]s f
		) every WHERE seq <= %[2]d ORDER BY seq LIMIT %[2]d) numbers`, digits, n))
}
