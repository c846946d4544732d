package httpgate_test

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	_ "github.com/lib/pq"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/httpgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/sqlgate"
)

const conns = 10

type userKey struct{}

// service is written with no thought of a gate: a mux behind a login lookup, and no contexts.
func service(db *sql.DB) *http.ServeMux {
	run := func(w http.ResponseWriter, queries ...string) bool {
		for _, query := range queries {
			if _, err := db.Exec(query); err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
				return false
			}
		}
		return true
	}
	api, mux := http.NewServeMux(), http.NewServeMux()
	api.HandleFunc("GET /v1/me", func(w http.ResponseWriter, _ *http.Request) { run(w, "select now()") })
	api.HandleFunc("GET /v1/feeds/{id}/entries", func(w http.ResponseWriter, _ *http.Request) {
		run(w, "select pg_sleep(0.01) as feed", "select pg_sleep(0.04) as entries", "select pg_sleep(0.01) as total")
	})
	mux.HandleFunc("/v1/", func(w http.ResponseWriter, r *http.Request) {
		if run(w, "select 1") {
			api.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), userKey{}, 1)))
		}
	})
	return mux
}

func open(t testing.TB, db *testdb.DB) *sqlgate.Pool {
	pool := Got(sqlgate.Open("postgres", db.DSN(), poolgate.Config{MaxConns: conns, Logger: slog.New(slog.DiscardHandler)}))
	t.Cleanup(func() { pool.Close() })
	return pool
}

func TestOnlyAStatementWithTheRequestsContextEndsWithTheTimeout(t *testing.T) {
	db := testdb.Postgres(t)
	db.Exec(t, "create table audit (id int)")
	pool := open(t, db)
	Must(t, pool.DB().Ping())
	guard := Got(httpgate.New(pool.Gate(), httpgate.Config{Timeout: 200 * time.Millisecond}))
	w := httptest.NewRecorder()
	guard.Wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		conn := Got(pool.DB().Conn(context.Background())) // so that no dial can use up the time
		_, err := conn.ExecContext(r.Context(), "select pg_sleep(60)")
		conn.Close()
		Got(pool.DB().Exec("insert into audit values (1)"))
		httpgate.Error(w, r, err)
	})).ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/", nil))
	Equal(t, "the status", w.Code, http.StatusGatewayTimeout)
	Equal(t, "audit rows", db.Int(t, "select count(*) from audit"), 1)
}

// BenchmarkSurge offers the slow route 2.5 times its capacity for ten seconds, over HTTP. An
// answer is on time within a second, which is when clients hang up unless they are patient.
func BenchmarkSurge(b *testing.B) {
	db := testdb.Postgres(b)
	plain := func(b *testing.B) http.Handler {
		pool := Got(sql.Open("postgres", db.DSN()))
		b.Cleanup(func() { pool.Close() })
		pool.SetMaxOpenConns(conns)
		pool.SetMaxIdleConns(conns)
		return service(pool)
	}
	capacity := capacityOf(plain(b))
	wrapped := func(cfg httpgate.Config) func(*testing.B) http.Handler {
		return func(b *testing.B) http.Handler {
			pool := open(b, db)
			return Got(httpgate.New(pool.Gate(), cfg)).Wrap(service(pool.DB()))
		}
	}
	for _, tc := range []struct {
		name     string
		handler  func(*testing.B) http.Handler
		patience time.Duration
	}{
		{"plain", plain, onTime},
		{"gate", func(b *testing.B) http.Handler { return service(open(b, db).DB()) }, onTime},
		{"wrap", wrapped(httpgate.Config{}), onTime},
		{"wrap-patient", wrapped(httpgate.Config{}), time.Minute},
		{"wrap-timeout", wrapped(httpgate.Config{Timeout: onTime}), onTime},
	} {
		b.Run(tc.name, func(b *testing.B) {
			for b.Loop() {
				surge(b, tc.handler(b), capacity, tc.patience)
			}
		})
	}
}

const onTime = time.Second

func slow() string { return fmt.Sprintf("/v1/feeds/%d/entries", rand.N(10000)) }

// capacityOf returns how many requests twice as many workers as connections get done in a second.
func capacityOf(h http.Handler) float64 {
	const warmUp, measured = time.Second, 3 * time.Second
	var all sync.WaitGroup
	var done atomic.Int64
	began := time.Now()
	for range 2 * conns {
		all.Go(func() {
			for time.Since(began) < warmUp+measured {
				w := httptest.NewRecorder()
				h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, slow(), nil))
				if at := time.Since(began); w.Code == http.StatusOK && warmUp < at && at < warmUp+measured {
					done.Add(1)
				}
			}
		})
	}
	all.Wait()
	return float64(done.Load()) / measured.Seconds()
}

// tally counts requests. Those in meanwhile were on time, and done before the last was sent.
type tally struct{ sent, onTime, meanwhile, refused atomic.Int64 }

func (c *tally) percent(n *atomic.Int64) float64 {
	return 100 * float64(n.Load()) / float64(c.sent.Load())
}

func surge(b *testing.B, h http.Handler, capacity float64, patience time.Duration) {
	server := httptest.NewServer(h)
	defer server.Close()
	client := &http.Client{Timeout: patience, Transport: &http.Transport{MaxIdleConnsPerHost: 1000}}
	get := func(path string) (status int) {
		res, err := client.Get(server.URL + path)
		if err != nil {
			return 0
		}
		res.Body.Close()
		return res.StatusCode
	}

	var all sync.WaitGroup
	offer := func(path func() string, rate float64, lasts time.Duration) *tally {
		var count tally
		next := time.Now()
		for end := next.Add(lasts); next.Before(end); count.sent.Add(1) {
			due := next
			all.Go(func() {
				switch status := get(path()); {
				case status == http.StatusServiceUnavailable:
					count.refused.Add(1)
				case status == http.StatusOK && time.Since(due) <= onTime:
					if count.onTime.Add(1); time.Now().Before(end) {
						count.meanwhile.Add(1)
					}
				}
			})
			next = next.Add(time.Duration(rand.ExpFloat64() / rate * float64(time.Second)))
			time.Sleep(time.Until(next))
		}
		return &count
	}
	const lasts = 10 * time.Second
	var healthy *tally
	all.Go(func() { healthy = offer(func() string { return "/v1/me" }, 50, lasts+5*time.Second) })
	_, during := offer(slow, capacity/2, time.Second), offer(slow, 2.5*capacity, lasts)
	_, after := offer(slow, capacity/2, time.Second), offer(slow, capacity/2, 3*time.Second)
	all.Wait()

	b.ReportMetric(0, "ns/op")
	b.ReportMetric(capacity, "capacity/s")
	b.ReportMetric(float64(during.meanwhile.Load())/lasts.Seconds()/capacity, "of-capacity")
	b.ReportMetric(during.percent(&during.refused), "%refused")
	b.ReportMetric(healthy.percent(&healthy.onTime), "%healthy")
	b.ReportMetric(after.percent(&after.onTime), "%after")
}
