package reads_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

var (
	seed  = flag.Uint64("seed", 1, "seed of the differential test's calls")
	calls = flag.Int("calls", 30, "calls that each caller of the differential test makes")
)

const callers = 32

// call is a statement whose rows or error name it, so that no other's can pass for them.
type call struct {
	sql  string
	args []any
}

func drawCall(dice *rand.Rand, name string) call {
	const series = "select $1::text as name, i from generate_series(1, $2::int) i"
	switch n := dice.IntN(100); {
	case n < 4:
		return call{"select $1::text::int", []any{name}}
	case n < 6:
		return call{"select * from " + name, nil}
	case n < 8:
		return call{"select (case i when 3 then $1::text else '1' end)::int from generate_series(1, 5) i", []any{name}}
	case n < 10:
		return call{series, []any{name, struct{ Name string }{name}}}
	case n < 12:
		return call{"insert into notes values ($1)", []any{name}}
	case n < 15:
		return call{"select sneak($1)", []any{name}}
	case n < 16:
		return call{"select $1::text as name from pg_sleep(0.04)", []any{name}}
	case n < 17:
		return call{"select $1::text as name, repeat('x', 30000) from generate_series(1, 3)", []any{name}}
	case n < 25:
		return call{"select '" + name + "' as name", nil}
	case n < 35:
		return call{"select coalesce(current_setting('app.caller', true), '') || enter($1) as name", []any{name}}
	case n > 80:
		return call{"select $1::text as name, i from digits where i < $2 order by i", []any{name, dice.IntN(4)}}
	case n < 45:
		return call{"select $1::text || coalesce(current_setting('app.caller', true), '') as name", []any{name}}
	}
	return call{series, []any{name, dice.IntN(4)}}
}

type answer struct {
	text     string
	err      error
	buffered bool
}

func (c call) on(ctx context.Context, pool querier) (a answer) {
	rows, _ := pool.Query(ctx, c.sql, c.args...)
	a.buffered = rows.Conn() == nil
	found, err := pgx.CollectRows(rows, pgx.RowToMap)
	if a.err = err; err == nil {
		a.text = fmt.Sprint(found, rows.CommandTag())
	} else if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		a.text = pgErr.Error()
	} else {
		a.text = err.Error()
	}
	return a
}

// TestDifferential compares each answer with that of a read-only pgxpool, while
// callers fail, leave and write by mistake, and connections are cut.
func TestDifferential(t *testing.T) {
	for _, way := range []string{"direct", "cut", "pgbouncer"} {
		t.Run(way, func(t *testing.T) {
			db := testdb.Postgres(t)
			db.Exec(t, `create table notes (name text);
				create table digits as select generate_series(0, 9) i;
				create function sneak(text) returns text language sql as 'insert into notes values ($1) returning name';
				create function enter(text) returns text language sql as $$ select set_config('app.caller', $1, true) $$`)
			dsn, mode, cut := db.DSN(), "", func() {}
			switch way {
			case "cut":
				relay, relayed := db.Relay(t)
				dsn, cut = relayed, relay.Cut
			case "pgbouncer":
				dsn, mode = db.PgBouncer(t, server.PgBouncerOptions{Mode: "transaction", PoolSize: 2}).DSN(), "&default_query_exec_mode=exec"
			}
			plain := Got(pgxpool.New(t.Context(), db.DSN()+mode+"&pool_max_conns=4&default_transaction_read_only=on"))
			defer plain.Close()

			// The callers go on until the run has been a test of groups, which a starved machine breaks up.
			var compared, grouped atomic.Int64
			for round := uint64(0); round == 0 || grouped.Load() < 20 && round < 20; round++ {
				pool := open(t, dsn+mode, poolgate.Config{MaxConns: 3}, nil)
				var wg sync.WaitGroup
				for caller := range uint64(callers) {
					wg.Go(func() {
						dice := rand.New(rand.NewPCG(*seed, round*callers+caller))
						made, got := make([]call, *calls), make([]answer, *calls)
						for i := range made {
							if dice.IntN(150) == 0 {
								cut()
							}
							made[i] = drawCall(dice, fmt.Sprintf("call_%d_%d_%d", round, caller, i))
							got[i] = attempt(t.Context(), dice, made[i], pool.Reads())
						}
						for i, c := range made {
							if got[i] == (answer{}) || way == "cut" && lostConnection(got[i].err) {
								continue
							}
							if want := c.on(t.Context(), plain); got[i].text != want.text {
								t.Errorf("seed %d: %s with %v:\ngot  %.300s\nwant %.300s", *seed, c.sql, c.args, got[i].text, want.text)
							}
							if compared.Add(1); got[i].buffered && got[i].err == nil {
								grouped.Add(1)
							}
						}
					})
				}
				wg.Wait()
				awaitIdle(t, pool)
				pool.Close()
			}
			t.Logf("%d answers compared, %d of them rows from a group", compared.Load(), grouped.Load())
			Equal(t, "some reads were grouped", grouped.Load() > 0, true)
			Equal(t, "writes that committed", db.Int(t, "select count(*) from notes"), 0)
		})
	}
}

// attempt makes the call, and now and then leaves it. It returns the zero answer for an error that its leaving explains.
func attempt(ctx context.Context, dice *rand.Rand, c call, pool querier) answer {
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	if dice.IntN(10) == 0 {
		defer time.AfterFunc(time.Duration(dice.IntN(5000))*time.Microsecond, leave).Stop()
	}
	args := c.args
	c.args = append([]any(nil), args...)
	defer clear(c.args) // the race detector objects if a group still reads them
	a := c.on(ctx, pool)
	if ctx.Err() != nil && errors.Is(a.err, context.Canceled) {
		return answer{}
	}
	return a
}

// lostConnection reports an error of the network, which names no call.
func lostConnection(err error) bool {
	return err != nil && sqlState(err) == "" && !strings.Contains(err.Error(), "call_")
}

func TestReadSeesEveryCommitBeforeItsCall(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	db.Exec(t, "create table counts as select i as id, 0 as n from generate_series(0, 15) i")
	// Under repeatable read a group has one snapshot, which is the harder case.
	reads := open(t, db.DSN(), oneConn, func(c *pgxpool.Config) {
		c.ConnConfig.RuntimeParams["default_transaction_isolation"] = "repeatable read"
	}).Reads()
	writer := Got(pgxpool.New(t.Context(), db.DSN()+"&pool_max_conns=4&synchronous_commit=off"))
	defer writer.Close()
	var wg sync.WaitGroup
	for id := range 16 {
		wg.Go(func() {
			for want := 1; want <= 20; want++ {
				var got int
				_, err := writer.Exec(t.Context(), "update counts set n = $2 where id = $1", id, want)
				OK(t, errors.Join(err, reads.QueryRow(t.Context(), "select n from counts where id = $1", id).Scan(&got)))
				Equal(t, "the count", got, want)
			}
		})
	}
	wg.Wait()
}
