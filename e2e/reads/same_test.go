package reads_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
)

// transcript makes a read, and describes all that comes back.
func transcript(ctx context.Context, on querier, sql string, args ...any) (text string, buffered bool) {
	rows, _ := on.Query(ctx, sql, args...)
	defer rows.Close()
	buffered = rows.Conn() == nil
	for rows.Next() {
		values, err := rows.Values()
		named, namedErr := pgx.RowToMap(rows)
		text += fmt.Sprintf("%q %#v %v %v %v\n", rows.RawValues(), values, err, named, namedErr)
	}
	if rows.Err() != nil {
		return sqlState(rows.Err()) + " failed", buffered
	}
	return text + rows.CommandTag().String(), buffered
}

func TestResultsAreThoseOfPgxpoolInEveryMode(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	db.Exec(t, "create type mood as enum ('glad', 'sad'); create type pair as (n int, m mood); create type unregistered as enum ('u')")
	reads := []struct {
		sql  string
		args []any
	}{
		{sql: "select null::text a, '' b, ''::bytea c, '{\"a\": [1]}'::jsonb d, '{1,null}'::int[] e, 'u'::unregistered f"},
		{sql: "select 'sad'::mood a, '{glad,sad}'::mood[] b, (1, 'glad')::pair c"},
		{sql: "select from generate_series(1, 2)"},
		{sql: "select 1 where false"},
		{"select i, $1::text t from generate_series(1, $2::int) i", []any{"it's", 3}},
		{"select @n::int + @n::int n", []any{pgx.NamedArgs{"n": 2}}},
		{"select $1::int n", []any{pgx.QueryResultFormats{pgx.TextFormatCode}, 7}},
		{"select $1::int n", []any{pgx.QueryResultFormatsByOID{pgtype.Int4OID: pgx.TextFormatCode}, 7}},
		{"select $1::int n", []any{pgx.QueryExecModeExec, 7}},
		{"select $1::int n", []any{7}},
		{sql: "select 1 / (2 - i) from generate_series(1, 3) i"},
	}
	for _, mode := range []pgx.QueryExecMode{
		pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeDescribeExec, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol,
	} {
		set := func(c *pgxpool.Config) {
			c.ConnConfig.DefaultQueryExecMode = mode
			c.ConnConfig.StatementCacheCapacity, c.ConnConfig.DescriptionCacheCapacity = 3, 3
			c.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
				types, err := conn.LoadTypes(ctx, []string{"mood", "_mood", "pair"})
				conn.TypeMap().RegisterTypes(types)
				return err
			}
		}
		untilGrouped(t, db.DSN(), oneConn, set, func(pool *pgxgate.Pool) bool {
			var calls []func()
			buffered := make([]bool, len(reads))
			for i, r := range reads {
				want, _ := transcript(t.Context(), pool.Pgx(), r.sql, r.args...)
				calls = append(calls, func() {
					var got string
					got, buffered[i] = transcript(t.Context(), pool.Reads(), r.sql, r.args...)
					Equal(t, fmt.Sprint(mode, ": ", r.sql), got, want)
				})
			}
			queueUp(t, pool, calls...)()
			grouped := buffered[0] && buffered[1] && buffered[9]
			for _, alone := range calls {
				alone()
			}
			return grouped
		})
	}
}

func TestQueryRowIsThatOfPgxpool(t *testing.T) {
	t.Parallel()
	pool := open(t, testdb.Postgres(t).DSN(), oneConn, func(c *pgxpool.Config) {
		c.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Prepare(ctx, "seven", "select 7")
			return err
		}
	})
	for _, sql := range []string{"seven", "", "select 1 where false", "select 1, 2", "select null::int", "select 1 / (2 - i) from generate_series(1, 3) i"} {
		scan := func(on querier) string {
			var n int
			if err := on.QueryRow(t.Context(), sql).Scan(&n); err != nil {
				return err.Error()
			}
			return fmt.Sprint(n)
		}
		want := scan(pool.Pgx())
		read := func() { Equal(t, sql, scan(pool.Reads()), want) }
		queueUp(t, pool, read, read)()
		read()
	}
}

func TestNoWriteCommits(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	db.Exec(t, `create table notes (n int);
		create function sneak() returns int language sql as 'insert into notes values (1) returning n';
		create domain sneaky as int check (sneak() = 1);
		create procedure escape() language plpgsql as 'begin commit; insert into notes values (1); commit; end'`)
	for _, mode := range []string{"cache_statement", "simple_protocol"} {
		pool := open(t, db.DSN()+"&default_query_exec_mode="+mode, oneConn, nil)
		exec := func(sql string) error {
			_, err := pool.Reads().Exec(t.Context(), sql)
			return err
		}
		for _, sql := range []string{
			"insert into notes values (1)", "select sneak()", "call escape()", "commit; insert into notes values (1)",
			"with a as (insert into notes values (1) returning n) select n from a", "drop table notes", "explain analyze select sneak()",
			"select '{1}'::sneaky[]", // the server checks this literal as it parses the statement
		} {
			write := func() { Equal(t, sql+" gets a server's error", sqlState(exec(sql)) != "", true) }
			write()
			for _, before := range []string{"select 1", "commit", "set transaction read write", "set default_transaction_read_only = off"} {
				queueUp(t, pool, func() { _ = exec(before) }, write)()
			}
		}
		Got(pool.Pgx().Exec(t.Context(), "update notes set n = 2")) // the session is writable for others
	}
	Equal(t, "notes", db.Int(t, "select count(*) from notes"), 0)
}

func TestPreparedStatementsAreBoundedAndRenewed(t *testing.T) {
	t.Parallel()
	db, ctx := testdb.Postgres(t), t.Context()
	db.Exec(t, "create table items as select 1 a")
	pool := open(t, db.DSN()+"&statement_cache_capacity=4", oneConn, nil)
	for i := range 50 {
		Got(pool.Reads().Exec(ctx, fmt.Sprint("select ", i)))
	}
	var prepared int
	if Must(t, pool.Pgx().QueryRow(ctx, "select count(*) from pg_prepared_statements").Scan(&prepared)); prepared > 10 {
		t.Errorf("%d statements are prepared", prepared)
	}

	var got [2]string
	read := func(i int) func() {
		return func() { got[i], _ = transcript(ctx, pool.Reads(), "select * from items") }
	}
	read(0)()
	Got(pool.Pgx().Exec(ctx, "deallocate all"))
	read(0)()
	Has(t, got[0], "map[a:1]")
	Got(pool.Pgx().Exec(ctx, "deallocate all"))
	queueUp(t, pool, read(0), read(1))()
	Has(t, got[0], "map[a:1]")

	// As with pgx, one read on each connection may learn of the change by an error.
	db.Exec(t, "alter table items add b int default 2")
	read(0)()
	queueUp(t, pool, read(0), read(1))()
	Has(t, got[0], "map[a:1 b:2]")
	Has(t, got[1], "map[a:1 b:2]")
}

func TestClosedPoolFailsReads(t *testing.T) {
	t.Parallel()
	pool := open(t, testdb.Postgres(t).DSN(), poolgate.Config{MaxConns: 2}, nil)
	reads := pool.Reads()
	Must(t, pool.DB().Close())
	Got(reads.Exec(t.Context(), "select 1"))
	pool.Close()
	_, err := reads.Exec(t.Context(), "select 1")
	Says(t, err, "closed pool")
}
