package ctl_test

import (
	"fmt"
	"log/slog"
	"net/http/httptest"
	"regexp"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// addPools adds an instance with the pools orders and audit.
func (f *fleet) addPools() (orders, audit *poolgate.Gate) {
	cfg := poolgate.Config{MaxConns: 10, Logger: slog.New(slog.DiscardHandler)}
	orders, audit = Got(poolgate.New(cfg)), Got(poolgate.New(cfg))
	m := Got(config.ManageAll(config.Options{}, config.Pool{Name: "orders", Gate: orders}, config.Pool{Name: "audit", Gate: audit}))
	f.t.Cleanup(m.Close)
	handler := Got(admin.New(m, admin.Config{Token: token, Instance: "shop"}))
	f.t.Cleanup(handler.Close)
	server := httptest.NewServer(handler)
	f.t.Cleanup(server.Close)
	f.urls = append(f.urls, server.URL)
	return orders, audit
}

func TestLooksCoverEveryPoolAndAnOverrideOne(t *testing.T) {
	f := newFleet(t, 0)
	orders, audit := f.addPools()
	wantSizes := func(want string) {
		t.Helper()
		Equal(t, "the sizes", fmt.Sprint(orders.Stats().MaxConns, audit.Stats().MaxConns), want)
	}
	f.want("config apply -m why "+f.file("{max_conns: 20, pools: {audit: {max_conns: 5, operations: {apend: {blocked: true}}}}}"), 0)
	wantSizes("20 5")
	f.want("status", 0, "shop, pool orders:", "limit 20 of 20", "shop, pool audit:", "limit 5 of 5", `The rule "apend" in operations has matched no call.`)
	f.want("config rollback -m why", 0, "is in force")
	wantSizes("10 10")

	f.want("resize 7 -m why", 0, "it applies to the pool orders, and not to audit")
	id := regexp.MustCompile(`ctl clear (\w+)`).FindStringSubmatch(f.want("resize 3 --pool audit -m why", 0))[1]
	wantSizes("7 3")
	f.want("overrides", 0, " orders ", "resize to 7", " audit ", "resize to 3")
	f.want("resize 1 --pool audti -m why", 1, "the pools are orders, audit")
	f.want("resize 1 --pool .. -m why", -1, "--pool wants a name")
	f.want("clear -m why "+id, 0, "cleared")
	wantSizes("7 10")

	f.addPools()
	f.want("status", 0, "INSTANCE", " orders ", " audit ")
	f.want("canary -m why "+f.file("pools: {audit: {max_conns: 1}}"), 2, "has the pools orders, audit; name the one")
}

func TestAnOperationsTimesCanBeLimited(t *testing.T) {
	f := newFleet(t, 1)
	f.want("limit-wait search 50ms -m why", 0, "limit wait search to 50ms", `no operation named "search"`)
	f.want("limit-statement search 1.5s -m why", 0, "limit statement search to 1.5s")
	gate := f.instances[0].Gate()
	Equal(t, "the limits", gate.Config().Operations["search"], poolgate.OperationConfig{MaxWait: 50 * time.Millisecond, MaxStatement: 1500 * time.Millisecond})
	Got(gate.Acquire(poolgate.WithOperation(t.Context(), "search"))).Release()
	f.want("status", 0, "wait 50ms, statement 1.5s")
	f.want("limit-wait search 50 -m why", 2, "no unit")
	f.want("limit-wait search 0s -m why", 2, "want from 1ms")
}
