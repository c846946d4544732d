package poolgate_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/fingerprint"
	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

func TestARefusalAndAWaitNameTheLimitThatBound(t *testing.T) {
	key := poolgate.WithKey(background, "row", 1)
	for kind, c := range map[poolgate.BoundKind]struct {
		cfg poolgate.Config
		ctx context.Context
	}{
		poolgate.BoundPool:      {poolgate.Config{MaxConns: 1}, background},
		poolgate.BoundKey:       {poolgate.Config{MaxConns: 20}, key},
		poolgate.BoundOperation: {poolgate.Config{MaxConns: 20, Operations: map[string]poolgate.OperationConfig{"export": {MaxConns: 1}}}, named("export")},
		poolgate.BoundClass:     {poolgate.Config{MaxConns: 20, Classes: classes{poolgate.Default: {MaxConns: 1}}}, background},
		poolgate.BoundReserves:  {poolgate.Config{MaxConns: 20, Classes: classes{poolgate.Admin: {Reserve: 19}}}, background},
	} {
		var waits []poolgate.Bound
		c.cfg.MaxWait, c.cfg.OnWait = time.Second, func(_ context.Context, w poolgate.Wait) { waits = append(waits, w.Bound) }
		withGate(t, c.cfg, func(t *testing.T, r *rig) {
			time.AfterFunc(100*ms, r.hold(c.ctx, 1)[0].Release)
			<-r.start(c.ctx).done
			refusal := r.refused(r.start(c.ctx), poolgate.ReasonMaxWait, time.Second)
			for _, b := range append(waits, refusal.Bound) {
				if len(waits) != 2 || b.Kind != kind || b.InUse != 1 || b.Limit != 1 {
					t.Errorf("got %+v among %d waits; want one of one for %s", b, len(waits), kind)
				}
			}
			if want := fmt.Sprintf("the %s limit is 1, with 1 in use; expected wait", kind); !strings.Contains(refusal.Error(), want) || refusal.Bound.ExpectedHold < 100*ms {
				t.Errorf("got %q; want it to say %q", &refusal, want)
			}
		})
	}
}

// every starts a call at each interval until the test ends.
func (r *rig) every(interval time.Duration, call func()) {
	r.calls.Go(func() {
		for ; r.t.Context().Err() == nil && !r.Stats().Draining; time.Sleep(interval) {
			r.calls.Go(call)
		}
	})
}

func TestALearnedLimitShowsInStatsAndRefusals(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 8, MaxWait: time.Second}, func(t *testing.T, r *rig) {
		r.every(5*ms, func() { _ = r.use(named("web"), 5*ms) })
		time.Sleep(time.Second)
		stuck := r.start(named("locked"))
		for ; stuck.granted(); stuck = r.start(named("locked")) {
			time.Sleep(50 * ms)
		}
		bound, s := r.refused(stuck, poolgate.ReasonMaxWait, time.Second).Bound, r.Stats()
		if bound.Kind != poolgate.BoundStuckWork || bound.Limit > 6 || s.Classes[poolgate.Default].SlowLimit != bound.Limit {
			t.Errorf("refused by %+v, with a slow limit of %d; want the last quarter kept", bound, s.Classes[poolgate.Default].SlowLimit)
		}
		for _, op := range s.Operations {
			if op.HeldBack != (op.Name == "locked") || op.Name == "web" && op.Wait.Sum > 0 {
				t.Errorf("%s: held back is %v, after waits of %v", op.Name, op.HeldBack, op.Wait.Sum)
			}
		}
	})
}

func TestObserveModeCountsWhatEnforceModeSheds(t *testing.T) {
	shed := map[poolgate.Mode]float64{}
	for _, mode := range []poolgate.Mode{poolgate.Enforce, poolgate.Observe} {
		withGate(t, poolgate.Config{MaxConns: 4, Mode: mode}, func(_ *testing.T, r *rig) {
			r.every(2*ms, func() {
				ctx, cancel := context.WithTimeout(background, 500*ms)
				defer cancel()
				_ = r.use(ctx, 20*ms)
			})
			count := func() float64 {
				s := r.Stats()
				return float64(s.Refused[poolgate.ReasonShedding] + s.WouldRefuse[poolgate.ReasonShedding])
			}
			time.Sleep(3 * time.Second)
			before := count()
			time.Sleep(3 * time.Second)
			shed[mode] = count() - before
		})
	}
	if ratio := shed[poolgate.Observe] / shed[poolgate.Enforce]; !(ratio > 0.9 && ratio < 1.1) {
		t.Errorf("of 1,500 calls, these were or would be shed: %v", shed)
	}
}

func TestQuickWorkThatHasGoneKeepsNoRoom(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 4}, func(t *testing.T, r *rig) {
		for range 100 {
			r.must(r.use(named("quick"), ms))
		}
		for range 4 {
			r.hold(named("long"), 1)
			time.Sleep(50 * ms)
		}
	})
}

func TestAStatementThatStarvesOthersIsRefusedUnlessItsRequestHasHadAnEffect(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 8}, func(t *testing.T, r *rig) {
		run := func(ctx context.Context, sql string, hold time.Duration) error {
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			l, err := r.group.Acquire(poolgate.WithOperation(ctx, "runner"))
			if err != nil {
				return err
			}
			defer l.Release()
			if _, err = l.Declare(ctx, fingerprint.Of(sql), sched.Refuse); err == nil {
				time.Sleep(hold)
			} else if _, later := l.Declare(ctx, fingerprint.Of("select 3"), sched.Refuse); !errors.Is(later, err) {
				t.Errorf("the statement after a refused one got %v", later)
			}
			return err
		}
		var refused [2]atomic.Int32
		var calls atomic.Int32
		r.every(2*ms, func() {
			n, ctx, sql, hold := calls.Add(1), poolgate.WithRequest(background), "select quick", 4*ms
			kind := 0
			if n%10 == 0 {
				sql, hold = "select slow", 800*ms
			}
			if n%1000 == 0 {
				kind = 1
				tags.From(ctx).Request.Committed.Store(true)
			}
			if refusal, ok := errors.AsType[*poolgate.Refusal](run(ctx, sql, hold)); ok && refusal.Reason == poolgate.ReasonShedding {
				if refused[kind].Add(1); sql != "select slow" {
					t.Errorf("quick work got %v", refusal)
				}
			}
		})
		time.Sleep(11 * time.Second)
		if refused[0].Load() < 300 || refused[1].Load() > 0 {
			t.Errorf("%d ordinary and %d marked calls were refused; want most of 550, and none", refused[0].Load(), refused[1].Load())
		}
	})
}
