package poolgate_test

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
)

func TestQueueIsBoundedInLengthAndWait(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 2, MaxQueue: 1, MaxWait: 100 * ms}, func(t *testing.T, r *rig) {
		r.hold(background, 2)
		waiter := r.start(background)
		full := r.refused(r.start(named("reports")), poolgate.ReasonQueueFull, 0)
		if full.Running != 2 || full.Limit != 2 || full.Waiting != 1 || full.RetryAfter <= 0 || len(full.Holders) != 2 {
			t.Errorf("refusal lacks the pool's counts: %+v", full)
		}
		if want := `"reports" refused after 0s: queue_full (2/2 in use, 1 waiting)`; !strings.Contains(full.Error(), want) {
			t.Errorf("got %q; want it to say %q", &full, want)
		}
		err := r.refused(waiter, poolgate.ReasonMaxWait, 100*ms)
		if !errors.Is(&err, poolgate.ErrOverloaded) || errors.Is(&err, driver.ErrBadConn) || errors.Is(&err, context.DeadlineExceeded) {
			t.Errorf("%v matches the wrong errors", err)
		}
	})
}

func TestDefaultQueueHoldsTenThousandForThirtySeconds(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		r.hold(background, 1)
		first := r.start(background)
		for range 10_000 {
			r.calls.Go(func() { _ = r.use(background, 0) })
		}
		time.Sleep(ms)
		if s := r.Stats(); s.Waiting != 10_000 || s.Refused[poolgate.ReasonQueueFull] != 1 {
			t.Errorf("%d wait, and %v were refused; want 10,000 and one", s.Waiting, s.Refused)
		}
		r.refused(first, poolgate.ReasonStalled, 30*time.Second)
	})
}

func TestAnOperationsMaxWaitOutlastsAStall(t *testing.T) {
	rules := map[string]poolgate.OperationConfig{"export": {MaxWait: time.Minute}}
	withGate(t, poolgate.Config{MaxConns: 1, Operations: rules}, func(_ *testing.T, r *rig) {
		r.hold(background, 1)
		r.refused(r.start(poolgate.WithOperation(background, "export")), poolgate.ReasonMaxWait, time.Minute)
	})
}

// The quick calls come from the workers that wait for the slow ones, so room kept for them would stand empty.
func TestWorkersThatMixQuickAndSlowCallsKeepThePoolBusy(t *testing.T) {
	const conns, rounds = 10, 50
	holds := []time.Duration{20 * ms, 20 * ms, 200 * ms}
	for _, workers := range []int{conns, 2 * conns} {
		withGate(t, poolgate.Config{MaxConns: conns}, func(t *testing.T, r *rig) {
			var all sync.WaitGroup
			began := time.Now()
			for w := range workers {
				all.Go(func() {
					time.Sleep(time.Duration(w) * 7 * ms)
					for i := range rounds * len(holds) {
						if err := r.use(poolgate.WithOperation(background, fmt.Sprint(i%len(holds))), holds[i%len(holds)]); err != nil {
							t.Error(err)
						}
					}
				})
			}
			all.Wait()
			if took, least := time.Since(began), time.Duration(workers)*rounds*240*ms/conns; took > least+least/20 {
				t.Errorf("%d workers took %v; a plain pool takes about %v", workers, took, least)
			}
		})
	}
}

func TestAQueueThatMovesRefusesNobody(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		var jobs sync.WaitGroup
		for range 6 {
			jobs.Go(func() {
				if err := r.use(background, 20*time.Second); err != nil {
					t.Error(err)
				}
			})
		}
		jobs.Wait()
	})
}

func TestAWaitEndedByItsContextMatchesBothErrors(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		held := r.hold(background, 1)
		ctx, cancel := context.WithCancel(background)
		time.AfterFunc(10*ms, cancel)
		if err := r.refused(r.start(ctx), poolgate.ReasonExpired, 10*ms); !errors.Is(&err, context.Canceled) {
			t.Errorf("%v does not match context.Canceled", err)
		}
		late := r.start(r.within(background, 50*ms))
		if <-late.done; !errors.Is(late.err, context.DeadlineExceeded) || !errors.Is(late.err, poolgate.ErrOverloaded) {
			t.Errorf("%v does not match both errors", late.err)
		}
		held[0].Release()
		if s := r.Stats(); s.Running != 0 || s.Admitted != 1 {
			t.Errorf("a caller that left was run: %d running, %d admitted", s.Running, s.Admitted)
		}
	})
}

func TestWorkThatCannotFinishIsRefused(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		report := named("report")
		for range 5 {
			l := r.hold(r.within(report, time.Second), 1)[0]
			time.Sleep(400 * ms)
			l.Release()
		}
		held := r.hold(background, 1)
		if err := r.refused(r.start(r.within(report, 350*ms)), poolgate.ReasonDeadline, 0); !errors.Is(&err, context.DeadlineExceeded) {
			t.Errorf("%v does not match context.DeadlineExceeded", err)
		}
		// This one could finish when it arrives, but not once its turn comes.
		waiter := r.start(r.within(report, time.Second))
		time.AfterFunc(700*ms, held[0].Release)
		r.refused(waiter, poolgate.ReasonDeadline, 600*ms)
	})
}

func TestADeadlineOnTheWaitAloneDoomsNobody(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		for range 10 {
			l := r.hold(r.within(background, 100*ms), 1)[0]
			l.StatementBy(background, false)
			time.Sleep(time.Second)
			l.Release()
		}
	})
}

func TestAStartedRequestGoesFirst(t *testing.T) {
	for name, mark := range map[string]func(*rig) context.Context{
		"marked":     func(*rig) context.Context { return poolgate.WithRequest(background) },
		"recognised": func(r *rig) context.Context { return r.within(background, time.Second) },
	} {
		t.Run(name, func(t *testing.T) {
			withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
				request := mark(r)
				r.must(r.use(request, ms))
				held := r.hold(background, 1)
				fresh := r.start(mark(r))
				time.Sleep(ms)
				started := r.start(request)
				if held[0].Release(); !started.granted() || !fresh.waiting() {
					t.Error("a new request went ahead of one that had started")
				}
			})
		})
	}
}

func TestWorkersOnOneContextDoNotStarveRequests(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 2}, func(t *testing.T, r *rig) {
		r.workers(t.Context(), 10, 10*ms)
		time.Sleep(time.Second)
		r.must(r.use(r.within(background, 200*ms), 10*ms))
	})
}

func TestAKeyLimitsItsHoldersAndNobodyElse(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 4}, func(t *testing.T, r *rig) {
		jackpot := poolgate.WithKey(background, "jackpot", 2)
		held := r.hold(jackpot, 2)
		third := r.start(jackpot)
		r.hold(poolgate.WithKey(background, "other", 2), 1)
		if !third.waiting() {
			t.Fatal("a third lease was granted on a key limited to two")
		}
		if held[0].Release(); !third.granted() {
			t.Error("the key was not handed on")
		}
	})
}

func TestTenantsGetEqualConnectionTime(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 12}, func(t *testing.T, r *rig) {
		for tenant, w := range map[string]struct {
			workers int
			hold    time.Duration
		}{"many": {100, 10 * ms}, "few": {8, 10 * ms}, "slow": {20, 80 * ms}} {
			r.workers(poolgate.WithTenant(named(tenant), tenant), w.workers, w.hold)
		}
		time.Sleep(5 * time.Second)
		for _, op := range r.Stats().Operations {
			if share := op.Hold.Sum.Seconds() / 60; share < 0.28 || share > 0.39 {
				t.Errorf("tenant %s held %.0f%% of the pool; want a third", op.Name, 100*share)
			}
		}
	})
}

func TestAFullQueueMakesRoomForAHigherClassOrAnotherTenant(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1, MaxQueue: 4}, func(t *testing.T, r *rig) {
		r.hold(background, 1)
		var flood []*call
		for range 4 {
			flood = append(flood, r.start(poolgate.WithTenant(background, "noisy")))
		}
		for i, ctx := range []context.Context{as(poolgate.Critical), poolgate.WithTenant(background, "quiet")} {
			if !r.start(ctx).waiting() {
				t.Fatalf("caller %d found no place", i)
			}
			r.refused(flood[3-i], poolgate.ReasonQueueFull, 0)
		}
	})
}

// Real goroutines race here, which the scheduler's own tests cannot show.
func TestCountsAddUpUnderRacingCallers(t *testing.T) {
	const limit, callers, each = 5, 40, 300
	g, err := poolgate.New(poolgate.Config{MaxConns: limit, MaxQueue: 20})
	if err != nil {
		t.Fatal(err)
	}
	defer g.Close()
	group := (*gate.Gate)(g).NewGroup(nil)
	var running, admitted, refused atomic.Int64
	var wg sync.WaitGroup
	for i := range callers {
		wg.Go(func() {
			rng := rand.New(rand.NewPCG(1, uint64(i)))
			for range each {
				ctx, cancel := context.WithTimeout(poolgate.WithTenant(background, fmt.Sprint(i%3)), time.Duration(rng.IntN(2000))*time.Microsecond)
				if l, err := group.Acquire(ctx); err == nil {
					l.SetState(gate.InSQL)
					if admitted.Add(1); running.Add(1) > limit {
						t.Error("more leases than the limit")
					}
					time.Sleep(time.Duration(rng.IntN(100)) * time.Microsecond)
					running.Add(-1)
					l.Release()
					l.Release()
				} else if errors.Is(err, poolgate.ErrOverloaded) {
					refused.Add(1)
				}
				if cancel(); rng.IntN(50) == 0 {
					_ = g.Resize(1 + rng.IntN(limit))
					g.Stats()
				}
			}
		})
	}
	wg.Wait()
	s := g.Stats()
	counted := s.Expired
	for _, n := range s.Refused {
		counted += n
	}
	if s.Running != 0 || s.Waiting != 0 || int64(s.Admitted) != admitted.Load() || int64(counted) != refused.Load() || s.Hold.Count != s.Admitted {
		t.Errorf("callers saw %d admitted and %d refused; the stats have %d and %d, with %d running and %d waiting",
			admitted.Load(), refused.Load(), s.Admitted, counted, s.Running, s.Waiting)
	}
}

func TestALongMaxWaitOutlastsAQueueThatStandsStill(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1, MaxWait: 2 * time.Minute}, func(t *testing.T, r *rig) {
		time.AfterFunc(time.Minute, r.hold(background, 1)[0].Release)
		first, second := r.start(background), r.start(background)
		if <-first.done; first.err != nil {
			t.Fatalf("with a minute of MaxWait left: %v", first.err)
		}
		r.refused(second, poolgate.ReasonMaxWait, 2*time.Minute)
	})
}

func TestAWaiterDecidedWhileARequestAsksIsToldAtOnce(t *testing.T) {
	cfg := poolgate.Config{MaxConns: 1, Operations: map[string]poolgate.OperationConfig{"other": {Blocked: true}}}
	withGate(t, cfg, func(t *testing.T, r *rig) {
		read := func() *call { return r.start(r.within(named("read"), 152*ms)) }
		for range 6 {
			c := read()
			r.must(c.err)
			time.Sleep(100 * ms)
			c.lease.Release()
		}
		r.hold(named("holder"), 1)
		waiter := read()
		time.Sleep(53 * ms) // between two ticks of the gate's timer
		if !waiter.waiting() {
			t.Fatalf("decided too soon: %v", waiter.err)
		}
		r.must((*gate.Gate)(r.Gate).Shedding(named("read")))
		r.refused(waiter, poolgate.ReasonDeadline, 53*ms)
	})
}

func TestBriefWorkUsesTheRoomOfQuickerWorkThatIsAway(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 4}, func(t *testing.T, r *rig) {
		burst := func(name string, calls int, hold time.Duration) time.Duration {
			began := time.Now()
			var callers sync.WaitGroup
			for range calls {
				callers.Go(func() {
					if err := r.use(named(name), hold); err != nil {
						t.Error(err)
					}
				})
			}
			callers.Wait()
			return time.Since(began)
		}
		var took time.Duration
		for range 10 {
			burst("read", 400, ms/5)
			took = burst("write", 100, ms)
		}
		if took > 30*ms {
			t.Errorf("the writes took %v; a plain pool takes 25ms", took)
		}
	})
}
