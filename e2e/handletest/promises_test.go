package handletest_test

import (
	"context"
	"database/sql/driver"
	"errors"
	"strings"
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
	Equal(t, query, s.MustInt(t, query, args...), want)
}

func TestTransactionsCommitAndRollBack(t *testing.T) {
	Each(t, All, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h, ctx := k.Open(t, dsn, poolgate.Config{MaxConns: 2}), t.Context()
		Must(t, h.Exec(ctx, "create table t (n int)"))
		for n, commit := range []bool{true, false} {
			tx := h.MustBegin(ctx, t)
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
		if s := h.AwaitQuiet(t); s.Admitted != 6 || s.RolledBack != 1 || s.Conns.Dials != 2 || s.Conns.Idle != 2 {
			t.Errorf("admitted %d, rolled back %d, %+v; want 6, 1 and two connections, both idle", s.Admitted, s.RolledBack, s.Conns)
		}
	})
}

func TestBusyPoolNeverDialsPastItsCap(t *testing.T) {
	Each(t, All, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 3})
		Concurrently(t, 16, 60, func(worker int) error {
			got, err := h.Int(t.Context(), "select 0 + ?", worker)
			Equal(t, "the answer", got, worker)
			return err
		})
		if s := h.AwaitQuiet(t); s.Conns.Dials > 3 || s.Admitted != 16*60 {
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
				if waited := time.Since(start) >= maxWait; waited != (ReasonOf(err) == poolgate.ReasonMaxWait) || errors.Is(err, driver.ErrBadConn) {
					t.Errorf("after %v: %v", time.Since(start), err)
				}
				mu.Lock()
				defer mu.Unlock()
				reasons[ReasonOf(err)]++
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
			Must(t, h.Exec(poolgate.WithClass(Within(t, 10*time.Second), poolgate.Critical), "select 1"))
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
			err := h.Exec(Within(t, 300*time.Millisecond), query)
			if !k.Ended(err, context.DeadlineExceeded) {
				t.Fatalf("got %v; want the context's error", err)
			}
			return ReasonOf(err)
		}
		held := h.Hold(t, 1)
		if reason := timesOut("select 1"); reason != poolgate.ReasonExpired && reason != poolgate.ReasonDeadline {
			t.Errorf("busy pool: reason %q", reason)
		}
		held[0].Release()
		Equal(t, "the reason for a statement that was sent", timesOut(k.Sleep(time.Minute)), "")
		h.AwaitQuiet(t)
		db.WaitRunning(t, 0)
		r.SlowHandshakes(2 * time.Second)
		Equal(t, "the reason for a stalled handshake", ReasonOf(h.Exec(poolgate.WithBudget(t.Context(), 300*time.Millisecond), "select 1")), poolgate.ReasonConnecting)
	})
}

func TestResize(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		db, dsn := k.NewDB(t)
		db.Exec(t, "create table t (n int)")
		h, ctx := k.Open(t, dsn, poolgate.Config{MaxConns: 8}), t.Context()
		var txs []*Tx
		for n := range 8 {
			tx := h.MustBegin(ctx, t)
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
		backend := h.MustInt(t, k.Backend())
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		result := make(chan error)
		go func() { result <- h.Exec(ctx, k.Sleep(time.Second)) }()
		db.WaitStatement(t, k.Sleep(time.Second))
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
		tx := h.MustBegin(ctx, t)
		time.Sleep(600 * time.Millisecond)
		Must(t, tx.Exec(ctx, "select 1"))
		Must(t, tx.Commit())

		start := time.Now()
		err := h.Exec(ctx, slow)
		if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, poolgate.ErrStatementLimit) == (k == Pgx) || ReasonOf(err) != "" || time.Since(start) > 20*time.Second {
			t.Fatalf("after %v: %v; want a deadline error", time.Since(start), err)
		}
		if db != nil {
			db.WaitRunning(t, 0)
		}
		wantInt(t, h.Session, 1, "select 1")
		Equal(t, "abandoned leases", h.AwaitQuiet(t).Abandoned, 1)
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
		tx := h.MustBegin(ctx, t)
		Must(t, tx.Exec(ctx, "insert into t values (1)"))
		rows, err := tx.Query(ctx, "select n from t")
		Must(t, err)

		Equal(t, "rows that the next holder sees", h.MustInt(t, "select count(*) from t"), 0)
		rows.Close()
		Fails(t, "a late commit", tx.Commit())
		wantInt(t, h.Session, 0, "select count(*) from t")
		h.AwaitQuiet(t)
	})
}

func TestHoldersShowTheirState(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h, ctx := k.Open(t, dsn, poolgate.Config{MaxConns: 4}), t.Context()
		named := func(s poolgate.LeaseState) context.Context { return poolgate.WithOperation(ctx, string(s)) }
		tx := h.MustBegin(named(poolgate.StateIdleInTx), t)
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
			if ReasonOf(err) != poolgate.ReasonUnavailable || errors.Is(err, driver.ErrBadConn) {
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
		AtMost(t, "backends", peak(), 3)
		Must(t, first.Shutdown(t.Context()))
		Fails(t, "a statement on a closed pool", first.Exec(t.Context(), "select 1"))
		wantInt(t, second.Session, 1, "select 1")
		second.Close()
		_, err := first.Gate.Acquire(t.Context())
		Equal(t, "the gate after its last pool has closed", ReasonOf(err), poolgate.ReasonClosed)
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

func TestHoldersNameTheirBackend(t *testing.T) {
	Each(t, Servers, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 2})
		for i, conn := range h.Hold(t, 2) {
			got := h.Gate.Holders()[i].Backend
			wantInt(t, conn.Session, int(got.ID), k.Backend())
			if !strings.HasPrefix(got.ClientAddr, "127.0.0.1:") {
				t.Errorf("ClientAddr is %q", got.ClientAddr)
			}
		}
	})
}
