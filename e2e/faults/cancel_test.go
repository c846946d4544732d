package faults

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/internal/gate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/testdb"
)

func named(t *testing.T, operation string) context.Context {
	return poolgate.WithOperation(t.Context(), operation)
}

func cancelOperation(h *Handle, operation string) gate.Cancellation {
	return (*gate.Gate)(h.Gate).Cancel(operation)
}

func TestCancelStopsOneOperationsStatementsAndNoOthers(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		unlock := r.lockAccount(t)
		defer unlock()
		r.asUser(t)
		h := r.open(t, poolgate.Config{MaxConns: 8, Conns: poolgate.ConnConfig{StopTimeout: time.Minute}})
		run := func(operation, query string) <-chan error {
			return start(func() error { return h.Exec(named(t, operation), query) })
		}
		write, read, bystander := run("export", bump), run("export", r.Sleep(time.Hour)), run("pay", bump)
		testdb.Eventually(t, "three statements", func() bool {
			return r.db.Running(t) >= 3 && lent(h) == 3
		})
		function, _, _ := strings.Cut(h.Gate.Holders()[0].Site, " ")
		Equal(t, "by the function that both share", cancelOperation(h, function), gate.Cancellation{})
		Equal(t, "the count", cancelOperation(h, "export"), gate.Cancellation{Stopped: 2})
		Is(t, <-write, poolgate.ErrCancelled)
		Is(t, <-read, poolgate.ErrCancelled)
		testdb.Eventually(t, "their backends to stop", func() bool { return h.Gate.Stats().Running == 1 && r.db.Running(t) == 1 })
		unlock()
		Must(t, <-bystander)
		Equal(t, "updates", h.MustInt(t, "select n from account for update"), 1)
	})
}

// lent counts the leases that have their connections.
func lent(h *Handle) (n int) {
	for _, holder := range h.Gate.Holders() {
		if holder.Backend.ID != 0 {
			n++
		}
	}
	return n
}

func TestCancelRollsBackAnIdleTransaction(t *testing.T) {
	each(t, All, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 4})
		Must(t, h.Exec(t.Context(), "create table account (id int primary key, n int)"))
		Must(t, h.Exec(t.Context(), "insert into account values (1, 0)"))
		tx := h.MustBegin(named(t, "export"), t)
		Must(t, tx.Exec(t.Context(), "update account set n = 100"))
		waiter := start(func() error { return h.Exec(named(t, "pay"), bump) })
		Equal(t, "the count", cancelOperation(h, "export"), gate.Cancellation{Stopped: 1})
		Must(t, <-waiter)
		Is(t, tx.Commit(), poolgate.ErrCancelled)
		Equal(t, "the balance", h.MustInt(t, "select n from account"), 1)
		h.AwaitQuiet(t)
	})
}

func TestCancelSparesACommitThatWasSent(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		r.createAccount(t)
		h := r.open(t, poolgate.Config{MaxConns: 2})
		cancelDuring := func(commit func() error) {
			t.Helper()
			sent, proceed := make(chan struct{}), make(chan struct{})
			hold := sync.OnceFunc(func() { close(sent); <-proceed })
			r.relay.DropRequest(func(request []byte) bool { // it only holds the COMMIT up
				if relay.Commit(request) {
					hold()
				}
				return false
			})
			committed := start(commit)
			<-sent
			count := cancelOperation(h, "pay")
			close(proceed)
			Equal(t, "the count", count, gate.Cancellation{Committing: 1})
			Must(t, <-committed)
		}
		tx := h.MustBegin(named(t, "pay"), t)
		Must(t, tx.Exec(t.Context(), bump))
		cancelDuring(tx.Commit)
		h.AwaitQuiet(t)

		pinned := Got(h.Pin(named(t, "pay")))
		defer pinned.Release()
		Must(t, pinned.Exec(t.Context(), "BEGIN"))
		Must(t, pinned.Exec(t.Context(), bump))
		cancelDuring(func() error { return pinned.Exec(t.Context(), "COMMIT") })
		Equal(t, "the balance", r.db.Int(t, "select n from account"), 2)
		Equal(t, "once it has committed", cancelOperation(h, "pay"), gate.Cancellation{Stopped: 1})
	})
}

// On a pool of one, each connection that a cancel aims at goes straight to a bystander.
func TestCancelNeverReachesTheNextHolderOrMisreportsACommit(t *testing.T) {
	each(t, []Kind{Pgx, PgxDB, MySQL}, func(t *testing.T, r *rig) {
		r.createAccount(t)
		h := r.open(t, poolgate.Config{MaxConns: 1, Conns: poolgate.ConnConfig{StopTimeout: time.Minute}})
		var commits, cancelled atomic.Int64
		bystanders := StartCrowd(t, 2, func() error {
			err := h.Exec(named(t, "pay"), "select 1")
			OK(t, err)
			return err
		})
		victim := StartCrowd(t, 1, func() error {
			tx, err := h.Begin(named(t, "export"))
			if err == nil {
				if err = tx.Exec(t.Context(), bump); err == nil {
					err = tx.Commit()
				}
				_ = tx.Rollback() // it may have ended
			}
			if errors.Is(err, poolgate.ErrCancelled) {
				cancelled.Add(1)
				return nil
			} else if OK(t, err); err == nil {
				commits.Add(1)
			}
			return err
		})
		testdb.Eventually(t, "some of each outcome", func() bool {
			if commits.Load() > cancelled.Load() {
				cancelOperation(h, "export")
			}
			return cancelled.Load() >= 5
		})
		Must(t, errors.Join(victim.Stop(), bystanders.Stop()))
		Equal(t, "commits", int64(h.MustInt(t, "select n from account for update")), commits.Load())
	})
}

func TestCancelEndsAPinnedConnectionForGood(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 1})
		pinned, err := h.Pin(named(t, "export"))
		Must(t, err)
		defer pinned.Release()
		Equal(t, "the count", cancelOperation(h, "export"), gate.Cancellation{Stopped: 1})
		Must(t, h.Exec(t.Context(), "select 1"))
		Is(t, pinned.Exec(t.Context(), "select 1"), poolgate.ErrCancelled)
		Fails(t, "a later call on it", pinned.Exec(t.Context(), "select 1"))
		pinned.Release()
		Must(t, h.Exec(t.Context(), "select 1"))
	})
}
