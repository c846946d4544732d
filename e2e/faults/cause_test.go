package faults

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/internal/pool/conns"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

const secretBump = "update account set n = n + 1 where id = ? and 'hunter2' <> 'x'"

// pileUp sends more writes than the pool has room for, and waits until one of them shows the wanted cause.
func pileUp(t *testing.T, r *rig, h *Handle, wanted func(poolgate.Holder) bool) (found poolgate.Holder) {
	t.Helper()
	ctx, cancel := context.WithCancel(named(t, "pay"))
	var writes sync.WaitGroup
	t.Cleanup(writes.Wait)
	t.Cleanup(cancel)
	for range h.Gate.Stats().MaxConns + 1 {
		writes.Go(func() { _ = h.Exec(ctx, secretBump, 1) }) // the table shows what became of it
	}
	defer func() {
		if t.Failed() {
			t.Logf("holders: %#v\nlog: %s", h.Gate.Holders(), r.log.With())
		}
	}()
	testdb.Eventually(t, "the cause", func() bool {
		for _, found = range h.Gate.Holders() {
			if found.Statement != "" && wanted(found) {
				return true
			}
		}
		return false
	})
	Has(t, found.Statement, "update account set n = n + ? where id = ", "and ? <> ?")
	t.Cleanup(func() { Equal(t, "log lines with a value", len(r.log.With("hunter2")), 0) })
	return found
}

func TestStuckStatementsNameThePoolsOwnLease(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		r.createAccount(t)
		user := r.asUser(t)
		if r.Kind == MySQL {
			r.db.Exec(t, "grant process on *.* to "+user.User)
			r.db.Exec(t, "grant select on performance_schema.* to "+user.User)
		}
		h := r.open(t, poolgate.Config{MaxConns: 3})
		var site string
		tx := h.MustBegin(At(named(t, "export"), &site), t)
		defer func() { _ = tx.Rollback() }()
		Must(t, tx.Exec(t.Context(), bump))
		id := tx.MustInt(t, r.Backend())

		got := pileUp(t, r, h, func(h poolgate.Holder) bool { return h.Blocker != nil })
		b := got.Blocker
		if got.Lock != "row" || got.Unseen != "" || b.ID != uint64(id) || b.User != user.User || b.State != "idle in tx" ||
			b.TxAge < time.Second || b.Operation != "export" || !strings.HasSuffix(b.Site, site) {
			t.Errorf("got %#v behind %+v; want session %d at %s", got, b, id, site)
		}
		r.log.Await(t, "stuck behind a lock", "operation=pay", "update account", "lock=row", fmt.Sprint("blocker.id=", id), "blocker.own_lease=true", site)

		cancelOperation(h, b.Operation)
		testdb.Eventually(t, "the writes to go through", func() bool { return r.db.Int(t, "select n from account") == 4 })
	})
}

func TestAnOrdinaryUserIsToldWhatItCannotSee(t *testing.T) {
	each(t, []Kind{Pgx, MySQL}, func(t *testing.T, r *rig) {
		defer r.lockAccount(t)()
		r.asUser(t)
		h := r.open(t, poolgate.Config{MaxConns: 2})
		if r.Kind == MySQL {
			got := pileUp(t, r, h, func(h poolgate.Holder) bool { return strings.Contains(h.Unseen, "PROCESS") })
			Equal(t, "the blocker", got.Blocker, nil)
			return
		}
		got := pileUp(t, r, h, func(h poolgate.Holder) bool { return h.Blocker != nil })
		Has(t, got.Unseen, "pg_monitor")
		holder := r.db.Int(t, "select pid from pg_stat_activity where datname = current_database() and usename = current_user and state = 'idle in transaction'")
		if b := got.Blocker; b.ID != uint64(holder) || b.User == "" || b.State != "hidden" || b.Site != "" {
			t.Errorf("got %+v; want session %d, hidden", b, holder)
		}
	})
}

func TestStuckStatementsNameATableLock(t *testing.T) {
	each(t, []Kind{Pq, MySQL}, func(t *testing.T, r *rig) {
		r.createAccount(t)
		lock, unlock, want := "begin; lock table account", "rollback", "RowExclusiveLock on public.account"
		if r.Kind == MySQL {
			lock, unlock, want = "lock tables account write", "unlock tables", "table metadata lock"
		}
		locker := Got(r.db.Observer.Conn(t.Context()))
		defer locker.Close()
		Got(locker.ExecContext(t.Context(), lock))
		defer func() { Got(locker.ExecContext(t.Context(), unlock)) }()
		var id uint64
		Must(t, locker.QueryRowContext(t.Context(), r.Backend()).Scan(&id))
		h := r.open(t, poolgate.Config{MaxConns: 2})
		got := pileUp(t, r, h, func(h poolgate.Holder) bool { return h.Lock == want })
		if r.db.IsMariaDB() {
			Has(t, got.Unseen, "who holds the lock", "performance_schema is off")
		} else if got.Blocker == nil || got.Blocker.ID != id {
			t.Errorf("got %+v, %q; want session %d", got.Blocker, got.Unseen, id)
		}
	})
}

func TestBehindPgBouncerNoSessionIsNamed(t *testing.T) {
	each(t, []Kind{Pgx}, func(t *testing.T, r *rig) {
		defer r.lockAccount(t)()
		r.dsn = r.db.PgBouncer(t, server.PgBouncerOptions{}).DSN() + "&default_query_exec_mode=exec"
		h := r.open(t, poolgate.Config{MaxConns: 3})
		got := pileUp(t, r, h, func(h poolgate.Holder) bool { return strings.Contains(h.Unseen, "pooler") })
		Equal(t, "the blocker", got.Blocker, nil)
		r.log.Await(t, "is stuck", "update account", "unseen=")
	})
}

func TestWritesThatTimeOutOnALockAreExplained(t *testing.T) {
	each(t, []Kind{PgxDB, MySQL}, func(t *testing.T, r *rig) {
		defer r.lockAccount(t)()
		h := r.open(t, poolgate.Config{MaxConns: 8})
		// The deadlines grow, so that a slow machine has time to ask too.
		for deadline := 150 * time.Millisecond; len(r.log.With("behind a lock", "operation=pay", "lock=row", "blocker.id=")) == 0; deadline += deadline / 4 {
			if deadline > 10*time.Second {
				t.Fatalf("no cause was logged: %s", r.log.With())
			}
			Fails(t, "a write", h.Exec(poolgate.WithOperation(Within(t, deadline), "pay"), bump))
		}
	})
}

func TestLongQueryOnAnIdlePoolOpensNoOtherSession(t *testing.T) {
	each(t, []Kind{Pgx, MySQL}, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 2})
		for _, query := range []string{"select 1", r.Sleep(2500 * time.Millisecond)} {
			Must(t, h.Exec(t.Context(), query))
		}
		Equal(t, "sessions", len(r.relay.Dials()), 1)
		Equal(t, "log lines", len(r.log.With()), 0)
	})
}

func TestAskingForCapacityEndsOnASilentNetwork(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 2})
		Got(conns.CapacityOf(t.Context(), h.Gate))
		r.relay.FreezeAll()
		defer r.relay.Thaw()
		ctx := Within(t, 100*time.Millisecond)
		err := resultWithin(30*time.Second, start(func() error { _, err := conns.CapacityOf(ctx, h.Gate); return err }))
		if err == nil || errors.Is(err, errStillRunning) {
			t.Errorf("got %v; want a failure at the deadline", err)
		}
	})
}
