package writes_test

import (
	"context"
	"database/sql"
	"errors"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	. "github.com/poolgate/poolgate/e2e/txntest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/outbox"
)

// Behind a pooler, drivers send arguments without knowing their types.
func TestWorksWithoutPreparedStatements(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"exec", "simple_protocol"} {
		t.Run("pgbouncer-"+mode, func(t *testing.T) {
			e := New[pgx.Tx](t, PerServer[0])
			bouncer := e.Server.PgBouncer(t, server.PgBouncerOptions{PoolSize: 2})
			oneTransfer(t, e.On(t, bouncer.DSN()+"&default_query_exec_mode="+mode, 4))
		})
	}
	t.Run("mysql-interpolated", func(t *testing.T) {
		e := New[*sql.Tx](t, PerServer[1])
		oneTransfer(t, e.On(t, e.Server.DSN()+"&interpolateParams=true&parseTime=true", 4))
	})
}

func oneTransfer[T any](t *testing.T, e *Env[T]) {
	b := newBank(t, e)
	for _, i := range []int{1, 1, 2} {
		b.submit(t, i, transfer{from: 3, to: 4, cents: 5})
	}
	Equal(t, "balance", e.Server.Int(t, "SELECT cents FROM accounts WHERE id = 4"), 10)

	ctx, stop := context.WithTimeout(t.Context(), 30*time.Second)
	defer stop()
	var payloads string
	Must(t, b.box.Relay(ctx, func(_ context.Context, d outbox.Delivery) error {
		if payloads += string(d.Payload); d.ID == "2" && d.Attempt == 1 {
			return errors.New("try again")
		}
		if d.ID == "2" {
			stop()
		}
		return nil
	}))
	Equal(t, "payloads", payloads, "122")
	Equal(t, "messages left", e.Server.Int(t, "SELECT count(*) FROM poolgate_outbox"), 0)
}

func TestOnlyPgxretryCompilesADriver(t *testing.T) {
	t.Parallel()
	deps, err := exec.Command("go", "list", "-deps", "../../retry", "../../idempotent", "../../outbox", "../../fallback").CombinedOutput()
	if err != nil || !strings.Contains(string(deps), "poolgate/internal/write/txn") {
		t.Fatalf("go list: %v\n%s", err, deps)
	}
	for _, driver := range []string{"jackc", "lib/pq", "go-sql-driver"} {
		if strings.Contains(string(deps), driver) {
			t.Errorf("the packages import %s", driver)
		}
	}
}
