package differential

import (
	"cmp"
	"context"
	"crypto/tls"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/lib/pq"
	"modernc.org/sqlite"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/sqlgate"
)

// A kind is a handle on a driver.
type kind struct {
	name    string
	dialect *dialect
}

var (
	pgxPool   = &kind{"pgxpool", postgres}
	pgxDB     = &kind{"pgxpool-db", postgres}
	pgxStdlib = &kind{"stdlib", postgres}
	libpq     = &kind{"pq", postgres}
	goMySQL   = &kind{"mysql", mariadb}
	modernc   = &kind{"sqlite", sqliteFile}
	kinds     = []*kind{pgxPool, pgxDB, pgxStdlib, libpq, goMySQL, modernc}
)

// settings are what a seed picks for both pools.
type settings struct {
	size, minConns int
	mode           poolgate.Mode
	network        string // direct, tls, relay or slow
	hooks, tracer  bool
	ping           bool // what the ShouldPing hook answers
	execMode       pgx.QueryExecMode
}

// A pool is the bare or gated pool under test.
type pool struct {
	sql   *sql.DB        // nil for pgxPool
	pgx   *pgxpool.Pool  // nil for pgxStdlib and the other drivers
	gate  *poolgate.Gate // nil if bare
	close func()
	// Only a bare pool counts the sessions of pgx, whose dead connections stay
	// in the pool's own counts.
	live   atomic.Int64
	hungUp atomic.Bool
}

func (s *side) open(gated bool) {
	dsn := map[string]string{"direct": s.db.dsn, "tls": s.db.tlsDSN, "relay": s.db.relayDSN, "slow": s.db.relayDSN}[s.network]
	cfg := poolgate.Config{MaxConns: s.size, Mode: s.mode, Logger: slog.New(slog.DiscardHandler)}
	switch {
	case s.kind == pgxPool || s.kind == pgxDB:
		s.openPgx(dsn, cfg, gated)
		return
	case gated:
		p := must(sqlgate.New(s.connector(dsn, gated), cfg))
		s.sql, s.gate, s.close = p.DB(), p.Gate(), func() { _ = p.Close() }
	default:
		s.sql = sql.OpenDB(s.connector(dsn, gated))
		s.sql.SetMaxOpenConns(s.size)
		s.close = func() { _ = s.sql.Close() }
	}
	s.allowIdleDefault()
}

func (s *side) openPgx(dsn string, cfg poolgate.Config, gated bool) {
	c := must(pgxpool.ParseConfig(dsn))
	c.MaxConns, c.MinConns = int32(s.size), int32(s.minConns)
	s.configure(c.ConnConfig, gated)
	if s.hooks {
		s.hookPgxpool(c)
	}
	ctx := context.WithValue(context.Background(), callKey{}, "constructor")
	if gated {
		p := must(pgxgate.New(ctx, c, cfg))
		switch s.gate, s.close = p.Gate(), p.Close; {
		case s.onlyDB():
			s.pgx, s.sql = new(pgxpool.Pool), p.DB() // a call of Pgx would change how DB works
		case s.kind == pgxDB:
			s.pgx, s.sql = p.Pgx(), p.OpenDB()
		default:
			s.pgx = p.Pgx()
		}
		return
	}
	s.pgx = must(pgxpool.NewWithConfig(ctx, c))
	s.close = s.pgx.Close
	if s.kind == pgxDB {
		s.sql = stdlib.OpenDBFromPool(s.pgx)
	}
}

// onlyDB reports whether the gated side uses pgxgate's DB alone, whose
// connections then bypass the pgxpool.
func (s *side) onlyDB() bool { return s.kind == pgxDB && !s.hooks && !s.tracer }

func (s *side) configure(c *pgx.ConnConfig, gated bool) {
	c.DefaultQueryExecMode = s.execMode
	if s.tracer {
		c.Tracer = tracer{s}
	}
	if dial := c.DialFunc; !gated {
		c.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dial(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return &socket{Conn: conn, pool: &s.pool}, nil
		}
		c.AfterConnect = func(_ context.Context, pg *pgconn.PgConn) error {
			conn := pg.Conn()
			if secure, ok := conn.(*tls.Conn); ok {
				conn = secure.NetConn()
			}
			conn.(*socket).session.Store(true)
			s.live.Add(1)
			return nil
		}
	}
}

// A socket's session is over at its first failed read, though pgx closes it
// later, in the background. That of a cancel request has no session.
type socket struct {
	net.Conn
	pool    *pool
	session atomic.Bool
}

func (s *socket) end() {
	if s.pool.hungUp.Store(true); s.session.Swap(false) {
		s.pool.live.Add(-1)
	}
}

func (s *socket) Read(b []byte) (n int, err error) {
	if n, err = s.Conn.Read(b); err != nil {
		s.end()
	}
	return n, err
}

func (s *socket) Close() error {
	defer s.end()
	return s.Conn.Close()
}

func (s *side) connector(dsn string, gated bool) driver.Connector {
	var c driver.Connector
	switch s.kind {
	case pgxStdlib:
		config := must(pgx.ParseConfig(dsn))
		s.configure(config, gated)
		return stdlib.GetConnector(*config, s.stdlibHooks()...)
	case libpq:
		c = must(pq.NewConnector(dsn))
	case goMySQL:
		config := must(mysql.ParseDSN(dsn))
		config.Logger = &mysql.NopLogger{}
		config.InterpolateParams = s.execMode == pgx.QueryExecModeSimpleProtocol
		c = must(mysql.NewConnector(config))
	default:
		c = sqliteConnector(dsn)
	}
	if s.hooks {
		return hookedConnector{c, s}
	}
	return c
}

// sqliteConnector gives each session an id, in a temporary table.
type sqliteConnector string

var (
	sqliteSessions atomic.Int64
	sqliteOpening  sync.Mutex // sessions that open the file at once can find it busy
	sqliteDriver   = must(sql.Open("sqlite", ":memory:")).Driver().(*sqlite.Driver)
)

func (sqliteConnector) Driver() driver.Driver { return sqliteDriver }

func (dsn sqliteConnector) Connect(context.Context) (driver.Conn, error) {
	sqliteOpening.Lock()
	defer sqliteOpening.Unlock()
	conn, err := sqliteDriver.Open(string(dsn))
	if err != nil {
		return nil, err
	}
	query := fmt.Sprintf("create temp table session as select %d as id from three limit 1", sqliteSessions.Add(1))
	if _, err := conn.(driver.ExecerContext).ExecContext(context.Background(), query, nil); err != nil {
		return nil, cmp.Or(conn.Close(), err)
	}
	return conn, nil
}

// busy returns how many connections are lent out, or on their way in or out.
func (s *side) busy() (n int) {
	if s.gate != nil {
		return s.gate.Stats().Running
	}
	var stats sql.DBStats
	if s.sql != nil {
		stats = s.sql.Stats()
	}
	if s.pgx == nil {
		return stats.InUse
	}
	stat := s.pgx.Stat()
	return max(stats.InUse, int(stat.AcquiredConns()+stat.ConstructingConns())-stats.Idle)
}

// connections returns how many sessions a bare pool believes that it has.
func (s *side) connections() int {
	if s.pgx != nil || s.kind == pgxStdlib {
		return int(s.live.Load())
	}
	return s.sql.Stats().OpenConnections
}

// A querier runs statements on a handle of either family.
type querier struct{ v any }

func (q querier) exec(ctx context.Context, query string, args ...any) (err error) {
	switch v := q.v.(type) {
	case sqlQuerier:
		_, err = v.ExecContext(ctx, query, args...)
	case pgxQuerier:
		_, err = v.Exec(ctx, query, args...)
	}
	return err
}

func (q querier) row(ctx context.Context, query string, args ...any) pgx.Row {
	if v, ok := q.v.(sqlQuerier); ok {
		return v.QueryRowContext(ctx, query, args...)
	}
	return q.v.(pgxQuerier).QueryRow(ctx, query, args...)
}

// forget empties pgx's cache of statements on the connection q. Which of two
// faults a call reports depends on whether its statement is in there.
func (q querier) forget(ctx context.Context) error {
	if c, ok := q.v.(*pgxpool.Conn); ok {
		return c.Conn().DeallocateAll(ctx)
	}
	return sqlgate.Raw(ctx, q.v.(*sql.Conn), func(conn driver.Conn) error {
		if c, ok := conn.(*stdlib.Conn); ok {
			return c.Conn().DeallocateAll(ctx)
		}
		return nil
	})
}

// pin takes a connection from the pool q.
func (q querier) pin(ctx context.Context) (conn querier, release func(), err error) {
	if db, ok := q.v.(*sql.DB); ok {
		c, err := db.Conn(ctx)
		return querier{c}, func() { _ = c.Close() }, err
	}
	c, err := q.v.(*pgxpool.Pool).Acquire(ctx)
	return querier{c}, c.Release, err
}

// begin starts a transaction on the pool q.
func (q querier) begin(ctx context.Context) (tx querier, commit, rollback func() error, err error) {
	if db, ok := q.v.(*sql.DB); ok {
		t, err := db.BeginTx(ctx, nil)
		return querier{t}, t.Commit, t.Rollback, err
	}
	t, err := q.v.(*pgxpool.Pool).Begin(ctx)
	return querier{t}, func() error { return t.Commit(ctx) }, func() error { return t.Rollback(ctx) }, err
}

type sqlQuerier interface {
	ExecContext(context.Context, string, ...any) (sql.Result, error)
	QueryContext(context.Context, string, ...any) (*sql.Rows, error)
	QueryRowContext(context.Context, string, ...any) *sql.Row
}

type pgxQuerier interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
	Query(context.Context, string, ...any) (pgx.Rows, error)
	QueryRow(context.Context, string, ...any) pgx.Row
	SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
	CopyFrom(context.Context, pgx.Identifier, []string, pgx.CopyFromSource) (int64, error)
	Begin(context.Context) (pgx.Tx, error)
}
