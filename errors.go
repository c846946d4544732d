package poolgate

import (
	"context"
	"errors"
	"fmt"
)

// The errors of a call that had a connection, for [errors.Is]. One that got none returns a [Refusal].
var (
	// ErrHoldLimit means that the connection was taken from its holder, past the
	// class's MaxHold. An open transaction has rolled back.
	ErrHoldLimit = errors.New("poolgate: connection taken back: it was held past its class's MaxHold")
	// ErrCancelled means that an operator took the connection from its holder, as
	// with poolgate ctl cancel. An open transaction rolls back: a Commit that
	// returns this error was not sent. A statement outside one may have taken effect.
	ErrCancelled = errors.New("poolgate: an operator cancelled this operation; a transaction is rolled back, " +
		"and a statement outside one may have taken effect")
	// ErrStatementLimit means that a statement on a *sql.DB ran past its class's or operation's
	// MaxStatement, into its Margin, or past its budget. It matches
	// [context.DeadlineExceeded], which is what a pgxpool returns in its place.
	ErrStatementLimit = fmt.Errorf("poolgate: statement ran out of time: %w", context.DeadlineExceeded)
	// ErrClosed means that the pool closed while the connection was held. A new
	// call on a closed handle returns the same error as it would with no gate.
	ErrClosed = errors.New("poolgate: pool is closed")
	// ErrMaybeSent replaces a driver.ErrBadConn after which database/sql would
	// have sent the statement a second time.
	ErrMaybeSent = errors.New("poolgate: the connection was lost, and the statement may have taken effect")
	// ErrLoneBegin is the error of a statement such as db.Exec("BEGIN"), on a
	// *sql.DB that may have more than one connection.
	ErrLoneBegin = errors.New("poolgate: a statement on the pool left a transaction open or autocommit off, " +
		"which would capture other callers' statements, so it was rolled back; use BeginTx or Conn")
)
