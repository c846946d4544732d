// Package dialect holds what differs between databases and their drivers. It
// imports no driver.
package dialect

import (
	"context"
	"database/sql"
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

// Dialect describes one driver of one database. The zero value stands for an
// unknown driver, which gets no special handling.
type Dialect struct {
	Database Database
	// Remote means that the data outlives any connection, so that one may be
	// closed at will.
	Remote bool
	// ReadOnlyQuery returns one row holding 1 if the server takes no writes.
	ReadOnlyQuery string
	// Resends means that the driver has database/sql repeat a statement whose
	// connection was lost after it was sent.
	Resends bool
	// AwaitsCancel means that when a context ends, the driver asks the server
	// to stop and waits for its answer, however long that takes.
	AwaitsCancel bool
	// ChecksContext means that the driver sends nothing under a context that has ended.
	ChecksContext bool
}

// Session runs statements of our own on one connection.
type Session interface {
	Exec(ctx context.Context, statement string) error
	// Ask returns the first row of a query as text, with "" for NULL.
	Ask(ctx context.Context, query string) ([]string, error)
}

// MarkControl makes the control connection recognisable, so that the next one
// can end it: a cancel request does not end an idle session.
func (d *Dialect) MarkControl(ctx context.Context, s Session, peer Peer) (Killer, error) {
	if d.Database == PostgreSQL {
		return markPostgres(ctx, s, peer.PID)
	}
	own, err := IdentifyMySQL(ctx, s, peer)
	return own.Kill, err
}

// Peer is what the client's side knows of a session.
type Peer struct {
	// PID is the id that PostgreSQL gave it at login.
	PID uint64
	// Local is the address of our socket, and Server the one that was dialed.
	Local, Server string
	// Multiplexed is Config.Conns.Multiplexed: a proxy shares sessions among clients.
	Multiplexed bool
}

// Killer ends one session through another connection.
type Killer func(ctx context.Context, control Execer) error

// Execer is the part of a *sql.DB that a Killer uses. It passes no arguments.
type Execer interface {
	ExecContext(context.Context, string, ...any) (sql.Result, error)
}

// An in-memory database lives and dies with its connection, so SQLite is not Remote.
var sqlite = &Dialect{Database: SQLite}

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
	// ReadOnly may be a write refused by a read-only server or transaction.
	ReadOnly
	// PreparedMixup means that a prepared statement is missing, or exists already,
	// as happens behind a pooler in transaction mode.
	PreparedMixup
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

// Denied reports whether a server rejected a login's credentials or its access rights.
func Denied(err error) bool {
	number := MySQLNumber(err)
	return strings.HasPrefix(SQLState(err), "28") || number == erAccessDenied || number == erDBAccessDenied
}

// Refused reports whether a server turned a statement down and kept the session.
func Refused(err error) bool {
	return (SQLState(err) != "" || MySQLNumber(err) != 0) && FailureOf(err) == FailurePermanent
}
