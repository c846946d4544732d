package admin_test

import (
	"log/slog"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestPageDuringALeak(t *testing.T) {
	t.Parallel()
	gate := newGate(t, poolgate.Config{MaxConns: 4, LeakAfter: time.Millisecond})
	leaky := poolgate.WithLabels(poolgate.WithTenant(poolgate.WithOperation(t.Context(), markup), markup), slog.String("order", markup))
	for range 4 {
		Got(gate.Acquire(leaky))
	}
	offer(t, gate, "export", poolgate.Batch)
	offer(t, gate, "web", poolgate.Default)
	b, _ := visit(t, gate)
	b.sees("#sentence", "4 of 4 connections look leaked")
	b.sees("#holders .title", "4 leaked, listed first")
	b.await(`[...document.querySelectorAll("#holders tr.flagged .chip")].map((e) => e.innerText).join() === "leak,leak,leak,leak"`)
	b.sees("#holders tr.flagged", "TestPageDuringALeak (page_test.go:")
	b.sees("#holders tr.flagged", "tenant="+markup+" · order="+markup)
	b.sees("#operations", markup)
	b.await(`document.querySelector("#throughput path.line").getTotalLength() > 0`)

	b.change("Pause batch", markup)
	b.sees(".override", "on-call: "+markup)
	b.sees(".countdown", "14:")
	Equal(t, "batch is paused", gate.Stats().Classes[poolgate.Batch].Paused, true)
	b.await(noMarkupRan)
	b.await(`performance.getEntriesByType("resource").every((e) => e.name.startsWith(location.href + "api/v1/"))`)

	b.do(chromedp.EmulateViewport(360, 740))
	b.await(`innerWidth === 360 && document.documentElement.scrollWidth <= 360`)
	b.change("Resume batch", "over")
	b.sees("#overrides", "none in force")
}

func TestHoldersShowWhyTheyAreStuckAsText(t *testing.T) {
	t.Parallel()
	b, in := visit(t, newGate(t, poolgate.Config{}))
	in.pretend(func(s *adminapi.Status) {
		s.Holders = []adminapi.Holder{
			{Operation: "pay", State: "in_sql", Statement: "update t set a = ? " + markup, Lock: "a row lock", Blocker: &adminapi.Blocker{
				ID: 4711, User: "ana", Application: markup, State: "idle in transaction", TxAge: 42,
			}},
			{Operation: "refund", State: "in_sql", Lock: "a table lock", Blocker: &adminapi.Blocker{ID: 12, Operation: "export", Site: "shop.Export (export.go:7)"}},
			{Operation: "audit", State: "in_sql", Unseen: "locks are hidden from " + markup},
		}
	})
	b.sees("#holders", "update t set a = ? "+markup)
	b.sees("#holders", "Waits for a row lock, behind session 4711 (user ana, application "+markup+", idle in transaction, transaction open for 42 s)")
	b.sees("#holders", "Waits for a table lock, behind session 12 (export in this pool)\nshop.Export (export.go:7)")
	b.sees("#holders", "locks are hidden from "+markup)
	b.await(noMarkupRan)
}

func TestPageShowsAndChangesEachPoolByName(t *testing.T) {
	t.Parallel()
	orders := newGate(t, poolgate.Config{})
	audit := newGate(t, poolgate.Config{Operations: map[string]poolgate.OperationConfig{"apend": {MaxConns: 1}}})
	manager := Got(config.ManageAll(config.Options{}, config.Pool{Name: "orders", Gate: orders}, config.Pool{Name: "audit", Gate: audit}))
	t.Cleanup(manager.Close)
	offer(t, orders, "checkout", poolgate.Default)
	offer(t, audit, "append", poolgate.Default)

	in, b := serve(t, manager), newBrowser(t)
	b.open(in.url + "?pool=gone#token=" + token)
	b.sees("#operations", "checkout")
	b.click(`[data-pool=audit]`)
	b.sees("#operations", "append")
	b.sees("#config", "apend")
	b.click(button("Limit append"))
	b.sees("#change-effect", "for the pool audit")
	b.fill("limit", "250")
	b.confirm("slow")
	b.sees("#overrides", "Limit the statements of append to 250 ms")
	b.sees("#operations", "statement ≤ 250 ms")
	Equal(t, "the limit in audit", audit.Config().Operations["append"].MaxStatement, 250*time.Millisecond)
	Equal(t, "rules in orders", len(orders.Config().Operations), 0)

	Must(t, orders.Update(func(c *poolgate.Config) { c.Breaker.Force = poolgate.BreakerOpen }))
	b.await(`location.search === "?pool=audit" && document.querySelector("[data-pool=orders]").title !== "All clear"`)
}
