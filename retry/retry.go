// Package retry runs transactions that always end, nest without a second
// connection, and are repeated only when that is safe and will not add to an
// overload.
//
// [New] takes a *sql.DB on PostgreSQL, MySQL or MariaDB. For a *pgxpool.Pool,
// see package pgxretry. Either may come from a gate or be a plain pool.
package retry

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/poolgate/poolgate/internal/write/txn"
	"github.com/poolgate/poolgate/sqlgate"
)

var (
	// ErrOutcomeUnknown means that a write may have committed, and may yet: the
	// answer to a COMMIT was lost, or an earlier attempt of [DB.Do] may have had an
	// effect. Repeat only idempotent work. Test for this error before any other.
	ErrOutcomeUnknown = txn.ErrOutcomeUnknown
	// ErrRolledBack means that the function went on after an error which had
	// ended its transaction. Nothing was committed.
	ErrRolledBack = txn.ErrRolledBack
)

// Config limits retries. Its zero values are good defaults.
type Config struct {
	// MaxAttempts caps the attempts of one call, the first included. Zero means 5.
	MaxAttempts int
	// BaseDelay is the longest wait before the second attempt. It doubles with
	// each attempt, and the wait is a random time below it. Zero means 10 ms.
	BaseDelay time.Duration
	// MaxDelay is where the doubling stops. Zero means one second.
	MaxDelay time.Duration
	// CommitTimeout limits the wait for a COMMIT's answer, as does the caller's
	// deadline. Zero means 30 seconds.
	CommitTimeout time.Duration
}

// Options describes a kind of transaction. See [DB.With].
type Options struct {
	// Isolation is the isolation level. Zero means the server's default.
	Isolation sql.IsolationLevel
	// ReadOnly makes the server reject the writes of [DB.Tx]. On MySQL, which cannot
	// do so for part of a transaction, a call that would join one that can write fails.
	// For [DB.Do] it declares that the function changes nothing, which is not checked.
	ReadOnly bool
	// Idempotent declares that running the function twice does no harm. [DB.Do] may
	// then repeat it, and [DB.Tx] retries after a statement or lock timeout too.
	Idempotent bool
	// Confirm reconciles a COMMIT whose answer was lost, by looking for something
	// that only this transaction wrote. True makes the call succeed. False leaves
	// it at [ErrOutcomeUnknown], since the COMMIT may still be on its way.
	// It may be called several times, and no connection is held meanwhile.
	Confirm func(ctx context.Context) (committed bool, err error)
}

// Stats holds the totals of a [DB] and of those made from it by [DB.With].
type Stats struct {
	// Retries counts attempts after the first.
	Retries uint64
	// Denied counts retries that were not made because the retry budget was spent
	// or the gate's RetriesFrozen was set.
	Denied uint64
	// Unknown counts calls that returned [ErrOutcomeUnknown].
	Unknown uint64
}

// DB runs transactions of type T, which is *sql.Tx or pgx.Tx. It is safe for
// concurrent use, and has nothing to close.
type DB[T any] txn.DB[T]

// New returns a DB on db. It sends nothing, and fails only on a bad argument.
func New(db *sql.DB, cfg Config) (*DB[*sql.Tx], error) {
	if db == nil {
		return nil, errors.New("retry: the *sql.DB is nil")
	}
	gate := sqlgate.GateOf(db)
	inner, err := txn.New(db, txn.NewSQLDriver(db, gate != nil), gate, txn.Config(cfg))
	return (*DB[*sql.Tx])(inner), err
}

func (db *DB[T]) inner() *txn.DB[T] { return (*txn.DB[T])(db) }

// With returns a DB on the same pool whose calls have these options.
func (db *DB[T]) With(opts Options) *DB[T] {
	return (*DB[T])(db.inner().With(txn.Options(opts)))
}

// Tx runs fn in a transaction. It commits if fn returns nil, and rolls back on
// an error or a panic. Leave Commit and Rollback to it.
//
// After a deadlock, a serialization failure, a failure to connect or a
// connection lost before COMMIT, fn runs again in a new transaction, so it must
// have no effect outside tx. No connection is held between attempts. The error
// is that of the last attempt, or [ErrOutcomeUnknown]; any other than that
// means that the transaction was not committed.
//
// A call with the context that fn was given, on the same pool, joins the
// transaction through a savepoint. Its error takes back only its own work,
// except that a conflict ends the whole transaction. It is never retried alone.
func (db *DB[T]) Tx(ctx context.Context, fn func(ctx context.Context, tx T) error) error {
	return db.inner().Tx(ctx, func(ctx context.Context, tx txn.Open[T]) error {
		return fn(ctx, tx.Native())
	})
}

// Do retries work that is not one transaction: a statement on the pool, some
// reads, or a layer of your service that calls [DB.Tx] further down. It repeats
// only what is declared safe to repeat. Without [Options.ReadOnly] or
// [Options.Idempotent], fn runs once and the calls within it retry for themselves.
//
// With either, fn runs again from the start after a conflict, a failure to
// connect or a lost connection, and with Idempotent after a timeout too. The
// declaration covers all that fn does. Calls to Tx and Do within it make one
// attempt each, until a transaction that is not Idempotent commits: from then on
// fn is not repeated, and they retry for themselves.
//
// Do takes nothing back, so an error of fn may follow writes that it made. The
// error is [ErrOutcomeUnknown] if an earlier attempt may have written and the last
// would hide that: the earlier one was cut off, or the last was refused or rolled back.
func (db *DB[T]) Do(ctx context.Context, fn func(ctx context.Context) error) error {
	return db.inner().Do(ctx, fn)
}

// Stats returns the totals so far.
func (db *DB[T]) Stats() Stats { return Stats(db.inner().Stats()) }
