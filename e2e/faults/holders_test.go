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
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

type nestedCall struct {
	outer, inner string
	err          error
	took         time.Duration
}

// nest has n goroutines each begin a transaction, meet, and query the pool.
func nest(ctx context.Context, t *testing.T, h *Handle, n int) []nestedCall {
	calls := make([]nestedCall, n)
	var met sync.WaitGroup
	met.Add(n)
	Concurrently(t, n, 1, func(i int) error {
		c := &calls[i]
		tx, err := h.Begin(At(context.Background(), &c.outer))
		met.Done()
		if err != nil {
			return err
		}
		met.Wait()
		began := time.Now()
		_, c.err = h.Int(At(ctx, &c.inner), "select 1")
		c.took = time.Since(began)
		return tx.Commit()
	})
	return calls
}

func TestNestedAcquireDeadlockIsBrokenAndNamesBothSites(t *testing.T) {
	each(t, All, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 4})
		for _, c := range nest(context.Background(), t, h, 3) {
			Must(t, c.err)
		}
		failed := slices.DeleteFunc(nest(context.Background(), t, h, 4), func(c nestedCall) bool { return c.err == nil })
		if len(failed) != 1 {
			t.Fatalf("%d calls failed; want the one that frees the rest: %v", len(failed), failed)
		}
		c := failed[0]
		Equal(t, "the reason", ReasonOf(c.err), poolgate.ReasonDeadlock)
		Has(t, slog.AnyValue(c.err).Resolve().String(), c.outer, c.inner)
		AtMost(t, "the time to break it", c.took, 2*time.Second+slack)
	})
}

func TestPlainNestedAcquireDeadlocks(t *testing.T) {
	each(t, []Kind{Pgx, MySQL}, func(t *testing.T, r *rig) {
		h := r.plain(t, 4)
		h.Warm(t, 4)
		if !slices.ContainsFunc(nest(Within(t, time.Second), t, h, 4), func(c nestedCall) bool { return errors.Is(c.err, context.DeadlineExceeded) }) {
			t.Error("no call waited until its deadline")
		}
	})
}

func TestSlowHoldersAreNoDeadlock(t *testing.T) {
	each(t, All, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 2})
		slow := h.Hold(t, 1)[0]
		nested := start(func() error { return nest(context.Background(), t, h, 1)[0].err })
		testdb.Eventually(t, "the nested call to wait", func() bool { return h.Gate.Stats().Waiting == 1 })
		unrelated := start(func() error { return h.Exec(context.Background(), "select 1") })
		time.Sleep(2 * time.Second)
		slow.Release()
		Must(t, errors.Join(<-nested, <-unrelated))
	})
}

func TestLeaksAreReportedWithTheirLineAndListedInRefusals(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 4, LeakAfter: 500 * time.Millisecond})
		h.Warm(t, 1)
		order := func(id int) context.Context { return poolgate.WithLabels(t.Context(), slog.Int("order", id)) }
		var slowSite, rowsSite, rowSite, txSite string
		slow := start(func() error { return h.Exec(At(t.Context(), &slowSite), r.Sleep(time.Minute)) })
		t.Cleanup(func() { _ = resultWithin(slack, slow) })
		r.db.WaitStatement(t, r.Sleep(time.Minute))

		rows, err := h.Query(At(order(1), &rowsSite), "select 1 union select 2")
		Must(t, err)
		defer rows.Close()
		row := h.QueryRow(At(order(2), &rowSite), "select 0 + ?", 7)
		var tx *Tx
		func() {
			defer func() { _ = recover() }()
			tx, err = h.Begin(At(order(3), &txSite))
			panic("in the handler")
		}()
		Must(t, err)

		r.log.Await(t, "leaked", rowsSite, "state=rows_unread", "age=", "labels.order=1")
		r.log.Await(t, "leaked", rowSite, "state=rows_unread", "age=", "labels.order=2")
		r.log.Await(t, "leaked", txSite, "state=idle_in_tx", "age=", "labels.order=3")
		refusal, ok := errors.AsType[*poolgate.Refusal](h.Exec(Within(t, 300*time.Millisecond), "select 1"))
		if !ok || len(refusal.Holders) != 4 {
			t.Fatalf("got %v; want a refusal that lists four holders", refusal)
		}
		for i, site := range []string{slowSite, rowsSite, rowSite, txSite} {
			if holder := refusal.Holders[i]; !strings.HasSuffix(holder.Site, site) || holder.Leaked != (i > 0) {
				t.Errorf("holder %d is %+v; want %s, and only the running statement not leaked", i, holder, site)
			}
		}
		if reports := r.log.With("looks leaked"); len(reports) != 3 {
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
func lockOutlivesItsHolder(t *testing.T, r *rig, h *Handle, patience time.Duration) (*Tx, bool) {
	r.createAccount(t)
	h.Warm(t, 1)
	ctx := poolgate.WithClass(context.Background(), poolgate.Batch)
	tx := h.MustBegin(ctx, t)
	Must(t, tx.Exec(ctx, "update account set n = 100"))
	_, err := r.db.Observer.ExecContext(Within(t, patience), bump)
	return tx, err != nil
}

func TestHoldLimitFreesTheLocksOfAnAbandonedTransaction(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		const limit = time.Second
		h := r.open(t, poolgate.Config{MaxConns: 1, Classes: map[poolgate.Class]poolgate.ClassConfig{poolgate.Batch: {MaxHold: limit}}})
		tx, locked := lockOutlivesItsHolder(t, r, h, limit+slack)
		Equal(t, "the row is locked", locked, false)
		Equal(t, "n, which only the other client updated", h.MustInt(t, "select n from account"), 1)
		Is(t, tx.Commit(), poolgate.ErrHoldLimit)
		r.log.Await(t, "held past its limit", "holders_test.go")
	})
}

func TestPlainAbandonedTransactionKeepsItsLocks(t *testing.T) {
	each(t, []Kind{Pgx}, func(t *testing.T, r *rig) {
		tx, locked := lockOutlivesItsHolder(t, r, r.plain(t, 1), time.Second)
		Must(t, tx.Rollback())
		Equal(t, "the row is locked", locked, true)
	})
}

func TestPinnedConnectionKeepsItsAdvisoryLock(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		lock, held := "select pg_try_advisory_lock(42)::int", "select 1 - pg_try_advisory_xact_lock(42)::int"
		if r.Kind == MySQL {
			lock, held = "select get_lock(database(), 0)", "select 1 - is_free_lock(database())"
		}
		h := r.open(t, poolgate.Config{MaxConns: 3, LeakAfter: 100 * time.Millisecond, Conns: poolgate.ConnConfig{MaxLifetime: 500 * time.Millisecond}})
		pinned := h.Hold(t, 1)[0]
		backend := pinned.MustInt(t, r.Backend())
		pinned.MustInt(t, lock)
		load := StartCrowd(t, 6, func() error { return h.Exec(context.Background(), r.Sleep(50*time.Millisecond)) })
		for range 15 {
			time.Sleep(200 * time.Millisecond)
			if r.db.Int(t, held) != 1 {
				t.Fatal("the lock was lost")
			}
		}
		Must(t, load.Stop())
		if now, retired := pinned.MustInt(t, r.Backend()), h.Gate.Stats().Conns.ClosedLifetime; now != backend || retired == 0 {
			t.Errorf("backend %d became %d while %d others retired; want it alone to stay", backend, now, retired)
		}

		r.db.Terminate(t)
		for range 3 {
			Fails(t, "a call on the session that lost its lock", pinned.Exec(t.Context(), "select 1"))
		}
		pinned.Release()
		h.Hold(t, 3)
	})
}

func TestManySmallHoldsOutrankOneSlowQuery(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		h := r.Open(t, r.db.DSN(), poolgate.Config{MaxConns: 8})
		// What the callers time themselves is the yardstick, since a busy
		// machine makes BEGIN and COMMIT slow.
		var mu sync.Mutex
		var asleep, total time.Duration
		var site string
		slowQuery := start(func() error {
			return h.Exec(poolgate.WithOperation(t.Context(), "slow"), r.Sleep(500*time.Millisecond))
		})
		Concurrently(t, 4, 50, func(int) error {
			var own string
			began := time.Now()
			tx, err := h.Begin(At(t.Context(), &own))
			if err != nil {
				return err
			}
			dozed := time.Now()
			time.Sleep(20 * time.Millisecond)
			slept := time.Since(dozed)
			err = tx.Commit()
			mu.Lock()
			defer mu.Unlock()
			site, asleep, total = own, asleep+slept, total+time.Since(began)
			return err
		})
		Must(t, <-slowQuery)
		ops := h.AwaitQuiet(t).Operations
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
	each(t, Servers, func(t *testing.T, r *rig) {
		unlock := r.lockAccount(t)
		h := r.open(t, poolgate.Config{MaxConns: 2})
		var leakSite string
		listeners := 0
		if h.Pgx != nil {
			listeners++
			conn, err := h.Pgx.Acquire(t.Context())
			Must(t, err)
			listener := conn.Hijack()
			_, err = listener.Exec(t.Context(), "listen news")
			Must(t, err)
			heard := start(func() error { _, err := listener.WaitForNotification(t.Context()); return err })
			defer func() {
				r.db.Exec(t, "notify news")
				Must(t, errors.Join(<-heard, listener.Close(t.Context())))
			}()
			testdb.Eventually(t, "the listener to be counted", func() bool { s := h.Gate.Stats(); return s.Conns.Hijacked == 1 && s.Running == 0 })
		}
		leak, err := h.Begin(At(context.Background(), &leakSite))
		Must(t, err)
		query := start(func() error { return h.Exec(context.Background(), bump) })
		r.db.WaitStatement(t, bump)
		var waiters []<-chan error
		for range 5 {
			waiters = append(waiters, start(func() error { return h.Exec(context.Background(), bump) }))
		}
		testdb.Eventually(t, "five waiters", func() bool { return h.Gate.Stats().Waiting == 5 })

		const patience = time.Second + slack
		time.AfterFunc(200*time.Millisecond, unlock)
		err = resultWithin(patience+slack, start(func() error { return h.Shutdown(Within(t, patience)) }))
		Is(t, err, context.DeadlineExceeded)
		Says(t, err, "1 still held", leakSite)
		Must(t, resultWithin(slack, query))
		ran := 1
		for _, waiter := range waiters {
			if err := resultWithin(slack, waiter); err == nil {
				ran++
			} else if ReasonOf(err) == "" {
				t.Errorf("waiter: %v; want it run or refused", err)
			}
		}
		Equal(t, "updates", r.db.Int(t, "select n from account"), ran)
		r.db.WaitBackends(t, listeners)
		Fails(t, "the leaked transaction's commit", leak.Commit())
	})
}
