package handletest_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/internal/testkit/versus"
)

const (
	benchRows = 100_000
	benchPool = 8
	pointRead = "select value from t where id = ?"
)

func read(query string) func(*Handle) versus.Call {
	return func(h *Handle) versus.Call {
		return func(ctx context.Context, _ int) error {
			return h.QueryRow(ctx, query, rand.N(benchRows)).Scan(new(string))
		}
	}
}

func scan(count int) func(*Handle) versus.Call {
	return func(h *Handle) versus.Call {
		return func(ctx context.Context, _ int) error {
			from := rand.N(benchRows - count)
			rows, err := h.Query(ctx, "select id, value from t where id >= ? and id < ?", from, from+count)
			if err != nil {
				return err
			}
			defer rows.Close()
			var id int
			var value string
			for err == nil && rows.Next() {
				err = rows.Scan(&id, &value)
			}
			return errors.Join(err, rows.Err())
		}
	}
}

func transact(statements int) func(*Handle) versus.Call {
	return func(h *Handle) versus.Call {
		return func(ctx context.Context, _ int) error {
			tx, err := h.Begin(ctx)
			if err != nil {
				return err
			}
			for i := 0; i < statements && err == nil; i++ {
				err = tx.QueryRow(ctx, pointRead, rand.N(benchRows)).Scan(new(string))
			}
			return errors.Join(err, tx.Commit())
		}
	}
}

func fill(b *testing.B, k Kind, h *Handle) {
	rows := fmt.Sprintf("with recursive s(n) as (select 0 union all select n + 1 from s where n < %d) select n, concat('the value of row ', n) from s", benchRows)
	if k == MySQL {
		rows = fmt.Sprintf("select seq, concat('the value of row ', seq) from seq_0_to_%d", benchRows)
	}
	Must(b, h.Exec(b.Context(), "create table t (id integer primary key, value varchar(32))"))
	Must(b, h.Exec(b.Context(), "insert into t "+rows))
	if k != MySQL {
		Must(b, h.Exec(b.Context(), "analyze t"))
	}
}

// BenchmarkCost compares each handle with the bare pool of its driver, on work
// of a usual size and of ten times that. Run it with -benchtime 4s.
func BenchmarkCost(b *testing.B) {
	for _, k := range All {
		b.Run(k.Name, func(b *testing.B) {
			_, dsn := k.NewDB(b)
			if k == SQLite {
				// Its pools share one store of pages. If the table does not fit,
				// either may gain at the other's cost.
				dsn += "&_pragma=cache_size(-20000)"
			}
			plain, gated := k.Plain(b, dsn, benchPool), k.Open(b, dsn, poolgate.Config{MaxConns: benchPool})
			fill(b, k, plain)
			for _, work := range []struct {
				name    string
				callers int
				on      func(*Handle) versus.Call
			}{
				{"read", 1, read(pointRead)},
				{"read", 64, read(pointRead)},
				{"read", 640, read(pointRead)},
				{"text=50kB", 1, read(pointRead + " /* " + strings.Repeat("select a set ", 4000) + " */")},
				{"rows=1000", 1, scan(1000)},
				{"rows=10000", 1, scan(10_000)},
				{"tx=3", 64, transact(3)},
				{"tx=30", 64, transact(30)},
			} {
				b.Run(fmt.Sprintf("%s/callers=%d", work.name, work.callers), func(b *testing.B) {
					versus.Run(b, work.callers, work.on(plain), work.on(gated))
				})
			}
		})
	}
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
