package pgxgate_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.uber.org/goleak"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
)

// each runs a test on a pool from New and one from New2. Hooks are set on config.
func each(t *testing.T, cfg poolgate.Config, test func(t *testing.T, db *testdb.DB, open opener)) {
	t.Parallel()
	for _, name := range []string{"New", "New2"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := testdb.Postgres(t)
			test(t, db, func(set func(*pgxpool.Config)) (pool *pgxgate.Pool) {
				c, err := pgxpool.ParseConfig(db.DSN())
				Must(t, err)
				if set != nil {
					set(c)
				}
				if name == "New" {
					pool, err = pgxgate.New(t.Context(), c, cfg)
				} else {
					opts := pgxpool.Options{AfterConnect: c.AfterConnect, PrepareConn: c.PrepareConn, AfterRelease: c.AfterRelease, BeforeClose: c.BeforeClose, ShouldPing: c.ShouldPing}
					opts.Connection.Tracer, opts.Connection.DialFunc = c.ConnConfig.Tracer, c.ConnConfig.DialFunc
					opts.Connection.BuildContextWatcherHandler = c.ConnConfig.BuildContextWatcherHandler
					pool, err = pgxgate.New2(t.Context(), db.DSN(), opts, cfg)
				}
				Must(t, err)
				t.Cleanup(pool.Close)
				return pool
			})
		})
	}
}

type opener = func(func(*pgxpool.Config)) *pgxgate.Pool

// tally counts calls of hooks and tracers.
type tally struct {
	mu    sync.Mutex
	calls map[string]int
}

func (c *tally) add(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls[name]++
}

func (c *tally) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return fmt.Sprint(c.calls)
}

type span struct{}

func (c *tally) start(ctx context.Context, name string) context.Context {
	return context.WithValue(ctx, span{}, name)
}

// end counts a span only if its context came through.
func (c *tally) end(ctx context.Context) { c.add(fmt.Sprint(ctx.Value(span{}))) }

func (c *tally) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return c.start(ctx, "query")
}
func (c *tally) TraceQueryEnd(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryEndData) { c.end(ctx) }
func (c *tally) TraceConnectStart(ctx context.Context, _ pgx.TraceConnectStartData) context.Context {
	return c.start(ctx, "connect")
}
func (c *tally) TraceConnectEnd(ctx context.Context, _ pgx.TraceConnectEndData) { c.end(ctx) }
func (c *tally) TraceAcquireStart(ctx context.Context, _ *pgxpool.Pool, _ pgxpool.TraceAcquireStartData) context.Context {
	return c.start(ctx, "acquire")
}
func (c *tally) TraceAcquireEnd(ctx context.Context, _ *pgxpool.Pool, _ pgxpool.TraceAcquireEndData) {
	c.end(ctx)
}
func (c *tally) TraceRelease(*pgxpool.Pool, pgxpool.TraceReleaseData) { c.add("release") }

func TestHooksTracerAndDialerSeeEachEventOnce(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, _ *testdb.DB, open opener) {
		c := &tally{calls: map[string]int{}}
		pool := open(func(config *pgxpool.Config) {
			config.ConnConfig.Tracer = c
			config.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
				c.add("dial")
				return new(net.Dialer).DialContext(ctx, network, addr)
			}
			config.AfterConnect = func(context.Context, *pgx.Conn) error { c.add("AfterConnect"); return nil }
			config.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { c.add("ShouldPing"); return true }
			config.PrepareConn = func(context.Context, *pgx.Conn) (bool, error) { c.add("PrepareConn"); return true, nil }
			config.AfterRelease = func(*pgx.Conn) bool { c.add("AfterRelease"); return true }
			config.BeforeClose = func(*pgx.Conn) { c.add("BeforeClose") }
		})
		_, err := pool.Pgx().Exec(t.Context(), "select 1")
		Must(t, err)
		_, err = pool.DB().ExecContext(t.Context(), "select 1")
		Must(t, err)
		Must(t, pool.Shutdown(t.Context()))
		const want = "map[AfterConnect:1 AfterRelease:2 BeforeClose:1 PrepareConn:2 ShouldPing:2 acquire:2 connect:1 dial:1 query:2 release:2]"
		testdb.Eventually(t, want, func() bool { return c.String() == want })
	})
}

// ping uses the pgx handle for even workers, and the *sql.DB for odd ones.
func ping(t *testing.T, pool *pgxgate.Pool, worker int) error {
	if worker%2 == 0 {
		return pool.Pgx().Ping(t.Context())
	}
	return pool.DB().PingContext(t.Context())
}

func TestHooksThatRejectConnectionsKeepTheCap(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 2}, func(t *testing.T, db *testdb.DB, open opener) {
		var calls atomic.Int32
		errHook := errors.New("not now")
		pool := open(func(config *pgxpool.Config) {
			config.PrepareConn = func(context.Context, *pgx.Conn) (bool, error) {
				n := calls.Add(1)
				if n%7 == 0 {
					return n%2 == 0, errHook
				}
				return n%5 != 0, nil
			}
			config.AfterRelease = func(*pgx.Conn) bool { return calls.Load()%11 != 0 }
		})
		peak := db.PeakBackends(t)
		Concurrently(t, 6, 10, func(worker int) error {
			if err := ping(t, pool, worker); !errors.Is(err, errHook) {
				return err
			}
			return nil
		})
		AtMost(t, "backends", peak()-pool.Gate().Stats().Conns.Control, 2)
		testdb.Eventually(t, "every lease to end", func() bool { return pool.Gate().Stats().Running == 0 })
	})
}

func TestHookThatRejectsEveryConnectionEndsTheCall(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, _ *testdb.DB, open opener) {
		pool := open(func(config *pgxpool.Config) {
			config.PrepareConn = func(context.Context, *pgx.Conn) (bool, error) { return false, nil }
		})
		Says(t, pool.Pgx().Ping(context.Background()), "too many failed attempts")
	})
}

// Reset takes idle connections from under callers who have just seen them.
func TestResetUnderLoadFailsNoCallAndKeepsTheCap(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 2}, func(t *testing.T, db *testdb.DB, open opener) {
		pool := open(nil)
		ctx, stop := context.WithCancel(t.Context())
		peak := db.PeakBackends(t)
		var wg sync.WaitGroup
		for worker := range 4 {
			wg.Go(func() {
				for ctx.Err() == nil {
					OK(t, ping(t, pool, worker))
				}
			})
		}
		for range 20 {
			for _, conn := range pool.Pgx().AcquireAllIdle(ctx) {
				conn.Release()
			}
			pool.Pgx().Reset()
			time.Sleep(30 * time.Millisecond)
		}
		stop()
		wg.Wait()
		if n, s := peak(), pool.Gate().Stats(); n-s.Conns.Control > 2 || s.Conns.Hijacked != 0 || s.Conns.Dials < 3 {
			t.Errorf("%d backends, %+v", n, s.Conns)
		}
	})
}

func TestHijackedConnectionLeavesTheCap(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 2}, func(t *testing.T, _ *testdb.DB, open opener) {
		pool, ctx := open(nil), t.Context()
		var held [2]*pgxpool.Conn
		for i := range held {
			var err error
			held[i], err = pool.Pgx().Acquire(ctx)
			Must(t, err)
		}
		time.Sleep(300 * time.Millisecond)
		listener := held[0].Hijack() // either could be taken for it
		_, err := listener.Exec(ctx, "listen news")
		Must(t, err)
		_, err = pool.Pgx().Exec(ctx, "notify news")
		Must(t, err)
		_, err = listener.WaitForNotification(ctx)
		Must(t, err)

		held[1].Release()
		testdb.Eventually(t, "the listener alone to be counted", func() bool {
			s := pool.Gate().Stats()
			return s.Running == 0 && s.Conns.Hijacked == 1 && s.Conns.Open == s.Conns.Idle
		})
		Must(t, listener.Close(ctx))
		testdb.Eventually(t, "its close to show", func() bool { return pool.Gate().Stats().Conns.Hijacked == 0 })
	})
}

func TestBatchAndCopyObeyTheStatementLimit(t *testing.T) {
	cfg := poolgate.Config{MaxConns: 1, Classes: map[poolgate.Class]poolgate.ClassConfig{poolgate.Batch: {MaxStatement: 300 * time.Millisecond}}}
	each(t, cfg, func(t *testing.T, db *testdb.DB, open opener) {
		db.Exec(t, "create table t (n int check (n > 0 or pg_sleep(60) is null))")
		pool, limited := open(nil).Pgx(), poolgate.WithClass(context.Background(), poolgate.Batch)
		copyIn := func(ctx context.Context, n int) error {
			_, err := pool.CopyFrom(ctx, pgx.Identifier{"t"}, []string{"n"}, pgx.CopyFromRows([][]any{{n}}))
			return err
		}
		batch := func(ctx context.Context, n int) error {
			var b pgx.Batch
			b.Queue("insert into t values ($1)", n)
			return pool.SendBatch(ctx, &b).Close()
		}
		for _, insert := range []func(context.Context, int) error{copyIn, batch} {
			Must(t, insert(t.Context(), 1))
			Is(t, insert(limited, 0), context.DeadlineExceeded)
			db.WaitRunning(t, 0)
		}
	})
}

func TestResultThatHadArrivedSurvivesItsContext(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, _ *testdb.DB, open opener) {
		tx, err := open(nil).Pgx().Begin(t.Context())
		Must(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		row := tx.QueryRow(ctx, "select 1")
		cancel()
		time.Sleep(200 * time.Millisecond)
		Must(t, row.Scan(new(int)))
		Must(t, tx.Commit(t.Context()))
	})
}

func TestUsersContextHandlerIsKept(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, db *testdb.DB, open opener) {
		pool := open(func(config *pgxpool.Config) {
			config.ConnConfig.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
				return &pgconn.CancelRequestContextWatcherHandler{Conn: conn, DeadlineDelay: time.Minute}
			}
		})
		for _, h := range []*Handle{WrapPgx(pool.Pgx()), PgxDB.WrapDB(pool.DB())} {
			ctx, cancel := context.WithCancel(t.Context())
			result := make(chan error)
			go func() { result <- h.Exec(ctx, "select pg_sleep(60)") }()
			db.WaitStatement(t, "select pg_sleep(60)")
			cancel()
			if err, ok := errors.AsType[*pgconn.PgError](<-result); !ok || err.Code != "57014" {
				t.Errorf("got %v; want the server's query_canceled", err)
			}
		}
		Equal(t, "dials", pool.Gate().Stats().Conns.Dials, 1)
	})
}

func TestPoolBuiltFromOurConfigIsNotGated(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, _ *testdb.DB, open opener) {
		pool, ctx := open(nil), t.Context()
		held, err := pool.Pgx().Acquire(ctx)
		Must(t, err)
		defer held.Release()

		if config := pool.Pgx().Config(); config.MaxConns != 1 || config.PrepareConn != nil || config.MaxConnLifetime != time.Hour {
			t.Errorf("Config shows %+v; want the user's", config)
		}
		var copied *pgxpool.Pool
		var single *pgx.Conn
		if config, cc := pool.Pgx().Config(), held.Conn().Config(); config.New2Options == nil {
			copied, err = pgxpool.NewWithConfig(ctx, config)
			Must(t, err)
			single, err = pgx.ConnectConfig(ctx, cc)
		} else {
			copied, err = pgxpool.New2(ctx, config.ConnString(), *config.New2Options)
			Must(t, err)
			single, err = pgx.Connect2(ctx, cc.ConnString(), *cc.Connect2Options)
		}
		Must(t, err)
		defer copied.Close()
		_, err = copied.Exec(ctx, "select 1")
		Must(t, errors.Join(err, single.Ping(ctx), single.Close(ctx)))
		if s := pool.Gate().Stats(); s.Admitted != 1 || s.Conns.Dials != 1 || pgxgate.GateOf(copied) != nil || pgxgate.GateOf(pool.Pgx()) != pool.Gate() {
			t.Errorf("%d admitted, %+v", s.Admitted, s.Conns)
		}
	})
}

func TestClosingOneHandleLeavesNothingRunning(t *testing.T) {
	db := testdb.Postgres(t)
	ping := func(pool *pgxgate.Pool) { Must(t, pool.DB().PingContext(t.Context())) }
	for name, use := range map[string]func(*pgxgate.Pool){
		"Pgx, never used": func(p *pgxgate.Pool) { p.Pgx().Close() },
		"Pgx":             func(p *pgxgate.Pool) { ping(p); p.Pgx().Close() },
		"DB":              func(p *pgxgate.Pool) { ping(p); Must(t, p.DB().Close()) },
		"DB, and Pgx goes on": func(p *pgxgate.Pool) {
			pool := p.Pgx()
			Must(t, errors.Join(p.DB().Close(), pool.Ping(t.Context())))
			pool.Close()
		},
		"DB, and Pgx comes later": func(p *pgxgate.Pool) {
			ping(p)
			Must(t, p.DB().Close())
			Must(t, p.Pgx().Ping(t.Context()))
			p.Close()
		},
	} {
		t.Log(name)
		db.Backends(t)
		before := goleak.IgnoreCurrent()
		pool, err := pgxgate.Open(t.Context(), db.DSN(), poolgate.Config{})
		Must(t, err)
		use(pool)
		db.WaitBackends(t, 0)
		goleak.VerifyNone(t, before)
	}
}

func TestSizeAndErrorsComeFromTheDSN(t *testing.T) {
	t.Parallel()
	const dsn = "postgres://u:SECRET@127.0.0.1/d?pool_max_conns="
	for _, open := range []func(string) (*pgxgate.Pool, error){
		func(s string) (*pgxgate.Pool, error) { return pgxgate.Open(t.Context(), s, poolgate.Config{}) },
		func(s string) (*pgxgate.Pool, error) {
			return pgxgate.New2(t.Context(), s, pgxpool.Options{}, poolgate.Config{})
		},
	} {
		pool, err := open(dsn + "7")
		Must(t, err)
		pool.Close()
		Equal(t, "MaxConns", pool.Gate().Config().MaxConns, 7)
		if _, err := open(dsn + "many"); err == nil || !strings.Contains(err.Error(), "pool_max_conns") || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("got %v", err)
		}
	}
	_, err := pgxgate.New(t.Context(), nil, poolgate.Config{})
	Fails(t, "a nil config", err)
}
