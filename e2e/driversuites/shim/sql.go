// Package shim has gated constructors with the signatures of the bare ones.
// The driversuites command copies it into a driver's module, and makes the
// driver's tests call it.
package shim

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"os"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/sqlgate"
)

// Opened is printed for each gated pool.
const Opened = "(opened a gated pool)\n"

// report writes to standard error, because examples compare standard output.
func report() { fmt.Fprint(os.Stderr, Opened) }

// unlimited stands for database/sql's default size. It is more than the
// servers accept.
var unlimited = poolgate.Config{MaxConns: 1000}

// Open replaces [sql.Open].
func Open(driverName, dsn string) (*sql.DB, error) {
	pool, err := sqlgate.Open(driverName, dsn, unlimited)
	if err != nil {
		return nil, err
	}
	report()
	return pool.DB(), nil
}

// OpenDB replaces [sql.OpenDB], which has no error to return.
func OpenDB(connector driver.Connector) *sql.DB {
	pool, err := sqlgate.New(connector, unlimited)
	if err != nil {
		panic(err)
	}
	report()
	return pool.DB()
}

// Raw replaces [sql.Conn.Raw].
func Raw(conn *sql.Conn, f func(any) error) error {
	return sqlgate.Raw(context.Background(), conn, func(c driver.Conn) error { return f(c) })
}
