package fleet

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"os"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/poolgate/poolgate/internal/testkit/busygate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// benchHost is a real gate, with a clock that the benchmark moves and no server to count on.
type benchHost struct {
	*gateHost
	clock *time.Duration
}

func (h benchHost) now() time.Duration  { return *h.clock }
func (benchHost) lapseIn(time.Duration) {}

func (benchHost) census(context.Context, []string) (map[string]int, error) { return nil, nil }

// BenchmarkRound times the rounds of a leader and of a follower, on a table in
// PostgreSQL, with 30 members for each unit of scale. The other members' reports
// are written between the rounds. $POOLGATE_BENCH_DSN names a scratch database.
func BenchmarkRound(b *testing.B) {
	dsn := os.Getenv("POOLGATE_BENCH_DSN")
	if dsn == "" {
		b.Skip("POOLGATE_BENCH_DSN is not set")
	}
	db, err := sql.Open("pgx", dsn)
	Must(b, err)
	defer db.Close()
	busygate.Sizes(b, func(b *testing.B, scale int) {
		members, ctx := 30*scale, b.Context()
		cfg := Config{Name: rand.Text(), Budget: 10 * members, MaxInstances: members, Store: NewTable(db)}.withDefaults()
		var clock time.Duration
		var nodes [2]*node
		for i := range nodes {
			m := &Member{gate: busygate.New(b, scale).Gate(), epoch: time.Now()}
			m.node = newNode(cfg, fmt.Sprint("a", i), benchHost{(*gateHost)(m), &clock})
			nodes[i] = m.node
		}
		var spent [2]time.Duration
		tick := func() {
			clock += tickOf(cfg.Lease)
			for i, n := range nodes {
				start := time.Now()
				Must(b, n.round(ctx))
				spent[i] += time.Since(start)
			}
			var others []Record
			for i, r := 2, nodes[1].said; i < members; i++ {
				r.Page = i / pageSize
				others = append(others, Record{Key: fmt.Sprint(nodes[0].keys.members(), "b", i), Value: encode(r)})
			}
			Must(b, cfg.Store.Put(ctx, others...))
		}
		for range 24 {
			tick()
		}
		if r := nodes[0].reign; r == nil || r.active(clock) != members || !nodes[1].holder.state().allotted {
			b.Fatal("the fleet has not settled")
		}
		for spent = [2]time.Duration{}; b.Loop(); {
			tick()
		}
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(spent[0].Seconds()*1000/float64(b.N), "leader-ms")
		b.ReportMetric(spent[1].Seconds()*1000/float64(b.N), "follower-ms")
	})
}
