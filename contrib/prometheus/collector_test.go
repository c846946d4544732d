package promgate_test

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	promgate "github.com/poolgate/poolgate/contrib/prometheus"
	"github.com/poolgate/poolgate/inbound"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newGate(t *testing.T, cfg poolgate.Config) *poolgate.Gate {
	cfg.Logger = slog.New(slog.DiscardHandler)
	gate, err := poolgate.New(cfg)
	must(t, err)
	t.Cleanup(gate.Close)
	return gate
}

func hold(ctx context.Context, gate *poolgate.Gate, d time.Duration) {
	if lease, err := gate.Acquire(ctx); err == nil {
		time.Sleep(d)
		lease.Release()
	}
}

func scrape(t *testing.T, all ...prometheus.Collector) string {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(all...)
	w := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	if w.Code != http.StatusOK {
		t.Fatal(w.Body)
	}
	return w.Body.String()
}

func wantLines(t *testing.T, text string, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if !strings.Contains(text, "\n"+line+"\n") {
			t.Errorf("no line %s", line)
		}
	}
}

// eventful returns a collector that has a series of every family.
func eventful(t *testing.T) *promgate.Collector {
	gate := newGate(t, poolgate.Config{MaxConns: 1, Mode: poolgate.Observe, MaxWait: time.Second})
	manager, err := config.Manage(gate, config.Options{})
	must(t, err)
	t.Cleanup(manager.Close)
	// The gate cuts this name in the middle of a character.
	ctx := poolgate.WithOperation(t.Context(), "x"+strings.Repeat("é", 200))
	go hold(ctx, gate, 2*time.Second)
	synctest.Wait()
	guard, err := inbound.New(gate, inbound.Config{})
	must(t, err)
	retried := http.Header{"X-Retry-Count": {"1"}}
	ctx, end, err := guard.Enter(t.Context(), inbound.Work{}, inbound.Request{Route: "read", Header: retried.Values})
	defer end()
	must(t, err)
	hold(ctx, gate, 20*time.Millisecond)
	if _, err := manager.Override(config.Override{Kind: config.Resize, Conns: 3, Author: config.Author{Owner: "o", Reason: "r"}, Expires: time.Now().Add(time.Hour)}); err != nil {
		t.Fatal(err)
	}
	c := promgate.NewCollector(gate, promgate.Config{Pool: "main", Manager: manager})
	c.Instrument(http.NotFoundHandler()).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
	return c
}

func TestMetricsSayWhatHappened(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := eventful(t)
		wantLines(t, scrape(t, c, promgate.NewCollector(newGate(t, poolgate.Config{}), promgate.Config{})),
			`poolgate_max_conns{pool="main"} 3`,
			`poolgate_admitted_total{class="default",pool="main"} 2`,
			`poolgate_admitted_total{class="default",pool="default"} 0`,
			`poolgate_repeats_total{class="default",pool="main"} 1`,
			`poolgate_refused_total{class="default",pool="main",reason="shedding"} 0`,
			`poolgate_wait_seconds_bucket{class="default",pool="main",le="1"} 1`,
			`poolgate_wait_seconds_sum{class="default",pool="main"} 2`,
			`poolgate_hold_seconds_bucket{class="default",pool="main",le="0.025"} 1`,
			`poolgate_operation_hold_seconds_total{operation="read",pool="main"} 0.02`,
			`poolgate_overrides{kind="resize",pool="main"} 1`,
			`poolgate_phase{phase="normal",pool="main"} 1`,
			`poolgate_breaker_state{pool="main",state="closed"} 1`,
			`poolgate_request_seconds_count{code="404",pool="main"} 1`,
		)
		if problems, err := testutil.CollectAndLint(c); err != nil || len(problems) > 0 {
			t.Error(problems, err)
		}
	})
}

func TestSaturationShowsInThePlainPoolsMetrics(t *testing.T) {
	for name, cfg := range map[string]poolgate.Config{
		"pool full":         {MaxConns: 2},
		"held below by cap": {MaxConns: 10, Classes: map[poolgate.Class]poolgate.ClassConfig{poolgate.Default: {MaxConns: 2}}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				cfg.MaxWait = time.Second
				gate := newGate(t, cfg)
				for range 5 {
					go hold(t.Context(), gate, 5*time.Second)
				}
				time.Sleep(2 * time.Second)
				go hold(t.Context(), gate, 0)
				synctest.Wait()
				// No lease has finished, and the waits must show all the same.
				wantLines(t, scrape(t, promgate.NewDBStatsCollector(gate, "shop"), promgate.NewPgxPoolCollector(gate, nil)),
					`go_sql_in_use_connections{db_name="shop"} 2`, `go_sql_max_open_connections{db_name="shop"} 2`,
					`go_sql_wait_count_total{db_name="shop"} 3`, `go_sql_wait_duration_seconds_total{db_name="shop"} 3`,
					`pgxpool_acquired_conns 2`, `pgxpool_max_conns 2`, `pgxpool_empty_acquire 3`, `pgxpool_canceled_acquire_count 3`)
				time.Sleep(time.Minute)
			})
		})
	}
}

func TestCallsThatDidNotQueueAreNoWaits(t *testing.T) {
	gate := newGate(t, poolgate.Config{MaxConns: 7})
	for range 100 {
		hold(t.Context(), gate, 0)
	}
	wantLines(t, scrape(t, promgate.NewDBStatsCollector(gate, "shop")),
		`go_sql_wait_count_total{db_name="shop"} 0`, `go_sql_max_open_connections{db_name="shop"} 7`)
}

func TestDBStatsAreThoseOfTheUsualCollector(t *testing.T) {
	text := scrape(t, promgate.NewDBStatsCollector(newGate(t, poolgate.Config{}), "gated"), collectors.NewDBStatsCollector(new(sql.DB), "plain"))
	if families := strings.Count(text, "# TYPE"); strings.Count(text, `"gated"`) != families || strings.Count(text, `"plain"`) != families {
		t.Error(text)
	}
}

func ExampleNewCollector() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 20}) // or pool.Gate()
	if err != nil {
		panic(err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		promgate.NewCollector(gate, promgate.Config{}),
		promgate.NewDBStatsCollector(gate, "shop"),
	)
	fmt.Println(testutil.GatherAndCount(registry, "poolgate_limit", "go_sql_wait_count_total"))
	// Output: 2 <nil>
}
