// Package txn runs transactions for the retry, idempotent and outbox packages.
// It holds the one small interface that they need of a driver, and everything
// that is decided above it: nesting, retries and the outcome of a COMMIT.
package txn

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// Driver is a pool whose transactions have the type T.
type Driver[T any] interface {
	// Querier runs statements outside any transaction.
	Querier
	// Begin starts a transaction. The context bounds only the start.
	Begin(ctx context.Context, opts sql.TxOptions) (Tx[T], error)
	// Within returns a Querier on a transaction, whoever began it.
	Within(tx T) Querier
	// Flavor says which server it is, and asks through q if it does not know yet.
	Flavor(ctx context.Context, q Querier) (*dialect.Flavor, error)
}

// Querier runs statements.
type Querier interface {
	// Exec returns the number of rows affected.
	Exec(ctx context.Context, query string, args ...any) (int64, error)
	// Query calls each for every row.
	Query(ctx context.Context, each func(Row) error, query string, args ...any) error
}

// Row is the current row of a result.
type Row interface{ Scan(dest ...any) error }

// Tx is an open transaction. Commit and Rollback both free its connection, and
// return [ErrEndedByCaller] if the user's code had ended it.
type Tx[T any] interface {
	// Native returns the driver's own transaction.
	Native() T
	// Commit returns by the given time. If it has not sent COMMIT, the
	// transaction is rolled back and the error is an [Unsent].
	Commit(by time.Time) error
	// Rollback returns by the given time.
	Rollback(by time.Time) error
}

// Unsent is the error of a Commit that sent no COMMIT.
type Unsent struct{ Err error }

func (u Unsent) Error() string { return u.Err.Error() }

// The errors that package retry exports, and explains.
var (
	ErrOutcomeUnknown = errors.New("retry: outcome unknown: the write may have committed")
	ErrRolledBack     = errors.New("retry: the transaction was rolled back")
)

// ErrEndedByCaller means that the user's function committed or rolled back.
var ErrEndedByCaller = errors.New("the function called Commit or Rollback; return nil or an error instead")

// ScanInto returns a callback for Query that scans a row into dest.
func ScanInto(dest ...any) func(Row) error {
	return func(r Row) error { return r.Scan(dest...) }
}

// await returns the result of f, or gives up at the given time and leaves f to
// finish alone.
func await(by time.Time, f func() error) error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	select {
	case err := <-done:
		return err
	case <-time.After(time.Until(by)):
		return context.DeadlineExceeded
	}
}
