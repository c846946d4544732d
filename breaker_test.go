package poolgate_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
)

// breakerRig keeps 40 workers on a gate of four. Each waits nine holds for its turn.
type breakerRig struct {
	*poolgate.Gate
	hold, served, broken atomic.Int64
}

func newBreakerRig(t *testing.T, cfg poolgate.Config, class poolgate.Class) *breakerRig {
	cfg.MaxConns, cfg.Logger = 4, slog.New(slog.DiscardHandler)
	g, err := poolgate.New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	r := &breakerRig{Gate: g}
	r.hold.Store(int64(200 * time.Millisecond))
	var wg sync.WaitGroup
	t.Cleanup(func() { g.Close(); wg.Wait() })
	for range 40 {
		wg.Go(func() {
			for t.Context().Err() == nil {
				lease, err := g.Acquire(poolgate.WithClass(context.Background(), class))
				if err != nil {
					if breakerRefused(err) {
						r.broken.Add(1)
					}
					time.Sleep(50 * time.Millisecond)
					continue
				}
				time.Sleep(time.Duration(r.hold.Load()))
				lease.Release()
				r.served.Add(1)
			}
		})
	}
	return r
}

func breakerRefused(err error) bool {
	r, ok := errors.AsType[*poolgate.Refusal](err)
	return ok && r.Reason == poolgate.ReasonUnavailable && strings.Contains(err.Error(), "circuit breaker")
}

func (r *breakerRig) until(t *testing.T, want poolgate.BreakerState, within time.Duration) {
	t.Helper()
	for start := time.Now(); r.Stats().Conns.Breaker != want; time.Sleep(20 * time.Millisecond) {
		if time.Since(start) > within {
			t.Fatalf("the breaker is %s after %v, want %s", r.Stats().Conns.Breaker, within, want)
		}
	}
}

func (r *breakerRig) try(ctx context.Context, class poolgate.Class) error {
	lease, err := r.Acquire(poolgate.WithClass(ctx, class))
	if err == nil {
		lease.Release()
	}
	return err
}

var breakerOnWaits = poolgate.BreakerConfig{Wait: 800 * time.Millisecond}

func TestBreakerOpensOnLastingWaitsAndLetsWorkBackGradually(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newBreakerRig(t, poolgate.Config{Breaker: breakerOnWaits}, poolgate.Default)
		time.Sleep(29 * time.Second)
		if n := r.broken.Load(); n > 0 {
			t.Fatalf("%d calls were refused before the waits had lasted", n)
		}
		r.until(t, poolgate.BreakerOpen, 5*time.Second)
		if n := r.Stats().Waiting; n != 0 {
			t.Errorf("%d callers still wait behind an open breaker", n)
		}
		if err := r.try(t.Context(), poolgate.Default); !breakerRefused(err) {
			t.Errorf("a default call: got %v, want the breaker's refusal", err)
		}
		if err := r.try(t.Context(), poolgate.Critical); err != nil {
			t.Errorf("a critical call: %v", err)
		}

		r.until(t, poolgate.BreakerHalfOpen, 3*time.Second)
		if s := r.Stats(); s.Running+s.Waiting > 2 {
			t.Errorf("%d calls are in just after the first success, want at most 2", s.Running+s.Waiting)
		}
		r.until(t, poolgate.BreakerOpen, 9*time.Second) // the database is still slow

		r.hold.Store(int64(40 * time.Millisecond))
		r.until(t, poolgate.BreakerClosed, 15*time.Second)
		before := r.broken.Load()
		time.Sleep(40 * time.Second)
		if n := r.broken.Load() - before; n > 0 {
			t.Errorf("%d calls were refused after the recovery", n)
		}
	})
}

func TestBreakerOpensOnAQueueThatStandsStillAndProbesOneAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newBreakerRig(t, poolgate.Config{Breaker: poolgate.BreakerConfig{Wait: 800 * time.Millisecond, For: 5 * time.Second}}, poolgate.Default)
		r.hold.Store(int64(25 * time.Second))
		r.until(t, poolgate.BreakerOpen, 8*time.Second)
		probes := 0
		for range 150 {
			time.Sleep(100 * time.Millisecond)
			s := r.Stats()
			if probes += s.Waiting; s.Waiting > 1 || s.Conns.Breaker != poolgate.BreakerOpen {
				t.Fatalf("%d wait and the breaker is %s; want at most one, and open", s.Waiting, s.Conns.Breaker)
			}
		}
		if probes == 0 {
			t.Error("no probe was let through")
		}
	})
}

func TestBreakerStaysClosed(t *testing.T) {
	for name, tc := range map[string]struct {
		cfg   poolgate.Config
		class poolgate.Class
	}{
		"by default":           {},
		"for batch work":       {poolgate.Config{Breaker: breakerOnWaits}, poolgate.Batch},
		"on the gate's own no": {cfg: poolgate.Config{Breaker: breakerOnWaits, MaxQueue: 4}},
		"when forced":          {cfg: poolgate.Config{Breaker: poolgate.BreakerConfig{Wait: time.Millisecond, Force: poolgate.BreakerClosed}}},
		"in observe mode":      {cfg: poolgate.Config{Breaker: breakerOnWaits, Mode: poolgate.Observe}},
		"for a paused class": {cfg: poolgate.Config{
			Breaker: poolgate.BreakerConfig{Wait: time.Second, For: time.Second},
			Classes: map[poolgate.Class]poolgate.ClassConfig{poolgate.Default: {Paused: true}},
		}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := newBreakerRig(t, tc.cfg, tc.class)
				time.Sleep(40 * time.Second)
				if n := r.broken.Load(); n > 0 {
					t.Errorf("the breaker refused %d calls", n)
				}
				if would := r.Stats().WouldRefuse[poolgate.ReasonUnavailable]; (would > 0) != (tc.cfg.Mode == poolgate.Observe) {
					t.Errorf("%d calls are counted as ones that it would refuse", would)
				}
			})
		})
	}
}

func TestBreakerIgnoresCallersWhoCancel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, err := poolgate.New(poolgate.Config{MaxConns: 1, Breaker: poolgate.BreakerConfig{Wait: 800 * time.Millisecond, For: time.Second}})
		if err != nil {
			t.Fatal(err)
		}
		defer g.Close()
		held, err := g.Acquire(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		defer held.Release()
		var wg sync.WaitGroup
		for range 20 {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(400*time.Millisecond, cancel)
			wg.Go(func() {
				if _, err := g.Acquire(ctx); err == nil || breakerRefused(err) {
					t.Errorf("got %v, want a wait that ends without the breaker", err)
				}
			})
			wg.Wait()
		}
	})
}

func TestForcedBreakerPassesOnlyAdminsAndStartedRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newBreakerRig(t, poolgate.Config{}, poolgate.Default)
		force := func(state poolgate.BreakerState) {
			if err := r.Update(func(c *poolgate.Config) { c.Breaker.Force = state }); err != nil {
				t.Fatal(err)
			}
		}
		started := poolgate.WithRequest(t.Context())
		if err := r.try(started, poolgate.Default); err != nil {
			t.Fatal(err)
		}
		force(poolgate.BreakerOpen)
		time.Sleep(time.Second)
		if s := r.Stats(); s.Running+s.Waiting != 0 || s.Conns.Breaker != poolgate.BreakerOpen {
			t.Errorf("%d run, %d wait, and the breaker is %s", s.Running, s.Waiting, s.Conns.Breaker)
		}
		if err := r.try(context.Background(), poolgate.Critical); !breakerRefused(err) {
			t.Errorf("a critical call: got %v, want the breaker's refusal", err)
		}
		if err := errors.Join(r.try(context.Background(), poolgate.Admin), r.try(started, poolgate.Default)); err != nil {
			t.Error(err)
		}
		force("")
		if err := r.try(context.Background(), poolgate.Default); err != nil {
			t.Errorf("after the release: %v", err)
		}
	})
}

func TestBadBreakerConfigNamesTheField(t *testing.T) {
	for field, cfg := range map[string]poolgate.BreakerConfig{
		"Breaker.Wait": {Wait: -1}, "Breaker.For": {For: time.Second}, "Breaker.Force": {Force: poolgate.BreakerHalfOpen},
	} {
		if _, err := poolgate.New(poolgate.Config{Breaker: cfg}); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%+v: got %v, want an error that names %s", cfg, err, field)
		}
	}
}
