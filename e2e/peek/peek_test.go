package peek_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/peek"
	"github.com/poolgate/poolgate/internal/pool/sqlcall"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// instrumented stands for a wrapper such as a tracing driver's.
type instrumented struct{ inner driver.Conn }

func (c instrumented) Prepare(q string) (driver.Stmt, error) { return c.inner.Prepare(q) }
func (c instrumented) Close() error                          { return c.inner.Close() }
func (instrumented) Begin() (driver.Tx, error)               { return nil, driver.ErrSkip }

func TestConnFindsSocketAndDriver(t *testing.T) {
	kinds := []handletest.Kind{handletest.Stdlib, handletest.Pq, handletest.MySQL, handletest.SQLite}
	handletest.Each(t, kinds, func(t *testing.T, k handletest.Kind) {
		server, dsn := k.NewDB(t)
		conn, err := k.Plain(t, dsn, 1).DB.Driver().Open(dsn)
		Must(t, err)
		defer conn.Close()
		for _, c := range []driver.Conn{conn, instrumented{conn}, &instrumented{instrumented{conn}}} {
			inside := peek.Conn(c)
			socket, packages := inside.Socket, inside.Packages
			Equal(t, fmt.Sprint("the database of ", packages), dialect.Of(packages...).Database, k.Database)
			if (socket == nil) != (server == nil) || socket != nil && socket.RemoteAddr().String() != server.Addr {
				t.Errorf("%T: socket %v", c, socket)
			}
		}
		if server == nil {
			return
		}
		inside, session := peek.Conn(conn), sqlcall.Session{Conn: conn}
		alive, uncommitted := inside.Alive(), inside.Uncommitted()
		if alive == nil || uncommitted == nil || !alive() || uncommitted() {
			t.Fatal("a new connection is not seen to be alive and outside a transaction")
		}
		if err := session.Exec(t.Context(), "begin"); err != nil || !uncommitted() {
			t.Errorf("a transaction is not seen: %v", err)
		}
		if k == handletest.MySQL {
			Equal(t, "the server", inside.Server(), server.Addr)
			return
		}
		if pid, err := session.Ask(t.Context(), k.Backend()); err != nil || pid[0] != fmt.Sprint(inside.PID()) {
			t.Errorf("the pid is %d; want %v, %v", inside.PID(), pid, err)
		}
		cancel, result := inside.Canceller(), make(chan error)
		go func() { result <- session.Exec(context.Background(), k.Sleep(time.Minute)) }()
		server.WaitStatement(t, k.Sleep(time.Minute))
		cancel(t.Context())
		Equal(t, "the error after a cancel request", dialect.KindOf(<-result), dialect.Cancelled)
	})
}

func TestSettersAreRead(t *testing.T) {
	db, err := sql.Open("sqlite", ":memory:")
	Must(t, err)
	defer db.Close()
	db.SetConnMaxLifetime(time.Hour)
	db.SetConnMaxIdleTime(time.Minute)
	db.SetMaxOpenConns(7)
	db.SetMaxIdleConns(3)
	Equal(t, "the setters", peek.SettersOf(db)(), peek.Setters{MaxOpen: 7, MaxIdle: 3, Lifetime: time.Hour, IdleTime: time.Minute})
}

func TestPgxpoolsListAndConfigAreRead(t *testing.T) {
	_, dsn := handletest.Pgx.NewDB(t)
	pool := handletest.Pgx.Plain(t, dsn, 2).Pgx
	if idle := peek.IdleCounter(pool); pool.Ping(t.Context()) != nil || idle == nil || idle() != 1 {
		t.Error("the idle connection was not counted")
	}
	held, err := pool.Acquire(t.Context())
	Must(t, err)
	if members, ok := peek.Members[pgx.Conn](pool); !ok || !members[held.Conn()] {
		t.Errorf("got %v, %t; want the held connection", members, ok)
	}
	defer held.Hijack().Close(t.Context())
	if members, ok := peek.Members[pgx.Conn](pool); !ok || len(members) > 0 {
		t.Errorf("after Hijack: got %v, %t; want none", members, ok)
	}
	if config, ok := peek.Field[*pgxpool.Config](pool, "config"); !ok || (*config).MaxConns != 2 {
		t.Error("the pool's config was not found")
	}
}

// resetting is a connection, and its own connector, that looks for its lock.
type resetting struct {
	instrumented
	db   *sql.DB
	held bool
}

func (c *resetting) Connect(context.Context) (driver.Conn, error) { return c, nil }
func (*resetting) Driver() driver.Driver                          { return nil }
func (*resetting) Close() error                                   { return nil }

func (c *resetting) ResetSession(context.Context) error {
	lock := peek.LockOf(c.db, c)
	c.held = lock != nil && !lock.TryLock()
	return nil
}

func TestLockOfAConnectionIsFound(t *testing.T) {
	c := new(resetting)
	c.db = sql.OpenDB(c)
	defer c.db.Close()
	if first, second := c.db.Ping(), c.db.Ping(); first != nil || second != nil || !c.held {
		t.Error("the lock that database/sql holds was not found")
	}
}
