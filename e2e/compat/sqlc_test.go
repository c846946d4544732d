package compat

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// The types in this file have the shape of sqlc's output: queries on a narrow
// interface that both a pool and a transaction satisfy.

type pgxQueries struct {
	db interface {
		Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
		QueryRow(context.Context, string, ...any) pgx.Row
		CopyFrom(context.Context, pgx.Identifier, []string, pgx.CopyFromSource) (int64, error)
		SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
	}
}

func (q pgxQueries) loadStock(ctx context.Context, n int) (int64, error) {
	return q.db.CopyFrom(ctx, pgx.Identifier{"stock"}, []string{"id", "units"}, pgx.CopyFromSlice(n, func(i int) ([]any, error) { return []any{i, 100}, nil }))
}

func (q pgxQueries) takeOneOfEach(ctx context.Context, ids ...int) error {
	var batch pgx.Batch
	for _, id := range ids {
		batch.Queue("-- name: TakeOne :batchexec\nupdate stock set units = units - 1 where id = $1", id)
	}
	return q.db.SendBatch(ctx, &batch).Close()
}

func (q pgxQueries) units(ctx context.Context, ids ...int) (n int, err error) {
	err = q.db.QueryRow(ctx, "-- name: Units :one\nselect sum(units) from stock where id = any($1)", ids).Scan(&n)
	return n, err
}

func TestSqlcOnPgx(t *testing.T) {
	t.Parallel()
	db, dsn := handletest.Pgx.NewDB(t)
	db.Exec(t, "create table stock (id int primary key, units int check (units >= 0))")
	h, ctx := handletest.Pgx.Open(t, dsn, poolgate.Config{MaxConns: 3}), t.Context()
	q := pgxQueries{h.Pgx}
	if n, err := q.loadStock(ctx, 1000); n != 1000 {
		t.Fatalf("copied %d rows: %v", n, err)
	}
	handletest.Concurrently(t, 8, 5, func(int) error {
		return pgx.BeginFunc(ctx, h.Pgx, func(tx pgx.Tx) error { return pgxQueries{tx}.takeOneOfEach(ctx, 1, 2) })
	})
	if pgErr, ok := errors.AsType[*pgconn.PgError](q.takeOneOfEach(ctx, make([]int, 101)...)); !ok || pgErr.Code != "23514" {
		t.Errorf("got %v; want the server's own error", pgErr)
	}
	if n, err := q.units(ctx, 0, 1, 2); n != 220 {
		t.Errorf("%d units, %v; want 220", n, err)
	}
	awaitQuiet(t, h.Gate)
	var names []string
	for _, op := range h.Gate.Stats().Operations {
		names = append(names, op.Name)
	}
	Has(t, fmt.Sprint(names), "pgxQueries.loadStock", "pgxQueries.takeOneOfEach", "pgxQueries.units")
}

// preparedQueries is the form with emit_prepared_queries.
type preparedQueries struct {
	tx      *sql.Tx
	takeOne *sql.Stmt
}

func (q preparedQueries) take(ctx context.Context, id int) error {
	stmt := q.takeOne
	if q.tx != nil {
		stmt = q.tx.StmtContext(ctx, stmt)
	}
	_, err := stmt.ExecContext(ctx, id)
	return err
}

func TestSqlcWithPreparedQueries(t *testing.T) {
	handletest.Each(t, sqlServers, func(t *testing.T, k handletest.Kind) {
		sameAsPlain(t, k, func(db *sql.DB) []string {
			ctx := t.Context()
			for _, statement := range []string{"create table stock (id int primary key, units int)", "insert into stock values (1, 100)"} {
				_, err := db.Exec(statement)
				Must(t, err)
			}
			_, misspelt := db.PrepareContext(ctx, "update stok set units = 0")
			takeOne, err := db.PrepareContext(ctx, k.Bind("-- name: TakeOne :exec\nupdate stock set units = units - 1 where id = ?"))
			Must(t, err)
			handletest.Concurrently(t, 8, 5, func(int) error {
				tx, err := db.BeginTx(ctx, nil)
				if err != nil {
					return err
				}
				return errors.Join(preparedQueries{tx, takeOne}.take(ctx, 1), tx.Rollback(), preparedQueries{nil, takeOne}.take(ctx, 1))
			})
			Must(t, takeOne.Close())
			var units int
			Must(t, db.QueryRow("select units from stock").Scan(&units))
			Equal(t, "units", units, 60)
			return []string{fmt.Sprintf("%T", misspelt), describe(t, preparedQueries{nil, takeOne}.take(ctx, 1))}
		})
	})
}

func TestALimitOnAGeneratedQueryStopsOnlyThatQuery(t *testing.T) {
	t.Parallel()
	db, dsn := handletest.Pgx.NewDB(t)
	db.Exec(t, "create view stock as select 1 as id, 5 as units from pg_sleep(3600)")
	h := handletest.Pgx.Open(t, dsn, poolgate.Config{
		Operations: map[string]poolgate.OperationConfig{"compat.pgxQueries.units": {MaxStatement: 50 * time.Millisecond}},
	})
	_, err := pgxQueries{h.Pgx}.units(t.Context(), 1)
	Is(t, err, context.DeadlineExceeded)
	db.WaitRunning(t, 0)
	_, err = h.Pgx.Exec(t.Context(), "select pg_sleep(0.2)")
	OK(t, err)
}
