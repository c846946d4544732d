package pgxgate_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/multitracer"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
)

// crowd keeps the pool's *sql.DB busy with quick calls that queue, and tells
// seen of the backend of each.
func crowd(t *testing.T, pool *pgxgate.Pool, seen func(pid int64)) *Crowd {
	return StartCrowd(t, 4, func() error {
		var pid int64
		err := pool.DB().QueryRowContext(t.Context(), "select pg_backend_pid()").Scan(&pid)
		seen(pid)
		return err
	})
}

func TestConnectionsOfDBJoinThePgxpoolOnceThatIsInUse(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, _ *testdb.DB, open opener) {
		pool := open(nil)
		var latest atomic.Int64
		callers := crowd(t, pool, latest.Store)
		testdb.Eventually(t, "100 calls", func() bool { return pool.Gate().Stats().Admitted > 100 })
		old := latest.Load()
		pool.Pgx().Reset()
		testdb.Eventually(t, "a new backend", func() bool { return latest.Load() != old })
		Must(t, pool.Pgx().Ping(t.Context()))
		Must(t, callers.Stop())
		testdb.Eventually(t, "an idle pgxpool", func() bool { return pool.Pgx().Stat().IdleConns() == 1 })
	})
}

func TestHooksSeeEveryCallOfAQueue(t *testing.T) {
	for name, hook := range map[string]func(*pgxpool.Config, *atomic.Int64){
		"PrepareConn": func(c *pgxpool.Config, n *atomic.Int64) {
			c.PrepareConn = func(context.Context, *pgx.Conn) (bool, error) { return n.Add(1) > 0, nil }
		},
		"AfterRelease": func(c *pgxpool.Config, n *atomic.Int64) {
			c.AfterRelease = func(*pgx.Conn) bool { return n.Add(1) > 0 }
		},
		"TraceRelease": func(c *pgxpool.Config, n *atomic.Int64) { c.ConnConfig.Tracer = releaseCounter{multitracer.New(), n} },
	} {
		t.Run(name, func(t *testing.T) {
			each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, _ *testdb.DB, open opener) {
				var hooked atomic.Int64
				callers := crowd(t, open(func(c *pgxpool.Config) { hook(c, &hooked) }), func(int64) {})
				callers.AwaitServed(t, 200)
				Must(t, callers.Stop())
				testdb.Eventually(t, "a hook for each call", func() bool { return hooked.Load() == callers.Served.Load() })
			})
		})
	}
}

type releaseCounter struct {
	pgx.QueryTracer
	releases *atomic.Int64
}

func (c releaseCounter) TraceRelease(*pgxpool.Pool, pgxpool.TraceReleaseData) { c.releases.Add(1) }
