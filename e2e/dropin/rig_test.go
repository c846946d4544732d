package dropin

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/lib/pq"
	"modernc.org/sqlite"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/sqlgate"
)

// soon stands for "at once" on a busy machine. The faults take longer.
const soon = 8 * time.Second

// bare is the mode of a pool with no gate.
const bare poolgate.Mode = ""

var (
	gated        = []poolgate.Mode{poolgate.Enforce, poolgate.Observe, poolgate.Off}
	bareAndGated = append([]poolgate.Mode{bare}, gated...)

	onPgxpool  = []Kind{Pgx, PgxDB}
	onPgx      = []Kind{Pgx, PgxDB, Stdlib}
	sqlServers = []Kind{PgxDB, Stdlib, Pq, MySQL}
)

// subject is one kind of handle in one mode.
type subject struct {
	Kind
	mode poolgate.Mode
}

// each runs test for every kind in every mode. The modes of a kind run at once,
// whatever -parallel says, since they mostly wait.
func each(t *testing.T, kinds []Kind, modes []poolgate.Mode, test func(*testing.T, subject)) {
	Each(t, kinds, func(t *testing.T, k Kind) {
		var wg sync.WaitGroup
		for _, mode := range modes {
			wg.Go(func() { t.Run(cmp.Or(string(mode), "bare"), func(t *testing.T) { test(t, subject{k, mode}) }) })
		}
		wg.Wait()
	})
}

func (s subject) newDB(t *testing.T) (*testdb.DB, string) {
	if s.Database != dialect.PostgreSQL {
		return s.NewDB(t)
	}
	db := testdb.RecycledPostgres(t)
	return db, db.DSN()
}

func (s subject) config(size int) poolgate.Config {
	return poolgate.Config{MaxConns: size, Mode: s.mode, Logger: slog.New(slog.DiscardHandler)}
}

func (s subject) open(t *testing.T, dsn string, size int) *Handle {
	return s.openWith(t, dsn, s.config(size))
}

func (s subject) openWith(t *testing.T, dsn string, cfg poolgate.Config) *Handle {
	if s.mode == bare {
		return s.Plain(t, dsn, cfg.MaxConns)
	}
	return s.Open(t, dsn, cfg)
}

// onConfig opens a handle on a pgx pool. Like that of onConnector, a bare one
// has no Session: use ask and exec.
func (s subject) onConfig(ctx context.Context, t *testing.T, config *pgxpool.Config) *Handle {
	if s.mode != bare {
		pool, err := pgxgate.New(ctx, config, s.config(0))
		return s.OfPgx(t, pool, err)
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	must(t, err)
	t.Cleanup(func() { go pool.Close() }) // it waits for ever for what a panic leaked
	if s.Kind == Pgx {
		return &Handle{Pgx: pool}
	}
	db := stdlib.OpenDBFromPool(pool)
	t.Cleanup(func() { _ = db.Close() })
	return &Handle{DB: db}
}

func (s subject) onConnector(t *testing.T, connector driver.Connector, size int) *Handle {
	if s.mode != bare {
		pool, err := sqlgate.New(connector, s.config(size))
		return s.OfSQL(t, pool, err)
	}
	db := sql.OpenDB(connector)
	db.SetMaxOpenConns(size)
	db.SetMaxIdleConns(size)
	h := &Handle{DB: db, Close: func() { _ = db.Close() }}
	t.Cleanup(h.Close)
	return h
}

func pgxConfig(t *testing.T, dsn string, size int) *pgxpool.Config {
	config, err := pgxpool.ParseConfig(dsn)
	must(t, err)
	config.MaxConns = int32(size)
	return config
}

// hook is user code that is given a connection to run statements on.
type hook func(ctx context.Context, exec func(string) error) error

func (h hook) onPgx(ctx context.Context, conn *pgx.Conn) error {
	if h == nil {
		return nil
	}
	return h(ctx, func(query string) error { return conn.PgConn().Exec(ctx, query).Close() })
}

func (h hook) onDriver(ctx context.Context, conn driver.Conn) error {
	if h == nil {
		return nil
	}
	return h(ctx, func(query string) error {
		_, err := conn.(driver.ExecerContext).ExecContext(ctx, query, nil)
		return err
	})
}

// hooks are the places where an application adds to a driver. Any may be nil.
type hooks struct {
	connect, reuse hook
	// These are for the drivers that are wrapped, which is all but pgx.
	dialer  dialer
	rewrite func(query string) (string, error)
	closing func()
}

func (s subject) openHooked(t *testing.T, dsn string, size int, h hooks) *Handle {
	var inner driver.Connector
	var err error
	switch s.Kind {
	case Pgx, PgxDB, Stdlib:
		config := pgxConfig(t, dsn, size)
		if h.dialer != nil {
			config.ConnConfig.DialFunc = h.dialer.DialContext
		}
		if s.Kind == Stdlib {
			return s.onConnector(t, stdlib.GetConnector(*config.ConnConfig, stdlib.OptionAfterConnect(h.connect.onPgx), stdlib.OptionResetSession(h.reuse.onPgx)), size)
		}
		config.AfterConnect = h.connect.onPgx
		if h.reuse != nil {
			config.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) { return true, h.reuse.onPgx(ctx, conn) }
		}
		return s.onConfig(context.Background(), t, config)
	case Pq:
		connector, err := pq.NewConnector(dsn)
		must(t, err)
		if inner = connector; h.dialer != nil {
			connector.Dialer(h.dialer)
			return s.onConnector(t, connector, size)
		}
	case MySQL:
		inner, err = mysql.MySQLDriver{}.OpenConnector(dsn)
		must(t, err)
	default:
		inner = sqliteConnector(dsn)
	}
	return s.onConnector(t, wrapper{inner, h}, size)
}

type sqliteConnector string

func (c sqliteConnector) Connect(context.Context) (driver.Conn, error) {
	return c.Driver().Open(string(c))
}
func (sqliteConnector) Driver() driver.Driver { return &sqlite.Driver{} }

type wrapper struct {
	driver.Connector
	hooks hooks
}

func (w wrapper) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := w.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	if err := w.hooks.connect.onDriver(ctx, conn); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return &wrapped{conn, conn.(unchanged), w.hooks}, nil
}

type unchanged interface {
	driver.ConnBeginTx
	driver.Pinger
	driver.Validator
}

type wrapped struct {
	driver.Conn
	unchanged
	hooks hooks
}

func rewritten[T any](c *wrapped, query string, send func(string) (T, error)) (none T, err error) {
	if c.hooks.rewrite != nil {
		if query, err = c.hooks.rewrite(query); err != nil {
			return none, err
		}
	}
	return send(query)
}

func (c *wrapped) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	return rewritten(c, query, func(q string) (driver.Result, error) { return c.Conn.(driver.ExecerContext).ExecContext(ctx, q, args) })
}

func (c *wrapped) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	return rewritten(c, query, func(q string) (driver.Rows, error) { return c.Conn.(driver.QueryerContext).QueryContext(ctx, q, args) })
}

func (c *wrapped) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	return rewritten(c, query, func(q string) (driver.Stmt, error) { return c.Conn.(driver.ConnPrepareContext).PrepareContext(ctx, q) })
}

func (c *wrapped) ResetSession(ctx context.Context) error {
	if err := c.Conn.(driver.SessionResetter).ResetSession(ctx); err != nil {
		return err
	}
	return c.hooks.reuse.onDriver(ctx, c.Conn)
}

func (c *wrapped) Close() error {
	if c.hooks.closing != nil {
		c.hooks.closing()
	}
	return c.Conn.Close()
}

// valuer is an argument that runs user code while it is encoded.
type valuer func()

func (v valuer) Value() (driver.Value, error) { v(); return int64(1), nil }

func row(ctx context.Context, h *Handle, query string, args ...any) Row {
	if h.Pgx != nil {
		return h.Pgx.QueryRow(ctx, query, args...)
	}
	return h.DB.QueryRowContext(ctx, query, args...)
}

func ask(t *testing.T, h *Handle, query string) (n int) {
	t.Helper()
	must(t, row(within(t, 4*soon), h, query).Scan(&n))
	return n
}

func exec(ctx context.Context, h *Handle, query string) (err error) {
	if h.Pgx != nil {
		_, err = h.Pgx.Exec(ctx, query)
	} else {
		_, err = h.DB.ExecContext(ctx, query)
	}
	return err
}

// lock runs a statement in a transaction that stays open until the test ends.
func lock(t *testing.T, db *testdb.DB, query string) {
	tx, err := db.Observer.Begin()
	must(t, err)
	t.Cleanup(func() { _ = tx.Rollback() })
	_, err = tx.Exec(query)
	must(t, err)
}

// start runs f as another caller. wait gives its result, which must come soon.
func start(t *testing.T, f func() error) (wait func() error) {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() error {
		t.Helper()
		select {
		case err := <-result:
			return err
		case <-time.After(soon):
			t.Fatalf("the call still runs after %v", soon)
			return nil
		}
	}
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v; want %v", what, got, want)
	}
}

func matches(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v; want %v", what, got, want)
	}
}
