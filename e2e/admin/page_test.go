package admin_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
)

const token, readToken = "full-0123456789abcdef", "read-0123456789abcdef"

type browser struct {
	t   testing.TB
	ctx context.Context
}

func newBrowser(t testing.TB) browser {
	var path string
	var err error
	for _, name := range []string{"google-chrome", "chromium-browser", "chromium"} {
		if path, err = exec.LookPath(name); err == nil {
			break
		}
	}
	if err != nil {
		testdb.Missing(t, err)
	}
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path),
		chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-gpu", true), chromedp.Flag("disable-quic", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))
	if os.Geteuid() == 0 {
		options = append(options, chromedp.NoSandbox)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	return browser{t, ctx}
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	Must(b.t, chromedp.Do(b.ctx, steps...))
}

func (b browser) await(condition string) {
	b.t.Helper()
	testdb.Within(b.t, time.Minute, condition, func() bool {
		ok, _ := chromedp.Run(b.ctx, chromedp.Evaluate[bool]("!!("+condition+")"))
		return ok
	})
}

func (b browser) sees(selector, text string) {
	b.t.Helper()
	b.await(fmt.Sprintf(`((e) => e?.checkVisibility() && e.innerText.includes(%q))(document.querySelector(%q))`, text, selector))
}

func (b browser) change(button, reason string) {
	b.t.Helper()
	b.do(chromedp.Click(chromedp.CSS(button)))
	b.confirm(reason)
}

func (b browser) confirm(reason string) {
	b.t.Helper()
	b.do(chromedp.SetValue(chromedp.CSS("#change [name=owner]"), "on-call"),
		chromedp.SetValue(chromedp.CSS("#change [name=reason]"), reason), chromedp.Click(chromedp.CSS("#confirm")))
}

type fixedFleet struct {
	config.Fleet
	members []config.FleetMember
}

func (f fixedFleet) Status() config.FleetStatus {
	return config.FleetStatus{Name: "shop", Budget: 300, Members: f.members}
}

// handlerOf returns the admin handler of an instance in a fleet of these members.
func handlerOf(t testing.TB, m *config.Manager, members ...config.FleetMember) http.Handler {
	m.SetFleet(fixedFleet{members: members})
	handler, err := admin.New(m, admin.Config{Token: token, ReadToken: readToken, Instance: "wallet-1"})
	Must(t, err)
	t.Cleanup(handler.Close)
	return handler
}

// offer makes short calls until the test ends.
func offer(t *testing.T, gate *poolgate.Gate, name string, class poolgate.Class) {
	base := poolgate.WithClass(poolgate.WithOperation(t.Context(), name), class)
	go func() {
		for ; base.Err() == nil; time.Sleep(50 * time.Millisecond) {
			ctx, cancel := context.WithTimeout(base, 50*time.Millisecond)
			if lease, err := gate.Acquire(ctx); err == nil {
				lease.Release()
			}
			cancel()
		}
	}()
}

func TestPageDuringAnIncident(t *testing.T) {
	t.Parallel()
	const markup = `<img src=x onerror="document.title='run'"></script><b id=injected>`
	b := newBrowser(t)
	gate, err := poolgate.New(poolgate.Config{MaxConns: 4, LeakAfter: time.Millisecond, Logger: slog.New(slog.DiscardHandler)})
	Must(t, err)
	t.Cleanup(gate.Close)
	handler := handlerOf(t, stage.Manage(t, gate), config.FleetMember{Instance: "wallet-1", Share: 37, Self: true})
	leaky := poolgate.WithLabels(poolgate.WithTenant(poolgate.WithOperation(t.Context(), markup), markup), slog.String("order", markup))
	for range 4 {
		_, err := gate.Acquire(leaky)
		Must(t, err)
	}
	offer(t, gate, "export", poolgate.Batch)
	offer(t, gate, "web", poolgate.Default)
	var down atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if down.Load() {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		http.StripPrefix("/ops/pool/", handler).ServeHTTP(w, req)
	}))
	defer server.Close()

	b.do(chromedp.EmulateViewport(1360, 900), chromedp.Navigate(server.URL+"/ops/pool/"))
	b.do(chromedp.SendKeys(chromedp.CSS("#signin input"), "wrong\r"))
	b.sees("#signin", "not accepted")
	b.do(chromedp.SendKeys(chromedp.CSS("#signin input"), token+"\r"))
	b.sees("#sentence", "4 of 4 connections look leaked")
	b.sees("#holders", "order="+markup)
	b.sees("#operations", markup)
	b.sees("#fleet", "37 of 300")
	b.await(`document.querySelector("#throughput path.line").getTotalLength() > 0`)

	b.change(`button[aria-label="Pause batch"]`, markup)
	b.sees("#overrides", "on-call: "+markup)
	b.sees(".countdown", "14:5")
	if !gate.Stats().Classes[poolgate.Batch].Paused {
		t.Error("the button did not pause the class")
	}
	b.await(`!document.querySelector("img, #injected") && document.title.includes("wallet-1")`)
	b.await(`performance.getEntriesByType("resource").every((e) => e.name.startsWith(location.href + "api/v1/"))`)

	b.do(chromedp.EmulateViewport(360, 740))
	b.await(`innerWidth === 360 && document.documentElement.scrollWidth <= 360`)
	b.change(`button[aria-label="Resume batch"]`, "over")
	b.sees("#overrides", "none in force")

	down.Store(true)
	b.sees("#offline", "This is how it was at")
	down.Store(false)
	b.await(fmt.Sprintf(`location.hash = "token=%s"`, readToken))
	b.sees("#chips", "read-only")
	b.await(`!document.querySelector("[data-change]") && location.hash === "" && document.querySelector("#offline").hidden`)
}

func TestPageShowsAndChangesEachPoolByName(t *testing.T) {
	t.Parallel()
	b, quiet := newBrowser(t), slog.New(slog.DiscardHandler)
	orders := Got(poolgate.New(poolgate.Config{Logger: quiet}))
	audit := Got(poolgate.New(poolgate.Config{Logger: quiet, Operations: map[string]poolgate.OperationConfig{"apend": {MaxConns: 1}}}))
	manager := Got(config.ManageAll(config.Options{}, config.Pool{Name: "orders", Gate: orders}, config.Pool{Name: "audit", Gate: audit}))
	t.Cleanup(manager.Close)
	offer(t, orders, "checkout", poolgate.Default)
	offer(t, audit, "append", poolgate.Default)
	server := httptest.NewServer(handlerOf(t, manager))
	defer server.Close()

	b.do(chromedp.EmulateViewport(1360, 900), chromedp.Navigate(server.URL+"/?pool=gone#token="+token))
	b.sees("#operations", "checkout")
	b.do(chromedp.Click(chromedp.CSS(`[data-pool=audit]`)))
	b.sees("#operations", "append")
	b.sees("#config", "apend")
	b.do(chromedp.Click(chromedp.CSS(`button[aria-label="Limit append"]`)))
	b.sees("#change-effect", "for the pool audit")
	b.do(chromedp.SetValue(chromedp.CSS("#change [name=limit]"), "250"))
	b.confirm("slow")
	b.sees("#overrides", "Limit the statements of append to 250 ms")
	b.sees("#operations", "statement ≤ 250 ms")
	Equal(t, "the limit in audit", audit.Config().Operations["append"].MaxStatement, 250*time.Millisecond)
	Equal(t, "rules in orders", len(orders.Config().Operations), 0)

	Must(t, orders.Update(func(c *poolgate.Config) { c.Breaker.Force = poolgate.BreakerOpen }))
	b.await(`location.search === "?pool=audit" && document.querySelector("[data-pool=orders]").title !== "All clear"`)
}
