package load

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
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
	// Query runs a statement and returns its number, or zero if it goes through Exec.
	// An error that matches [poolgate.ErrOverloaded] counts as a refusal.
	Query(ctx context.Context, st Statement) (float64, error)
	// Warm opens n connections by holding that many at once.
	Warm(ctx context.Context, n int) error
	// Gate is nil unless the pool is poolgate's.
	Gate() *poolgate.Gate
	Close()
}

// PlainPgx is pgxpool with its default settings, apart from the size.
var PlainPgx = Contender{"pgxpool", func(ctx context.Context, db *Database, s scenario.Scenario) (Pool, error) {
	return db.openPgx(ctx, s.Pool, nil)
}}

// PlainSQL is database/sql, with as many idle connections as open ones.
var PlainSQL = Contender{"database/sql", func(_ context.Context, db *Database, s scenario.Scenario) (Pool, error) {
	return openSQL(db.connector, s.Pool), nil
}}

// OpenWithTimeout returns a plain pool whose statements the server stops after
// d: pgxpool on PostgreSQL, and database/sql on MariaDB and MySQL. MySQL stops
// only reads.
func (db *Database) OpenWithTimeout(ctx context.Context, size int, d time.Duration) (Pool, error) {
	millis := strconv.FormatInt(d.Milliseconds(), 10)
	if db.mysql == nil {
		return db.openPgx(ctx, size, map[string]string{"statement_timeout": millis})
	}
	config := db.mysql.Clone()
	config.Params = map[string]string{"max_execution_time": millis}
	if strings.HasSuffix(db.Version, "MariaDB") {
		config.Params = map[string]string{"max_statement_time": fmt.Sprint(d.Seconds())}
	}
	maps.Copy(config.Params, db.mysql.Params)
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, err
	}
	return openSQL(dialCounter{connector, &db.dials}, size), nil
}

func (db *Database) openPgx(ctx context.Context, size int, settings map[string]string) (Pool, error) {
	config, err := db.pgxConfig(size)
	if err != nil {
		return nil, err
	}
	maps.Copy(config.ConnConfig.RuntimeParams, settings)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	return &pgxPool{pool, pool, owner{close: pool.Close}}, nil
}

func openSQL(connector driver.Connector, size int) Pool {
	pool := sql.OpenDB(connector)
	pool.SetMaxOpenConns(size)
	pool.SetMaxIdleConns(size)
	return &sqlPool{pool, owner{close: func() { _ = pool.Close() }}}
}

// owner is what stands behind a handle.
type owner struct {
	gate  *poolgate.Gate
	close func()
}

func (o owner) Gate() *poolgate.Gate { return o.gate }
func (o owner) Close()               { o.close() }

type pgxQuerier interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
	QueryRow(context.Context, string, ...any) pgx.Row
}

type pgxPool struct {
	pool *pgxpool.Pool
	lone pgxQuerier // takes the statements that stand alone
	owner
}

func (p *pgxPool) Query(ctx context.Context, st Statement) (n float64, err error) {
	if st.NameCaller {
		poolgate.Helper()
	}
	on := p.lone
	var tx pgx.Tx
	switch {
	case st.inTx:
		if tx, err = p.pool.Begin(ctx); err != nil {
			return 0, err
		}
		defer func() { _ = tx.Rollback(ctx) }() // it does nothing after a commit
		on = tx
	case st.acquireOnly:
		conn, err := p.pool.Acquire(ctx)
		if err != nil {
			return 0, err
		}
		defer conn.Release()
		on, ctx = conn, context.WithoutCancel(ctx)
	}
	if st.exec {
		_, err = on.Exec(ctx, st.sql, st.args...)
	} else {
		err = on.QueryRow(ctx, st.sql, st.args...).Scan(&n)
	}
	if err == nil && st.inTx {
		err = tx.Commit(ctx)
	}
	return n, err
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
	if st.NameCaller {
		poolgate.Helper()
	}
	var on interface {
		ExecContext(context.Context, string, ...any) (sql.Result, error)
		QueryRowContext(context.Context, string, ...any) *sql.Row
	} = p.pool
	var tx *sql.Tx
	switch {
	case st.inTx:
		if tx, err = p.pool.BeginTx(ctx, nil); err != nil {
			return 0, err
		}
		defer func() { _ = tx.Rollback() }() // it does nothing after a commit
		on = tx
	case st.acquireOnly:
		conn, err := p.pool.Conn(ctx)
		if err != nil {
			return 0, err
		}
		defer conn.Close()
		on, ctx = conn, context.WithoutCancel(ctx)
	}
	if st.exec {
		_, err = on.ExecContext(ctx, st.sql, st.args...)
	} else {
		err = on.QueryRowContext(ctx, st.sql, st.args...).Scan(&n)
	}
	if err == nil && st.inTx {
		err = tx.Commit()
	}
	return n, err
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

// instances is several pools on one server. Its gate is that of the first.
type instances struct {
	Pool
	all []Pool
}

func (p instances) Query(ctx context.Context, st Statement) (float64, error) {
	return p.all[st.Instance].Query(ctx, st)
}

func (p instances) Close() {
	var closing sync.WaitGroup
	for _, pool := range p.all {
		closing.Go(pool.Close)
	}
	closing.Wait()
}
