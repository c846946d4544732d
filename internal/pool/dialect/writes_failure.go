package dialect

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/poolgate/poolgate"
)

// Failure is what an error means to a caller that could try again.
type Failure int

// The kinds of failure.
const (
	// FailurePermanent would recur: authentication, permission, syntax, a
	// constraint, and every error that is not recognised.
	FailurePermanent Failure = iota
	// FailureConnect means that no session could be opened.
	FailureConnect
	// FailureLost means that a session ended under a statement.
	FailureLost
	// FailureConflict is a deadlock or a serialization failure.
	FailureConflict
	// FailureTimeout means that a statement or a lock wait ran out of time.
	FailureTimeout
)

const sqlPoolClosed = "sql: database is closed"

// ErrConnecting marks a failed dial of which only the text is left.
var ErrConnecting = errors.New("connecting")

// FailureOf classes an error of any supported driver.
func FailureOf(err error) Failure {
	if err == nil || errors.Is(err, poolgate.ErrCancelled) { // another try would undo the operator's work
		return FailurePermanent
	}
	if number := MySQLNumber(err); number != 0 {
		return mysqlFailure(number, err.Error())
	}
	if state := SQLState(err); state != "" {
		return postgresFailure(state, err)
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		switch op.Op {
		case "dial":
			return FailureConnect
		case "remote error": // a TLS alert, such as a rejected certificate
			return FailurePermanent
		}
		return FailureLost
	}
	if _, ok := errors.AsType[*net.DNSError](err); ok || errors.Is(err, ErrConnecting) {
		return FailureConnect
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		if strings.Contains(err.Error(), pgxConnectFailed) {
			return FailureConnect // the login got no answer
		}
		return FailureTimeout
	case errors.Is(err, driver.ErrBadConn), errors.Is(err, sql.ErrConnDone),
		errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, net.ErrClosed),
		hasSentinel(err, mysqlInvalidConn), hasSentinel(err, pgxConnClosed), errors.Is(err, poolgate.ErrMaybeSent),
		anyCause(err, pqWriteFailed):
		return FailureLost
	}
	return FailurePermanent
}

// LockedOut reports whether a pool is closed or its login was rejected. A retry
// on that pool would fail again, but another pool may work.
func LockedOut(err error) bool {
	return Denied(err) || SQLState(err) == "08P01" && strings.Contains(err.Error(), "authentication failed") ||
		hasSentinel(err, sqlPoolClosed) || hasSentinel(err, pgxPoolClosed)
}

// CommitRefused reports whether an error from COMMIT proves that nothing was
// committed. Drivers' own claims that nothing was sent do not count: lib/pq
// makes that claim after sending.
func CommitRefused(err error) bool {
	if number := MySQLNumber(err); number != 0 {
		return mysqlCommitRefused(number)
	}
	if state := SQLState(err); state != "" {
		return postgresCommitRefused(state)
	}
	return CommitOfFailedTx(err)
}

// CommitOfFailedTx reports whether PostgreSQL answered a COMMIT by rolling
// back, because an earlier statement had failed.
func CommitOfFailedTx(err error) bool {
	return hasSentinel(err, pgxCommitRollback) || hasSentinel(err, pqFailedTransaction)
}

// TableMissing reports whether a statement named a table that does not exist.
func TableMissing(err error) bool {
	return MySQLNumber(err) == mysqlNoSuchTable || SQLState(err) == postgresUndefinedTable
}

// hasSentinel finds a driver's sentinel by its text, since naming the variable
// would compile the driver into every program.
func hasSentinel(err error, text string) bool {
	return anyCause(err, func(cause error) bool { return cause.Error() == text })
}

// anyCause calls match on err and on all that it wraps, until one matches.
func anyCause(err error, match func(error) bool) bool {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return match(err) || slices.ContainsFunc(joined.Unwrap(), func(part error) bool { return anyCause(part, match) })
	}
	return err != nil && (match(err) || anyCause(errors.Unwrap(err), match))
}
