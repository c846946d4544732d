package poolgate_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
)

func TestClassesAreServedByPriority(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1, Classes: classes{"vip": {Priority: 450}}}, func(t *testing.T, r *rig) {
		lease := r.hold(background, 1)[0]
		order := []poolgate.Class{poolgate.Batch, poolgate.Monitor, "undefined", poolgate.Critical, "vip", poolgate.Admin}
		var calls []*call
		for _, class := range order {
			calls = append(calls, r.start(as(class)))
		}
		for i := len(calls) - 1; i >= 0; i-- {
			if lease.Release(); !calls[i].granted() {
				t.Fatalf("%s was not next", order[i])
			}
			lease = calls[i].lease
		}
	})
}

func TestAReserveGetsThroughAFullPoolAndQueue(t *testing.T) {
	cfg := poolgate.Config{MaxConns: 4, MaxQueue: 1, Classes: classes{poolgate.Admin: {Reserve: 1}, poolgate.Critical: {Reserve: 1}}}
	withGate(t, cfg, func(t *testing.T, r *rig) {
		r.hold(background, 2)
		if !r.start(background).waiting() {
			t.Fatal("default work took a reserved connection")
		}
		r.hold(as(poolgate.Critical), 1)
		r.hold(as(poolgate.Admin), 1)
	})
}

func TestMonitorIsCappedByDefault(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 20}, func(t *testing.T, r *rig) {
		r.hold(as(poolgate.Monitor), 2)
		if !r.start(as(poolgate.Monitor)).waiting() {
			t.Error("Monitor took more than a tenth of the pool")
		}
	})
}

func TestAPausedClassWaitsUntilItIsResumed(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 2}, func(t *testing.T, r *rig) {
		r.must(r.Pause(poolgate.Batch))
		r.refused(r.start(as(poolgate.Batch)), poolgate.ReasonPaused, 30*time.Second)
		waiter := r.start(as(poolgate.Batch))
		r.hold(background, 1)
		if !waiter.waiting() || !r.Stats().Classes[poolgate.Batch].Paused {
			t.Fatal("Batch is not paused")
		}
		if r.must(r.Resume(poolgate.Batch)); !waiter.granted() {
			t.Error("Resume woke nobody")
		}
		if r.Pause("bacth") == nil {
			t.Error("pausing an unknown class succeeded")
		}
	})
}

func TestAWaitingClassGetsOneConnectionInTwenty(t *testing.T) {
	for _, pool := range []int{1, 5, 20, 50} {
		for _, hold := range []time.Duration{10 * ms, 100 * ms} {
			t.Run(fmt.Sprint(pool, hold), func(t *testing.T) {
				withGate(t, poolgate.Config{MaxConns: pool}, func(t *testing.T, r *rig) {
					r.workers(as(poolgate.Critical), 3*pool, 10*ms)
					time.Sleep(ms)
					r.workers(as(poolgate.Batch), 10, hold)
					time.Sleep(max(time.Second, 1000*hold/time.Duration(pool)))
					s := r.Stats()
					if share := float64(s.Classes[poolgate.Batch].Hold.Sum) / float64(s.Hold.Sum); share < 0.048 || share > 0.1 {
						t.Errorf("Batch held %.1f%% of the pool; want 5%% or a little more", 100*share)
					}
				})
			})
		}
	}
}

func TestBudgetsSplitTheDeadline(t *testing.T) {
	cfg := poolgate.Config{MaxConns: 1, Classes: classes{poolgate.Default: {MaxWait: 100 * ms, MaxStatement: 400 * ms, Margin: 150 * ms}}}
	withGate(t, cfg, func(t *testing.T, r *rig) {
		ctx := r.within(background, 650*ms)
		l := r.hold(ctx, 1)[0]
		left := func(commit bool) time.Duration { return time.Until(l.StatementBy(ctx, commit)) }
		if got := left(false); got != 400*ms {
			t.Errorf("the first statement gets %v; want 400ms", got)
		}
		r.refused(r.start(r.within(background, 650*ms)), poolgate.ReasonMaxWait, 100*ms)
		r.refused(r.start(r.within(background, 200*ms)), poolgate.ReasonDeadline, 50*ms)
		if got := left(false); got != 350*ms {
			t.Errorf("with 500ms left a statement gets %v; want all but the margin", got)
		}
		if time.Sleep(300 * ms); !l.StatementBy(ctx, true).IsZero() {
			t.Errorf("a commit gets %v; want the caller's whole deadline", left(true))
		}
	})
}

func TestTheHoldLimitNeverOutlastsTheDeadline(t *testing.T) {
	withGate(t, poolgate.Config{Classes: classes{poolgate.Default: {MaxHold: 300 * ms}}, Logger: quiet}, func(t *testing.T, r *rig) {
		for deadline, want := range map[time.Duration]time.Duration{time.Second: 300 * ms, 100 * ms: 100 * ms} {
			began, reclaimed := time.Now(), make(chan struct{})
			r.hold(r.within(background, deadline), 1)[0].OnHoldLimit(func() { close(reclaimed) })
			if <-reclaimed; time.Since(began) != want {
				t.Errorf("reclaimed after %v; want %v", time.Since(began), want)
			}
		}
	})
}

func TestABudgetSurvivesWithoutCancel(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		parent, cancel := context.WithTimeout(background, 200*ms)
		detached := poolgate.Detach(parent)
		cancel()
		if by := r.hold(detached, 1)[0].StatementBy(detached, false); time.Until(by) != 200*ms {
			t.Errorf("a statement gets %v; want the parent's 200ms", time.Until(by))
		}
		budget := context.WithoutCancel(poolgate.WithBudget(poolgate.WithBudget(background, 50*ms), time.Hour))
		if err := r.refused(r.start(budget), poolgate.ReasonDeadline, 50*ms); !errors.Is(&err, context.DeadlineExceeded) {
			t.Errorf("%v does not match context.DeadlineExceeded", err)
		}
	})
}

func bookkeeping(ctx context.Context, r *rig) error { return r.use(ctx, 0) }

func TestCallersGiveAClassByFunctionPrefix(t *testing.T) {
	const pkg = "github.com/poolgate/poolgate_test."
	cfg := poolgate.Config{Callers: map[string]poolgate.Class{pkg + "book": poolgate.Batch, pkg + "bookkeep": poolgate.Critical}}
	withGate(t, cfg, func(t *testing.T, r *rig) {
		r.must(errors.Join(bookkeeping(background, r), bookkeeping(as(poolgate.Monitor), r), r.use(background, 0)))
		for class, want := range map[poolgate.Class]uint64{poolgate.Critical: 1, poolgate.Monitor: 1, poolgate.Default: 1, poolgate.Batch: 0} {
			if got := r.Stats().Classes[class].Admitted; got != want {
				t.Errorf("%s admitted %d; want %d", class, got, want)
			}
		}
	})
}

func TestABudgetHoldsInEveryMode(t *testing.T) {
	for _, mode := range []poolgate.Mode{poolgate.Observe, poolgate.Off} {
		cfg := poolgate.Config{MaxConns: 1, Mode: mode, Classes: classes{poolgate.Default: {MaxWait: 10 * ms, MaxStatement: 10 * ms, Margin: 10 * ms}}}
		withGate(t, cfg, func(t *testing.T, r *rig) {
			ctx := poolgate.Detach(r.within(background, 50*ms))
			held := r.hold(ctx, 1)[0]
			if left := time.Until(held.StatementBy(ctx, false)); left != 50*ms || time.Until(held.WaitBy()) != 50*ms {
				t.Errorf("%s: a statement has %v and a dial %v; want 50ms", mode, left, time.Until(held.WaitBy()))
			}
			if err := r.refused(r.start(ctx), poolgate.ReasonExpired, 50*ms); !errors.Is(&err, context.DeadlineExceeded) {
				t.Errorf("%s: %v is no deadline error", mode, &err)
			}
		})
	}
}

func TestACallerWhoseContextEndsInAPausedClassIsToldOfThePause(t *testing.T) {
	withGate(t, poolgate.Config{Classes: classes{poolgate.Batch: {Paused: true}}}, func(t *testing.T, r *rig) {
		leaves, cancel := context.WithCancel(as(poolgate.Batch))
		time.AfterFunc(time.Second, cancel)
		if err := r.refused(r.start(leaves), poolgate.ReasonPaused, time.Second); !errors.Is(&err, context.Canceled) {
			t.Errorf("%v does not match the context's error", &err)
		}
		if err := r.refused(r.start(r.within(as(poolgate.Batch), time.Second)), poolgate.ReasonPaused, time.Second); !errors.Is(&err, context.DeadlineExceeded) {
			t.Errorf("%v does not match the context's error", &err)
		}
	})
}
