package contrib_test

import (
	"context"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	otelgate "github.com/poolgate/poolgate/contrib/otel"
	promgate "github.com/poolgate/poolgate/contrib/prometheus"
	"github.com/poolgate/poolgate/internal/testkit/busygate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
)

// BenchmarkScrapeCost measures what ten scrapes a second take from point reads
// by 64 workers on a pool of 8. Each iteration is four slices of time, without,
// with, with and without scrapes, so that a machine's drift cancels out. The
// scraper runs in this process, and its cost is counted too.
func BenchmarkScrapeCost(b *testing.B) {
	const rows, workers, slice = 100_000, 64, 100 * time.Millisecond
	db := testdb.Postgres(b)
	db.Exec(b, "CREATE TABLE items (id int PRIMARY KEY, n int)")
	db.Exec(b, "INSERT INTO items SELECT i, i FROM generate_series(0, $1::int) i", rows)
	pool, err := pgxgate.Open(b.Context(), db.DSN(), poolgate.Config{MaxConns: 8})
	Must(b, err)
	defer pool.Close()
	manager, err := config.Manage(pool.Gate(), config.Options{})
	Must(b, err)
	defer manager.Close()
	registry := prometheus.NewRegistry()
	registry.MustRegister(promgate.NewCollector(pool.Gate(), promgate.Config{Manager: manager}), promgate.NewPgxPoolCollector(pool.Gate(), nil))
	server := httptest.NewServer(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	defer server.Close()

	var reads atomic.Int64
	var stop atomic.Bool
	var running sync.WaitGroup
	defer running.Wait()
	defer stop.Store(true)
	for w := range workers {
		running.Go(func() {
			for id := w; !stop.Load(); id = (id + 7919) % rows {
				var n int
				if err := pool.Pgx().QueryRow(context.Background(), "SELECT n FROM items WHERE id = $1", id).Scan(&n); err != nil {
					b.Error(err)
					return
				}
				reads.Add(1)
			}
		})
	}
	rate := func(scraped bool) float64 {
		start, before := time.Now(), reads.Load()
		if scraped {
			res, err := http.Get(server.URL)
			Must(b, err)
			_, _ = io.Copy(io.Discard, res.Body)
			res.Body.Close()
		}
		time.Sleep(slice - time.Since(start))
		return float64(reads.Load()-before) / time.Since(start).Seconds()
	}
	time.Sleep(2 * time.Second)

	var costs []float64
	var plain float64
	for b.Loop() {
		first, with, last := rate(false), rate(true)+rate(true), rate(false)
		costs, plain = append(costs, 100*(1-with/(first+last))), plain+first+last
	}
	var sum, squares float64
	for _, cost := range costs {
		sum, squares = sum+cost, squares+cost*cost
	}
	n := float64(len(costs))
	b.ReportMetric(plain/2/n, "reads/s")
	b.ReportMetric(sum/n, "cost-%")
	b.ReportMetric(math.Sqrt((squares-sum*sum/n)/n/n), "stderr-%")
}

func BenchmarkOnePrometheusScrape(b *testing.B) {
	busygate.Sizes(b, func(b *testing.B, scale int) {
		m := busygate.New(b, scale)
		registry := prometheus.NewRegistry()
		registry.MustRegister(promgate.NewCollector(m.Gate(), promgate.Config{Manager: m}), promgate.NewPgxPoolCollector(m.Gate(), nil))
		handler := promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
		for b.Loop() {
			w := httptest.NewRecorder()
			if handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil)); w.Code != http.StatusOK {
				b.Fatal(w.Body)
			}
		}
	})
}

func BenchmarkOneOTelCollection(b *testing.B) {
	busygate.Sizes(b, func(b *testing.B, scale int) {
		m := busygate.New(b, scale)
		producer := otelgate.NewProducer(m.Gate(), otelgate.Config{Manager: m})
		for b.Loop() {
			_, err := producer.Produce(b.Context())
			Must(b, err)
		}
	})
}
