package faults

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/lab/testdb"
)

type nestedCall struct {
	outer, inner string
	err          error
	took         time.Duration
}

// nest has n goroutines each begin a transaction, meet, and query the pool.
func nest(ctx context.Context, t *testing.T, h *handle, n int) []nestedCall {
	calls := make([]nestedCall, n)
	var met, done sync.WaitGroup
	met.Add(n)
	for i := range calls {
		c := &calls[i]
		done.Go(func() {
			tx, err := h.Begin(at(context.Background(), &c.outer))
			met.Done()
			if err != nil {
				t.Error(err)
				return
			}
			met.Wait()
			began := time.Now()
			_, c.err = h.Int(at(ctx, &c.inner), "select 1")
			c.took = time.Since(began)
			if err := tx.Commit(); err != nil {
				t.Error(err)
			}
		})
	}
	done.Wait()
	return calls
}

func TestNestedAcquireDeadlockIsBrokenAndNamesBothSites(t *testing.T) {
	each(t, handletest.All, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 4})
		for _, c := range nest(context.Background(), t, h, 3) {
			must(t, c.err)
		}
		failed := slices.DeleteFunc(nest(context.Background(), t, h, 4), func(c nestedCall) bool { return c.err == nil })
		if len(failed) != 1 {
			t.Fatalf("%d calls failed; want the one that frees the rest: %v", len(failed), failed)
		}
		c := failed[0]
		if reasonOf(c.err) != poolgate.ReasonDeadlock || !containsAll(slog.AnyValue(c.err).Resolve().String(), c.outer, c.inner) || c.took > 2*time.Second+slack {
			t.Errorf("after %v: %v; want a deadlock naming %s and %s", c.took, c.err, c.outer, c.inner)
		}
	})
}

func TestPlainNestedAcquireDeadlocks(t *testing.T) {
	each(t, kinds{handletest.Pgx, handletest.MySQL}, func(t *testing.T, r *rig) {
		h := r.plain(t, 4)
		h.Warm(t, 4)
		if !slices.ContainsFunc(nest(within(t, time.Second), t, h, 4), func(c nestedCall) bool { return errors.Is(c.err, context.DeadlineExceeded) }) {
			t.Error("no call waited until its deadline")
		}
	})
}

func TestSlowHoldersAreNoDeadlock(t *testing.T) {
	each(t, handletest.All, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 2})
		slow := h.Hold(t, 1)[0]
		nested := start(func() error { return nest(context.Background(), t, h, 1)[0].err })
		testdb.Eventually(t, "the nested call to wait", func() bool { return h.Gate.Stats().Waiting == 1 })
		unrelated := start(func() error { return h.Exec(context.Background(), "select 1") })
		time.Sleep(2 * time.Second)
		slow.Release()
		must(t, errors.Join(<-nested, <-unrelated))
	})
}

func TestLeaksAreReportedWithTheirLineAndListedInRefusals(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 4, LeakAfter: 500 * time.Millisecond})
		h.Warm(t, 1)
		order := func(id int) context.Context { return poolgate.WithLabels(t.Context(), slog.Int("order", id)) }
		var slowSite, rowsSite, rowSite, txSite string
		slow := start(func() error { return h.Exec(at(t.Context(), &slowSite), r.Sleep(time.Minute)) })
		t.Cleanup(func() { _ = resultWithin(slack, slow) })
		r.db.WaitRunning(t, 1)

		rows, err := h.Query(at(order(1), &rowsSite), "select 1 union select 2")
		must(t, err)
		defer rows.Close()
		row := h.QueryRow(at(order(2), &rowSite), "select 0 + ?", 7)
		var tx *handletest.Tx
		func() {
			defer func() { _ = recover() }()
			tx, err = h.Begin(at(order(3), &txSite))
			panic("in the handler")
		}()
		must(t, err)

		r.log.await(t, "leaked", rowsSite, "state=rows_unread", "age=", "labels.order=1")
		r.log.await(t, "leaked", rowSite, "state=rows_unread", "age=", "labels.order=2")
		r.log.await(t, "leaked", txSite, "state=idle_in_tx", "age=", "labels.order=3")
		refusal, ok := errors.AsType[*poolgate.Refusal](h.Exec(within(t, 300*time.Millisecond), "select 1"))
		if !ok || len(refusal.Holders) != 4 {
			t.Fatalf("got %v; want a refusal that lists four holders", refusal)
		}
		for i, site := range []string{slowSite, rowsSite, rowSite, txSite} {
			if holder := refusal.Holders[i]; !strings.HasSuffix(holder.Site, site) || holder.Leaked != (i > 0) {
				t.Errorf("holder %d is %+v; want %s, and only the running statement not leaked", i, holder, site)
			}
		}
		if reports := r.log.with("leaked"); len(reports) != 3 {
			t.Errorf("want three reports; got %s", reports)
		}

		var n int
		if err := errors.Join(row.Scan(&n), tx.Commit()); err != nil || n != 7 {
			t.Errorf("got %d, %v; a report must take nothing from the holder", n, err)
		}
	})
}

// lockOutlivesItsHolder reports whether a row stays locked by a transaction
// that its owner walked away from.
func lockOutlivesItsHolder(t *testing.T, r *rig, h *handle, patience time.Duration) (*handletest.Tx, bool) {
	r.createAccount(t)
	h.Warm(t, 1)
	ctx := poolgate.WithClass(context.Background(), poolgate.Batch)
	tx, err := h.Begin(ctx)
	must(t, err)
	must(t, tx.Exec(ctx, "update account set n = 100"))
	_, err = r.db.Observer.ExecContext(within(t, patience), bump)
	return tx, err != nil
}

func TestHoldLimitFreesTheLocksOfAnAbandonedTransaction(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		const limit = time.Second
		h := r.open(t, poolgate.Config{MaxConns: 1, Classes: map[poolgate.Class]poolgate.ClassConfig{poolgate.Batch: {MaxHold: limit}}})
		tx, locked := lockOutlivesItsHolder(t, r, h, limit+slack)
		if locked {
			t.Error("the row is still locked")
		}
		if n := mustInt(t, h.Session, "select n from account"); n != 1 {
			t.Errorf("n = %d; want only the other client's update", n)
		}
		if err := tx.Commit(); !errors.Is(err, poolgate.ErrHoldLimit) {
			t.Errorf("late commit: %v; want an error that names the limit", err)
		}
		r.log.await(t, "held past its limit", "holders_test.go")
	})
}

func TestPlainAbandonedTransactionKeepsItsLocks(t *testing.T) {
	each(t, kinds{handletest.Pgx}, func(t *testing.T, r *rig) {
		tx, locked := lockOutlivesItsHolder(t, r, r.plain(t, 1), time.Second)
		if must(t, tx.Rollback()); !locked {
			t.Error("the row was free")
		}
	})
}

func TestPinnedConnectionKeepsItsAdvisoryLock(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		lock, held := "select pg_try_advisory_lock(42)::int", "select 1 - pg_try_advisory_xact_lock(42)::int"
		if r.Kind == handletest.MySQL {
			lock, held = "select get_lock(database(), 0)", "select 1 - is_free_lock(database())"
		}
		h := r.open(t, poolgate.Config{MaxConns: 3, LeakAfter: 100 * time.Millisecond, Conns: poolgate.ConnConfig{MaxLifetime: 500 * time.Millisecond}})
		pinned := h.Hold(t, 1)[0]
		backend := mustInt(t, pinned.Session, r.Backend())
		mustInt(t, pinned.Session, lock)
		load := startCrowd(t, 6, func() error { return h.Exec(context.Background(), r.Sleep(50*time.Millisecond)) })
		for range 15 {
			time.Sleep(200 * time.Millisecond)
			if r.db.Int(t, held) != 1 {
				t.Fatal("the lock was lost")
			}
		}
		must(t, load.stop())
		if now, retired := mustInt(t, pinned.Session, r.Backend()), h.Gate.Stats().Conns.ClosedLifetime; now != backend || retired == 0 {
			t.Errorf("backend %d became %d while %d others retired; want it alone to stay", backend, now, retired)
		}

		r.db.Terminate(t)
		for range 3 {
			if err := pinned.Exec(t.Context(), "select 1"); err == nil {
				t.Fatal("a call succeeded on a session that no longer has the lock")
			}
		}
		pinned.Release()
		h.Hold(t, 3)
	})
}

func TestManySmallHoldsOutrankOneSlowQuery(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		h := r.Open(t, r.db.DSN(), poolgate.Config{MaxConns: 8})
		// What the callers time themselves is the yardstick, since a busy
		// machine makes BEGIN and COMMIT slow.
		var mu sync.Mutex
		var asleep, total time.Duration
		var site string
		var wg sync.WaitGroup
		for range 4 {
			wg.Go(func() {
				for range 50 {
					var own string
					began := time.Now()
					tx, err := h.Begin(at(t.Context(), &own))
					if err != nil {
						t.Error(err)
						return
					}
					dozed := time.Now()
					time.Sleep(20 * time.Millisecond)
					slept := time.Since(dozed)
					if err := tx.Commit(); err != nil {
						t.Error(err)
					}
					mu.Lock()
					site, asleep, total = own, asleep+slept, total+time.Since(began)
					mu.Unlock()
				}
			})
		}
		must(t, h.Exec(poolgate.WithOperation(t.Context(), "slow"), r.Sleep(500*time.Millisecond)))
		wg.Wait()
		ops := awaitQuiet(t, h).Operations
		if top, want := ops[0], min(0.9, float64(asleep)/float64(total)); !strings.HasSuffix(top.Site, site) || top.Admitted != 200 || top.OutsideSQL() < want {
			t.Errorf("top is %s with %d leases, %.2f outside SQL; want %s with 200, and %.2f", top.Site, top.Admitted, top.OutsideSQL(), site, want)
		}
		slow := ops[slices.IndexFunc(ops, func(op poolgate.OperationStats) bool { return op.Name == "slow" })]
		if slow.SQL.Sum < 450*time.Millisecond {
			t.Errorf("the slow query spent %v in SQL; want its 500ms", slow.SQL.Sum)
		}
	})
}

func TestShutdownFinishesWorkAndNamesTheLeak(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		unlock := r.lockAccount(t)
		h := r.open(t, poolgate.Config{MaxConns: 2})
		var leakSite string
		listeners := 0
		if h.Pgx != nil {
			listeners++
			conn, err := h.Pgx.Acquire(t.Context())
			must(t, err)
			listener := conn.Hijack()
			_, err = listener.Exec(t.Context(), "listen news")
			must(t, err)
			heard := start(func() error { _, err := listener.WaitForNotification(t.Context()); return err })
			defer func() {
				r.db.Exec(t, "notify news")
				must(t, errors.Join(<-heard, listener.Close(t.Context())))
			}()
			testdb.Eventually(t, "the listener to be counted", func() bool { s := h.Gate.Stats(); return s.Conns.Hijacked == 1 && s.Running == 0 })
		}
		leak, err := h.Begin(at(context.Background(), &leakSite))
		must(t, err)
		query := start(func() error { return h.Exec(context.Background(), bump) })
		r.db.WaitRunning(t, 1)
		var waiters []<-chan error
		for range 5 {
			waiters = append(waiters, start(func() error { return h.Exec(context.Background(), bump) }))
		}
		testdb.Eventually(t, "five waiters", func() bool { return h.Gate.Stats().Waiting == 5 })

		const patience = time.Second + slack
		time.AfterFunc(200*time.Millisecond, unlock)
		err = resultWithin(patience+slack, start(func() error { return h.Shutdown(within(t, patience)) }))
		if !errors.Is(err, context.DeadlineExceeded) || !containsAll(err.Error(), "1 still held", leakSite) {
			t.Errorf("Shutdown: %v; want it to name %s alone", err, leakSite)
		}
		must(t, resultWithin(slack, query))
		ran := 1
		for _, waiter := range waiters {
			if err := resultWithin(slack, waiter); err == nil {
				ran++
			} else if reasonOf(err) == "" {
				t.Errorf("waiter: %v; want it run or refused", err)
			}
		}
		if n := r.db.Int(t, "select n from account"); n != ran {
			t.Errorf("%d updates; want %d", n, ran)
		}
		r.db.WaitBackends(t, listeners)
		if leak.Commit() == nil {
			t.Error("the leaked transaction committed after the shutdown")
		}
	})
}
