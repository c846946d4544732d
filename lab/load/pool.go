package load

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/lab/scenario"
)

// Contender is a way to pool connections.
type Contender struct {
	// Name is short enough to head a column.
	Name string
	// Open returns an empty pool of the scenario's size.
	Open func(ctx context.Context, db *Database, s scenario.Scenario) (Pool, error)
}

// Pool is what the generator sends statements through.
type Pool interface {
	// Query runs a statement and returns its number, or zero if it has no row.
	// An error that matches [poolgate.ErrOverloaded] counts as a refusal.
	Query(ctx context.Context, st Statement) (float64, error)
	// Warm opens n connections by holding that many at once.
	Warm(ctx context.Context, n int) error
	// Gate is nil unless the pool is poolgate's.
	Gate() *poolgate.Gate
	Close()
}

// Statement is one statement of a request.
type Statement struct {
	Stream *scenario.Stream

	sql string
	// arg is an int64 or a float64, as the drivers take it.
	arg any
}

// statement returns the SQL for a request's next statement.
func (db *Database) statement(st *scenario.Stream, r scenario.Request, hold time.Duration, freezable bool) Statement {
	switch {
	case st.Work == scenario.HotRow:
		return Statement{st, db.queries.hotRow, hold.Seconds()}
	case st.Work == scenario.CPU:
		return Statement{st, db.queries.cpu, int64(hashedItems)}
	case st.Work == scenario.PointRead:
		return Statement{st, db.queries.pointRead, int64(r.Dice % itemCount)}
	case freezable:
		return Statement{st, db.queries.freezable, hold.Seconds()}
	}
	return Statement{st, db.queries.sleep, hold.Seconds()}
}

// PlainPgx is pgxpool with its default settings, apart from the size.
var PlainPgx = Contender{"pgxpool", func(ctx context.Context, db *Database, s scenario.Scenario) (Pool, error) {
	config, err := db.pgxConfig(s.Pool)
	if err != nil {
		return nil, err
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	return &pgxPool{pool, owner{close: pool.Close}}, nil
}}

// PlainSQL is database/sql, with as many idle connections as open ones.
var PlainSQL = Contender{"database/sql", func(_ context.Context, db *Database, s scenario.Scenario) (Pool, error) {
	pool := sql.OpenDB(db.connector)
	pool.SetMaxOpenConns(s.Pool)
	pool.SetMaxIdleConns(s.Pool)
	return &sqlPool{pool, owner{close: func() { _ = pool.Close() }}}, nil
}}

// owner is what stands behind a handle.
type owner struct {
	gate  *poolgate.Gate
	close func()
}

func (o owner) Gate() *poolgate.Gate { return o.gate }
func (o owner) Close()               { o.close() }

type pgxPool struct {
	pool *pgxpool.Pool
	owner
}

func (p *pgxPool) Query(ctx context.Context, st Statement) (n float64, err error) {
	if !st.Stream.AcquireOnly {
		err = p.pool.QueryRow(ctx, st.sql, st.arg).Scan(&n)
		return n, ignore(err, pgx.ErrNoRows)
	}
	conn, err := p.pool.Acquire(ctx)
	if err != nil {
		return 0, err
	}
	defer conn.Release()
	err = conn.QueryRow(context.WithoutCancel(ctx), st.sql, st.arg).Scan(&n)
	return n, ignore(err, pgx.ErrNoRows)
}

func (p *pgxPool) Warm(ctx context.Context, n int) error {
	if n == 0 {
		return nil
	}
	return p.pool.AcquireFunc(ctx, func(*pgxpool.Conn) error { return p.Warm(ctx, n-1) })
}

type sqlPool struct {
	pool *sql.DB
	owner
}

func (p *sqlPool) Query(ctx context.Context, st Statement) (n float64, err error) {
	if !st.Stream.AcquireOnly {
		err = p.pool.QueryRowContext(ctx, st.sql, st.arg).Scan(&n)
		return n, ignore(err, sql.ErrNoRows)
	}
	conn, err := p.pool.Conn(ctx)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	err = conn.QueryRowContext(context.WithoutCancel(ctx), st.sql, st.arg).Scan(&n)
	return n, ignore(err, sql.ErrNoRows)
}

func (p *sqlPool) Warm(ctx context.Context, n int) error {
	if n == 0 {
		return nil
	}
	conn, err := p.pool.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	return p.Warm(ctx, n-1)
}

func ignore(err, harmless error) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}
