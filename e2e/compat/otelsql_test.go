package compat

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/XSAM/otelsql"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/sqlgate"
)

func TestOtelsqlRecipeKeepsTheSpansAndStopsAStatementAtItsLimit(t *testing.T) {
	handletest.Each(t, []handletest.Kind{handletest.Stdlib, handletest.Pq, handletest.MySQL}, func(t *testing.T, k handletest.Kind) {
		server, dsn := k.NewDB(t)
		recorder := tracetest.NewSpanRecorder()
		provider := trace.NewTracerProvider(trace.WithSpanProcessor(recorder))
		traced, err := otelsql.Register(k.Driver, otelsql.WithTracerProvider(provider))
		Must(t, err)
		spansOf := func(db *sql.DB) string {
			Must(t, db.Ping())
			ctx, request := provider.Tracer("test").Start(t.Context(), "request")
			Must(t, db.QueryRowContext(ctx, k.Bind("select 1 + ?"), 1).Scan(new(int)))
			tx := Got(db.BeginTx(ctx, nil))
			Got(tx.ExecContext(ctx, "select 2"))
			Must(t, tx.Commit())
			_, err := db.ExecContext(ctx, "select nothing")
			spans := []string{describe(t, err)}
			for _, span := range recorder.Ended() {
				if span.Parent().Equal(request.SpanContext()) {
					spans = append(spans, fmt.Sprint(span.Name(), " failed ", span.Status().Code == codes.Error))
				}
			}
			return strings.Join(spans, "\n")
		}
		plain := Got(sql.Open(traced, dsn))
		want := spansOf(plain)
		Must(t, plain.Close())
		Has(t, want, "sql.tx.commit failed false", "sql.conn.exec failed true")

		pool, err := sqlgate.Open(traced, dsn, poolgate.Config{
			MaxConns: 2, Operations: map[string]poolgate.OperationConfig{"report": {MaxStatement: 100 * time.Millisecond}},
		})
		h := k.OfSQL(t, pool, err)
		Equal(t, "the spans", spansOf(h.DB), want)
		_, err = h.DB.ExecContext(poolgate.WithOperation(context.Background(), "report"), k.Sleep(time.Hour))
		Is(t, err, poolgate.ErrStatementLimit)
		server.WaitRunning(t, 0)
	})
}
