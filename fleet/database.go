package fleet

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// errSetup marks a fault that waiting will not cure.
var errSetup = errors.New("fleet: cannot use this database")

// database is a PostgreSQL or MySQL server, and the way to it.
type database struct {
	open   func() (*sql.DB, error)
	flavor atomic.Pointer[dialect.Flavor]
}

// use runs work on one connection.
func (d *database) use(ctx context.Context, work func(*sql.Conn, *dialect.Flavor) error) error {
	db, err := d.open()
	if err != nil {
		return err
	}
	conn, err := db.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	f := d.flavor.Load()
	if f == nil {
		f, err = dialect.DetectFlavor(ctx, func(ctx context.Context, query string, dest ...any) error {
			return conn.QueryRowContext(ctx, query).Scan(dest...)
		})
		if err != nil && ctx.Err() == nil && dialect.SQLState(err) == "" && dialect.MySQLNumber(err) == 0 &&
			dialect.FailureOf(err) == dialect.FailurePermanent {
			return fmt.Errorf("%w, which must be PostgreSQL, MySQL or MariaDB: %w", errSetup, err)
		}
		if err != nil {
			return err
		}
		d.flavor.Store(f)
	}
	if err = work(conn, f); dialect.KindOf(err) == dialect.ReadOnly {
		discard(conn) // the server was demoted, and the next connection may find the primary
	}
	return err
}

func discard(conn *sql.Conn) { _ = conn.Raw(func(any) error { return driver.ErrBadConn }) }

// within runs work between the statements of b. If one of those fails, the
// session is in an unknown state, and is discarded.
func within(ctx context.Context, conn *sql.Conn, b dialect.Bracket, work func() error) error {
	run := func(statement string) error {
		if statement == "" {
			return nil
		}
		_, err := conn.ExecContext(ctx, statement)
		if err != nil {
			discard(conn)
		}
		return err
	}
	if err := run(b.Before); err != nil {
		return err
	}
	return cmp.Or(work(), run(b.After))
}
