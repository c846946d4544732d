package reads_test

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
)

func TestWaitersShareOneLeaseAndEachIsCounted(t *testing.T) {
	t.Parallel()
	untilGrouped(t, testdb.Postgres(t).DSN(), oneConn, nil, func(pool *pgxgate.Pool) bool {
		var ids [5]string
		var calls []func()
		for i := range ids {
			calls = append(calls, noteTransaction(poolgate.WithOperation(t.Context(), fmt.Sprint("read ", i)), t, pool, &ids[i]))
		}
		queueUp(t, pool, calls...)()
		awaitIdle(t, pool)
		counted := 0
		for _, op := range pool.Gate().Stats().Operations {
			if strings.HasPrefix(op.Name, "read ") && op.Admitted == 1 {
				counted++
			}
		}
		return counted == len(ids) && ids[0] == ids[1] && ids[0] == ids[4]
	})
}

func TestOnlyOneClassAndTenantShareAGroup(t *testing.T) {
	t.Parallel()
	cfg := poolgate.Config{MaxConns: 1, Classes: map[poolgate.Class]poolgate.ClassConfig{"other": {}}}
	untilGrouped(t, testdb.Postgres(t).DSN(), cfg, nil, func(pool *pgxgate.Pool) bool {
		ctx := t.Context()
		kinds := []context.Context{ctx, poolgate.WithTenant(ctx, "a"), poolgate.WithTenant(ctx, "b"), poolgate.WithClass(ctx, "other")}
		ids := make([]string, 2*len(kinds))
		var calls []func()
		for i := range ids {
			calls = append(calls, noteTransaction(kinds[i%len(kinds)], t, pool, &ids[i]))
		}
		queueUp(t, pool, calls...)()
		kindOf := map[string]int{}
		for i, id := range ids {
			if kind, seen := kindOf[id]; seen && kind != i%len(kinds) {
				t.Errorf("callers of kinds %d and %d shared a transaction", kind, i%len(kinds))
			}
			kindOf[id] = i % len(kinds)
		}
		return len(kindOf) == len(kinds)
	})
}

// selfish is a codec that the pool cannot know to be safe in several goroutines.
type selfish struct {
	pgtype.TextCodec
	Seen map[string]bool
}

// settingTracer sets the session up, when a statement starts or else when a connection is acquired.
type settingTracer struct{ onQuery bool }

func (s settingTracer) TraceQueryStart(ctx context.Context, conn *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	if s.onQuery {
		Got(conn.PgConn().Exec(ctx, "set app.tenant = a").ReadAll())
	}
	return ctx
}

func (settingTracer) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func (settingTracer) TraceAcquireStart(ctx context.Context, _ *pgxpool.Pool, _ pgxpool.TraceAcquireStartData) context.Context {
	return ctx
}

func (s settingTracer) TraceAcquireEnd(ctx context.Context, _ *pgxpool.Pool, data pgxpool.TraceAcquireEndData) {
	if !s.onQuery && data.Conn != nil {
		Got(data.Conn.PgConn().Exec(ctx, "set app.tenant = a").ReadAll())
	}
}

func TestSomeReadsAreNeverGrouped(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	for name, c := range map[string]struct {
		set   func(*pgxpool.Config)
		extra string
		keyed bool
	}{
		"acquire hook": {set: func(c *pgxpool.Config) {
			c.PrepareConn = func(context.Context, *pgx.Conn) (bool, error) { return true, nil }
		}},
		"release hook": {set: func(c *pgxpool.Config) { c.AfterRelease = func(*pgx.Conn) bool { return true } }},
		"codec with state": {set: func(c *pgxpool.Config) {
			c.AfterConnect = func(_ context.Context, conn *pgx.Conn) error {
				conn.TypeMap().RegisterType(&pgtype.Type{Name: "text", OID: pgtype.TextOID, Codec: &selfish{}})
				return nil
			}
		}},
		"query tracer with SQL":   {set: func(c *pgxpool.Config) { c.ConnConfig.Tracer = settingTracer{onQuery: true} }},
		"acquire tracer with SQL": {set: func(c *pgxpool.Config) { c.ConnConfig.Tracer = settingTracer{} }},
		"setting":                 {extra: " from set_config('app.tenant', 'a', true)"},
		"lock":                    {extra: " from pg_advisory_xact_lock(1)"},
		"key":                     {keyed: true},
	} {
		pool, ctx := open(t, db.DSN(), oneConn, c.set), t.Context()
		if c.keyed {
			ctx = poolgate.WithKey(ctx, "account", 5)
		}
		var ids [2]string
		read := func(id *string) func() {
			return func() { OK(t, pool.Reads().QueryRow(ctx, "select "+transaction+c.extra).Scan(id)) }
		}
		if queueUp(t, pool, read(&ids[0]), read(&ids[1]))(); ids[0] == ids[1] {
			t.Errorf("%s: both reads ran in the transaction %s", name, ids[0])
		}
	}
}

func TestWhatAFunctionLeavesBehindReachesNoNeighbour(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	db.Exec(t, `create function enter() returns text language sql as $$
		select set_config('app.local', 'a', true) || set_config('app.session', 'a', false) || pg_advisory_xact_lock(1)::text $$`)
	const look = `select concat(current_setting('app.local', true), current_setting('app.session', true),
		(select max(objid) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid())), ` + transaction
	db.Exec(t, "create view entered as select enter()")
	for _, sql := range []string{"select enter(), " + transaction, "select enter, current_timestamp::text from entered"} {
		untilGrouped(t, db.DSN(), oneConn, nil, func(pool *pgxgate.Pool) bool {
			var first, second, left string
			queueUp(t, pool,
				func() { OK(t, pool.Reads().QueryRow(t.Context(), sql).Scan(nil, &first)) },
				func() { OK(t, pool.Reads().QueryRow(t.Context(), look).Scan(&left, &second)) })()
			Equal(t, "what the neighbour saw", left, "")
			OK(t, pool.Pgx().QueryRow(t.Context(), look).Scan(&left, nil))
			Equal(t, "what the next holder saw", left, "")
			return strings.HasSuffix(second, first)
		})
	}
}

func TestOneTextThatNamesNoFunctionLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	// Each of these fails if it finds the setting, and otherwise makes it.
	db.Exec(t, `create function enter(int) returns bool language plpgsql as $$ begin
			assert current_setting('app.entered', true) is distinct from 'yes', 'found the setting of another caller';
			return set_config('app.entered', 'yes', true) = 'yes';
		end $$;
		create view entered as select enter(1);
		create operator !!! (function = enter, rightarg = int);
		create domain entering as int check (enter(value))`)
	for _, sql := range []string{
		"select current_timestamp, $1::int from entered", "select current_timestamp, !!! $1", "select current_timestamp, $1::int::entering",
	} {
		untilGrouped(t, db.DSN(), oneConn, nil, func(pool *pgxgate.Pool) bool {
			var began [3]time.Time
			read := func(i int) func() {
				return func() { OK(t, pool.Reads().QueryRow(t.Context(), sql, i).Scan(&began[i], nil)) }
			}
			queueUp(t, pool, read(0), read(1), read(2))()
			return began[0].Equal(began[2])
		})
	}
}

type valuer func() (driver.Value, error)

func (v valuer) Value() (driver.Value, error) { return v() }

func TestOneCallersTroubleIsItsOwn(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	db.Exec(t, "create sequence counter")
	for name, c := range map[string]struct {
		sql  string
		args []any
		want string
	}{
		"error":          {"select 1 / $1::int", []any{0}, "22012"},
		"syntax":         {"select from from", nil, "42601"},
		"hidden write":   {"select nextval('counter')", nil, "25006"},
		"bad argument":   {"select $1::int", []any{struct{}{}}, "failed to encode args[0]"},
		"argument count": {"select $1::int", nil, "expected 1 arguments, got 0"},
		"panic":          {"select $1::text", []any{valuer(func() (driver.Value, error) { panic("in Value") })}, "panic: in Value"},
	} {
		untilGrouped(t, db.DSN(), oneConn, nil, func(pool *pgxgate.Pool) bool {
			var ids [4]string
			var err error
			note := func(i int) func() { return noteTransaction(t.Context(), t, pool, &ids[i]) }
			queueUp(t, pool, note(0), note(1), func() {
				defer func() {
					if p := recover(); p != nil {
						err = fmt.Errorf("panic: %v", p)
					}
				}()
				_, err = pool.Reads().Exec(t.Context(), c.sql, c.args...)
			}, note(2), note(3))()
			Says(t, fmt.Errorf("%s: %w", name, err), c.want)
			awaitIdle(t, pool)
			return ids[0] == ids[1] && ids[2] == ids[3] && pool.Gate().Stats().Conns.Dials == 1
		})
	}
}

func TestLostConnectionFailsOnlyTheReadThatLosesItAgain(t *testing.T) {
	t.Parallel()
	pool := open(t, testdb.Postgres(t).DSN(), oneConn, nil)
	queueUp(t, pool, noteTransaction(t.Context(), t, pool, new(string)), func() {
		_, err := pool.Reads().Exec(t.Context(), "select pg_terminate_backend(pg_backend_pid()), pg_sleep(30)")
		Equal(t, "the error", sqlState(err), "57P01")
	}, noteTransaction(t.Context(), t, pool, new(string)))()
}

// lockTable makes the table "locked", and keeps it locked until the test ends.
func lockTable(t *testing.T, db *testdb.DB) {
	db.Exec(t, "create table locked (id int)")
	conn := Got(pgx.Connect(t.Context(), db.DSN()))
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	Got(conn.Exec(t.Context(), "begin; lock table locked"))
}

func TestReadBehindAStalledNeighbourIsSentElsewhere(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	lockTable(t, db)
	pool := open(t, db.DSN(), poolgate.Config{MaxConns: 3}, nil)
	ctx, leave := context.WithCancel(t.Context())
	var others sync.WaitGroup
	calls := []func(){func() {
		_, err := pool.Reads().Exec(ctx, "select * from locked")
		Is(t, err, context.Canceled)
	}}
	for range 10 {
		others.Add(1)
		calls = append(calls, func() {
			defer others.Done()
			ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
			defer cancel()
			noteTransaction(ctx, t, pool, new(string))()
		})
	}
	wait := queueUp(t, pool, calls...)
	others.Wait()
	leave()
	wait()
	awaitIdle(t, pool)
}

func TestCallerLeavesItsGroupAlone(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	for leaver := range 2 { // the one with the lease, and one that it carries
		untilGrouped(t, db.DSN(), oneConn, nil, func(pool *pgxgate.Pool) bool {
			ctx, leave := context.WithCancel(t.Context())
			defer leave()
			gone := make(chan struct{})
			var ids [2]string
			calls := []func(){nil, nil, func() {
				// Its argument is encoded after that of the leaver.
				late := valuer(func() (driver.Value, error) {
					leave()
					select {
					case <-gone:
					case <-time.After(time.Second): // it runs alone, ahead of the leaver
					}
					return "", nil
				})
				OK(t, pool.Reads().QueryRow(t.Context(), "select $1::text || "+transaction, late).Scan(&ids[1]))
			}}
			var err error
			calls[1-leaver] = noteTransaction(t.Context(), t, pool, &ids[0])
			calls[leaver] = func() {
				defer close(gone)
				_, err = pool.Reads().Exec(ctx, "select 1")
			}
			queueUp(t, pool, calls...)()
			if ids[0] != ids[1] || err == nil {
				return false
			}
			Is(t, err, context.Canceled)
			return pool.Gate().Stats().Abandoned == 1 // a stalled group counts too
		})
	}
}

func TestClassLimitsHoldForEachRead(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	lockTable(t, db)
	pool := open(t, db.DSN(), poolgate.Config{MaxConns: 1, Classes: map[poolgate.Class]poolgate.ClassConfig{
		"brief": {MaxStatement: 10 * time.Millisecond}, "hasty": {MaxWait: time.Millisecond},
	}}, nil)
	read := func() {
		_, err := pool.Reads().Exec(poolgate.WithClass(t.Context(), "brief"), "select * from locked")
		Is(t, err, context.DeadlineExceeded)
	}
	read()
	queueUp(t, pool, read, read)()

	defer Got(pool.Pgx().Acquire(t.Context())).Release()
	_, err := pool.Reads().Exec(poolgate.WithClass(t.Context(), "hasty"), "select 1")
	Is(t, err, poolgate.ErrOverloaded)
}

func TestUnreadRowsOfAGroupHoldNoConnection(t *testing.T) {
	t.Parallel()
	untilGrouped(t, testdb.Postgres(t).DSN(), oneConn, nil, func(pool *pgxgate.Pool) bool {
		unread := make(chan pgx.Rows, 2)
		read := func() {
			if rows := Got(pool.Reads().Query(t.Context(), "select generate_series(1, 3)")); rows.Conn() == nil {
				unread <- rows
			} else {
				rows.Close()
			}
		}
		queueUp(t, pool, read, read)()
		awaitIdle(t, pool)
		Got(pool.Reads().Exec(t.Context(), "select generate_series(7, 9)"))
		close(unread)
		grouped := len(unread) == 2
		for rows := range unread {
			Equal(t, "the rows", fmt.Sprint(Got(pgx.CollectRows(rows, pgx.RowTo[int]))), "[1 2 3]")
		}
		return grouped
	})
}

func TestSlowAndLargeStatementsLeaveTheGroups(t *testing.T) {
	t.Parallel()
	const sql = "select repeat('x', $1), " + transaction + " from pg_sleep($2)"
	for _, trouble := range []struct {
		bytes   int
		seconds float64
	}{{1 << 20, 0}, {1, 0.2}} {
		dsn := testdb.Postgres(t).DSN()
		// A pause of the whole machine can hide the stall, so the scene may need repeating.
		testdb.Eventually(t, "the statement runs alone, with the trouble and just after it", func() bool {
			pool := open(t, dsn, oneConn, nil)
			defer pool.Close()
			grouped := func(bytes int, seconds float64) bool {
				var text, first, second string
				queueUp(t, pool,
					func() { OK(t, pool.Reads().QueryRow(t.Context(), sql, bytes, seconds).Scan(&text, &first)) },
					func() { OK(t, pool.Reads().QueryRow(t.Context(), sql, 1, 0).Scan(nil, &second)) })()
				Equal(t, "the length", len(text), bytes)
				return first == second
			}
			return !grouped(trouble.bytes, trouble.seconds) && !grouped(1, 0)
		})
	}
}

type callerKey struct{}

// notingTracer checks that each statement is traced under the context of the caller named in its argument.
type notingTracer struct {
	t     *testing.T
	mu    sync.Mutex
	ended []string
}

type startedKey struct{}

func (n *notingTracer) TraceQueryStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	if conn.PgConn().PID() == 0 || len(data.Args) != 1 || data.Args[0] != ctx.Value(callerKey{}) {
		n.t.Errorf("%q with %v was traced for the caller %v", data.SQL, data.Args, ctx.Value(callerKey{}))
	}
	return context.WithValue(ctx, startedKey{}, data.Args[0])
}

func (n *notingTracer) TraceQueryEnd(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryEndData) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.ended = append(n.ended, fmt.Sprintf("%v %v %s%s", ctx.Value(callerKey{}), ctx.Value(startedKey{}), data.CommandTag, sqlState(data.Err)))
}

func TestTracerSeesEachReadUnderItsCallersContext(t *testing.T) {
	t.Parallel()
	var tracer *notingTracer
	trace := func(c *pgxpool.Config) {
		tracer = &notingTracer{t: t}
		c.ConnConfig.Tracer = tracer
	}
	untilGrouped(t, testdb.Postgres(t).DSN(), oneConn, trace, func(pool *pgxgate.Pool) bool {
		var ids [4]string
		read := func(n int) func() {
			return func() {
				_ = pool.Reads().QueryRow(context.WithValue(t.Context(), callerKey{}, n), "select 1 / $1::int, "+transaction, n).Scan(nil, &ids[n])
			}
		}
		read(1)()
		queueUp(t, pool, read(2), read(3), read(0))()
		awaitIdle(t, pool)
		if ids[2] != ids[3] || len(tracer.ended) > len(ids) {
			return false
		}
		Equal(t, "the ends", strings.Join(tracer.ended, ", "), "1 1 SELECT 1, 2 2 SELECT 1, 3 3 SELECT 1, 0 0 22012")
		return true
	})
}

// endTracer passes on the error with which a statement of a marked caller ends.
type endTracer chan error

func (endTracer) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

func (e endTracer) TraceQueryEnd(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryEndData) {
	if ctx.Value(callerKey{}) != nil {
		e <- data.Err
	}
}

// A tracer such as pgx's tracelog reads the arguments at the end, so that must come before the caller can reuse them.
func TestTraceEndsBeforeALeavingCallerReturns(t *testing.T) {
	t.Parallel()
	var ends endTracer
	trace := func(c *pgxpool.Config) {
		ends = make(endTracer, 2)
		c.ConnConfig.Tracer = ends
	}
	untilGrouped(t, testdb.Postgres(t).DSN(), oneConn, trace, func(pool *pgxgate.Pool) (grouped bool) {
		ctx, leave := context.WithCancel(context.WithValue(t.Context(), callerKey{}, true))
		defer leave()
		gone := make(chan struct{})
		holdUp := valuer(func() (driver.Value, error) {
			leave()
			select {
			case <-gone:
			case <-time.After(time.Second): // it runs alone, ahead of the leaver
			}
			return "", nil
		})
		queueUp(t, pool, func() {
			defer close(gone)
			var started bool
			_, err := pool.Reads().Exec(ctx, "select $1::text", valuer(func() (driver.Value, error) {
				started = true
				return "", nil
			}))
			if started && len(ends) == 0 {
				t.Error("the call returned before its trace ended")
			}
			grouped = started && errors.Is(err, context.Canceled) && len(ends) == 1 && errors.Is(<-ends, context.Canceled)
		}, func() { Got(pool.Reads().Exec(t.Context(), "select $1::text", holdUp)) })()
		return grouped
	})
}
