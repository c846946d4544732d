package handletest_test

import (
	"context"
	"database/sql/driver"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

func wantInt(t testing.TB, s Session, want int, query string, args ...any) {
	t.Helper()
	if got, err := s.Int(t.Context(), query, args...); err != nil || got != want {
		t.Fatalf("%s: got %d, %v; want %d", query, got, err, want)
	}
}

func reasonOf(err error) poolgate.Reason {
	if refusal, ok := errors.AsType[*poolgate.Refusal](err); ok {
		return refusal.Reason
	}
	return ""
}

func within(t testing.TB, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func waitQuiet(t testing.TB, h *Handle) poolgate.Stats {
	t.Helper()
	testdb.Eventually(t, "every lease to end", func() bool { s := h.Gate.Stats(); return s.Running+s.Waiting == 0 })
	return h.Gate.Stats()
}

func TestTransactionsCommitAndRollBack(t *testing.T) {
	Each(t, All, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h, ctx := k.Open(t, dsn, poolgate.Config{MaxConns: 2}), t.Context()
		Must(t, h.Exec(ctx, "create table t (n int)"))
		for n, commit := range []bool{true, false} {
			tx, err := h.Begin(ctx)
			Must(t, err)
			Must(t, tx.Exec(ctx, "insert into t values (?)", n))
			wantInt(t, tx.Session, 1, "select count(*) from t where n = ?", n)
			wantInt(t, h.Session, 0, "select count(*) from t where n = ?", n)
			if commit {
				Must(t, tx.Commit())
			} else {
				Must(t, tx.Rollback())
			}
		}
		wantInt(t, h.Session, 1, "select count(*) from t")
		if s := waitQuiet(t, h); s.Admitted != 6 || s.RolledBack != 1 || s.Conns.Dials != 2 || s.Conns.Idle != 2 {
			t.Errorf("admitted %d, rolled back %d, %+v; want 6, 1 and two connections, both idle", s.Admitted, s.RolledBack, s.Conns)
		}
	})
}

func TestBusyPoolNeverDialsPastItsCap(t *testing.T) {
	Each(t, All, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 3})
		var wg sync.WaitGroup
		for worker := range 16 {
			wg.Go(func() {
				for range 60 {
					if got, err := h.Int(t.Context(), "select 0 + ?", worker); err != nil || got != worker {
						t.Errorf("got %d, %v; want %d", got, err, worker)
					}
				}
			})
		}
		wg.Wait()
		if s := waitQuiet(t, h); s.Conns.Dials > 3 || s.Admitted != 16*60 {
			t.Errorf("%d dials and %d leases; want at most 3, and %d", s.Conns.Dials, s.Admitted, 16*60)
		}
	})
}

func TestWaitingIsBounded(t *testing.T) {
	Each(t, All, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 2, MaxQueue: 4})
		Must(t, h.Exec(t.Context(), "create table t (n int)"))
		held := h.Hold(t, 2)
		const maxWait = time.Second
		Must(t, h.Gate.Update(func(c *poolgate.Config) { c.MaxWait = maxWait }))
		var mu sync.Mutex
		var wg sync.WaitGroup
		reasons := map[poolgate.Reason]int{}
		for range 50 {
			wg.Go(func() {
				start := time.Now()
				err := h.Exec(context.Background(), "insert into t values (1)")
				if waited := time.Since(start) >= maxWait; waited != (reasonOf(err) == poolgate.ReasonMaxWait) || errors.Is(err, driver.ErrBadConn) {
					t.Errorf("after %v: %v", time.Since(start), err)
				}
				mu.Lock()
				defer mu.Unlock()
				reasons[reasonOf(err)]++
			})
		}
		wg.Wait()
		if reasons[poolgate.ReasonQueueFull] != 46 || reasons[poolgate.ReasonMaxWait] != 4 {
			t.Errorf("refusals: %v; want 46 at once and 4 after MaxWait", reasons)
		}
		wantInt(t, held[0].Session, 0, "select count(*) from t")
	})
}

func TestHeartbeatsPassBusyWorkers(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 6, Classes: map[poolgate.Class]poolgate.ClassConfig{poolgate.Critical: {Reserve: 1}}})
		ctx, stop := context.WithCancel(t.Context())
		var wg sync.WaitGroup
		defer wg.Wait()
		defer stop()
		for range 50 {
			wg.Go(func() {
				if err := h.Exec(ctx, k.Sleep(time.Minute)); !k.Ended(err, context.Canceled) {
					t.Errorf("worker: %v", err)
				}
			})
		}
		testdb.Eventually(t, "the workers to queue", func() bool { return h.Gate.Stats().Waiting == 45 })
		for range 5 {
			Must(t, h.Exec(poolgate.WithClass(within(t, 10*time.Second), poolgate.Critical), "select 1"))
		}
		if s := h.Gate.Stats(); s.Conns.Breaker != poolgate.BreakerClosed || s.Waiting != 45 {
			t.Errorf("breaker %s with %d waiting; want a pool that is busy, not down", s.Conns.Breaker, s.Waiting)
		}
	})
}

func TestTimeoutsCanBeToldApart(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		db, _ := k.NewDB(t)
		r, dsn := db.Relay(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 1})
		timesOut := func(query string) poolgate.Reason {
			t.Helper()
			err := h.Exec(within(t, 300*time.Millisecond), query)
			if !k.Ended(err, context.DeadlineExceeded) {
				t.Fatalf("got %v; want the context's error", err)
			}
			return reasonOf(err)
		}
		held := h.Hold(t, 1)
		if reason := timesOut("select 1"); reason != poolgate.ReasonExpired && reason != poolgate.ReasonDeadline {
			t.Errorf("busy pool: reason %q", reason)
		}
		held[0].Release()
		Equal(t, "the reason for a statement that was sent", timesOut(k.Sleep(time.Minute)), "")
		waitQuiet(t, h)
		db.WaitRunning(t, 0)
		r.SlowHandshakes(2 * time.Second)
		Equal(t, "the reason for a stalled handshake", reasonOf(h.Exec(poolgate.WithBudget(t.Context(), 300*time.Millisecond), "select 1")), poolgate.ReasonConnecting)
	})
}

func TestResize(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		db, dsn := k.NewDB(t)
		db.Exec(t, "create table t (n int)")
		h, ctx := k.Open(t, dsn, poolgate.Config{MaxConns: 8}), t.Context()
		var txs []*Tx
		for n := range 8 {
			tx, err := h.Begin(ctx)
			Must(t, err)
			Must(t, tx.Exec(ctx, "insert into t values (?)", n))
			txs = append(txs, tx)
		}
		Must(t, h.Gate.Resize(2))
		for _, tx := range txs {
			Must(t, tx.Commit())
		}
		db.WaitBackends(t, 2)
		wantInt(t, h.Session, 8, "select count(*) from t")

		h.Hold(t, 2)
		pinned := make(chan *Pinned)
		for range 4 {
			go func() {
				p, err := h.Pin(ctx)
				OK(t, err)
				pinned <- p
			}()
		}
		testdb.Eventually(t, "four waiters", func() bool { return h.Gate.Stats().Waiting == 4 })
		Must(t, h.Gate.Resize(6))
		for range 4 {
			defer (<-pinned).Release()
		}
		Must(t, h.Gate.Resize(10))
		h.Hold(t, 4)
		db.WaitBackends(t, 10)
	})
}

func TestStatementThatEndsWithinTheGraceKeepsItsConnection(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		db, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 1, Conns: poolgate.ConnConfig{Grace: time.Minute}})
		backend, err := h.Int(t.Context(), k.Backend())
		Must(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		result := make(chan error)
		go func() { result <- h.Exec(ctx, k.Sleep(time.Second)) }()
		db.WaitRunning(t, 1)
		cancel()
		Must(t, <-result)
		wantInt(t, h.Session, backend, k.Backend())
	})
}

func TestStatementLimit(t *testing.T) {
	Each(t, All, func(t *testing.T, k Kind) {
		db, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 1, Classes: map[poolgate.Class]poolgate.ClassConfig{
			poolgate.Batch: {MaxStatement: 500 * time.Millisecond},
		}})
		slow := k.Sleep(time.Minute)
		if k == SQLite {
			slow = "with recursive c(n) as (select 1 union all select n + 1 from c) select count(*) from c"
		}
		ctx := poolgate.WithClass(context.Background(), poolgate.Batch)

		// The limit is each statement's, not the transaction's.
		tx, err := h.Begin(ctx)
		Must(t, err)
		time.Sleep(600 * time.Millisecond)
		Must(t, tx.Exec(ctx, "select 1"))
		Must(t, tx.Commit())

		start := time.Now()
		err = h.Exec(ctx, slow)
		if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, poolgate.ErrStatementLimit) == (k == Pgx) || reasonOf(err) != "" || time.Since(start) > 20*time.Second {
			t.Fatalf("after %v: %v; want a deadline error", time.Since(start), err)
		}
		if db != nil {
			db.WaitRunning(t, 0)
		}
		wantInt(t, h.Session, 1, "select 1")
		if s := waitQuiet(t, h); s.Abandoned != 1 {
			t.Errorf("%d leases abandoned; want 1", s.Abandoned)
		}
	})
}

func TestHoldLimitRollsBackAndFreesTheSlot(t *testing.T) {
	Each(t, All, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		if k == SQLite {
			dsn = ":memory:" // which must survive it
		}
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 1, Classes: map[poolgate.Class]poolgate.ClassConfig{
			poolgate.Batch: {MaxHold: 700 * time.Millisecond},
		}})
		Must(t, h.Exec(t.Context(), "create table t (n int)"))
		ctx := poolgate.WithClass(context.Background(), poolgate.Batch)
		tx, err := h.Begin(ctx)
		Must(t, err)
		Must(t, tx.Exec(ctx, "insert into t values (1)"))
		rows, err := tx.Query(ctx, "select n from t")
		Must(t, err)

		counted := make(chan struct{})
		go func() {
			defer close(counted)
			if n, err := h.Int(t.Context(), "select count(*) from t"); n != 0 || err != nil {
				t.Errorf("the next holder sees %d rows, %v", n, err)
			}
		}()
		<-counted
		rows.Close()
		if err := tx.Commit(); err == nil {
			t.Error("a late commit succeeded")
		}
		wantInt(t, h.Session, 0, "select count(*) from t")
		waitQuiet(t, h)
	})
}

func TestHoldersShowTheirState(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h, ctx := k.Open(t, dsn, poolgate.Config{MaxConns: 4}), t.Context()
		named := func(s poolgate.LeaseState) context.Context { return poolgate.WithOperation(ctx, string(s)) }
		tx, err := h.Begin(named(poolgate.StateIdleInTx))
		Must(t, err)
		defer func() { Must(t, tx.Rollback()) }()
		rows, err := h.Query(named(poolgate.StateRowsUnread), "select 1 union select 2")
		Must(t, err)
		defer rows.Close()
		rows.Next()
		pinned, err := h.Pin(named(poolgate.StatePinned))
		Must(t, err)
		defer pinned.Release()
		go func() { _ = h.Exec(named(poolgate.StateInSQL), k.Sleep(time.Minute)) }()
		testdb.Eventually(t, "each holder to show its state", func() bool {
			right := 0
			for _, holder := range h.Gate.Holders() {
				if holder.Operation == string(holder.State) {
					right++
				}
			}
			return right == 4
		})
	})
}

func TestObserveModeNeverRefusesOrKills(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		db, _ := k.NewDB(t)
		r, dsn := db.Relay(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 1, Mode: poolgate.Observe, Classes: map[poolgate.Class]poolgate.ClassConfig{
			poolgate.Default: {MaxWait: time.Nanosecond, MaxStatement: time.Millisecond, MaxHold: time.Millisecond},
		}})
		r.Refuse(true)
		for range 5 {
			if err := h.Exec(t.Context(), "select 1"); err == nil || errors.Is(err, poolgate.ErrOverloaded) {
				t.Fatalf("got %v; want the driver's own error", err)
			}
		}
		r.Refuse(false)
		Must(t, h.Exec(t.Context(), k.Sleep(100*time.Millisecond)))
	})
}

func TestUnreachableDatabaseIsRefusedAndRejoined(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		db, _ := k.NewDB(t)
		r, dsn := db.Relay(t)
		r.Refuse(true)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 4})
		for call := range 200 {
			err := h.Exec(context.Background(), "select 1")
			if call < 3 && err != nil { // the driver's own error, until the breaker opens
				continue
			}
			if reasonOf(err) != poolgate.ReasonUnavailable || errors.Is(err, driver.ErrBadConn) {
				t.Fatalf("got %v; want it refused as unavailable", err)
			}
		}
		if s := h.Gate.Stats().Conns; s.Breaker != poolgate.BreakerOpen || s.Dials > 50 || s.LastDialError == "" {
			t.Errorf("%+v; want an open breaker and few dials", s)
		}
		r.Refuse(false)
		testdb.Eventually(t, "a probe to succeed", func() bool { return h.Gate.Stats().Conns.Idle == 1 })
		Must(t, h.Exec(t.Context(), "select 1"))
	})
}

func TestLiveConnectionsServeWhileDialsFail(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		db, _ := k.NewDB(t)
		r, dsn := db.Relay(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 4})
		h.Warm(t, 1)
		r.Refuse(true)
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				for range 5 {
					OK(t, h.Exec(t.Context(), k.Sleep(10*time.Millisecond)))
				}
			})
		}
		wg.Wait()
		if s := h.Gate.Stats().Conns; s.DialErrors == 0 || s.Breaker != poolgate.BreakerClosed {
			t.Errorf("%+v; want failed dials and a closed breaker", s)
		}
	})
}

func TestPoolsOnOneGateShareItsCap(t *testing.T) {
	Each(t, Postgres, func(t *testing.T, k Kind) {
		db, dsn := k.NewDB(t)
		first := k.Open(t, dsn, poolgate.Config{MaxConns: 3})
		second := Stdlib.OpenOn(t, first.Gate, dsn)
		peak := db.PeakBackends(t)
		for range 2 {
			first.Warm(t, 3)
			second.Warm(t, 3)
		}
		if n := peak(); n > 3 {
			t.Errorf("%d backends; want at most 3", n)
		}
		Must(t, first.Shutdown(t.Context()))
		if err := first.Exec(t.Context(), "select 1"); err == nil {
			t.Error("a closed pool ran a statement")
		}
		wantInt(t, second.Session, 1, "select 1")
		second.Close()
		if _, err := first.Gate.Acquire(t.Context()); reasonOf(err) != poolgate.ReasonClosed {
			t.Errorf("got %v; want the gate closed with its last pool", err)
		}
	})
}

func TestMinConnectionsAreOpenedAndReplaced(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		db, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 5, Conns: poolgate.ConnConfig{Min: 3, MaxLifetime: 300 * time.Millisecond}})
		testdb.Eventually(t, "two generations", func() bool { s := h.Gate.Stats().Conns; return s.ClosedLifetime >= 3 && s.Idle == 3 })
		h.Close()
		db.WaitBackends(t, 0)
	})
}
