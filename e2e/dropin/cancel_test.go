package dropin

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/sqlgate"
)

// copyFrom copies into t(v) what next gives, until it gives "".
func (s subject) copyFrom(ctx context.Context, t *testing.T, h *Handle, next func() string) error {
	if s.Kind == MySQL {
		r, w := io.Pipe()
		go func() {
			defer w.Close()
			for v := next(); v != ""; v = next() {
				_, _ = io.WriteString(w, v+"\n") // it fails once the driver has given up
			}
		}()
		defer r.Close()
		mysql.RegisterReaderHandler(t.Name(), func() io.Reader { return r })
		defer mysql.DeregisterReaderHandler(t.Name())
		return h.Exec(ctx, "load data local infile 'Reader::"+t.Name()+"' into table t")
	}
	run := func(conn *pgx.Conn) error {
		_, err := conn.CopyFrom(ctx, pgx.Identifier{"t"}, []string{"v"}, pgx.CopyFromFunc(func() ([]any, error) {
			if v := next(); v != "" {
				return []any{v}, nil
			}
			return nil, nil
		}))
		return err
	}
	if h.Pgx != nil {
		return h.Pgx.AcquireFunc(ctx, func(conn *pgxpool.Conn) error { return run(conn.Conn()) })
	}
	conn, err := h.DB.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	return sqlgate.Raw(ctx, conn, func(c driver.Conn) error { return run(c.(*stdlib.Conn).Conn()) })
}

// hangUp returns a context, and a function that ends it and gives a driver time to notice.
func hangUp(t *testing.T) (context.Context, func()) {
	ctx, cancel := context.WithCancel(t.Context())
	return ctx, func() { cancel(); time.Sleep(500 * time.Millisecond) }
}

// lib/pq copies only in a transaction, which database/sql rolls back when its context ends.
func TestGraceDoesNotCoverWhatIsNotYetSent(t *testing.T) {
	each(t, []Kind{Pgx, PgxDB, Stdlib, MySQL}, bareAndGated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		db.Exec(t, "create table t (v text)")
		db.Exec(t, "create table u (n int)")
		cfg := s.config(2)
		cfg.Conns.Grace = soon // so that a busy machine cannot make it run out
		h := s.openWith(t, dsn, cfg)

		ctx, leave := hangUp(t)
		rows := 0
		err := s.copyFrom(ctx, t, h, func() string {
			if rows++; rows > 10 {
				leave()
				return ""
			}
			return "row"
		})
		Fails(t, "a copy that was cut short", err)
		Equal(t, "its rows", db.Int(t, "select count(*) from t"), 0)

		ctx, leave = hangUp(t)
		Fails(t, "an insert that was cancelled unsent", h.Exec(ctx, "insert into u values (?)", valuer(leave)))
		Equal(t, "its rows", db.Int(t, "select count(*) from u"), 0)
	})
}

func TestConnWaitsForARealConnection(t *testing.T) {
	each(t, SQL, bareAndGated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		h := s.open(t, dsn, 1)
		for range 3 { // later rounds find what earlier ones left in database/sql
			holder, err := h.DB.Conn(t.Context())
			Must(t, err)
			late, err := h.DB.Conn(Within(t, 200*time.Millisecond))
			if Is(t, err, context.DeadlineExceeded); err == nil {
				Must(t, late.Close())
			}
			next := start(t, func() error { return h.DB.PingContext(t.Context()) })
			Must(t, holder.PingContext(t.Context()))
			Must(t, errors.Join(holder.Close(), next()))
		}
	})
}

// Of the drivers, only lib/pq watches the context of BeginTx during later statements.
func TestTransactionsContextStopsItsStatements(t *testing.T) {
	each(t, []Kind{Pq}, bareAndGated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		h, slow := s.open(t, dsn, 1), s.Sleep(time.Minute)
		for name, run := range map[string]func(*sql.Tx) error{
			"Exec":     func(tx *sql.Tx) error { _, err := tx.Exec(slow); return err },
			"QueryRow": func(tx *sql.Tx) error { return tx.QueryRowContext(t.Context(), slow).Scan(new(int)) },
			"Stmt": func(tx *sql.Tx) error {
				stmt, err := tx.Prepare(slow)
				if err == nil {
					_, err = stmt.Exec()
				}
				return err
			},
		} {
			ctx, cancel := context.WithCancel(t.Context())
			tx, err := h.DB.BeginTx(ctx, nil)
			Must(t, err)
			result := start(t, func() error { return run(tx) })
			awaitSleeper(t, db)
			cancel()
			Fails(t, name, result())
			db.WaitRunning(t, 0)
		}
	})
}

func awaitSleeper(t *testing.T, db *testdb.DB) {
	testdb.Eventually(t, "the statement to run", func() bool {
		return db.Int(t, "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'") == 1
	})
}

type unencodable struct{}

func (unencodable) Value() (driver.Value, error) { return nil, errors.New("no value") }

func TestLateOrMissingTraceEventTouchesNoOtherStatement(t *testing.T) {
	each(t, []Kind{Pgx}, bareAndGated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		stoppable := func(on Session, meanwhile func()) {
			ctx, cancel := context.WithCancel(t.Context())
			result := start(t, func() error { return on.Exec(ctx, s.Sleep(time.Minute)) })
			awaitSleeper(t, db)
			meanwhile()
			cancel()
			Is(t, result(), context.Canceled)
			db.WaitRunning(t, 0)
		}
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		// In its exec and simple modes, pgx itself lets a late Close read the next holder's results.
		for _, mode := range []string{"cache_statement", "describe_exec"} {
			h := s.open(t, dsn+"&default_query_exec_mode="+mode, 1)
			for ctx, arg := range map[context.Context]any{ended: 1, t.Context(): unencodable{}} {
				tx, err := h.Pgx.Begin(t.Context())
				Must(t, err)
				var batch pgx.Batch
				batch.Queue("select $1::int", arg)
				results := tx.SendBatch(ctx, &batch)
				_ = tx.Rollback(t.Context()) // some failed batches take the connection along
				stoppable(h.Session, func() { Fails(t, "the batch", results.Close()) })
			}
			// pgx traces no end of a copy into a table that it cannot describe.
			Fails(t, "the copy", s.copyFrom(t.Context(), t, h, func() string { return "" }))
			stoppable(h.Session, func() {})
		}
	})
}

func TestCancelDuringTheAcquirePingKeepsTheConnection(t *testing.T) {
	each(t, onPgxpool, bareAndGated, func(t *testing.T, s subject) {
		db, _ := s.RecycledDB(t)
		r, dsn := db.Relay(t)
		config := PgxConfig(t, dsn, 1)
		config.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return true }
		h := s.onConfig(t.Context(), t, config)
		backend := h.MustInt(t, s.Backend())
		pinged := r.WithholdReply(relay.Contains("-- ping"))
		ctx, leave := hangUp(t)
		result := start(t, func() error { return h.Exec(ctx, "select 1") })
		Must(t, start(t, func() error { <-pinged; return nil })())
		leave()
		Is(t, result(), context.Canceled)
		r.Thaw()
		Equal(t, "the backend", h.MustInt(t, s.Backend()), backend)
	})
}

// holdsCap has a pool of two give up twelve times on a call that a lock blocks.
func holdsCap(t *testing.T, db *testdb.DB, h *Handle, blocked func(context.Context) error) {
	h.Warm(t, 2)
	peak, control := db.PeakBackends(t), 0
	for range 12 {
		Fails(t, "the blocked call", blocked(Within(t, 400*time.Millisecond)))
		control = max(control, h.Gate.Stats().Conns.Control) // one that answers slowly is closed
	}
	AtMost(t, "backends", peak()-control, 2)
}

func TestCapHoldsWhenLargeCopiesTimeOut(t *testing.T) {
	megabyte := strings.Repeat("x", 1<<20)
	each(t, onPgx, gated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		db.Exec(t, "create table t (v text)")
		lock(t, db, "lock table t in share mode")
		h := s.open(t, dsn, 2)
		holdsCap(t, db, h, func(ctx context.Context) error {
			rows := 0
			return s.copyFrom(ctx, t, h, func() string {
				if rows++; rows > 20 {
					return ""
				}
				return megabyte
			})
		})
	})
}

func TestCapHoldsWhenStatementsTimeOut(t *testing.T) {
	each(t, Servers, gated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		update := lockedRow(t, db)
		h := s.open(t, dsn, 2)
		holdsCap(t, db, h, func(ctx context.Context) error { return h.Exec(ctx, update) })
	})
}

// lockedRow returns a statement that waits for a lock until the test ends.
func lockedRow(t *testing.T, db *testdb.DB) string {
	const update = "update t set n = n + 1"
	db.Exec(t, "create table t (n int)")
	db.Exec(t, "insert into t values (1)")
	lock(t, db, update)
	return update
}
