package compat

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/exaring/otelpgx"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
)

// spansOf runs one request on the pool that open makes, and returns its spans
// with their parents and whether they failed.
func spansOf(t *testing.T, open func(*pgxpool.Config) *pgxpool.Pool) []string {
	db := testdb.Postgres(t)
	db.Exec(t, "create table t (n int)")
	recorder := tracetest.NewSpanRecorder()
	provider := trace.NewTracerProvider(trace.WithSpanProcessor(recorder))
	config := handletest.PgxConfig(t, db.DSN(), 1)
	config.ConnConfig.Tracer = otelpgx.NewTracer(otelpgx.WithTracerProvider(provider))
	pool := open(config)
	defer pool.Close()

	ctx, request := provider.Tracer("test").Start(t.Context(), "request")
	Must(t, pool.QueryRow(ctx, "select $1::int", 1).Scan(new(int)))
	Must(t, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		var batch pgx.Batch
		batch.Queue("insert into t values (1)")
		_, copyErr := tx.CopyFrom(ctx, pgx.Identifier{"t"}, []string{"n"}, pgx.CopyFromRows([][]any{{2}}))
		return errors.Join(copyErr, tx.SendBatch(ctx, &batch).Close())
	}))
	_, err := pool.Exec(ctx, "select 1 / 0")
	describe(t, err)
	held, err := pool.Acquire(ctx)
	Must(t, err)
	hasty, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
	defer cancel()
	describe(t, pool.Ping(hasty))
	held.Release()
	request.End()

	ended := recorder.Ended()
	Equal(t, "spans ended", len(ended), len(recorder.Started()))
	var spans []string
	for _, span := range ended {
		parent := "none"
		if i := slices.IndexFunc(ended, func(p trace.ReadOnlySpan) bool { return p.SpanContext().Equal(span.Parent()) }); i >= 0 {
			parent = ended[i].Name()
		}
		spans = append(spans, fmt.Sprintf("%s in %s, failed %v\n", span.Name(), parent, span.Status().Code == codes.Error))
	}
	return spans
}

func TestChainedTracerSeesWhatItSeesOnAPlainPool(t *testing.T) {
	t.Parallel()
	want := spansOf(t, func(config *pgxpool.Config) *pgxpool.Pool {
		pool, err := pgxpool.NewWithConfig(t.Context(), config)
		Must(t, err)
		return pool
	})
	got := spansOf(t, func(config *pgxpool.Config) *pgxpool.Pool {
		pool, err := pgxgate.New(t.Context(), config, poolgate.Config{})
		Must(t, err)
		return pool.Pgx()
	})
	if len(want) < 10 || !slices.Equal(got, want) {
		t.Errorf("gated:\n%s\nplain:\n%s", got, want)
	}
}
