package faults

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/lab/testdb"
)

// traffic calls at each interval, until stop is called. That waits for the calls.
func traffic(interval time.Duration, call func(n int)) (stop func()) {
	var calls sync.WaitGroup
	var stopped atomic.Bool
	calls.Go(func() {
		for n := 0; !stopped.Load(); n++ {
			calls.Go(func() { call(n) })
			time.Sleep(interval)
		}
	})
	return func() { stopped.Store(true); calls.Wait() }
}

// One call stack and one statement serve a locked row and all the others. Whatever
// the gate then does with the locked row's calls, each takes effect exactly if it says so.
func TestCallsOnAHotRowWaitOrAreRefusedWhole(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		unlock := r.lockAccount(t)
		r.db.Exec(t, "insert into account values (2, 0), (3, 0), (4, 0), (5, 0)")
		r.db.Exec(t, "create table entry (id int)")
		h := r.open(t, poolgate.Config{MaxConns: 8})
		h.Warm(t, 8)
		const update = "update account set n = n + 1 where id = ?"
		pay := func(ctx context.Context, id int) error { return h.Exec(ctx, update, id) }
		inTx := r.Kind == handletest.Pgx || r.Kind == handletest.Pq
		if inTx { // it takes no notice of errors before the commit
			pay = func(ctx context.Context, id int) error {
				tx, err := h.Begin(ctx)
				if err != nil {
					return err
				}
				_ = tx.Exec(ctx, "insert into entry values (?)", id)
				err = tx.Exec(ctx, update, id)
				if commitErr := tx.Commit(); errors.Is(err, poolgate.ErrOverloaded) && !errors.Is(commitErr, poolgate.ErrOverloaded) {
					t.Errorf("the commit after a refused statement gave %v", commitErr)
				}
				return err
			}
		}
		var hot atomic.Bool
		var served, heldBack, hotPaid atomic.Int32
		stop := traffic(20*time.Millisecond, func(n int) {
			id, ctx := 2+n/2%4, t.Context()
			if hot.Load() && n%2 == 0 {
				id = 1
			}
			if inTx {
				ctx = handletest.Within(t, time.Second)
			}
			switch refusal, ok := errors.AsType[*poolgate.Refusal](pay(ctx, id)); {
			case t.Context().Err() != nil:
			case ok && !inTx:
				t.Errorf("a caller with no deadline got %v", refusal)
			case ok && id == 1 && refusal.Reason == poolgate.ReasonShedding && refusal.Bound.Kind != poolgate.BoundPool:
				heldBack.Add(1)
			case id == 1:
				hotPaid.Add(1)
			default:
				served.Add(1)
			}
		})
		testdb.Eventually(t, "the statement to be known", func() bool { return served.Load() > 40 })
		hot.Store(true)
		testdb.Eventually(t, "the hot row's calls to be held back", func() bool {
			s := h.Gate.Stats()
			return heldBack.Load() > 5 || !inTx && s.Waiting > 10 && s.Running < s.Limit
		})
		before := served.Load()
		testdb.Eventually(t, "other rows to be served meanwhile", func() bool { return served.Load() > before+20 })
		unlock()
		stop()
		h.AwaitQuiet(t)
		want := int(hotPaid.Load())
		if inTx {
			want = r.db.Int(t, "select count(*) from entry where id = 1")
		}
		if got := r.db.Int(t, "select n from account where id = 1"); got != want {
			t.Errorf("the hot row was updated %d times; want %d", got, want)
		}
	})
}
