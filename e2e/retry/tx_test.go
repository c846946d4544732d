package retry_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/retry"
)

var errBusiness = errors.New("insufficient funds")

// notes is a table with no constraint, so a write that is repeated shows.
type notes[T any] struct{ *Env[T] }

func withNotes[T any](t *testing.T, e *Env[T]) notes[T] {
	e.Server.Exec(t, "CREATE TABLE notes (note varchar(40))")
	return notes[T]{e}
}

func (n notes[T]) write(note string) func(context.Context, T) error {
	return func(ctx context.Context, tx T) error { return n.Exec(ctx, tx, "INSERT INTO notes VALUES (?)", note) }
}

// writeThen writes a note and then does what next does.
func (n notes[T]) writeThen(note string, next func(context.Context, T) error) func(context.Context, T) error {
	return func(ctx context.Context, tx T) error {
		if err := n.write(note)(ctx, tx); err != nil {
			return err
		}
		return next(ctx, tx)
	}
}

// want checks the notes, given in alphabetical order, and that no connection is held.
func (n notes[T]) want(t *testing.T, want string) {
	t.Helper()
	var got sql.NullString
	Must(t, n.Server.Observer.QueryRow(n.Pick(
		"SELECT string_agg(note, ' ' ORDER BY note) FROM notes",
		"SELECT group_concat(note ORDER BY note SEPARATOR ' ') FROM notes")).Scan(&got))
	Equal(t, "notes", got.String, want)
	testdb.Eventually(t, "every connection to be free", func() bool { return n.InUse() == 0 })
}

func fail[T any](context.Context, T) error { return errBusiness }

func TestEveryExitEndsTheTransaction(t *testing.T) { Each(t, Everywhere, everyExit, everyExit) }

func everyExit[T any](t *testing.T, e *Env[T]) {
	e = e.On(t, e.DSN, 1)
	n, ctx := withNotes(t, e), t.Context()
	backend := func() (id int) {
		Must(t, e.DB.Tx(ctx, func(ctx context.Context, tx T) error {
			return e.Scan(ctx, tx, e.Pick("SELECT pg_backend_pid()", "SELECT connection_id()"), &id)
		}))
		return id
	}
	first := backend()
	Must(t, e.DB.Tx(ctx, n.write("kept")))
	Equal(t, "the function's error", e.DB.Tx(ctx, n.writeThen("error", fail)), errBusiness)

	func() {
		defer func() { Equal(t, "panic", recover(), "boom") }()
		_ = e.DB.Tx(ctx, n.writeThen("panic", func(context.Context, T) error { panic("boom") }))
	}()

	var wg sync.WaitGroup
	wg.Go(func() {
		_ = e.DB.Tx(ctx, n.writeThen("goexit", func(context.Context, T) error { runtime.Goexit(); return nil }))
	})
	wg.Wait()

	leaving, leave := context.WithCancel(ctx)
	defer leave()
	Is(t, e.DB.Tx(leaving, n.writeThen("left", func(context.Context, T) error { leave(); return nil })), context.Canceled)
	Is(t, e.DB.Tx(leaving, n.write("late")), context.Canceled)
	n.want(t, "kept")

	// The session is as it was: a statement on the pool commits by itself.
	Must(t, e.ExecOnPool(ctx, "INSERT INTO notes VALUES ('pool')"))
	n.want(t, "kept pool")
	Equal(t, "the backend, which no rollback should cost", backend(), first)

	if e.DB.With(retry.Options{ReadOnly: true}).Tx(ctx, n.write("read-only")) == nil {
		t.Error("a read-only transaction took a write")
	}
}

func TestNestedCallsJoinThroughSavepoints(t *testing.T) {
	Each(t, Everywhere, nestedCalls, nestedCalls)
}

func nestedCalls[T any](t *testing.T, e *Env[T]) {
	e = e.On(t, e.DSN, 1) // a second connection would never come
	n, other := withNotes(t, e), e.NewDB(t, retry.Config{})

	Must(t, e.DB.Tx(t.Context(), n.writeThen("a", func(ctx context.Context, tx T) error {
		Must(t, other.Tx(ctx, n.writeThen("b", func(ctx context.Context, _ T) error {
			Equal(t, "inner error", e.DB.Tx(ctx, n.writeThen("undone", fail)), errBusiness)
			return e.DB.Tx(ctx, n.write("c"))
		})))
		if e.DB.Tx(ctx, func(ctx context.Context, tx T) error { return e.Exec(ctx, tx, "SELEC") }) == nil {
			t.Error("bad SQL succeeded")
		}
		func() {
			defer func() { Equal(t, "panic", recover(), "boom") }()
			_ = e.DB.Tx(ctx, n.writeThen("panic", func(context.Context, T) error { panic("boom") }))
		}()
		err := e.DB.With(retry.Options{Isolation: sql.LevelSerializable}).Tx(ctx, n.write("stricter"))
		Says(t, err, "Serializable")
		return n.write("d")(ctx, tx)
	})))
	n.want(t, "a b c d")

	var escaped context.Context
	Is(t, e.DB.Tx(t.Context(), func(ctx context.Context, _ T) error {
		escaped = ctx
		Must(t, e.DB.Tx(ctx, n.write("inner")))
		return errBusiness
	}), errBusiness)
	Is(t, e.DB.Tx(escaped, n.write("orphan")), retry.ErrRolledBack)
	n.want(t, "a b c d")

	Must(t, e.DB.Tx(t.Context(), func(ctx context.Context, _ T) error {
		escaped = ctx
		return e.DB.Tx(ctx, func(context.Context, T) error {
			if e.DB.Tx(ctx, n.write("overlapping")) == nil {
				t.Error("two nested calls ran side by side")
			}
			return nil
		})
	}))
	Must(t, e.DB.Tx(escaped, n.write("e")))
	n.want(t, "a b c d e")
}

func TestNestedReadOnlyCallWritesNothing(t *testing.T) {
	Each(t, Everywhere, nestedReadOnly, nestedReadOnly)
}

func nestedReadOnly[T any](t *testing.T, e *Env[T]) {
	e = e.On(t, e.DSN, 1)
	n, reads := withNotes(t, e), e.DB.With(retry.Options{ReadOnly: true})
	read := func(ctx context.Context, tx T) error { return e.Exec(ctx, tx, "SELECT 1") }
	Must(t, e.DB.Tx(t.Context(), n.writeThen("a", func(ctx context.Context, tx T) error {
		if reads.Tx(ctx, n.write("read-only")) == nil {
			t.Error("a nested read-only call took a write")
		}
		Equal(t, "a read was turned down", reads.Tx(ctx, read) != nil, e.MySQL())
		Must(t, e.DB.Tx(ctx, n.write("b")))
		return n.write("c")(ctx, tx)
	})))
	Must(t, reads.Tx(t.Context(), func(ctx context.Context, _ T) error { return reads.Tx(ctx, read) }))
	Must(t, e.DB.Tx(t.Context(), n.write("d")))
	n.want(t, "a b c d")
}

func TestOnlyTheOutermostCallRetries(t *testing.T) { Each(t, Everywhere, outermost, outermost) }

func outermost[T any](t *testing.T, e *Env[T]) {
	n := withNotes(t, e)
	var outer, inner int
	Must(t, e.DB.Tx(t.Context(), n.writeThen("outer", func(ctx context.Context, tx T) error {
		outer++
		err := e.DB.Tx(ctx, func(ctx context.Context, tx T) error {
			if inner++; inner < 3 {
				return e.Exec(ctx, tx, e.Conflict())
			}
			return n.write("inner")(ctx, tx)
		})
		if err == nil {
			return nil
		}
		// The error is ignored, but the transaction is gone.
		Is(t, e.DB.Tx(ctx, n.write("nested")), retry.ErrRolledBack)
		late := n.write("late")(ctx, tx)
		if late == nil {
			t.Error("a transaction that was rolled back took a statement")
		}
		if outer == 1 {
			return late
		}
		return nil
	})))
	Equal(t, "runs of the outer function", outer, 3)
	Equal(t, "runs of the inner function", inner, 3)
	n.want(t, "inner outer")
}

// deadlock has two transactions update two rows in opposite orders. It calls
// victim with the error that one of them gets, and returns the calls' errors.
func deadlock[T any](t *testing.T, n notes[T], victim func(context.Context, T, error) error) []error {
	n.Server.Exec(t, "CREATE TABLE pair (id int PRIMARY KEY, n int)")
	n.Server.Exec(t, "INSERT INTO pair VALUES (0, 0), (1, 0)")
	var met, done sync.WaitGroup
	met.Add(2)
	errs := make([]error, 2)
	for id := range 2 {
		meet := sync.OnceFunc(func() { met.Done(); met.Wait() })
		done.Go(func() {
			errs[id] = n.DB.Tx(t.Context(), func(ctx context.Context, tx T) error {
				err := errors.Join(
					n.Exec(ctx, tx, n.Pick("SET LOCAL deadlock_timeout = 50", "DO 0")),
					n.Exec(ctx, tx, "UPDATE pair SET n = n + 1 WHERE id = ?", id))
				if meet(); err != nil {
					return err
				}
				var locked int
				if err := n.Scan(ctx, tx, fmt.Sprintf("SELECT n FROM pair WHERE id = %d FOR UPDATE", 1-id), &locked); err != nil {
					return victim(ctx, tx, err)
				}
				return nil
			})
		})
	}
	done.Wait()
	return errs
}

func TestDeadlockIsRetried(t *testing.T) { Each(t, Everywhere, deadlockRetried, deadlockRetried) }

func deadlockRetried[T any](t *testing.T, e *Env[T]) {
	errs := deadlock(t, withNotes(t, e), func(_ context.Context, _ T, err error) error { return err })
	Must(t, errors.Join(errs...))
	Equal(t, "updates", e.Server.Int(t, "SELECT sum(n) FROM pair"), 2)
	if e.DB.Stats().Retries == 0 {
		t.Error("no retry was counted")
	}
}

func TestIgnoredDeadlockCommitsNothing(t *testing.T) {
	Each(t, Everywhere, deadlockIgnored, deadlockIgnored)
}

func deadlockIgnored[T any](t *testing.T, e *Env[T]) {
	n := withNotes(t, e)
	errs := deadlock(t, n, func(ctx context.Context, tx T, _ error) error {
		_ = n.write("after")(ctx, tx) // on bare MySQL this would commit at once
		return nil
	})
	committed := 0
	for _, err := range errs {
		if err == nil {
			committed++
		} else {
			Is(t, err, retry.ErrRolledBack)
		}
	}
	Equal(t, "updates", e.Server.Int(t, "SELECT sum(n) FROM pair"), committed)
	n.want(t, "")
}

func TestIgnoredLockTimeoutCommitsAllOrNothing(t *testing.T) {
	t.Parallel()
	for rollsBack, want := range map[string]int{"ON": 0, "OFF": 3} {
		db, _ := testdb.PrivateMySQL(t, server.Settings{"innodb_rollback_on_timeout": rollsBack, "innodb_lock_wait_timeout": "0"})
		db.Exec(t, "CREATE TABLE locked (id int PRIMARY KEY)")
		db.Exec(t, "CREATE TABLE notes (n int)")
		other, err := Plain[3].Open(t, db.DSN(), 1).SQL.Begin()
		Must(t, err)
		_, err = other.Exec("INSERT INTO locked VALUES (1)")
		Must(t, err)

		for _, h := range []Handle{Gated[3], Plain[3]} {
			db.Exec(t, "DELETE FROM notes")
			runner, err := retry.New(h.Open(t, db.DSN(), 1).SQL, retry.Config{})
			Must(t, err)
			for _, goesOn := range []bool{true, false} {
				err := runner.Tx(t.Context(), func(ctx context.Context, tx *sql.Tx) error {
					_, err := tx.ExecContext(ctx, "INSERT INTO notes VALUES (1)")
					Must(t, err)
					_, err = tx.ExecContext(ctx, "INSERT INTO locked VALUES (?)", 1)
					Equal(t, "the error's number", dialect.MySQLNumber(err), 1205)
					if goesOn {
						_, _ = tx.ExecContext(ctx, "INSERT INTO notes VALUES (2)")
					}
					return nil
				})
				if (err == nil) != (want > 0) || errors.Is(err, retry.ErrOutcomeUnknown) {
					t.Errorf("%v, rollback on timeout %s: got %v", h, rollsBack, err)
				}
			}
			Equal(t, fmt.Sprint(h, " with ", rollsBack), db.Int(t, "SELECT count(*) FROM notes"), want)
		}
		Must(t, other.Rollback())
	}
}

func TestFunctionThatEndsItsTransactionIsNotRepeated(t *testing.T) {
	Each(t, Everywhere, endsItself, endsItself)
}

func endsItself[T any](t *testing.T, e *Env[T]) {
	n := withNotes(t, e)
	conflict := e.ExecOnPool(t.Context(), e.Conflict())
	for _, result := range []error{nil, conflict} {
		err := e.DB.Tx(t.Context(), n.writeThen("own", func(ctx context.Context, tx T) error {
			switch tx := any(tx).(type) {
			case *sql.Tx:
				Must(t, tx.Commit())
			case interface{ Commit(context.Context) error }:
				Must(t, tx.Commit(ctx))
			}
			return result
		}))
		Is(t, err, retry.ErrOutcomeUnknown)
	}
	Must(t, e.ExecOnPool(t.Context(), "INSERT INTO notes VALUES ('pool')"))
	n.want(t, "own own pool")
}

func TestErrorsAreClassed(t *testing.T) { Each(t, Everywhere, classed, classed) }

func classed[T any](t *testing.T, e *Env[T]) {
	n, ctx := withNotes(t, e), t.Context()
	db := e.NewDB(t, retry.Config{MaxAttempts: 3})
	idempotent := db.With(retry.Options{Idempotent: true})
	runs := func(db *retry.DB[T], fn func(context.Context, T) error) (count int) {
		t.Helper()
		if db.Tx(ctx, func(ctx context.Context, tx T) error { count++; return fn(ctx, tx) }) == nil {
			t.Error("the call succeeded")
		}
		return count
	}
	statements := func(list ...string) func(context.Context, T) error {
		return func(ctx context.Context, tx T) (err error) {
			for i := 0; i < len(list) && err == nil; i++ {
				err = e.Exec(ctx, tx, list[i])
			}
			return err
		}
	}
	timeout := statements("SET LOCAL statement_timeout = 50", "SELECT pg_sleep(20)")
	if e.Server.IsMariaDB() {
		timeout = statements("SET STATEMENT max_statement_time = 0.05 FOR SELECT SLEEP(20)")
	} else if e.MySQL() { // it reports no error for a SLEEP alone
		timeout = statements("SELECT /*+ MAX_EXECUTION_TIME(50) */ SLEEP(20) FROM (SELECT 1 UNION SELECT 2) two")
	}

	Equal(t, "runs on a syntax error", runs(idempotent, statements("SELEC")), 1)
	Equal(t, "runs on a conflict", runs(db, statements(e.Conflict())), 3)
	Equal(t, "runs on a timeout", runs(db, timeout), 1)
	Equal(t, "runs on a timeout when idempotent", runs(idempotent, timeout), 3)
	Equal(t, "runs on another service's broken connection", runs(db, func(context.Context, T) error { return io.ErrUnexpectedEOF }), 1)
	Equal(t, "runs on a cut connection", runs(db, n.writeThen("cut", func(ctx context.Context, tx T) error {
		e.Relay.Cut()
		return n.write("after")(ctx, tx)
	})) >= 2, true)
	n.want(t, "")

	user := e.Server.NewUser(t)
	limited := e.On(t, user.DSN(), 1)
	Equal(t, "runs without permission", runs(limited.DB, statements(e.Pick("SET LOCAL log_statement = 'all'", "SELECT * FROM mysql.user"))), 1)

	user.Password = "wrong"
	stranger := e.On(t, user.DSN(), 1)
	Equal(t, "runs with a wrong password", runs(stranger.DB, fail), 0)
	Equal(t, "retries with a wrong password", stranger.DB.Stats().Retries, 0)
}

func TestConnectFailureIsRetried(t *testing.T) { Each(t, Everywhere, connectFailure, connectFailure) }

func connectFailure[T any](t *testing.T, e *Env[T]) {
	e.Relay.Cut()
	e.Relay.Refuse(true)
	outlasts(t, withNotes(t, e), func() { e.Relay.Refuse(false) })
}

func TestDoNeverRepeatsACommittedTransaction(t *testing.T) {
	Each(t, PerServer, doCommitted, doCommitted)
}

func doCommitted[T any](t *testing.T, e *Env[T]) {
	n := withNotes(t, e)
	var outer, first, second int
	flaky := func(count *int, note string) func(context.Context, T) error {
		return func(ctx context.Context, tx T) error {
			if *count++; *count == 1 {
				return e.Exec(ctx, tx, e.Conflict())
			}
			return n.write(note)(ctx, tx)
		}
	}
	err := e.DB.With(retry.Options{Idempotent: true}).Do(t.Context(), func(ctx context.Context) error {
		outer++
		if err := e.DB.Tx(ctx, flaky(&first, "first")); err != nil {
			return err
		}
		Must(t, e.DB.Tx(ctx, flaky(&second, "second"))) // retries for itself
		return e.ExecOnPool(ctx, e.Conflict())
	})
	if err == nil {
		t.Error("the last conflict was lost")
	}
	Equal(t, "runs of the outer function", outer, 2)
	n.want(t, "first second")

	// The same holds for a transaction on another pool inside ours.
	other := e.On(t, e.DSN, 1)
	if e.DB.Tx(t.Context(), func(ctx context.Context, tx T) error {
		Must(t, other.DB.Tx(ctx, n.write("third")))
		return e.Exec(ctx, tx, e.Conflict())
	}) == nil {
		t.Error("the conflict was lost")
	}
	n.want(t, "first second third")
}

func TestDoDoesNotTakeAWritesFailureForThatOfAnEarlierRead(t *testing.T) {
	db, err := retry.New(new(sql.DB), retry.Config{MaxAttempts: 2})
	Must(t, err)
	reads := db.With(retry.Options{Idempotent: true})
	for _, failure := range []error{context.DeadlineExceeded, &pgconn.PgError{Code: "57014"}} {
		for whose, want := range map[string]int{"read": 2, "write": 1} {
			runs := 0
			Is(t, db.With(retry.Options{ReadOnly: true}).Do(t.Context(), func(ctx context.Context) error {
				runs++
				if err := reads.Do(ctx, func(context.Context) error { return failure }); whose == "read" {
					return err
				}
				return failure
			}), failure)
			Equal(t, fmt.Sprintf("runs after a %s's %q", whose, failure), runs, want)
		}
	}
}

func TestBadConfigNamesItsField(t *testing.T) {
	_, err := retry.New(new(sql.DB), retry.Config{MaxAttempts: -1, CommitTimeout: -time.Second})
	Says(t, err, "Config.MaxAttempts is -1", "Config.CommitTimeout is -1s")
	if _, err := retry.New(nil, retry.Config{}); err == nil {
		t.Error("a nil pool was accepted")
	}
}
