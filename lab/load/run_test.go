package load

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/lab/scenario"
	"github.com/poolgate/poolgate/lab/testdb"
)

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func openKind(t *testing.T, kind Kind) *Database {
	t.Helper()
	var db *Database
	switch kind {
	case PostgreSQL:
		db = must(OpenPostgres(t.Context(), must(pgxpool.ParseConfig(testdb.Postgres(t).DSN()))(t)))(t)
	case MySQL:
		db = must(OpenMySQL(t.Context(), must(mysql.ParseDSN(testdb.MySQL(t).DSN()))(t)))(t)
	case SQLite:
		db = must(OpenSQLite(t.Context()))(t)
	}
	t.Cleanup(func() {
		if err := db.Close(); err != nil {
			t.Error(err)
		}
	})
	return db
}

func onEachKind(t *testing.T, test func(*testing.T, *Database)) {
	t.Parallel()
	for _, kind := range []Kind{PostgreSQL, MySQL, SQLite} {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			test(t, openKind(t, kind))
		})
	}
}

// brief has a tail so long that every request ends, however slow the machine.
func brief(pool int, streams ...scenario.Stream) scenario.Scenario {
	return scenario.Scenario{Pool: pool, Streams: streams, Window: scenario.Span{Until: 400 * ms}, Tail: time.Minute}
}

func worker(name string, work scenario.Work) scenario.Stream {
	return scenario.Stream{Name: name, Work: work, Workers: 1, Hold: scenario.Steady(30 * ms), Spread: scenario.Fixed, Deadline: time.Minute}
}

func TestEveryKindOfWorkRunsThroughEveryPool(t *testing.T) {
	onEachKind(t, func(t *testing.T, db *Database) {
		acquire := worker("acquire", scenario.Sleep)
		acquire.AcquireOnly = true
		lock, whale := worker("lock", scenario.HotRow), worker("whale", scenario.Sleep)
		lock.InTx, whale.Lookup, whale.Key = true, true, scenario.OneKey
		s := brief(5, whale, lock, acquire, worker("cpu", scenario.CPU), worker("read", scenario.PointRead))
		contenders := []Contender{PlainSQL, GatedDB}
		if db.Kind == PostgreSQL {
			contenders = append(contenders, PlainPgx, GatedPgx)
		}
		for _, c := range contenders {
			r := must(Run(t.Context(), db, c, s, Options{}))(t)
			for i, f := range r.Figures.Streams {
				if f.Served == 0 || f.Failures() > 0 || i < 3 && f.P50 < 30*ms {
					t.Errorf("%s: got %+v, %v", c.Name, f, r.Err)
				}
			}
			if f := r.Figures; f.PeakBackends < 5 || f.PeakBackends > 6 || f.Dials > 1 {
				t.Errorf("%s: %d backends and %d dials; want the 5 warm ones and at most one for control", c.Name, f.PeakBackends, f.Dials)
			}
		}
	})
}

func TestServerSaysHowLongItSlept(t *testing.T) {
	onEachKind(t, func(t *testing.T, db *Database) {
		s := brief(1, worker("sleep", scenario.Sleep))
		pool := must(Warm(t.Context(), db, PlainSQL, s))(t)
		defer pool.Close()
		start := time.Now()
		seconds := must(pool.Query(t.Context(), statement(&s.Streams[0], db.text(s, &s.Streams[0]), scenario.Request{}, 50*ms)))(t)
		if took := time.Since(start); seconds < 0.049 || seconds > took.Seconds() {
			t.Errorf("the server reports %v s for a sleep of 50ms that took %v", seconds, took)
		}
	})
}

func TestFreezeHoldsUpStatements(t *testing.T) {
	onEachKind(t, func(t *testing.T, db *Database) {
		s := brief(1, worker("sleep", scenario.Sleep))
		s.Window.Until, s.Freeze = 1200*ms, scenario.Span{From: 10 * ms, Until: 710 * ms}
		if f := must(Run(t.Context(), db, PlainSQL, s, Options{}))(t).Figures.Total; f.P99 < 500*ms || f.Failures() > 0 {
			t.Errorf("got %+v; want a statement held up for most of 700ms", f)
		}
	})
}

func TestKeysChooseRowsAndTransactionsCommit(t *testing.T) {
	onEachKind(t, func(t *testing.T, db *Database) {
		others, hot := worker("others", scenario.HotRow), worker("hot", scenario.HotRow)
		others.Key, others.Inline, hot.Key, hot.InTx = scenario.AnyKey, true, scenario.OneKey, true
		s := brief(2, others, hot)
		if db.Kind == SQLite {
			if _, err := Run(t.Context(), db, PlainSQL, s, Options{}); err == nil || !strings.Contains(err.Error(), "needs PostgreSQL or MySQL") {
				t.Errorf("got %v, want a refusal", err)
			}
			return
		}
		r := must(Run(t.Context(), db, plainest(db), s, Options{}))(t)
		for name, rows := range map[string]string{"others": "id between 1 and 100000", "hot": "id = 100001"} {
			var updates int
			err := db.control.QueryRowContext(t.Context(), "select sum(n) from "+db.queries.prefix+"hot where "+rows).Scan(&updates)
			if f := r.Figures.Stream(name); err != nil || f.Served == 0 || updates < f.Served || f.P50 < 30*ms {
				t.Errorf("%s: %d updates, %v, after %+v, %v", name, updates, err, f, r.Err)
			}
		}
	})
}

func plainest(db *Database) Contender {
	if db.Kind == PostgreSQL {
		return PlainPgx
	}
	return PlainSQL
}

func TestLockHoldsUpOnlyItsReadersOnEveryInstance(t *testing.T) {
	onEachKind(t, func(t *testing.T, db *Database) {
		if db.Kind == SQLite {
			t.Skip("it has no table locks")
		}
		s := brief(2, worker("web", scenario.Sleep), worker("locked", scenario.Locked))
		s.Instances, s.Lock, s.Streams[1].NoContext = 3, scenario.Span{Until: time.Hour}, true
		s.Streams[1].Deadline, s.Window = time.Hour, scenario.Span{Until: time.Second}
		r := must(Run(t.Context(), db, PlainSQL, s, Options{}))(t)
		if f := r.Figures; f.Stream("web").Served <= 2*f.Stream("locked").Served || f.Stream("locked").Unfinished != 1 || f.Total.Failures() > 0 || f.PeakBackends != 6 {
			t.Errorf("got %+v, %v; want web served, one reader waiting, and 6 backends", f, r.Err)
		}
	})
}

func TestServerStopsAStatementAtItsTimeout(t *testing.T) {
	onEachKind(t, func(t *testing.T, db *Database) {
		if db.Kind == SQLite {
			t.Skip("it has no statement timeout")
		}
		s := brief(1, scenario.Stream{Name: "slow", Workers: 1, Hold: scenario.Steady(time.Hour), Deadline: time.Minute})
		timed := Contender{"timed", func(ctx context.Context, db *Database, s scenario.Scenario) (Pool, error) {
			return db.OpenWithTimeout(ctx, s.Pool, 200*ms)
		}}
		if r := must(Run(t.Context(), db, timed, s, Options{}))(t); r.Figures.Total.Errored == 0 || r.Figures.Total.Served > 0 {
			t.Errorf("got %+v, %v; want only errors", r.Figures.Total, r.Err)
		}
	})
}

func TestAbandonedStatementsCountAsDialsAndAreSwept(t *testing.T) {
	onEachKind(t, func(t *testing.T, db *Database) {
		s := brief(2, scenario.Stream{Name: "slow", Workers: 2, Hold: scenario.Steady(time.Hour), Deadline: 200 * ms})
		s.Window.Until = time.Second
		f := must(Run(t.Context(), db, PlainSQL, s, Options{}))(t).Figures
		if f.Total.TimedOut == 0 || f.Dials == 0 && db.Kind != SQLite {
			t.Errorf("got %+v; want timeouts, and dials to replace their connections", f)
		}
		testdb.Eventually(t, "the sessions to go", func() bool { return must(db.engine.backends(t.Context()))(t) == 0 })
	})
}
