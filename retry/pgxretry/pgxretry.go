// Package pgxretry connects packages retry, idempotent and outbox to pgx. It
// stands apart so that their other users compile no pgx.
package pgxretry

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/write/txn"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/retry"
)

// New returns a [retry.DB] on pool, which may come from a gate or be a plain
// pool. It sends nothing, and fails only on a bad argument.
func New(pool *pgxpool.Pool, cfg retry.Config) (*retry.DB[pgx.Tx], error) {
	if pool == nil {
		return nil, errors.New("pgxretry: the *pgxpool.Pool is nil")
	}
	inner, err := txn.New(pool, driver{querier{pool}, pool}, pgxgate.GateOf(pool), txn.Config(cfg))
	return (*retry.DB[pgx.Tx])(inner), err
}

type driver struct {
	querier
	pool *pgxpool.Pool
}

var isolationLevels = map[sql.IsolationLevel]pgx.TxIsoLevel{
	sql.LevelDefault:         "",
	sql.LevelReadUncommitted: pgx.ReadUncommitted,
	sql.LevelReadCommitted:   pgx.ReadCommitted,
	sql.LevelRepeatableRead:  pgx.RepeatableRead,
	sql.LevelSnapshot:        pgx.RepeatableRead,
	sql.LevelSerializable:    pgx.Serializable,
}

func (d driver) Begin(ctx context.Context, opts sql.TxOptions) (txn.Tx[pgx.Tx], error) {
	level, ok := isolationLevels[opts.Isolation]
	if !ok {
		return nil, fmt.Errorf("pgxretry: PostgreSQL has no isolation level %v", opts.Isolation)
	}
	pgxOpts := pgx.TxOptions{IsoLevel: level}
	if opts.ReadOnly {
		pgxOpts.AccessMode = pgx.ReadOnly
	}
	tx, err := d.pool.BeginTx(ctx, pgxOpts)
	if err != nil {
		return nil, err
	}
	return &transaction{tx: tx, values: context.WithoutCancel(ctx)}, nil
}

func (driver) Within(tx pgx.Tx) txn.Querier { return querier{tx} }

func (driver) Flavor(context.Context, txn.Querier) (*dialect.Flavor, error) {
	return dialect.PostgresSQL, nil
}

type transaction struct {
	tx pgx.Tx
	// values carries the caller's tags and trace to the end of the transaction.
	values context.Context
}

func (t *transaction) Native() pgx.Tx              { return t.tx }
func (t *transaction) Rollback(by time.Time) error { return t.end(by, pgx.Tx.Rollback) }

func (t *transaction) Commit(by time.Time) error {
	if !cancelled(t.tx) {
		return t.end(by, pgx.Tx.Commit)
	}
	if err := t.Rollback(by); errors.Is(err, txn.ErrEndedByCaller) { // the connection is another's by now
		return err
	}
	return poolgate.ErrCancelled
}

// cancelled reports whether an operator took the transaction's connection back. If the
// function ignored that error, pgx's next would pass for a lost session, which is retried.
func cancelled(tx pgx.Tx) bool {
	for socket := tx.Conn().PgConn().Conn(); ; {
		switch s := socket.(type) {
		case interface{ Cause() error }:
			return errors.Is(s.Cause(), poolgate.ErrCancelled)
		case interface{ NetConn() net.Conn }:
			socket = s.NetConn()
		default:
			return false
		}
	}
}

func (t *transaction) end(by time.Time, how func(pgx.Tx, context.Context) error) error {
	ctx, cancel := context.WithDeadline(t.values, by)
	defer cancel()
	err := how(t.tx, ctx)
	if errors.Is(err, pgx.ErrTxClosed) {
		return txn.ErrEndedByCaller
	}
	return err
}

type querier struct {
	on interface {
		Exec(ctx context.Context, query string, args ...any) (pgconn.CommandTag, error)
		Query(ctx context.Context, query string, args ...any) (pgx.Rows, error)
	}
}

func (q querier) Exec(ctx context.Context, query string, args ...any) (int64, error) {
	tag, err := q.on.Exec(ctx, query, args...)
	if tx, ok := q.on.(pgx.Tx); ok && dialect.FailureOf(err) == dialect.FailureLost && cancelled(tx) {
		err = poolgate.ErrCancelled
	}
	return tag.RowsAffected(), err
}

func (q querier) Query(ctx context.Context, each func(txn.Row) error, query string, args ...any) error {
	rows, err := q.on.Query(ctx, query, args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := each(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}
