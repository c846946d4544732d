package txn

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// beginFenced starts a MySQL transaction on a pool without a gate.
//
// After a deadlock MySQL is back in autocommit, and a *sql.Tx does not know: a
// function that ignored the error would commit each later statement. With
// autocommit off those statements gather in a new transaction instead, and the
// loss of a savepoint shows that this one must not be committed.
func beginFenced(ctx context.Context, db *sql.DB, opts *sql.TxOptions) (*sql.Tx, ender, error) {
	conn, err := db.Conn(ctx)
	if err != nil {
		return nil, nil, err
	}
	tx, err := conn.BeginTx(ctx, opts)
	if err != nil {
		_ = conn.Close() // nothing was changed on it
		return nil, nil, err
	}
	f := fence{conn}
	for _, statement := range []string{"SET autocommit = 0", "SAVEPOINT poolgate_fence"} {
		if _, err := tx.ExecContext(ctx, statement); err != nil {
			_ = f.end(ctx, tx, false) // the first error is the cause
			return nil, nil, err
		}
	}
	return tx, f.end, nil
}

type fence struct{ conn *sql.Conn }

func (f fence) end(ctx context.Context, tx *sql.Tx, commit bool) error {
	var broken error
	if commit {
		_, broken = tx.ExecContext(ctx, "RELEASE SAVEPOINT poolgate_fence")
	}
	err := endPlain(ctx, tx, commit && broken == nil)
	f.release(ctx, err == nil)
	switch {
	case broken == nil, errors.Is(broken, sql.ErrTxDone):
		return err
	case dialect.FailureOf(broken) == dialect.FailurePermanent && !errors.Is(broken, poolgate.ErrCancelled):
		return Unsent{fmt.Errorf("%w by the server, after an error that the function ignored: %w", ErrRolledBack, broken)}
	}
	return Unsent{broken}
}

// release turns autocommit back on. That commits whatever is open, so unless
// the transaction ended cleanly the connection is discarded instead.
func (f fence) release(ctx context.Context, clean bool) {
	if clean {
		if _, err := f.conn.ExecContext(ctx, "SET autocommit = 1"); err == nil {
			_ = f.conn.Close() // fails only if it is closed already
			return
		}
	}
	_ = f.conn.Raw(func(any) error { return driver.ErrBadConn }) // the error is our own
}
