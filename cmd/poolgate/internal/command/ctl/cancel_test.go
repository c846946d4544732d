package ctl_test

import (
	"testing"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/sqlgate"
)

func TestCancelReachesEveryInstanceAndTheNamedPool(t *testing.T) {
	f := newFleet(t, 1)
	orders, audit := f.addPools()
	db := testdb.Postgres(t)
	begin := func(gate *poolgate.Gate, operation string) (commit func() error) {
		pool := Got(sqlgate.OpenOn(gate, db.Driver(), db.DSN()))
		t.Cleanup(func() { OK(t, pool.Close()) })
		return Got(pool.DB().BeginTx(poolgate.WithOperation(t.Context(), operation), nil)).Commit
	}
	first, second, inAudit, other := begin(f.instances[0].Gate(), "export"), begin(orders, "export"), begin(audit, "export"), begin(orders, "pay")
	f.want("cancel export", 2, "say why")
	f.want("cancel exprt -m why", 0, "stopped 0 calls", `did you mean "export"?`)
	f.want("cancel export -m locks --owner lee", 0, "cancelled export: stopped 1 call", "it applies to the pool orders, and not to audit")
	Is(t, first(), poolgate.ErrCancelled)
	Is(t, second(), poolgate.ErrCancelled)
	Must(t, inAudit())
	Must(t, other())
	f.want("log", 0, "operation cancelled", "export: 1 stopped", "lee", "locks")

	f.urls, inAudit = f.urls[1:], begin(audit, "export")
	f.want("cancel export --pool audit -m why --json", 0, `"cancelled": 1`)
	Is(t, inAudit(), poolgate.ErrCancelled)
	defer Got(orders.Acquire(poolgate.WithOperation(t.Context(), "direct"))).Release()
	f.want("cancel direct -m why", 0, "stopped 0 calls", "1 cannot be interrupted")
	f.want("mode observe -m why", 0)
	f.want("cancel export -m why", 1, "the mode is observe")
}
