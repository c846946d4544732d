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
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/sqlgate"
)

// soon stands for "at once" on a busy machine. The faults take longer.
const soon = 8 * time.Second

// bare is the mode of a pool with no gate.
const bare poolgate.Mode = ""

var (
	gated            = []poolgate.Mode{poolgate.Enforce, poolgate.Observe, poolgate.Off}
	bareAndGated     = append([]poolgate.Mode{bare}, gated...)
	byDefault        = []poolgate.Mode{poolgate.Enforce}
	bareAndByDefault = []poolgate.Mode{bare, poolgate.Enforce}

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

// onConfig opens a handle on a pgx pool.
func (s subject) onConfig(ctx context.Context, t *testing.T, config *pgxpool.Config) *Handle {
	if s.mode != bare {
		pool, err := pgxgate.New(ctx, config, s.config(0))
		return s.OfPgx(t, pool, err)
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	Must(t, err)
	t.Cleanup(func() { go pool.Close() }) // it waits for ever for what a panic leaked
	if s.Kind == Pgx {
		return WrapPgx(pool)
	}
	db := stdlib.OpenDBFromPool(pool)
	t.Cleanup(func() { _ = db.Close() })
	return s.WrapDB(db)
}

func (s subject) onConnector(t *testing.T, connector driver.Connector, size int) *Handle {
	if s.mode != bare {
		pool, err := sqlgate.New(connector, s.config(size))
		return s.OfSQL(t, pool, err)
	}
	db := sql.OpenDB(connector)
	db.SetMaxOpenConns(size)
	db.SetMaxIdleConns(size)
	h := s.WrapDB(db)
	h.Close = func() { _ = db.Close() }
	t.Cleanup(h.Close)
	return h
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
		config := PgxConfig(t, dsn, size)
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
		Must(t, err)
		if inner = connector; h.dialer != nil {
			connector.Dialer(h.dialer)
			return s.onConnector(t, connector, size)
		}
	case MySQL:
		inner, err = mysql.MySQLDriver{}.OpenConnector(dsn)
		Must(t, err)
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

// lock runs a statement in a transaction that stays open until the test ends.
func lock(t *testing.T, db *testdb.DB, query string) {
	tx, err := db.Observer.Begin()
	Must(t, err)
	t.Cleanup(func() { _ = tx.Rollback() })
	_, err = tx.Exec(query)
	Must(t, err)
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
