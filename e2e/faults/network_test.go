package faults

import (
	"context"
	"database/sql/driver"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

// A freeze silences every open stream at one point of a call, and returns the
// call's result. The call's context ends after the freeze has begun.
type freeze func(ctx context.Context, t *testing.T, r *rig, h *Handle) <-chan error

func freezeWhileIdle(ctx context.Context, _ *testing.T, r *rig, h *Handle) <-chan error {
	r.relay.Freeze()
	return start(func() error { return h.Exec(ctx, "select 1") })
}

func freezeInQuery(ctx context.Context, _ *testing.T, r *rig, h *Handle) <-chan error {
	sprung := r.relay.WithholdReply(relay.Contains("needle"))
	result := start(func() error { _, err := h.Int(ctx, "select length(?)", "needle"); return err })
	<-sprung
	r.relay.Freeze()
	return result
}

func freezeInCommit(ctx context.Context, t *testing.T, r *rig, h *Handle) <-chan error {
	tx := h.MustBegin(ctx, t)
	sprung := r.relay.WithholdReply(relay.Commit)
	result := start(tx.Commit)
	<-sprung
	r.relay.Freeze()
	return result
}

func freezeInRollback(ctx context.Context, t *testing.T, r *rig, h *Handle) <-chan error {
	tx := h.MustBegin(ctx, t)
	r.relay.Freeze()
	return start(tx.Rollback)
}

func giveUpOn(t *testing.T, r *rig, h *Handle, f freeze, patience time.Duration) error {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	result := f(ctx, t, r, h)
	time.Sleep(500 * time.Millisecond)
	cancel()
	return resultWithin(patience, result)
}

func TestSilentNetworkHoldsNoCallAndNoSlot(t *testing.T) {
	t.Parallel()
	for name, f := range map[string]freeze{"idle": freezeWhileIdle, "query": freezeInQuery, "commit": freezeInCommit, "rollback": freezeInRollback} {
		t.Run(name, func(t *testing.T) {
			each(t, Servers, func(t *testing.T, r *rig) {
				const size = 4
				// The MySQL driver ends a transaction under no context, only under its own timeout.
				timesOut := r.Kind == MySQL && (name == "commit" || name == "rollback")
				if timesOut {
					r.dsn += "&readTimeout=1s"
				}
				h := r.open(t, poolgate.Config{MaxConns: size})
				h.Warm(t, size)
				if err := giveUpOn(t, r, h, f, slack); !r.Ended(err, context.Canceled) && (!timesOut || !errors.Is(err, mysql.ErrInvalidConn)) {
					t.Fatalf("got %v; want the context's error", err)
				}
				testdb.Within(t, 5*time.Second+slack, "service to resume", func() bool {
					began := time.Now()
					err := h.Exec(Within(t, 500*time.Millisecond), "select 1")
					AtMost(t, "a call with a deadline of 500ms", time.Since(began), 500*time.Millisecond+slack)
					return err == nil
				})
				Must(t, resultWithin(5*time.Second+slack, start(func() error { return pinAll(h, size) })))

				r.relay.Thaw()
				testdb.Eventually(t, "the frozen backends to go", func() bool {
					return h.Gate.Stats().Conns.WrittenOff == 0 && r.db.Backends(t) <= size+controls
				})
			})
		})
	}
}

// pinAll shows that n connections work at the same time.
func pinAll(h *Handle, n int) error {
	for range n {
		pinned, err := h.Pin(context.Background())
		if err != nil {
			return err
		}
		defer pinned.Release()
		if err := pinned.Exec(context.Background(), "select 1"); err != nil {
			return err
		}
	}
	return nil
}

func TestPlainCallsOutliveTheirContextOnASilentNetwork(t *testing.T) {
	each(t, []Kind{Pq, MySQL}, func(t *testing.T, r *rig) {
		Is(t, giveUpOn(t, r, r.plain(t, 1), freezeInCommit, time.Second), errStillRunning)
	})
}

// insertAfterRestart kills eight idle connections, and returns how many of 16
// inserts then fail.
func insertAfterRestart(t *testing.T, r *rig, h *Handle) (failed int) {
	r.db.Exec(t, "drop table if exists t")
	r.db.Exec(t, "create table t (n int)")
	h.Warm(t, 8)
	h.Warm(t, 8) // drivers ping what has been idle for a second
	r.db.Terminate(t)
	time.Sleep(100 * time.Millisecond)
	for n := range 16 {
		if h.Exec(t.Context(), "insert into t values (?)", n) != nil {
			failed++
		}
	}
	if rows, distinct := r.db.Int(t, "select count(*) from t"), r.db.Int(t, "select count(distinct n) from t"); rows != distinct || rows < 16-failed {
		t.Errorf("%d rows, %d distinct, after %d failures", rows, distinct, failed)
	}
	return failed
}

func TestDeadIdleConnectionsCostAtMostOneCall(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		AtMost(t, "failed inserts", insertAfterRestart(t, r, r.open(t, poolgate.Config{MaxConns: 8})), 1)
	})
}

func TestPlainDeadIdleConnectionsCostACallEach(t *testing.T) {
	each(t, []Kind{Pgx}, func(t *testing.T, r *rig) {
		h := r.plain(t, 8)
		// A busy machine can leave the connections idle for long enough to be pinged.
		testdb.Eventually(t, "several inserts to fail", func() bool { return insertAfterRestart(t, r, h) > 1 })
	})
}

// writes are the ways to send one statement with one marker for its placeholder.
var writes = map[string]func(ctx context.Context, r *rig, h *Handle, query, marker string) error{
	"literal": func(ctx context.Context, _ *rig, h *Handle, query, marker string) error {
		return h.Exec(ctx, strings.Replace(query, "?", "'"+marker+"'", 1))
	},
	"exec": func(ctx context.Context, _ *rig, h *Handle, query, marker string) error {
		return h.Exec(ctx, query, marker)
	},
	"query": func(ctx context.Context, _ *rig, h *Handle, query, marker string) error {
		_, err := h.Int(ctx, query, marker)
		return err
	},
	"prepared": func(ctx context.Context, r *rig, h *Handle, query, marker string) error {
		if h.DB == nil { // pgx prepares every statement
			return h.Exec(ctx, query, marker)
		}
		stmt, err := h.DB.PrepareContext(ctx, r.Bind(query))
		if err != nil {
			return err
		}
		defer stmt.Close()
		_, err = stmt.ExecContext(ctx, marker)
		return err
	},
}

// writeAndDie commits a row and then ends its own session.
const writeAndDie = "call write_and_die(?)"

func (r *rig) createWriteAndDie(t *testing.T) {
	body := "language plpgsql as $$ begin insert into t values (m); commit; perform pg_terminate_backend(pg_backend_pid()), pg_sleep(9); end $$"
	if r.Kind == MySQL {
		body = "begin insert into t values (m); kill connection_id(); end"
	}
	r.db.Exec(t, "create table t (marker text)")
	r.db.Exec(t, "create procedure write_and_die(m text) "+body)
}

func TestWriteWhoseReplyIsLostIsNeverRepeated(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		r.createWriteAndDie(t)
		h := r.open(t, poolgate.Config{MaxConns: 2})
		for way, write := range writes {
			for fault, query := range map[string]string{"reset": "insert into t values (?)", "terminated": writeAndDie} {
				marker := way + " " + fault
				if fault == "reset" {
					r.relay.DropReply(relay.Contains(marker))
				}
				err := write(t.Context(), r, h, query, marker)
				count := func() int { return r.db.Int(t, r.Bind("select count(*) from t where marker = ?"), marker) }
				testdb.Eventually(t, marker+" to commit", func() bool { return count() > 0 })
				if rows := count(); rows != 1 || err == nil || ReasonOf(err) != "" || errors.Is(err, driver.ErrBadConn) {
					t.Errorf("%s: %d rows, %v; want one row, and an error that invites no repeat", marker, rows, err)
				}
			}
		}
	})
}

func TestPlainPqRepeatsAWriteWhoseReplyIsLost(t *testing.T) {
	each(t, []Kind{Pq}, func(t *testing.T, r *rig) {
		r.createWriteAndDie(t)
		err := r.plain(t, 2).Exec(t.Context(), writeAndDie, "once")
		if rows := r.db.Int(t, "select count(*) from t"); rows < 2 {
			t.Errorf("%d rows, %v; want repeats", rows, err)
		}
	})
}

func TestPoolLeavesADemotedPrimary(t *testing.T) {
	const size, insert = 4, "insert into t values (1)"
	t.Parallel()
	eachServer(t, func(t *testing.T, old family) {
		type pools struct {
			*rig
			gated, plain *Handle
		}
		all := map[Kind]pools{}
		for _, k := range old.kinds {
			r := newRig(t, k)
			twin(t, old.admin, r.asUser(t))
			r.db.Exec(t, "create table t (n int)")
			Must(t, r.relay.Redirect(old.admin.Addr))
			p := pools{r, r.open(t, poolgate.Config{MaxConns: size}), r.plain(t, 1)}
			Must(t, p.plain.Exec(t.Context(), "create table t (n int)"))
			p.gated.Warm(t, size)
			Must(t, r.relay.Redirect(r.db.Addr))
			all[k] = p
		}
		if old.admin.Protocol == server.MySQLProtocol {
			old.admin.Exec(t, "set global read_only = 1")
		} else {
			old.admin.Exec(t, "alter system set default_transaction_read_only = on")
			old.admin.Exec(t, "select pg_reload_conf()")
		}

		together(t, old.kinds, func(t *testing.T, k Kind) {
			p := all[k]
			testdb.Eventually(t, "the demotion", func() bool { return p.plain.Exec(t.Context(), insert) != nil })
			failed := 0
			testdb.Within(t, 2*time.Second+slack, "a write on the new primary", func() bool {
				if p.gated.Exec(t.Context(), insert) != nil {
					failed++
				}
				return p.db.Int(t, "select count(*) from t") > 0
			})
			for _, pinned := range p.gated.Hold(t, size) {
				if pinned.Exec(t.Context(), insert) != nil {
					failed++
				}
			}
			AtMost(t, "failed writes", failed, size)                                           // one for each connection
			Equal(t, "rows on the new primary", p.db.Int(t, "select count(*) from t"), 1+size) // every connection has moved
			Fails(t, "a write on the plain pool, which does not move", p.plain.Exec(t.Context(), insert))
		})
	})
}

func TestWriteInAReadOnlyTransactionEvictsNothing(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		r.createAccount(t)
		h := r.open(t, poolgate.Config{MaxConns: 2})
		h.Warm(t, 2)
		for range 3 {
			tx, err := h.BeginReadOnly(t.Context())
			Must(t, err)
			Fails(t, "the write", tx.Exec(t.Context(), bump))
			Must(t, tx.Rollback())
		}
		Must(t, pinAll(h, 2))
		Equal(t, "dials", len(r.relay.Dials()), 2)
	})
}
