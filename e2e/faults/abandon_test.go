package faults

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/lib/pq"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/sqlgate"
)

// abandonUpdates makes 40 updates of a locked row time out, and returns how
// many of them were not refused.
func abandonUpdates(t *testing.T, h *Handle) int {
	h.Warm(t, 4)
	var sent atomic.Int32
	var wg sync.WaitGroup
	for range 40 {
		ctx := Within(t, 100*time.Millisecond)
		wg.Go(func() {
			err := h.Exec(ctx, bump)
			if ReasonOf(err) != "" {
				return
			}
			if sent.Add(1); !errors.Is(err, context.DeadlineExceeded) && dialect.KindOf(err) != dialect.Cancelled && !errors.Is(err, os.ErrDeadlineExceeded) {
				t.Errorf("got %v; want a timeout", err)
			}
		})
		time.Sleep(30 * time.Millisecond)
	}
	wg.Wait()
	return int(sent.Load())
}

func TestAbandonedStatementsAreStoppedWithinTheCap(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		unlock := r.lockAccount(t)
		r.asUser(t)
		h := r.open(t, poolgate.Config{MaxConns: 4, Conns: poolgate.ConnConfig{StopTimeout: time.Minute}}) // a stalled machine writes nothing off
		peak := r.db.PeakBackends(t)
		if sent := abandonUpdates(t, h); sent == 0 {
			t.Error("no update reached the server")
		}
		testdb.Within(t, time.Second+slack, "the updates to stop", func() bool { return r.db.Running(t) == 0 })
		AtMost(t, "backends", peak(), 4+controls)
		unlock()
		Equal(t, "abandoned updates that took effect", h.MustInt(t, "select n from account for update"), 0)
	})
}

func TestBackendsThatCannotBeStoppedDoNotPileUp(t *testing.T) {
	each(t, []Kind{MySQL}, func(t *testing.T, r *rig) {
		const size = 2
		unlock := r.lockAccount(t)
		r.asUser(t)
		nobody := strings.Replace(r.dsn, "@", "wrong@", 1)
		h := r.open(t, poolgate.Config{MaxConns: size, Conns: poolgate.ConnConfig{StopTimeout: 50 * time.Millisecond, ControlDSN: nobody}})
		testdb.Eventually(t, "a pool's worth to be written off, and another to wait", func() bool {
			_ = h.Exec(Within(t, 100*time.Millisecond), bump) // it times out, or is refused
			s := h.Gate.Stats().Conns
			return s.WrittenOff >= size && s.Stopping == size
		})
		for range 5 {
			_ = h.Exec(Within(t, 100*time.Millisecond), bump)
		}
		AtMost(t, "statements running", r.db.Running(t), 2*size)
		unlock()
		Must(t, h.Exec(t.Context(), "select 1"))
	})
}

func TestSessionCountsAgainstTheCapWhenItsCallerLeavesAfterTheLogin(t *testing.T) {
	each(t, []Kind{MySQL}, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 1, Conns: poolgate.ConnConfig{StopTimeout: time.Minute}})
		identifying := r.relay.WithholdRequest(relay.Contains("processlist"))
		ctx, cancel := context.WithCancel(t.Context())
		result := start(func() error { return h.Exec(ctx, "select 1") })
		<-identifying
		cancel()
		if err, s := resultWithin(slack, result), h.Gate.Stats().Conns; !errors.Is(err, context.Canceled) || s.Open != r.db.Backends(t) {
			t.Errorf("%v, %+v; want the context's error, and the session counted", err, s)
		}
		r.relay.Thaw()
		Must(t, h.Exec(t.Context(), "select 1"))
		Equal(t, "sessions", len(r.relay.Accepted()), 1)
	})
}

func TestPlainAbandonedStatementsPileUpAndCommit(t *testing.T) {
	each(t, []Kind{MySQL}, func(t *testing.T, r *rig) {
		unlock := r.lockAccount(t)
		h := r.plain(t, 4)
		testdb.Eventually(t, "backends to pass the pool's size", func() bool {
			abandonUpdates(t, h)
			return r.db.Backends(t) > 5
		})
		unlock()
		testdb.Eventually(t, "an abandoned update to commit", func() bool { return r.db.Int(t, "select n from account") > 0 })
	})
}

func TestFrozenControlConnectionIsEndedByTheNext(t *testing.T) {
	each(t, []Kind{MySQL}, func(t *testing.T, r *rig) {
		r.asUser(t)
		h := r.open(t, poolgate.Config{MaxConns: 1})
		for range 3 { // the first opens the control connection, and the others find it frozen
			abandon := r.running(t, h, r.Sleep(time.Minute))
			r.relay.Freeze()
			abandon()
			testdb.Eventually(t, "the control connection to be alone", func() bool {
				s := h.Gate.Stats().Conns
				return s.Open+s.WrittenOff == 0 && r.db.Backends(t) == 1
			})
		}
	})
}

func TestControlConnectionBehindADeadNetworkIsCountedUntilTheNextEndsIt(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		r.asUser(t)
		h := r.open(t, poolgate.Config{MaxConns: 1})
		control, err := conns.Control(h.Gate)
		Must(t, err)
		conn, err := control.Conn(t.Context())
		Must(t, err)
		r.relay.Freeze()
		r.relay.Refuse(true)
		_ = conn.Raw(func(any) error { return driver.ErrBadConn }) // as after a timeout
		if err, s := control.PingContext(t.Context()), h.Gate.Stats().Conns; err == nil || s.WrittenOff != 1 || r.db.Backends(t) != 1 {
			t.Errorf("%v, %+v; want the lost session reported", err, s)
		}
		r.relay.Refuse(false)
		Must(t, control.PingContext(t.Context()))
		r.db.WaitBackends(t, 1)
		if s := h.Gate.Stats().Conns; s.Control != 1 || s.WrittenOff != 0 {
			t.Errorf("%+v; want one control connection", s)
		}
	})
}

// afterLateCancel abandons a statement that ends by itself before the cancel
// reaches the server, and returns the result of the statement that follows.
func afterLateCancel(t *testing.T, r *rig, h *Handle) error {
	h.Warm(t, 1)
	_ = h.Exec(Within(t, 100*time.Millisecond), r.Sleep(300*time.Millisecond)) // either result is right
	interrupted, err := h.Int(t.Context(), r.Sleep(time.Second))
	if interrupted != 0 { // how MySQL's sleep says so
		return errors.New("the statement was interrupted")
	}
	return err
}

const cancelDelay = 600 * time.Millisecond

func TestLateCancelNeverHitsTheNextStatement(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		r.relay.DelayCancels(cancelDelay)
		slowRelay, slowDSN := r.db.Relay(t)
		slowRelay.SlowHandshakes(cancelDelay)
		// The slot is written off before the cancel lands, or nothing could follow in time.
		h := r.open(t, poolgate.Config{MaxConns: 1, Conns: poolgate.ConnConfig{ControlDSN: slowDSN, StopTimeout: 50 * time.Millisecond}})
		Must(t, afterLateCancel(t, r, h))
	})
}

// sessionless returns the DSN parameter with which a driver works behind a
// pooler in transaction mode.
func sessionless(k Kind) string {
	if k == Pq {
		return "&binary_parameters=yes"
	}
	return "&default_query_exec_mode=exec"
}

func TestLateCancelNeverHitsTheNextStatementBehindPgBouncer(t *testing.T) {
	each(t, Postgres, func(t *testing.T, r *rig) {
		bouncer := r.db.PgBouncer(t, server.PgBouncerOptions{PoolSize: 1})
		Must(t, r.relay.Redirect(bouncer.Addr))
		r.relay.DelayCancels(cancelDelay)
		r.dsn += sessionless(r.Kind)
		Must(t, afterLateCancel(t, r, r.open(t, poolgate.Config{MaxConns: 2})))
	})
}

func TestAbandonedStatementIsStoppedBehindPgBouncer(t *testing.T) {
	each(t, Postgres, func(t *testing.T, r *rig) {
		bouncer := r.db.PgBouncer(t, server.PgBouncerOptions{PoolSize: 2})
		Must(t, r.relay.Redirect(bouncer.Addr))
		r.dsn += sessionless(r.Kind)
		h := r.open(t, poolgate.Config{MaxConns: 2})
		abandon := r.running(t, h, r.Sleep(time.Minute))
		abandon()
		testdb.Within(t, time.Second+slack, "the statement to stop", func() bool { return r.db.Running(t) == 0 })
	})
}

// queuedAt returns a count of the clients that wait at a PgBouncer.
func queuedAt(t *testing.T, bouncer *server.PgBouncer) func() int {
	config, err := pgconn.ParseConfig(bouncer.DSN())
	Must(t, err)
	config.Database = "pgbouncer"
	console, err := pgconn.ConnectConfig(t.Context(), config)
	Must(t, err)
	t.Cleanup(func() { console.Close(context.Background()) })
	return func() (n int) {
		results, err := console.Exec(t.Context(), "show clients").ReadAll()
		Must(t, err)
		state := slices.IndexFunc(results[0].FieldDescriptions, func(f pgconn.FieldDescription) bool { return f.Name == "state" })
		for _, client := range results[0].Rows {
			if string(client[state]) == "waiting" {
				n++
			}
		}
		return n
	}
}

// abandonInQueue sends four updates to a PgBouncer whose only server is taken,
// and leaves each. It then frees the server.
func abandonInQueue(t *testing.T, r *rig, open func() (*Handle, func(context.Context) error)) {
	r.createAccount(t)
	bouncer := r.db.PgBouncer(t, server.PgBouncerOptions{PoolSize: 1})
	queued := queuedAt(t, bouncer)
	r.dsn = bouncer.DSN() + sessionless(r.Kind)
	blocker := r.plain(t, 1).MustBegin(t.Context(), t)
	h, update := open()
	for try := 1; try <= 4; try++ {
		abandon := r.abandonable(t, update)
		if try <= 2 {
			testdb.Eventually(t, "the update to queue", func() bool { return queued() == try })
		} else {
			time.Sleep(200 * time.Millisecond)
		}
		abandon()
	}
	reported := func() int { s := h.Gate.Stats().Conns; return s.Stopping + s.WrittenOff }
	if n := queued(); n > 2 || reported() != n {
		t.Errorf("%d clients wait; want two, and each reported: %+v", n, h.Gate.Stats().Conns)
	}
	Must(t, blocker.Rollback())
	testdb.Eventually(t, "the queue to empty", func() bool { return reported() == 0 })
	Must(t, update(t.Context()))
	Equal(t, "updates that took effect", r.db.Int(t, "select n from account for update"), 1)
}

func TestAbandonedClientsNeitherPileUpInPgBouncersQueueNorRunLater(t *testing.T) {
	each(t, Postgres, func(t *testing.T, r *rig) {
		abandonInQueue(t, r, func() (*Handle, func(context.Context) error) {
			h := r.open(t, poolgate.Config{MaxConns: 1, Conns: poolgate.ConnConfig{StopTimeout: 20 * time.Millisecond}})
			return h, func(ctx context.Context) error { return h.Exec(ctx, bump) }
		})
	})
}

func TestControlConnectionsDoNotPileUpInPgBouncersQueue(t *testing.T) {
	each(t, []Kind{Pgx}, func(t *testing.T, r *rig) {
		abandonInQueue(t, r, func() (*Handle, func(context.Context) error) {
			h := r.open(t, poolgate.Config{MaxConns: 1})
			control, err := conns.Control(h.Gate)
			Must(t, err)
			return h, func(ctx context.Context) error { _, err := control.ExecContext(ctx, bump); return err }
		})
	})
}

// lossy fails its second dial, so that the driver's own cancel request is never sent.
type lossy struct{ dials atomic.Int32 }

func (d *lossy) Dial(network, address string) (net.Conn, error) {
	if d.dials.Add(1) == 2 {
		return nil, errors.New("no second dial")
	}
	return net.Dial(network, address)
}

func (d *lossy) DialTimeout(network, address string, _ time.Duration) (net.Conn, error) {
	return d.Dial(network, address)
}

func TestAbandonedStatementIsStoppedWhenTheDriverSendsNoCancel(t *testing.T) {
	each(t, []Kind{Pq}, func(t *testing.T, r *rig) {
		connector, err := pq.NewConnector(r.dsn)
		Must(t, err)
		connector.Dialer(new(lossy))
		pool, err := sqlgate.New(connector, r.log.Attach(poolgate.Config{MaxConns: 1}))
		h := r.OfSQL(t, pool, err)
		abandon := r.running(t, h, r.Sleep(time.Minute))
		abandon()
		r.db.WaitRunning(t, 0)
	})
}

// cancellingConfig has pgx keep a connection after sending a cancel request.
func cancellingConfig(t *testing.T, r *rig) *pgxpool.Config {
	config := PgxConfig(t, r.dsn, 1)
	config.ConnConfig.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.CancelRequestContextWatcherHandler{Conn: conn, DeadlineDelay: time.Minute}
	}
	r.relay.DelayCancels(cancelDelay)
	return config
}

func TestUsersOwnCancelRequestNeverHitsTheNextStatement(t *testing.T) {
	each(t, []Kind{Pgx, PgxDB}, func(t *testing.T, r *rig) {
		pool, err := pgxgate.New(t.Context(), cancellingConfig(t, r), r.log.Attach(poolgate.Config{}))
		h := r.OfPgx(t, pool, err)
		Must(t, afterLateCancel(t, r, h))

		backend := h.MustInt(t, r.Backend())
		ctx, cancel := context.WithCancel(t.Context())
		result := start(func() error { return h.Exec(ctx, r.Sleep(time.Minute)) })
		r.db.WaitStatement(t, r.Sleep(time.Minute))
		cancel()
		if err := <-result; dialect.SQLState(err) != "57014" || h.MustInt(t, r.Backend()) != backend {
			t.Errorf("got %v; want a cancel that has landed to cost no connection", err)
		}
	})
}

func TestPlainLateCancelHitsTheNextStatement(t *testing.T) {
	each(t, []Kind{Pgx}, func(t *testing.T, r *rig) {
		pool, err := pgxpool.NewWithConfig(t.Context(), cancellingConfig(t, r))
		Must(t, err)
		defer pool.Close()
		testdb.Eventually(t, "a statement to be hit", func() bool {
			_, _ = pool.Exec(Within(t, 100*time.Millisecond), r.Sleep(300*time.Millisecond)) // either result will do
			_, err := pool.Exec(t.Context(), r.Sleep(time.Second))
			return dialect.SQLState(err) == "57014"
		})
	})
}

func TestKillAfterFailoverSparesTheSessionWithTheSameID(t *testing.T) {
	each(t, []Kind{MySQL}, func(t *testing.T, r *rig) {
		next, _ := testdb.PrivateMySQL(t, nil)
		user := r.asUser(t)
		twin(t, next, user)
		user.Addr = next.Addr
		strangers, err := sql.Open(user.Driver(), user.DSN())
		Must(t, err)
		defer strangers.Close()
		strangers.SetMaxOpenConns(1)
		newID := func(db *sql.DB) (id int) {
			db.SetMaxIdleConns(0)
			db.SetMaxIdleConns(1)
			Must(t, db.QueryRow(r.Backend()).Scan(&id))
			return id
		}
		for floor := newID(strangers); newID(r.db.Observer) < floor; {
		}
		h := r.open(t, poolgate.Config{MaxConns: 1})
		id := h.MustInt(t, r.Backend())
		for newID(strangers) != id {
		}

		abandon := r.running(t, h, r.Sleep(time.Minute))
		var interrupted, survivor int
		stranger := start(func() error {
			return strangers.QueryRow("select sleep(2), connection_id()").Scan(&interrupted, &survivor)
		})
		Must(t, r.relay.Redirect(next.Addr))
		abandon()
		Equal(t, "control connections, which show that a kill was tried", h.AwaitQuiet(t).Conns.Control, 1)
		if err := <-stranger; err != nil || interrupted != 0 || survivor != id {
			t.Errorf("session %d on the new server: interrupted %d, %v", survivor, interrupted, err)
		}
	})
}

// keepsBackend lets a transaction's context end before its rollback, and
// reports whether the same session serves afterwards.
func keepsBackend(t *testing.T, r *rig, h *Handle) bool {
	before := h.MustInt(t, r.Backend())
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	tx := h.MustBegin(ctx, t)
	Must(t, tx.Exec(ctx, bump))
	cancel()
	_ = tx.Rollback() // database/sql may have done it already
	Equal(t, "n after a rollback", h.MustInt(t, "select n from account for update"), 0)
	return h.MustInt(t, r.Backend()) == before
}

func TestRollbackWithADeadContextKeepsTheConnection(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 1})
		r.createAccount(t)
		// A busy machine can stall one rollback past its time. A plain pool loses every time.
		testdb.Eventually(t, "a rollback to keep its connection", func() bool { return keepsBackend(t, r, h) })
	})
}

func TestPlainRollbackWithADeadContextCostsTheConnection(t *testing.T) {
	each(t, []Kind{Pgx, Stdlib}, func(t *testing.T, r *rig) {
		r.createAccount(t)
		Equal(t, "the connection was kept", keepsBackend(t, r, r.plain(t, 1)), false)
	})
}
