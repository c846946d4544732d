package handletest_test

import (
	"context"
	"database/sql"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/handletest"
)

const (
	benchRows = 100_000
	benchPool = 8
)

type readFunc func(ctx context.Context, id int) error

func sqlReader(db *sql.DB, query string) readFunc {
	return func(ctx context.Context, id int) error {
		var value string
		return db.QueryRowContext(ctx, query, id).Scan(&value)
	}
}

func pgxReader(pool *pgxpool.Pool, query string) readFunc {
	return func(ctx context.Context, id int) error {
		var value string
		return pool.QueryRow(ctx, query, id).Scan(&value)
	}
}

func readers(b *testing.B, k Kind) (plain, gated readFunc) {
	db, dsn := k.NewDB(b)
	db.Exec(b, "create table t (id int primary key, value varchar(32))")
	if k == MySQL {
		db.Exec(b, fmt.Sprintf("insert into t select seq, md5(seq) from seq_0_to_%d", benchRows))
	} else {
		db.Exec(b, fmt.Sprintf("insert into t select n, md5(n::text) from generate_series(0, %d) n; analyze t", benchRows))
	}
	query := k.Bind("select value from t where id = ?")
	h := k.Open(b, dsn, poolgate.Config{MaxConns: benchPool})
	if k == Pgx {
		pool, err := pgxpool.New(b.Context(), fmt.Sprintf("%s&pool_max_conns=%d", dsn, benchPool))
		must(b, err)
		b.Cleanup(pool.Close)
		return pgxReader(pool, query), pgxReader(h.Pgx, query)
	}
	bare, err := sql.Open(k.Driver, dsn)
	must(b, err)
	b.Cleanup(func() { must(b, bare.Close()) })
	bare.SetMaxOpenConns(benchPool)
	bare.SetMaxIdleConns(benchPool)
	return sqlReader(bare, query), sqlReader(h.DB, query)
}

// rate returns the reads per second of one short turn.
func rate(b *testing.B, read readFunc, callers int) float64 {
	const turn = 60 * time.Millisecond
	var reads atomic.Int64
	var wg sync.WaitGroup
	start := time.Now()
	for range callers {
		wg.Go(func() {
			for time.Since(start) < turn {
				ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
				if err := read(ctx, rand.N(benchRows)); err != nil {
					b.Error(err)
				}
				cancel()
				reads.Add(1)
			}
		})
	}
	wg.Wait()
	return float64(reads.Load()) / time.Since(start).Seconds()
}

// BenchmarkPointRead gives a plain and a gated pool short turns in alternation,
// so that the machine's drift hits both alike. Each iteration is a pair of
// turns; the figures are medians. Run it with -benchtime 17x.
func BenchmarkPointRead(b *testing.B) {
	for _, k := range Servers {
		b.Run(k.Name, func(b *testing.B) {
			plain, gated := readers(b, k)
			for _, callers := range []int{1, 64} {
				b.Run(fmt.Sprintf("callers=%d", callers), func(b *testing.B) {
					for range 3 {
						rate(b, plain, callers)
						rate(b, gated, callers)
					}
					var plains, ratios []float64
					for b.Loop() {
						p := rate(b, plain, callers)
						plains, ratios = append(plains, p), append(ratios, rate(b, gated, callers)/p)
					}
					b.ReportMetric(0, "ns/op")
					b.ReportMetric(median(plains), "plain-reads/s")
					b.ReportMetric(median(ratios), "gated/plain")
				})
			}
		})
	}
}

func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}

// BenchmarkHangUps sends 2,000 statements of 2 ms a second for seven seconds.
// A fifth of the callers cancel after 1 ms.
func BenchmarkHangUps(b *testing.B) {
	const pool, perSecond, seconds = 20, 2000, 7
	for _, k := range Servers {
		b.Run(k.Name, func(b *testing.B) {
			_, dsn := k.NewDB(b)
			h := k.Open(b, dsn, poolgate.Config{MaxConns: pool})
			h.Warm(b, pool)
			query, runs := k.Sleep(2*time.Millisecond), 0.0
			for b.Loop() {
				runs++
				var wg sync.WaitGroup
				next := time.Now()
				for i := range perSecond * seconds {
					next = next.Add(time.Duration(rand.ExpFloat64() * float64(time.Second) / perSecond))
					time.Sleep(time.Until(next))
					wg.Go(func() {
						ctx, cancel := context.WithCancel(context.Background())
						defer cancel()
						if i%5 == 0 {
							time.AfterFunc(time.Millisecond, cancel)
						}
						if _, err := h.Int(ctx, query); err != nil && ctx.Err() == nil {
							b.Error(err)
						}
					})
				}
				wg.Wait()
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(h.Gate.Stats().Conns.Dials-pool)/runs, "dials")
		})
	}
}
