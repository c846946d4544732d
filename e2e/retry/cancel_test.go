package retry_test

import (
	"context"
	"errors"
	"testing"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/internal/gate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/retry"
)

func TestCancelledTransactionIsRolledBackAndNotRepeated(t *testing.T) {
	Each(t, Gated, cancelledTx, cancelledTx)
}

func cancelledTx[T any](t *testing.T, e *Env[T]) {
	n, db := withNotes(t, e), e.DB.With(retry.Options{Idempotent: true})
	for name, next := range map[string]func(context.Context, T) error{
		"before a statement": n.write("second"),
		"before the commit":  func(context.Context, T) error { return nil },
	} {
		runs := 0
		err := db.Tx(poolgate.WithOperation(t.Context(), name), n.writeThen("first", func(ctx context.Context, tx T) error {
			runs++
			Equal(t, name+": stopped", (*gate.Gate)(e.Gate).Cancel(name).Stopped, 1)
			return next(ctx, tx)
		}))
		if !errors.Is(err, poolgate.ErrCancelled) || errors.Is(err, retry.ErrOutcomeUnknown) || runs != 1 {
			t.Errorf("%s: got %v after %d runs; want ErrCancelled after one", name, err, runs)
		}
	}
	n.want(t, "")
}

func TestCancelIsNotRepeatedIfTheFunctionIgnoresItsError(t *testing.T) {
	Each(t, Gated, ignoredCancel, ignoredCancel)
}

func ignoredCancel[T any](t *testing.T, e *Env[T]) {
	n := withNotes(t, e)
	for name, next := range map[string]func(context.Context, T) error{
		"a statement follows": n.write("third"),
		"the commit follows":  func(context.Context, T) error { return nil },
	} {
		runs := 0
		err := e.DB.Tx(poolgate.WithOperation(t.Context(), name), n.writeThen("first", func(ctx context.Context, tx T) error {
			runs++
			(*gate.Gate)(e.Gate).Cancel(name)
			Is(t, n.write("second")(ctx, tx), poolgate.ErrCancelled)
			return next(ctx, tx)
		}))
		if err == nil || errors.Is(err, retry.ErrOutcomeUnknown) || runs != 1 {
			t.Errorf("%s: got %v after %d runs; want a plain failure after one", name, err, runs)
		}
	}
	n.want(t, "")
}
