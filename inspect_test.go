package poolgate_test

import (
	"errors"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
)

var quiet = slog.New(slog.DiscardHandler)

type logLines struct {
	mu    sync.Mutex
	lines []string
}

func (l *logLines) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// The diagnosis has tests of its own.
	if line := string(p); !strings.Contains(line, "trouble") {
		l.lines = append(l.lines, line)
	}
	return len(p), nil
}

func (l *logLines) take() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	lines := l.lines
	l.lines = nil
	return lines
}

func TestLeaksAreReportedOnceAndSlowStatementsNever(t *testing.T) {
	var log logLines
	withGate(t, poolgate.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))}, func(t *testing.T, r *rig) {
		held := r.hold(poolgate.WithLabels(background, slog.Int("order", 42)), 3)
		held[0].SetState(gate.RowsUnread)
		held[1].SetState(gate.Pinned)
		time.Sleep(30 * time.Second)
		lines := log.take()
		if len(lines) != 1 {
			t.Fatalf("got %q; want one report", lines)
		}
		for _, want := range []string{"rig_test.go:", "state=rows_unread", "age=10", "labels.order=42"} {
			if !strings.Contains(lines[0], want) {
				t.Errorf("%q lacks %q", lines[0], want)
			}
		}
		time.Sleep(time.Minute)
		if lines := log.take(); len(lines) != 1 || !strings.Contains(lines[0], "state=pinned") {
			t.Errorf("got %q; want the pinned connection at last", lines)
		}
		if h := r.Holders(); len(h) != 3 || !h[0].Leaked || h[2].Leaked || h[2].State != poolgate.StateInSQL {
			t.Errorf("holders are %+v", h)
		}
	})
}

func TestLeakReportsAreRateLimitedAndNoneIsLost(t *testing.T) {
	var log logLines
	withGate(t, poolgate.Config{MaxConns: 30, Logger: slog.New(slog.NewTextHandler(&log, nil))}, func(t *testing.T, r *rig) {
		for _, l := range r.hold(background, 30) {
			l.SetState(gate.IdleInTx)
		}
		time.Sleep(11 * time.Second)
		first := len(log.take())
		time.Sleep(2 * time.Minute)
		if rest := len(log.take()); first != 10 || rest != 20 {
			t.Errorf("got %d reports at once and %d later; want 10 and 20", first, rest)
		}
	})
}

// nest has each goroutine take a lease, meet the others and ask for another.
func (r *rig) nest(goroutines int) (errs []error) {
	var met, done sync.WaitGroup
	var mu sync.Mutex
	met.Add(goroutines)
	for range goroutines {
		done.Go(func() {
			outer, err := r.group.Acquire(background)
			if err == nil {
				defer outer.Release()
				outer.SetState(gate.IdleInTx)
				met.Done()
				met.Wait()
				err = r.use(background, 10*ms)
			}
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				errs = append(errs, err)
			}
		})
	}
	done.Wait()
	return errs
}

func TestANestedDeadlockIsBrokenAtOneCaller(t *testing.T) {
	for name, cfg := range map[string]poolgate.Config{
		"pool":      {MaxConns: 4},
		"class cap": {MaxConns: 9, Classes: classes{poolgate.Default: {MaxConns: 4}}},
		"reserve":   {MaxConns: 5, Classes: classes{poolgate.Admin: {Reserve: 1}}},
	} {
		withGate(t, cfg, func(t *testing.T, r *rig) {
			if errs := r.nest(3); len(errs) > 0 {
				t.Fatalf("%s: with a connection to spare: %v", name, errs)
			}
			began := time.Now()
			errs := r.nest(4)
			if len(errs) != 1 || time.Since(began) > 2*time.Second {
				t.Fatalf("%s: got %v after %v; want one error within 2s", name, errs, time.Since(began))
			}
			refusal, _ := errors.AsType[*poolgate.Refusal](errs[0])
			if text := refusal.LogValue().String(); refusal.Reason != poolgate.ReasonDeadlock || !strings.Contains(text, "rig_test.go:") || !strings.Contains(text, "inspect_test.go:") {
				t.Errorf("%s: %q does not name both call sites", name, text)
			}
		})
	}
}

func TestNestedCallersWaitForASlowHolder(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 4}, func(t *testing.T, r *rig) {
		time.AfterFunc(8*time.Second, r.hold(background, 1)[0].Release)
		if errs := r.nest(3); len(errs) > 0 {
			t.Error(errs)
		}
	})
}

func TestHandingLeasesToWorkersIsNoDeadlock(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 2}, func(t *testing.T, r *rig) {
		for range 6 {
			lease, err := r.Acquire(background)
			r.must(err)
			time.AfterFunc(3*time.Second, lease.Release)
		}
	})
}

// dispatch takes leases in a loop, and has each released after a while.
func (r *rig) dispatch(leases int, idle time.Duration) error {
	for range leases {
		l, err := r.group.Acquire(background)
		if err != nil {
			return err
		}
		l.SetState(gate.IdleInTx)
		time.AfterFunc(idle, l.Release)
	}
	return nil
}

func TestALoopThatFillsThePoolIsADeadlockOnlyOnceItsLeasesLookLeaked(t *testing.T) {
	for _, size := range []int{1, 4} {
		withGate(t, poolgate.Config{MaxConns: size, Logger: quiet}, func(t *testing.T, r *rig) {
			r.must(r.dispatch(3*size, 5*time.Second))
			time.Sleep(5 * time.Second)
			began := time.Now()
			refusal, ok := errors.AsType[*poolgate.Refusal](r.dispatch(size+1, time.Hour))
			if took := time.Since(began); !ok || refusal.Reason != poolgate.ReasonDeadlock || took > 11*time.Second {
				t.Errorf("pool of %d: got %v after %v; want a deadlock after LeakAfter", size, refusal, took)
			}
		})
	}
}

func TestAMisspeltClassIsLoggedOnce(t *testing.T) {
	var log logLines
	withGate(t, poolgate.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))}, func(t *testing.T, r *rig) {
		for _, class := range []poolgate.Class{poolgate.Critical, poolgate.Default, "critcal", "critcal"} {
			r.must(r.use(as(class), ms))
		}
		if lines := log.take(); len(lines) != 1 || !strings.Contains(lines[0], "class=critcal") {
			t.Errorf("got %q; want one warning", lines)
		}
	})
}

func TestADeadlockIsBrokenEachTimeItForms(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 7}, func(t *testing.T, r *rig) {
		for round := range 4 {
			began := time.Now()
			if errs := r.nest(7); len(errs) != 1 || time.Since(began) > 2*time.Second {
				t.Fatalf("round %d: got %v after %v; want one error within 2s", round, errs, time.Since(began))
			}
			time.Sleep(time.Duration(round) * 6 * time.Second)
		}
	})
}

// fanOut has two transactions each start goroutines that use the pool, and then wait.
func (r *rig) fanOut(wait func(*sync.WaitGroup)) (errs []error) {
	var met, done sync.WaitGroup
	var mu sync.Mutex
	met.Add(2)
	for range 2 {
		done.Go(func() {
			tx, err := r.group.Acquire(background)
			r.must(err)
			defer tx.Release()
			tx.SetState(gate.IdleInTx)
			met.Done()
			met.Wait()
			var children sync.WaitGroup
			for range 3 {
				done.Add(1)
				children.Go(func() {
					defer done.Done()
					if err := r.use(background, 10*ms); err != nil {
						mu.Lock()
						defer mu.Unlock()
						errs = append(errs, err)
					}
				})
			}
			wait(&children)
		})
	}
	done.Wait()
	return errs
}

func TestADeadlockThroughAWaitGroupIsBroken(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 2}, func(t *testing.T, r *rig) {
		if errs := r.fanOut(func(*sync.WaitGroup) { time.Sleep(8 * time.Second) }); len(errs) > 0 {
			t.Fatalf("holders that do not wait for their goroutines: %v", errs)
		}
		for range 2 {
			began := time.Now()
			errs := r.fanOut((*sync.WaitGroup).Wait)
			if len(errs) != 3 || time.Since(began) > 5*time.Second {
				t.Fatalf("got %v after %v; want one holder's three goroutines refused within 5s", errs, time.Since(began))
			}
			refusal, _ := errors.AsType[*poolgate.Refusal](errs[0])
			if refusal.Reason != poolgate.ReasonDeadlock || !strings.Contains(refusal.Site, "rig_test.go:") || len(refusal.Holders) != 1 || !strings.Contains(refusal.Holders[0].Site, "fanOut") {
				t.Errorf("%v does not name both call sites", refusal.LogValue())
			}
		}
	})
}
