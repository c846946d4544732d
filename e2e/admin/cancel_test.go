package admin_test

import (
	"testing"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/sqlgate"
)

func TestCancelStopsOneOperationAndRecordsWhoAndWhy(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	pool := Got(sqlgate.Open(db.Driver(), db.DSN(), poolgate.Config{MaxConns: 4, Logger: quiet}))
	t.Cleanup(func() { _ = pool.Close() }) // it names the bystander if that has yet to end
	b, _ := visit(t, pool.Gate())
	start := func(operation string) <-chan error {
		ended := make(chan error, 1)
		go func() {
			_, err := pool.DB().ExecContext(poolgate.WithOperation(t.Context(), operation), "select pg_sleep(600)")
			ended <- err
		}()
		return ended
	}
	report, bystander := start("report"), start("checkout")
	db.WaitRunning(t, 2)

	b.click(button("Cancel report"))
	b.sees("#change", "Cancel what report is running")
	b.await(`((f) => f.reason.validity.valueMissing && f.owner.validity.valueMissing && f.for.disabled)(document.querySelector("#change form").elements)`)
	b.confirm("it holds the pool")
	b.sees("#toast", "Cancelled 1 call on wallet-1.")
	b.sees("#events", "on-call: it holds the pool")
	testdb.Eventually(t, "the report to end", func() bool { return len(report) == 1 })
	Is(t, <-report, poolgate.ErrCancelled)
	db.WaitRunning(t, 1)
	Equal(t, "results of the other operation", len(bystander), 0)
}
