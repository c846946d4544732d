package reads_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

const (
	benchConns, benchRows = 8, 100_000
	pointRead             = "select n from items where id = $1"
)

// contest opens pgxpool and Reads, in that order, on a table of items.
func contest(b *testing.B, roundTrip time.Duration) [2]querier {
	db := testdb.Postgres(b)
	db.Exec(b, "create table items (id int primary key, n int)")
	db.Exec(b, "insert into items select i, i from generate_series(0, $1::int) i", benchRows)
	db.Exec(b, "vacuum analyze items")
	dsn := db.DSN()
	if roundTrip > 0 {
		relay, relayed := db.Relay(b)
		relay.RoundTrip(roundTrip)
		dsn = relayed
	}
	config := Got(pgxpool.ParseConfig(dsn))
	config.MaxConns = benchConns
	plain := Got(pgxpool.NewWithConfig(b.Context(), config))
	b.Cleanup(plain.Close)
	pools := [2]querier{plain, open(b, dsn, poolgate.Config{MaxConns: benchConns}, nil).Reads()}
	for _, pool := range pools {
		closedLoop(b, pool, 64, 300*time.Millisecond, readItem)
	}
	return pools
}

type work func(ctx context.Context, pool querier) error

func readItem(ctx context.Context, pool querier) error {
	var n int
	return pool.QueryRow(ctx, pointRead, rand.N(benchRows)).Scan(&n)
}

// closedLoop has each caller repeat the work, and returns the calls a second.
func closedLoop(b *testing.B, pool querier, callers int, length time.Duration, do work) float64 {
	var calls atomic.Int64
	var wg sync.WaitGroup
	start := time.Now()
	for range callers {
		wg.Go(func() {
			for time.Since(start) < length {
				ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
				if err := do(ctx, pool); err != nil {
					b.Error(err)
				}
				cancel()
				calls.Add(1)
			}
		})
	}
	wg.Wait()
	return float64(calls.Load()) / time.Since(start).Seconds()
}

// openLoop starts the work at a steady rate. It returns the latencies of the calls
// that succeeded within their deadline, and how many it made.
func openLoop(pool querier, rate float64, length, deadline time.Duration, do work) (served []time.Duration, calls int) {
	took := make([]time.Duration, int(rate*length.Seconds()))
	idle := make(chan func())
	var wg sync.WaitGroup
	start := time.Now()
	for i := range took {
		at := start.Add(time.Duration(float64(i) / rate * float64(time.Second)))
		time.Sleep(time.Until(at))
		call := func() {
			ctx, cancel := context.WithDeadline(context.Background(), at.Add(deadline))
			defer cancel()
			if do(ctx, pool) == nil {
				took[i] = time.Since(at)
			}
		}
		select {
		case idle <- call:
		default:
			wg.Go(func() {
				for ; call != nil; call = <-idle {
					call()
				}
			})
		}
	}
	close(idle)
	wg.Wait()
	calls = len(took)
	return slices.DeleteFunc(took, func(d time.Duration) bool { return d == 0 || d > deadline }), calls
}

func quantile[V float64 | time.Duration](values []V, q float64) V {
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[int(q*float64(len(values)-1))]
}

// BenchmarkRate gives the two pools short turns, so that drift in the machine's speed cancels out.
func BenchmarkRate(b *testing.B) {
	for _, c := range []struct {
		name            string
		callers         int
		roundTrip, turn time.Duration
	}{
		{"1-caller", 1, 0, 20 * time.Millisecond},
		{"256-callers", 256, 0, 250 * time.Millisecond},
		{"64-callers-1ms-away", 64, time.Millisecond, 250 * time.Millisecond},
	} {
		b.Run(c.name, func(b *testing.B) {
			pools := contest(b, c.roundTrip)
			var rates [2][]float64
			var ratios []float64
			for turn := 0; b.Loop(); turn++ {
				for _, i := range rand.Perm(2) {
					rates[i] = append(rates[i], closedLoop(b, pools[i], c.callers, c.turn, readItem))
				}
				ratios = append(ratios, rates[1][turn]/rates[0][turn])
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(quantile(rates[0], 0.5), "pgxpool/s")
			b.ReportMetric(quantile(rates[1], 0.5), "reads/s")
			b.ReportMetric(quantile(ratios, 0.5), "x")
		})
	}
}

// BenchmarkSlowStatements makes one call in a hundred take 100 ms: by a statement of its
// own, or by an argument to the statement of all the others.
func BenchmarkSlowStatements(b *testing.B) {
	const sleepy = "select n from items, pg_sleep($2) where id = $1"
	kinds := map[string]func(slow bool) (string, []any){
		"own-statement": func(slow bool) (string, []any) {
			if slow {
				return sleepy, []any{rand.N(benchRows), 0.1}
			}
			return pointRead, []any{rand.N(benchRows)}
		},
		"same-statement": func(slow bool) (string, []any) {
			if slow {
				return sleepy, []any{rand.N(benchRows), 0.1}
			}
			return sleepy, []any{rand.N(benchRows), 0.0}
		},
	}
	loads := map[string]func(*testing.B, querier, work){
		"64-callers": func(b *testing.B, pool querier, do work) { closedLoop(b, pool, 64, 5*time.Second, do) },
		"6000-a-second": func(b *testing.B, pool querier, do work) {
			served, calls := openLoop(pool, 6000, 5*time.Second, 5*time.Second, do)
			Equal(b, "calls served", len(served), calls)
		},
	}
	for _, kind := range []string{"own-statement", "same-statement"} {
		for _, load := range []string{"64-callers", "6000-a-second"} {
			b.Run(kind+"/"+load, func(b *testing.B) {
				pools := contest(b, 0)
				var mu sync.Mutex
				var all, quick [2][]time.Duration
				for b.Loop() {
					for i, pool := range pools {
						var turn atomic.Int64
						loads[load](b, pool, func(ctx context.Context, pool querier) error {
							start, slow := time.Now(), turn.Add(1)%100 == 0
							sql, args := kinds[kind](slow)
							_, err := pool.Exec(ctx, sql, args...)
							mu.Lock()
							defer mu.Unlock()
							if all[i] = append(all[i], time.Since(start)); !slow {
								quick[i] = append(quick[i], time.Since(start))
							}
							return err
						})
					}
				}
				b.ReportMetric(0, "ns/op")
				for i, name := range []string{"pgxpool", "reads"} {
					b.ReportMetric(1000*quantile(all[i], 0.99).Seconds(), name+"-p99-ms")
					b.ReportMetric(1000*quantile(quick[i], 0.99).Seconds(), name+"-quick-p99-ms")
					b.ReportMetric(float64(len(all[i])), name+"-calls")
				}
			})
		}
	}
}

// BenchmarkSurge measures what pgxpool can serve 1 ms away, and offers both pools three times that.
func BenchmarkSurge(b *testing.B) {
	pools := contest(b, time.Millisecond)
	rate := 3 * closedLoop(b, pools[0], 64, time.Second, readItem)
	var served [2][]time.Duration
	var offered [2]int
	for b.Loop() {
		for _, i := range []int{1, 0} { // the plain pool leaves a storm of dials behind
			took, calls := openLoop(pools[i], rate, 4*time.Second, 500*time.Millisecond, readItem)
			served[i], offered[i] = append(served[i], took...), offered[i]+calls
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(rate, "offered/s")
	for i, name := range []string{"pgxpool", "reads"} {
		b.ReportMetric(100*float64(len(served[i]))/float64(offered[i]), name+"-%served")
		b.ReportMetric(1000*quantile(served[i], 0.99).Seconds(), name+"-p99-ms")
	}
}
