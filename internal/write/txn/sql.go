package txn

import (
	"context"
	"database/sql"
	"errors"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/tags"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// SQLDriver adapts database/sql.
type SQLDriver struct {
	sqlQuerier
	db *sql.DB
	// gated is true if the connections come from a gate, which rejects
	// statements in a transaction that the server has rolled back.
	gated  bool
	flavor atomic.Pointer[dialect.Flavor]
}

// NewSQLDriver adapts db.
func NewSQLDriver(db *sql.DB, gated bool) *SQLDriver {
	return &SQLDriver{sqlQuerier: sqlQuerier{db}, db: db, gated: gated}
}

// Within implements [Driver].
func (*SQLDriver) Within(tx *sql.Tx) Querier { return sqlQuerier{tx} }

// Flavor implements [Driver].
func (d *SQLDriver) Flavor(ctx context.Context, q Querier) (*dialect.Flavor, error) {
	if f := d.flavor.Load(); f != nil {
		return f, nil
	}
	f, err := dialect.DetectFlavor(ctx, func(ctx context.Context, query string, dest ...any) error {
		return q.Query(ctx, ScanInto(dest...), query)
	})
	if err != nil {
		return nil, err
	}
	d.flavor.Store(f)
	return f, nil
}

// Begin implements [Driver].
//
// database/sql ties a transaction to the context that began it: when that ends
// it rolls back behind our back, or breaks off a COMMIT and so loses its
// outcome. The transaction therefore gets a context of its own, which follows
// the caller's only until it has begun.
func (d *SQLDriver) Begin(ctx context.Context, opts sql.TxOptions) (Tx[*sql.Tx], error) {
	begin := beginPlain
	if !d.gated {
		f, err := d.Flavor(ctx, d)
		if err != nil {
			return nil, err
		}
		if f.LeavesTxOnDeadlock {
			begin = beginFenced
		}
	}
	t := &sqlTx{ctx: txContext{caller: ctx}}
	t.ctx.Context, t.cancel = context.WithCancel(poolgate.Detach(ctx))
	stop := context.AfterFunc(ctx, t.cancel)
	var err error
	t.tx, t.end, err = begin(&t.ctx, d.db, &opts)
	if !stop() && err == nil {
		_ = t.Rollback(time.Now()) // the cancel is rolling it back already
		err = ctx.Err()
	}
	if err != nil {
		t.cancel()
		return nil, err
	}
	return t, nil
}

// txContext ends with the caller's error rather than a bare cancel.
type txContext struct {
	context.Context
	caller context.Context
	ending atomic.Pointer[tags.Tags]
}

// endBy gives the transaction a budget, at whose end a gated handle cuts the
// connection. A cancel alone would not free that of the mysql driver.
func (c *txContext) endBy(by time.Time) {
	t := *tags.From(c.Context)
	if t.Budget.IsZero() || by.Before(t.Budget) {
		t.Budget = by
		c.ending.Store(&t)
	}
}

func (c *txContext) Value(key any) any {
	if t := c.ending.Load(); t != nil && tags.Wanted(key) {
		return t
	}
	return c.Context.Value(key)
}

func (c *txContext) Err() error {
	err := c.Context.Err()
	if err != nil && c.caller.Err() != nil {
		return c.caller.Err()
	}
	return err
}

// ender commits or rolls back.
type ender func(ctx context.Context, tx *sql.Tx, commit bool) error

func beginPlain(ctx context.Context, db *sql.DB, opts *sql.TxOptions) (*sql.Tx, ender, error) {
	tx, err := db.BeginTx(ctx, opts)
	return tx, endPlain, err
}

func endPlain(_ context.Context, tx *sql.Tx, commit bool) error {
	if commit {
		return tx.Commit()
	}
	return tx.Rollback()
}

type sqlTx struct {
	tx     *sql.Tx
	end    ender
	ctx    txContext
	cancel context.CancelFunc
}

func (t *sqlTx) Native() *sql.Tx             { return t.tx }
func (t *sqlTx) Commit(by time.Time) error   { return t.finish(by, true) }
func (t *sqlTx) Rollback(by time.Time) error { return t.finish(by, false) }

// finish needs another goroutine because the mysql and lib/pq drivers watch no
// context while they wait for the reply.
func (t *sqlTx) finish(by time.Time, commit bool) error {
	defer t.cancel()
	t.ctx.endBy(by)
	err := await(by, func() error { return t.end(&t.ctx, t.tx, commit) })
	if errors.Is(err, sql.ErrTxDone) {
		return ErrEndedByCaller
	}
	return err
}

type sqlQuerier struct {
	on interface {
		ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
		QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	}
}

func (q sqlQuerier) Exec(ctx context.Context, query string, args ...any) (int64, error) {
	result, err := q.on.ExecContext(ctx, query, args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

func (q sqlQuerier) Query(ctx context.Context, each func(Row) error, query string, args ...any) error {
	rows, err := q.on.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer func() { _ = rows.Close() }() // Err reports what Close would
	for rows.Next() {
		if err := each(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}
