package health_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/health"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// rig is a bare gate whose probe takes 10 ms and fails on demand.
type rig struct {
	*health.Checker
	gate    *poolgate.Gate
	probes  atomic.Int32
	failing atomic.Bool
}

func newRig(t *testing.T, cfg health.Config) *rig {
	r := &rig{gate: Got(poolgate.New(poolgate.Config{MaxConns: 2}))}
	t.Cleanup(func() { r.gate.Close(); time.Sleep(time.Second) })
	cfg.Probe = func(ctx context.Context) error {
		r.probes.Add(1)
		if err := r.query(ctx); err != nil || !r.failing.Load() {
			return err
		}
		return errors.New("db.internal is on fire")
	}
	r.Checker = Got(health.New(r.gate, cfg))
	return r
}

func (r *rig) query(ctx context.Context) error {
	lease, err := r.gate.Acquire(ctx)
	if err == nil {
		time.Sleep(10 * time.Millisecond)
		lease.Release()
	}
	return err
}

func get(h http.Handler) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	return w
}

func TestAllAskersShareOneCachedProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, health.Config{})
		r.failing.Store(true)
		gone, cancel := context.WithCancel(t.Context())
		cancel()
		r.Check(gone) // the asker who starts the probe does not own it
		var wg sync.WaitGroup
		for range 20 {
			wg.Go(func() {
				for range 120 {
					if got := r.Check(t.Context()); got.Status != health.Down || !strings.Contains(got.Detail, "on fire") {
						t.Errorf("got %+v, want the probe's failure", got)
						return
					}
					time.Sleep(100 * time.Millisecond)
				}
			})
		}
		wg.Wait()
		Equal(t, "probes in 12 s", r.probes.Load(), 3)
		Equal(t, "probes in the Monitor class", r.gate.Stats().Classes[poolgate.Monitor].Admitted, 3)
	})
}

func TestRealTrafficMakesProbesNeedless(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, health.Config{})
		for range 10 {
			_ = r.query(t.Context())
			time.Sleep(10 * time.Second)
			if got := r.Check(t.Context()); got.Status != health.Up || r.probes.Load() > 0 {
				t.Fatalf("got %+v after %d probes, want up and none", got, r.probes.Load())
			}
		}
		_ = r.query(t.Context())
		r.failing.Store(true)
		time.Sleep(time.Hour)
		if got := r.Check(t.Context()); got.Status != health.Down {
			t.Errorf("got %+v from traffic an hour old", got)
		}
	})
}

func TestTheGatesOwnRefusalIsNotAnOutage(t *testing.T) {
	for name, change := range map[string]func(*poolgate.Config){
		"paused":      func(c *poolgate.Config) { c.Classes[poolgate.Monitor] = poolgate.ClassConfig{Paused: true} },
		"forced open": func(c *poolgate.Config) { c.Breaker.Force = poolgate.BreakerOpen },
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, health.Config{})
			Must(t, r.gate.Update(change))
			if got := r.Check(t.Context()); got.Status == health.Down || r.probes.Load() != 1 {
				t.Errorf("%s: got %+v after %d probes", name, got, r.probes.Load())
			}
		})
	}
}

func TestByDefaultAnOutageLeavesTheInstanceLiveAndReady(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, health.Config{})
		r.failing.Store(true)
		for range 60 {
			w := get(r.Dependency())
			if w.Code != 503 || !strings.Contains(w.Body.String(), `"down"`) || strings.Contains(w.Body.String(), "db.internal") {
				t.Fatalf("dependency: %d %s; want down, without the error's text", w.Code, w.Body)
			}
			if live, ready := get(r.Liveness()).Code, get(r.Readiness()).Code; live != 200 || ready != 200 {
				t.Fatalf("liveness %d, readiness %d", live, ready)
			}
			time.Sleep(10 * time.Second)
		}
	})
}

func TestReadinessFollowsALastingFailureWithHysteresis(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, health.Config{ProbeEvery: time.Second, UnreadyAfter: 20 * time.Second, ReadyAfter: 10 * time.Second})
		for i, step := range []struct {
			failing bool
			seconds int
			ready   bool
		}{
			{true, 15, true}, {false, 4, true}, {true, 15, true}, {true, 10, false},
			{false, 7, false}, {true, 4, false}, {false, 7, false}, {false, 7, true},
		} {
			r.failing.Store(step.failing)
			var err error
			for range step.seconds {
				time.Sleep(time.Second)
				err = r.Ready()
			}
			if (err == nil) != step.ready {
				t.Fatalf("step %d: got %v, want ready to be %v", i, err, step.ready)
			}
		}
	})
}

func TestReadinessFollowsDraining(t *testing.T) {
	for name, drain := range map[string]func(*rig) error{
		"Drain":    func(r *rig) error { r.Drain(); return r.query(context.Background()) },
		"config":   func(r *rig) error { return r.gate.Update(func(c *poolgate.Config) { c.Draining = true }) },
		"Shutdown": func(r *rig) error { return r.gate.Shutdown(context.Background()) },
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, health.Config{})
			Must(t, errors.Join(r.Ready(), drain(r)))
			if live, ready := get(r.Liveness()).Code, get(r.Readiness()).Code; live != 200 || ready != 503 {
				t.Errorf("%s: liveness %d, readiness %d", name, live, ready)
			}
		})
	}
}

func TestAProbeThatHangsHoldsUpNobodyAndIsNotRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var probes atomic.Int32
		c := Got(health.New(Got(poolgate.New(poolgate.Config{})), health.Config{Probe: func(context.Context) error {
			probes.Add(1)
			<-t.Context().Done()
			return nil
		}}))
		for range 10 {
			start := time.Now()
			if got := c.Check(t.Context()); got.Status != health.Down || time.Since(start) > 3*time.Second {
				t.Fatalf("got %+v after %v", got, time.Since(start))
			}
			time.Sleep(time.Minute)
		}
		Equal(t, "probes", probes.Load(), 1)
	})
}

func TestBadConfigNamesTheField(t *testing.T) {
	gate := Got(poolgate.New(poolgate.Config{}))
	for want, cfg := range map[string]health.Config{
		"ProbeEvery is -1s":    {ProbeEvery: -time.Second},
		"without Config.Probe": {UnreadyAfter: time.Minute},
	} {
		_, err := health.New(gate, cfg)
		Says(t, err, want)
	}
}

func TestProbeThatPanicsHasFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := Got(health.New(newRig(t, health.Config{}).gate, health.Config{Probe: func(context.Context) error { panic("boom") }}))
		if got := c.Check(t.Context()); got.Status != health.Down || got.Detail != "panic: boom" {
			t.Errorf("got %+v", got)
		}
	})
}
