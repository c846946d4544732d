package poolgate_test

import (
	"fmt"
	"math"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
)

func near(got, want time.Duration) bool { return (got - want).Abs() <= want/8+time.Microsecond }

func TestOperationsAreRankedByTimeHeld(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		r.must(r.use(background, 500*ms))
		for range 100 {
			l := r.hold(named("checkout"), 1)[0]
			time.Sleep(ms)
			l.SetState(gate.IdleInTx)
			time.Sleep(19 * ms)
			l.Release()
		}
		ops := r.Stats().Operations
		if len(ops) != 2 || ops[0].Name != "checkout" || ops[1].Name != "poolgate_test.(*rig).use" {
			t.Fatalf("got %d operations, led by %q", len(ops), ops[0].Name)
		}
		top := ops[0]
		if top.Admitted != 100 || top.Hold.Sum != 2*time.Second || !near(top.SQL.Quantile(0.99), ms) || math.Abs(top.OutsideSQL()-0.95) > 1e-9 {
			t.Errorf("%d leases held %v, %.2f of it outside SQL", top.Admitted, top.Hold.Sum, top.OutsideSQL())
		}
	})
}

func TestQuantilesAreWithinAnEighth(t *testing.T) {
	withGate(t, poolgate.Config{}, func(t *testing.T, r *rig) {
		for hold := 10 * time.Microsecond; hold < 5*time.Minute; hold += hold / 3 {
			before := r.Stats().Hold
			r.must(r.use(background, hold))
			d := r.Stats().Hold.Since(before)
			if !near(d.Quantile(0.5), hold) || d.Sum != hold || d.AtMost(hold/2) != 0 || d.AtMost(2*hold) != 1 {
				t.Fatalf("a hold of %v reads as %v", hold, d.Quantile(0.5))
			}
		}
	})
}

func TestStatsRecommendAPoolSize(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 100}, func(t *testing.T, r *rig) {
		for range 1600 { // 800 a second, at 50 ms each
			r.calls.Go(func() { _ = r.use(background, 50*ms) })
			time.Sleep(1250 * time.Microsecond)
		}
		if s := r.Stats(); math.Abs(s.Demand-40) > 2 || s.RecommendedConns < 50 || s.RecommendedConns > 55 {
			t.Errorf("demand is %.1f and the advice %d; want 40 and a margin", s.Demand, s.RecommendedConns)
		}
	})
}

func TestIdleOperationsMakeRoomAndKeepTheTotals(t *testing.T) {
	withGate(t, poolgate.Config{}, func(t *testing.T, r *rig) {
		for i := range 2500 {
			r.must(r.use(named(fmt.Sprint("order ", i)), 0))
		}
		time.Sleep(10 * time.Minute)
		r.must(r.use(named("checkout"), ms))
		if s := r.Stats(); s.Admitted != 2501 || len(s.Operations) != 2 || s.Operations[0].Name != "checkout" {
			t.Errorf("%d admitted in %d operations", s.Admitted, len(s.Operations))
		}
	})
}

type dialedPool uint64

func (dialedPool) Changed() {}

func (dialedPool) Cancel(map[*gate.Lease]bool, *gate.Cancellation) {}

func (p dialedPool) Status() gate.PoolStatus { return gate.PoolStatus{Open: 1, Dials: uint64(p)} }

func TestTotalsOutliveTheirPool(t *testing.T) {
	g := newGate(t, poolgate.Config{})
	detach := (*gate.Gate)(g).Attach(dialedPool(3))
	(*gate.Gate)(g).Attach(dialedPool(4))
	detach()
	detach()
	if c := g.Stats().Conns; c.Dials != 7 || c.Open != 1 {
		t.Errorf("%d dials and %d open; want 7 and 1", c.Dials, c.Open)
	}
}

func heapInUse() float64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // a sync.Pool keeps its gate through one
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc)
}

// stateAfter returns the bytes that a gate keeps after callers with distinct
// names, tenants and keys have queued in it.
func stateAfter(tb testing.TB, callers int) float64 {
	before := heapInUse()
	g := newGate(tb, poolgate.Config{MaxConns: 2})
	const goroutines = 8
	done := make(chan struct{})
	for first := range goroutines {
		go func() {
			defer func() { done <- struct{}{} }()
			for i := first; i < callers; i += goroutines {
				name := fmt.Sprint("name ", i)
				l, err := g.Acquire(poolgate.WithKey(poolgate.WithTenant(poolgate.WithRequest(named(name)), name), name, 1))
				if err != nil {
					tb.Error(err)
					return
				}
				runtime.Gosched()
				l.Release()
			}
		}()
	}
	for range goroutines {
		<-done
	}
	defer runtime.KeepAlive(g)
	return heapInUse() - before
}

func TestStateStaysBoundedUnderDistinctLabels(t *testing.T) {
	if few, many := stateAfter(t, 10_000), stateAfter(t, 40_000); many > 20<<20 || many > few+1<<20 {
		t.Errorf("the gate keeps %.1f MB after 10,000 names and %.1f MB after 40,000", few/1e6, many/1e6)
	}
}

func TestALongNameIsCutBetweenCharactersAndLimitedAsShown(t *testing.T) {
	withGate(t, poolgate.Config{}, func(t *testing.T, r *rig) {
		ctx := named("x" + strings.Repeat("é", 500))
		r.must(r.use(ctx, ms))
		shown := r.Stats().Operations[0].Name
		if want := "x" + strings.Repeat("é", 99); shown != want {
			t.Fatalf("got %q; want %q", shown, want)
		}
		r.must(r.Update(func(c *poolgate.Config) { c.Operations[shown] = poolgate.OperationConfig{Blocked: true} }))
		r.refused(r.start(ctx), poolgate.ReasonBlocked, 0)
	})
}

func TestAPrintedConfigHidesTheControlDSN(t *testing.T) {
	cfg := poolgate.Config{Conns: poolgate.ConnConfig{Min: 3, ControlDSN: "app:hunter2@/shop"}}
	if text := fmt.Sprintf("%v %+v", cfg, &cfg); strings.Contains(text, "hunter2") || !strings.Contains(text, "Min:3") {
		t.Errorf("got %s", text)
	}
}

func TestAskingAboutARequestListsNoOperation(t *testing.T) {
	withGate(t, poolgate.Config{RetriesFrozen: true}, func(t *testing.T, r *rig) {
		r.must((*gate.Gate)(r.Gate).Shedding(named("GET /")))
		if ops := r.Stats().Operations; len(ops) > 0 {
			t.Errorf("got %d operations; want none", len(ops))
		}
	})
}

func TestDemandIsNotInflatedByManyRareOperations(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 50}, func(t *testing.T, r *rig) {
		for i := range 3000 {
			r.calls.Go(func() { r.must(r.use(named(fmt.Sprint(i%1000)), 100*ms)) })
			time.Sleep(10 * ms)
		}
		if demand := r.Stats().Demand; demand < 8 || demand > 13 {
			t.Errorf("demand is %.1f; want about 10", demand)
		}
	})
}
