package httpgate_test

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/httpgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

const ms = time.Millisecond

// service passes no context to its database. Its routes are on a mux behind a
// login lookup, which hands on a copy of the request.
type service struct {
	http.Handler
	mux  http.Handler // with no middleware
	t    *testing.T
	gate *poolgate.Gate
	// frozen is held while the database does nothing.
	frozen atomic.Pointer[chan struct{}]
}

const serviceConns, loginHold = 10, ms

// several is a route of 81 ms, the login included: the pool serves 123 a second.
var several = []time.Duration{10 * ms, 40 * ms, 10 * ms, 20 * ms}

// newService serves /v1/entries/{id} with these holds, and /v1/me with a short one.
func newService(t *testing.T, cfg httpgate.Config, holds ...time.Duration) *service {
	s := &service{t: t, gate: Got(poolgate.New(poolgate.Config{MaxConns: serviceConns, Logger: slog.New(slog.DiscardHandler)}))}
	t.Cleanup(s.gate.Close)
	api := http.NewServeMux()
	api.HandleFunc("GET /v1/me", func(_ http.ResponseWriter, r *http.Request) { s.query(r, "user", 2*ms) })
	api.HandleFunc("GET /v1/entries/{id}", func(_ http.ResponseWriter, r *http.Request) {
		for i, hold := range holds {
			s.query(r, fmt.Sprint("entries ", i), hold)
		}
	})
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/", func(w http.ResponseWriter, r *http.Request) {
		s.query(r, "", loginHold)
		api.ServeHTTP(w, r.WithContext(r.Context()))
	})
	s.Handler, s.mux = Got(httpgate.New(s.gate, cfg)).Wrap(mux), mux
	return s
}

type randomKey struct{}

// query takes from a half to one and a half times the hold. It must never fail.
func (s *service) query(r *http.Request, name string, hold time.Duration) {
	lease, err := s.gate.Acquire(poolgate.WithOperation(context.Background(), name))
	if OK(s.t, err); err != nil {
		return
	}
	defer lease.Release()
	time.Sleep(hold/2 + time.Duration(r.Context().Value(randomKey{}).(*rand.Rand).Int64N(int64(hold))))
	if thaw := s.frozen.Load(); thaw != nil {
		<-*thaw
	}
}

// get returns the status, or zero if the client left first.
func (s *service) get(seed uint64, path string, patience time.Duration) int {
	ctx, leave := context.WithCancel(context.WithValue(context.Background(), randomKey{}, rand.New(rand.NewPCG(seed, 0))))
	defer leave()
	defer time.AfterFunc(patience, leave).Stop()
	w, r := httptest.NewRecorder(), http.Request{Method: http.MethodGet, URL: &url.URL{Path: path}}
	if s.ServeHTTP(w, r.WithContext(ctx)); ctx.Err() != nil {
		return 0
	}
	return w.Code
}

// clients leave once their patience is over, and count an answer that comes within onTime.
type clients struct {
	path             func(i int) string
	onTime, patience time.Duration
}

// tally counts requests. Those in meanwhile were on time, and done before the last was sent.
type tally struct{ sent, onTime, meanwhile, refused atomic.Int64 }

// offer sends requests at random, and returns once it has. The tally is whole when all is done.
func (s *service) offer(all *sync.WaitGroup, c clients, rate float64, lasts time.Duration) *tally {
	var count tally
	random := rand.New(rand.NewPCG(uint64(rate), uint64(lasts)))
	for end := time.Now().Add(lasts); time.Now().Before(end); {
		path, seed := c.path(int(count.sent.Add(1))), random.Uint64()
		all.Go(func() {
			began := time.Now()
			switch status := s.get(seed, path, c.patience); {
			case status == http.StatusServiceUnavailable:
				count.refused.Add(1)
			case status == http.StatusOK && time.Since(began) <= c.onTime:
				if count.onTime.Add(1); time.Now().Before(end) {
					count.meanwhile.Add(1)
				}
			}
		})
		time.Sleep(time.Duration(random.ExpFloat64() / rate * float64(time.Second)))
	}
	return &count
}

func (c *tally) allOnTime(t *testing.T, what string) {
	t.Helper()
	Equal(t, "on time, "+what, c.onTime.Load(), c.sent.Load())
}

func entries(i int) string { return fmt.Sprint("/v1/entries/", i) }
func me(int) string        { return "/v1/me" }

func TestSurgeOfHandlersThatPassNoContext(t *testing.T) {
	const second = time.Second
	words := func(n int) func(int) string {
		return func(i int) string { return fmt.Sprintf("/v1/entries/%c%c", 'a'+i%n%26, 'a'+i%n/26) }
	}
	for name, tc := range map[string]struct {
		timeout time.Duration
		clients
		holds []time.Duration
		least float64
	}{
		"one statement":            {0, clients{entries, second, second}, []time.Duration{80 * ms}, 0.9},
		"several statements":       {0, clients{entries, second, second}, several, 0.88},
		"slow statements":          {0, clients{entries, 2 * second, 2 * second}, []time.Duration{300 * ms}, 0.85},
		"hasty clients":            {0, clients{entries, 300 * ms, 300 * ms}, several, 0.85},
		"clients that never leave": {0, clients{entries, second, time.Hour}, several, 0.85},
		"a timeout":                {second, clients{entries, second, time.Hour}, several, 0.9},
		"too long a timeout":       {5 * second, clients{entries, second, second}, several, 0.85},
		"twenty routes":            {0, clients{words(20), second, second}, several, 0.8},
		"ids that are words":       {0, clients{words(600), second, second}, several, 0.75},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const surgeLasts, healthyRate = 6 * second, 50
				s := newService(t, httpgate.Config{Timeout: tc.timeout}, tc.holds...)
				cost := loginHold
				for _, hold := range tc.holds {
					cost += hold
				}
				capacity := (serviceConns - healthyRate*(3*ms).Seconds()) / cost.Seconds()

				var all sync.WaitGroup
				var healthy *tally
				all.Go(func() { healthy = s.offer(&all, clients{me, tc.onTime, tc.patience}, healthyRate, surgeLasts+4*second) })
				offer := func(load float64, lasts time.Duration) *tally { return s.offer(&all, tc.clients, load*capacity, lasts) }
				before, surge, _, after := offer(0.5, second), offer(2.5, surgeLasts), offer(0.5, second), offer(0.5, 2*second)
				all.Wait()

				share := float64(surge.meanwhile.Load()) / surgeLasts.Seconds() / capacity
				if t.Logf("%.2f of capacity on time", share); share < tc.least {
					t.Errorf("want %v of capacity on time", tc.least)
				}
				known, refused := tc.timeout > 0 || tc.patience < surgeLasts, surge.refused.Load()
				if known && refused < surge.sent.Load()/8 || !known && refused > 0 {
					t.Errorf("%d were refused; want refusals if and only if the clients' patience can be known", refused)
				}
				before.allOnTime(t, "before")
				after.allOnTime(t, "after")
				healthy.allOnTime(t, "on the other route")
			})
		})
	}
}

func TestDoorRefusesNothingThatAPlainPoolFinishes(t *testing.T) {
	usual := clients{entries, 2 * time.Second, 2 * time.Second}
	for name, disturb := range map[string]func(*testing.T, *service, *sync.WaitGroup){
		"a burst": func(t *testing.T, s *service, all *sync.WaitGroup) {
			burst := s.offer(all, usual, 1000, 100*ms)
			t.Cleanup(func() { burst.allOnTime(t, "in the burst") })
		},
		"a burst in which some clients leave at once": func(_ *testing.T, s *service, all *sync.WaitGroup) {
			all.Go(func() { s.offer(all, clients{entries, 0, 100 * ms}, 100, 100*ms) })
			s.offer(all, usual, 900, 100*ms)
		},
		"workers": func(t *testing.T, s *service, all *sync.WaitGroup) {
			for worker := range 80 {
				all.Go(func() {
					for range 8 {
						Equal(t, "a worker's answer", s.get(uint64(worker), entries(worker), usual.patience), http.StatusOK)
					}
				})
			}
		},
		"a stall": func(_ *testing.T, s *service, _ *sync.WaitGroup) {
			thaw := make(chan struct{})
			s.frozen.Store(&thaw)
			time.Sleep(time.Second)
			close(thaw)
		},
	} {
		for _, timeout := range []time.Duration{0, usual.patience} {
			t.Run(fmt.Sprint(name, ", timeout ", timeout), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					s := newService(t, httpgate.Config{Timeout: timeout}, several...)
					var all sync.WaitGroup
					all.Go(func() {
						time.Sleep(time.Second)
						disturb(t, s, &all)
					})
					steady := s.offer(&all, usual, 40, 4*time.Second)
					all.Wait()
					steady.allOnTime(t, "of the steady load")
				})
			})
		}
	}
}

func TestSurgeOfOneTenantClosesTheDoorOnNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newService(t, httpgate.Config{Timeout: time.Second, Classify: func(r *http.Request) httpgate.Work {
			return httpgate.Work{Tenant: fmt.Sprint(r.URL.Path == entries(0))}
		}}, 80*ms)
		var all sync.WaitGroup
		var small *tally
		all.Go(func() {
			small = s.offer(&all, clients{func(int) string { return entries(0) }, time.Second, time.Second}, 20, 3*time.Second)
		})
		large := s.offer(&all, clients{entries, time.Second, time.Second}, 300, 3*time.Second)
		all.Wait()
		if small.allOnTime(t, "of the small tenant"); large.refused.Load() == 0 {
			t.Error("the large tenant was never refused")
		}
	})
}

func TestEachOfTwoPoolsHasItsDoor(t *testing.T) {
	for outer := range 2 {
		synctest.Test(t, func(t *testing.T) {
			cfg := httpgate.Config{Timeout: time.Second}
			s := newService(t, cfg, 80*ms)
			guards := [2]*httpgate.Middleware{Got(httpgate.New(s.gate, cfg)), newRig(t, cfg).Middleware}
			s.Handler = guards[outer].Wrap(guards[1-outer].Wrap(s.mux))
			var all sync.WaitGroup
			surge := s.offer(&all, clients{entries, time.Second, time.Second}, 300, 2*time.Second)
			if all.Wait(); surge.refused.Load() < 100 {
				t.Errorf("%d were refused, with guard %d outermost", surge.refused.Load(), outer)
			}
		})
	}
}

func TestLateRequestsFinishWhileTheOverloadLasts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newService(t, httpgate.Config{}, 400*ms)
		var all, first sync.WaitGroup
		defer all.Wait()
		usual := clients{entries, time.Second, time.Second}
		s.offer(&first, usual, 60, time.Second)
		all.Go(func() { s.offer(&all, usual, 60, 80*time.Second) })
		began := time.Now()
		if first.Wait(); time.Since(began) > 70*time.Second {
			t.Errorf("the requests of the first second took until the overload was over, %v", time.Since(began))
		}
	})
}

func TestObservingRefusesNothingAtTheDoor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newService(t, httpgate.Config{Timeout: time.Second}, 80*ms)
		Must(t, s.gate.SetMode(poolgate.Observe))
		var all sync.WaitGroup
		surge := s.offer(&all, clients{entries, time.Hour, time.Hour}, 300, 2*time.Second)
		all.Wait()
		if surge.allOnTime(t, "in the surge"); s.gate.Stats().WouldRefuse[poolgate.ReasonDeadline] == 0 {
			t.Error("no request was counted as one to refuse")
		}
	})
}
