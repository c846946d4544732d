// Package reads_test tests pgxgate's Reads on real servers.
package reads_test

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.uber.org/goleak"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// querier is what sqlc's generated code asks for.
type querier interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
	Query(context.Context, string, ...any) (pgx.Rows, error)
	QueryRow(context.Context, string, ...any) pgx.Row
}

func open(t testing.TB, dsn string, cfg poolgate.Config, set func(*pgxpool.Config)) *pgxgate.Pool {
	t.Helper()
	config := Got(pgxpool.ParseConfig(dsn))
	if set != nil {
		set(config)
	}
	cfg.Logger = slog.New(slog.DiscardHandler)
	pool := Got(pgxgate.New(t.Context(), config, cfg))
	t.Cleanup(pool.Close)
	return pool
}

var oneConn = poolgate.Config{MaxConns: 1}

// queueUp holds every connection until all the calls wait, in order. Then it lets
// them go, and returns a function that waits for their end.
func queueUp(t *testing.T, pool *pgxgate.Pool, calls ...func()) (wait func()) {
	t.Helper()
	var wg sync.WaitGroup
	for range pool.Gate().Config().MaxConns {
		defer Got(pool.Pgx().Acquire(t.Context())).Release()
	}
	for i, call := range calls {
		wg.Go(call)
		testdb.Eventually(t, "the call waits", func() bool { return pool.Gate().Stats().Waiting == i+1 })
	}
	return wg.Wait
}

// untilGrouped repeats a scene, on a new pool, until it reports that its reads were
// sent together. A starved machine makes a group stall, and its reads then run alone.
func untilGrouped(t *testing.T, dsn string, cfg poolgate.Config, set func(*pgxpool.Config), scene func(*pgxgate.Pool) (grouped bool)) {
	t.Helper()
	testdb.Eventually(t, "the reads are sent together", func() bool {
		pool := open(t, dsn, cfg, set)
		defer pool.Close()
		return scene(pool) || t.Failed()
	})
}

// transaction is the same for the reads of one group, and for no others.
const transaction = "pg_backend_pid() || ' ' || now()"

// noteTransaction returns a call that reads its transaction into id.
func noteTransaction(ctx context.Context, t *testing.T, pool *pgxgate.Pool, id *string) func() {
	return func() { OK(t, pool.Reads().QueryRow(ctx, "select "+transaction).Scan(id)) }
}

func sqlState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

func awaitIdle(t *testing.T, pool *pgxgate.Pool) {
	t.Helper()
	testdb.Eventually(t, "every lease is back", func() bool {
		stats := pool.Gate().Stats()
		return stats.Running+stats.Waiting == 0
	})
}
