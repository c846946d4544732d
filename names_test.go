package poolgate_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func touch(ctx context.Context, g *poolgate.Gate) error {
	poolgate.Helper()
	return func() error {
		lease, err := g.Acquire(ctx)
		if err == nil {
			lease.Release()
		}
		return err
	}()
}

func listOrders(ctx context.Context, g *poolgate.Gate) error { return touch(ctx, g) }

func shipOrder(t *testing.T, g *poolgate.Gate) {
	OK(t, touch(background, g))
	OK(t, touch(background, g))
	func() { OK(t, touch(background, g)) }()
	for range slices.Values([]int{1}) {
		OK(t, touch(background, g))
	}
}

func admittedByName(g *poolgate.Gate) string {
	admitted := map[string]uint64{}
	for _, op := range g.Stats().Operations {
		admitted[op.Name] = op.Admitted
	}
	return fmt.Sprint(admitted)
}

func TestAnOperationIsNamedForTheFunctionAboveItsHelpersWithNoLineOrNumber(t *testing.T) {
	withGate(t, poolgate.Config{}, func(t *testing.T, r *rig) {
		shipOrder(t, r.Gate)
		OK(t, listOrders(background, r.Gate))
		Equal(t, "the operations", admittedByName(r.Gate), "map[poolgate_test.listOrders:1 poolgate_test.shipOrder:4]")
	})
}

func TestARuleMatchesByEachSpellingOfItsCaller(t *testing.T) {
	withGate(t, poolgate.Config{}, func(t *testing.T, r *rig) {
		OK(t, listOrders(background, r.Gate))
		function, file, _ := strings.Cut(r.Stats().Operations[0].Site, "(")
		withLine := function + "(" + file[strings.LastIndex(file, "/")+1:]
		for _, name := range []string{"poolgate_test.listOrders", "github.com/poolgate/poolgate_test.listOrders", withLine} {
			r.must(r.Update(func(c *poolgate.Config) { c.Operations = map[string]poolgate.OperationConfig{name: {Blocked: true}} }))
			Is(t, listOrders(background, r.Gate), poolgate.ErrOverloaded)
			shipOrder(t, r.Gate)
		}
	})
}

func TestALimitUnderOneNameLeavesABlockUnderAnother(t *testing.T) {
	cfg := poolgate.Config{Operations: map[string]poolgate.OperationConfig{"list": {MaxWait: time.Second}, "poolgate_test.listOrders": {Blocked: true}}}
	withGate(t, cfg, func(t *testing.T, r *rig) { Is(t, listOrders(named("list"), r.Gate), poolgate.ErrOverloaded) })
}

func TestTheTightestSpellingOfAFunctionHoldsUnlessTheWorkHasARuleOfItsOwn(t *testing.T) {
	const short, full = "poolgate_test.takeLease", "github.com/poolgate/poolgate_test.takeLease"
	tight, loose := poolgate.OperationConfig{MaxConns: 1, MaxWait: time.Second}, poolgate.OperationConfig{MaxConns: 3, MaxWait: 2 * time.Second}
	withGate(t, poolgate.Config{MaxConns: 10}, func(t *testing.T, r *rig) {
		want := func(ctx context.Context, rules map[string]poolgate.OperationConfig, limits poolgate.OperationConfig) {
			r.must(r.Update(func(c *poolgate.Config) { c.Operations = rules }))
			began, held := time.Now(), 0
			for lease := takeLease(ctx, r.Gate); lease != nil; lease = takeLease(ctx, r.Gate) {
				defer lease.Release()
				held++
			}
			Equal(t, fmt.Sprint(rules), poolgate.OperationConfig{MaxConns: held, MaxWait: time.Since(began)}, limits)
		}
		takeLease(background, r.Gate).Release()
		site := r.Stats().Operations[0].Site
		for _, other := range []string{full, short + " (" + site[strings.LastIndex(site, "/")+1:]} {
			want(background, map[string]poolgate.OperationConfig{short: loose, other: tight}, tight)
			want(background, map[string]poolgate.OperationConfig{short: tight, other: loose}, tight)
			want(named("list"), map[string]poolgate.OperationConfig{"list": loose, other: tight}, loose)
		}
	})
}

func takeLease(ctx context.Context, g *poolgate.Gate) *poolgate.Lease {
	lease, _ := g.Acquire(ctx)
	return lease
}

func TestAnOperationsTimeLimitsReplaceThoseOfItsClass(t *testing.T) {
	cfg := poolgate.Config{
		MaxConns: 1,
		Classes:  map[poolgate.Class]poolgate.ClassConfig{poolgate.Default: {MaxWait: time.Second, MaxStatement: 2 * time.Second}},
		Operations: map[string]poolgate.OperationConfig{
			"search": {MaxWait: 50 * ms, MaxStatement: 300 * ms}, "report": {MaxWait: 5 * time.Second}, "export": {MaxStatement: time.Minute},
		},
	}
	withGate(t, cfg, func(t *testing.T, r *rig) {
		for name, want := range map[string]struct{ wait, statement time.Duration }{
			"search": {50 * ms, 300 * ms}, "report": {5 * time.Second, 2 * time.Second}, "export": {time.Second, time.Minute}, "list": {time.Second, 2 * time.Second},
		} {
			lease := r.hold(named(name), 1)[0]
			Equal(t, name+": a statement's time", time.Until(lease.StatementBy(background, false)), want.statement)
			r.refused(r.start(named(name)), poolgate.ReasonMaxWait, want.wait)
			lease.Release()
		}
		r.must(r.SetMode(poolgate.Observe))
		lease := r.hold(named("search"), 1)[0]
		defer lease.Release()
		Equal(t, "no limit in observe mode", lease.StatementBy(background, false).IsZero(), true)
	})
}

func TestARuleThatMatchesNothingIsListedAndLoggedOnce(t *testing.T) {
	var log strings.Builder
	cfg := poolgate.Config{
		Logger:     slog.New(slog.NewTextHandler(&log, nil)),
		Operations: map[string]poolgate.OperationConfig{"search": {MaxConns: 2}, "serach": {MaxConns: 2}},
		Callers:    map[string]poolgate.Class{"github.com/poolgate/poolgate_test": poolgate.Batch, "example.com/jobs": poolgate.Batch},
	}
	withGate(t, cfg, func(t *testing.T, r *rig) {
		work := func(d time.Duration) {
			for range d / time.Second {
				r.must(r.use(named("search"), time.Second))
			}
			synctest.Wait()
		}
		work(4 * time.Minute)
		r.must(r.Resize(5))
		Equal(t, "unmatched", fmt.Sprint(r.Stats().Unmatched), "[{callers example.com/jobs} {operations serach}]")
		Equal(t, "the log so far", log.String(), "")
		work(8 * time.Minute)
		Has(t, log.String(), "section=operations name=serach", "section=callers name=example.com/jobs")
		Equal(t, "lines", strings.Count(log.String(), "\n"), 2)
		r.must(r.use(named("serach"), ms))
		Equal(t, "unmatched", fmt.Sprint(r.Stats().Unmatched), "[{callers example.com/jobs}]")
	})
}

func BenchmarkHelper(b *testing.B) {
	for b.Loop() {
		poolgate.Helper()
	}
}
