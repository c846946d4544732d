// Package dialect holds what differs between databases and their drivers. It
// imports no driver.
package dialect

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"strings"
)

// Database names a kind of server.
type Database string

// The databases that have a dialect of their own.
const (
	PostgreSQL Database = "postgresql"
	MySQL      Database = "mysql"
	SQLite     Database = "sqlite"
)

// Dialect describes one driver of one database. The zero value is a driver of
// which nothing is known, and which is left to its own ways.
type Dialect struct {
	Database Database
	// Remote means that the data outlives any connection, so that one may be
	// closed at will.
	Remote bool
	// ReadOnlyQuery returns one row holding 1 if the server takes no writes.
	ReadOnlyQuery string
	// IDQuery returns one row holding the session's id, if the driver keeps none.
	IDQuery string
	// StopsOnTimeout means that the driver cancels the running statement when
	// its socket times out, and so need not watch a context.
	StopsOnTimeout bool
	// LateBadConn means that the driver may return driver.ErrBadConn for a
	// statement that it has already sent.
	LateBadConn bool
	// Mark labels a new session, if the driver cannot stop statements itself.
	// It returns the function that does so.
	Mark func(context.Context, driver.ExecerContext) (Killer, error)
}

// MarkControl is Mark for the control connection, which needs it with every
// remote database: a cancel request does not end an idle session. pid is the
// one that the driver keeps.
func (d *Dialect) MarkControl(ctx context.Context, conn driver.ExecerContext, pid uint64) (Killer, error) {
	if d.Database == PostgreSQL {
		return markPostgres(ctx, conn, pid)
	}
	return d.Mark(ctx, conn)
}

// Killer ends one session through another connection.
type Killer func(ctx context.Context, control Execer) error

// Execer is the part of a *sql.DB that a Killer uses. It passes no arguments.
type Execer interface {
	ExecContext(context.Context, string, ...any) (sql.Result, error)
}

var byPackage = []struct {
	part    string
	dialect *Dialect
}{
	{"jackc/pgx", Pgx},
	{"lib/pq", Pq},
	{"go-sql-driver/mysql", mysql},
	{"sqlite", sqlite},
}

// Of returns the dialect of the first known driver among the import paths.
func Of(packages ...string) *Dialect {
	for _, path := range packages {
		for _, known := range byPackage {
			if strings.Contains(path, known.part) {
				return known.dialect
			}
		}
	}
	return &Dialect{}
}

// Kind is what an error says about its connection.
type Kind int

// The kinds of error.
const (
	Other Kind = iota
	// ReadOnly is a write refused by a read-only server or transaction.
	ReadOnly
	// PreparedMixup is a prepared statement that the session should have and
	// lacks, or the reverse, as behind a pooler in transaction mode.
	PreparedMixup
	// StalePlan may be a statement that was prepared before its table changed.
	StalePlan
	// TxEnded means that the server has rolled back the whole transaction, and
	// would run later statements outside it.
	TxEnded
	// TxMayHaveEnded is TxEnded on some servers; [TimeoutEndsTxQuery] says which.
	TxMayHaveEnded
	// Cancelled is a statement that the server stopped when asked to.
	Cancelled
)

// KindOf classes an error of any driver.
func KindOf(err error) Kind {
	if kind := postgresKind(err); kind != Other {
		return kind
	}
	return mysqlKind(err)
}
