package peek_test

import (
	"database/sql"
	"database/sql/driver"
	"testing"
	"time"

	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/handletest"
	"github.com/poolgate/poolgate/internal/peek"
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
		db, err := sql.Open(k.Driver, dsn)
		if err != nil {
			t.Fatal(err)
		}
		defer db.Close()
		conn, err := db.Driver().Open(dsn)
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		for _, c := range []driver.Conn{conn, instrumented{conn}, &instrumented{instrumented{conn}}} {
			socket, packages := peek.Conn(c)
			if got := dialect.Of(packages...).Database; got != k.Database {
				t.Errorf("%T: %v gives %q", c, packages, got)
			}
			if (socket == nil) != (server == nil) || socket != nil && socket.RemoteAddr().String() != server.Addr {
				t.Errorf("%T: socket %v", c, socket)
			}
		}
	})
}

func TestLifetimesReadsTheSetters(t *testing.T) {
	db, err := sql.Open("sqlite", ":memory:")
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	db.SetConnMaxLifetime(time.Hour)
	db.SetConnMaxIdleTime(time.Minute)
	if lifetime, idle := peek.Lifetimes(db); lifetime != time.Hour || idle != time.Minute {
		t.Errorf("got %v and %v", lifetime, idle)
	}
}
