package testdb

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib" // the "pgx" driver

	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
)

// DB is one test's database. Give Driver() and DSN() to the code under test.
// The other methods work on connections of their own, which no count includes.
type DB struct {
	server.Endpoint

	// Observer is a plain superuser pool on the database, for set-up, for
	// holding locks and for checking results.
	Observer *sql.DB

	dialect dialect
}

var serial atomic.Int64

func newDB(t testing.TB, admin server.Endpoint, shared bool) *DB {
	t.Helper()
	e := admin
	e.Database = fmt.Sprintf("test%d", serial.Add(1))
	d := dialects[e.Protocol]
	pool := open(t, admin)
	for _, format := range d.createDatabase {
		must(t, exec(pool, fmt.Sprintf(format, e.Database, observerOf(e).User, e.Password)))
	}
	pool.SetMaxIdleConns(0)
	if shared {
		t.Cleanup(func() { must(t, exec(pool, fmt.Sprintf(d.dropDatabase, e.Database))) })
	}
	db := observe(t, e, shared)
	if shared && e.Protocol == server.MySQLProtocol {
		// A transaction that the test left open would block the drop.
		t.Cleanup(func() { db.Terminate(t) })
	}
	return db
}

func observerOf(e server.Endpoint) server.Endpoint {
	e.User = e.Database + "_observer"
	return e
}

func observe(t testing.TB, e server.Endpoint, shared bool) *DB {
	t.Helper()
	db := &DB{Endpoint: e, Observer: open(t, observerOf(e)), dialect: dialects[e.Protocol]}
	if !shared {
		// An idle connection would go stale at a restart, and would use up one
		// of a small max_connections.
		db.Observer.SetMaxIdleConns(0)
	}
	return db
}

func open(t testing.TB, e server.Endpoint) *sql.DB {
	t.Helper()
	pool, err := sql.Open(e.Driver(), e.DSN())
	must(t, err)
	t.Cleanup(func() { _ = pool.Close() }) // a stopped server fails the goodbye
	return pool
}

// bounded returns a context that, unlike t.Context, also works in a cleanup.
func bounded() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), patience)
}

func exec(pool *sql.DB, query string, args ...any) error {
	ctx, cancel := bounded()
	defer cancel()
	if _, err := pool.ExecContext(ctx, query, args...); err != nil {
		return fmt.Errorf("%s: %w", query, err)
	}
	return nil
}

// Exec runs a statement, and fails the test on an error.
func (db *DB) Exec(t testing.TB, query string, args ...any) {
	t.Helper()
	must(t, exec(db.Observer, query, args...))
}

// Int runs a query for one integer, such as a count.
func (db *DB) Int(t testing.TB, query string, args ...any) int {
	t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	var n int
	if err := db.Observer.QueryRowContext(ctx, query, args...).Scan(&n); err != nil {
		t.Fatalf("testdb: %s: %v", query, err)
	}
	return n
}

// IsMySQL reports whether the server is MySQL itself, not MariaDB.
func (db *DB) IsMySQL() bool { return db.Protocol == server.MySQLProtocol && server.IsMySQL() }

// IsMariaDB reports whether the server is MariaDB.
func (db *DB) IsMariaDB() bool { return db.Protocol == server.MySQLProtocol && !server.IsMySQL() }

// Major returns the first number of the server's version.
func (db *DB) Major(t testing.TB) int {
	t.Helper()
	return db.Int(t, db.dialect.major)
}

// Backends returns the number of sessions on the database.
func (db *DB) Backends(t testing.TB) int {
	t.Helper()
	ids, err := db.ids(db.dialect.backends)
	must(t, err)
	return len(ids)
}

// Running returns the number of sessions that are in a statement, including
// those that wait for a lock.
func (db *DB) Running(t testing.TB) int {
	t.Helper()
	ids, err := db.ids(db.dialect.backends + db.dialect.running)
	must(t, err)
	return len(ids)
}

// WaitBackends waits until the database has exactly n sessions.
func (db *DB) WaitBackends(t testing.TB, n int) {
	t.Helper()
	Eventually(t, fmt.Sprintf("%d backends", n), func() bool { return db.Backends(t) == n })
}

// WaitRunning waits until exactly n sessions are in a statement.
func (db *DB) WaitRunning(t testing.TB, n int) {
	t.Helper()
	Eventually(t, fmt.Sprintf("%d running statements", n), func() bool { return db.Running(t) == n })
}

// WaitStatement waits until some session runs the given SQL, which has no backslash.
// Unlike WaitRunning, it is not misled by a ping or by a statement that has just been answered.
func (db *DB) WaitStatement(t testing.TB, text string) {
	t.Helper()
	d := db.dialect
	query := fmt.Sprintf("%s%s and %s = '%s'", d.backends, d.running, d.statement, strings.ReplaceAll(text, "'", "''"))
	Eventually(t, text, func() bool {
		ids, err := db.ids(query)
		must(t, err)
		return len(ids) > 0
	})
}

// PeakBackends starts to count sessions every 10 ms. The function that it
// returns stops that and gives the highest count. Counts that fail, as during
// a restart, are left out; if none succeeds the test fails.
func (db *DB) PeakBackends(t testing.TB) (stop func() int) {
	quit, result := make(chan struct{}), make(chan int)
	go func() {
		peak := -1
		for last := false; ; {
			if ids, err := db.ids(db.dialect.backends); err == nil && len(ids) > peak {
				// A listing is no snapshot: it can show a session and also its
				// successor. Those in two listings were there at the same time.
				if again, err := db.ids(db.dialect.backends); err == nil {
					maps.DeleteFunc(ids, func(id int64, _ bool) bool { return !again[id] })
					peak = max(peak, len(ids))
				}
			}
			if last {
				result <- peak
				return
			}
			select {
			case <-quit:
				last = true
			case <-time.After(10 * time.Millisecond):
			}
		}
	}()
	stop = sync.OnceValue(func() int {
		close(quit)
		peak := <-result
		if peak < 0 {
			t.Error("testdb: backends could never be counted")
		}
		return peak
	})
	t.Cleanup(func() { stop() })
	return stop
}

// Terminate ends every session on the database from the server's side, waits
// until they are gone, and returns how many there were.
func (db *DB) Terminate(t testing.TB) int {
	t.Helper()
	const noSuchThread = 1094 // the session ended by itself meanwhile
	victims, err := db.ids(db.dialect.backends)
	must(t, err)
	for id := range victims {
		err := exec(db.Observer, fmt.Sprintf(db.dialect.terminate, id))
		if e, ok := errors.AsType[*mysql.MySQLError](err); !ok || e.Number != noSuchThread {
			must(t, err)
		}
	}
	Eventually(t, "terminated backends to exit", func() bool {
		left, err := db.ids(db.dialect.backends)
		must(t, err)
		for id := range left {
			if victims[id] {
				return false
			}
		}
		return true
	})
	return len(victims)
}

func (db *DB) ids(query string) (map[int64]bool, error) {
	ctx, cancel := bounded()
	defer cancel()
	rows, err := db.Observer.QueryContext(ctx, query)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	ids := map[int64]bool{}
	for rows.Next() {
		var id int64
		if err := rows.Scan(&id); err != nil {
			return nil, err
		}
		ids[id] = true
	}
	return ids, rows.Err()
}

// NewUser makes a user who can read, write and create tables in the database
// but is no superuser, and returns that user's way in.
func (db *DB) NewUser(t testing.TB) server.Endpoint {
	t.Helper()
	e := db.Endpoint
	e.User, e.Password = fmt.Sprintf("user%d", serial.Add(1)), rand.Text()
	for _, format := range db.dialect.createUser {
		db.Exec(t, fmt.Sprintf(format, e.Database, e.User, e.Password))
	}
	return e
}

// RotatePassword gives a user from NewUser a new password, and returns the
// endpoint that has it. Open sessions go on.
func (db *DB) RotatePassword(t testing.TB, user server.Endpoint) server.Endpoint {
	t.Helper()
	user.Password = rand.Text()
	db.Exec(t, fmt.Sprintf(db.dialect.setPassword, user.User, user.Password))
	return user
}

// Relay starts a fault relay in front of the server, and returns it with the
// DSN that leads through it.
func (db *DB) Relay(t testing.TB) (*relay.Relay, string) {
	t.Helper()
	r, err := relay.Start(db.Addr)
	must(t, err)
	t.Cleanup(r.Close)
	e := db.Endpoint
	e.Addr = r.Addr()
	return r, e.DSN()
}

// PgBouncer starts a PgBouncer in front of a PostgreSQL database. Its DSN
// method leads to db.
func (db *DB) PgBouncer(t testing.TB, opts server.PgBouncerOptions) *server.PgBouncer {
	t.Helper()
	b, err := server.StartPgBouncer(t.Context(), db.Endpoint, opts)
	own(t, b, err)
	return b
}
