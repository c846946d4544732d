package health_test

import (
	"context"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/health"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestWritesThatTheServerTimesOutAreLoggedAndBusyButReady(t *testing.T) {
	handletest.Each(t, []handletest.Kind{handletest.Pgx, handletest.MySQL}, func(t *testing.T, k handletest.Kind) {
		db, dsn := k.NewDB(t)
		db.Exec(t, "create table item (id int primary key)")
		db.Exec(t, "insert into item values (1)")
		const write = "update item set id = 1 where id = 1"
		holder := Got(db.Observer.BeginTx(t.Context(), nil))
		defer holder.Rollback()
		Got(holder.ExecContext(t.Context(), write))

		var log handletest.Log
		limit := map[handletest.Kind]string{handletest.Pgx: "&lock_timeout=300", handletest.MySQL: "&innodb_lock_wait_timeout=1"}[k]
		h := k.Open(t, dsn+limit, log.Attach(poolgate.Config{MaxConns: 8}))
		probe := func(ctx context.Context) error { return h.Exec(ctx, "select 1") }
		checks := Got(health.New(h.Gate, health.Config{Probe: probe, ProbeTimeout: time.Minute, UnreadyAfter: time.Millisecond}))
		ctx, stop := context.WithCancel(poolgate.WithOperation(t.Context(), "pay"))
		done := make(chan struct{})
		go func() {
			defer close(done)
			for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
				_ = h.Exec(ctx, write) // it is meant to fail
			}
		}()
		defer func() { stop(); <-done }()
		testdb.Eventually(t, "the operation to be logged, and the database busy", func() bool {
			Must(t, checks.Ready())
			return len(log.With("in trouble", "kind=timeouts operation=pay")) > 0 && checks.Check(t.Context()).Status == health.Busy
		})
	})
}
