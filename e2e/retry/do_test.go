package retry_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/retry"
)

func TestDoRunsAnUndeclaredFunctionOnce(t *testing.T) { Each(t, Everywhere, undeclared, undeclared) }

func undeclared[T any](t *testing.T, e *Env[T]) {
	n, attempts := withNotes(t, e), 0
	err := e.DB.Do(t.Context(), func(ctx context.Context) error {
		err := e.DB.Tx(ctx, func(ctx context.Context, tx T) error { attempts++; return e.Exec(ctx, tx, e.Conflict()) })
		Must(t, e.ExecOnPool(ctx, "INSERT INTO notes VALUES ('refund')"))
		return err
	})
	Equal(t, "the failure", dialect.FailureOf(err), dialect.FailureConflict)
	Equal(t, "attempts of the transaction, which retries for itself", attempts, 5)
	n.want(t, "refund")

	// A conflict takes back a procedure's last statement, but not those that committed.
	e.Server.Exec(t, e.Pick(
		"CREATE PROCEDURE charge() LANGUAGE plpgsql AS $$ BEGIN INSERT INTO notes VALUES ('charge'); COMMIT; RAISE deadlock_detected; END $$",
		"CREATE PROCEDURE charge() BEGIN INSERT INTO notes VALUES ('charge'); "+e.Conflict()+"; END"))
	err = e.DB.Do(t.Context(), func(ctx context.Context) error { return e.ExecOnPool(ctx, "CALL charge()") })
	Equal(t, "the procedure's failure", dialect.FailureOf(err), dialect.FailureConflict)
	n.want(t, "charge refund")
}

func TestRefusalDoesNotHideAWriteWhoseReplyWasLost(t *testing.T) {
	Each(t, append(Bounced[:1:1], Gated...), refusedLater, refusedLater)
}

func refusedLater[T any](t *testing.T, e *Env[T]) {
	n, runs := withNotes(t, e), 0
	Must(t, e.Gate.Update(func(c *poolgate.Config) {
		c.Classes[poolgate.Batch] = poolgate.ClassConfig{Paused: true, MaxWait: time.Millisecond}
	}))
	e.Relay.DropReply(relay.Contains("'paid'"))
	err := e.DB.With(retry.Options{Idempotent: true}).Do(t.Context(), func(ctx context.Context) error {
		if runs++; runs > 1 {
			ctx = poolgate.WithClass(ctx, poolgate.Batch)
		}
		return e.ExecOnPool(ctx, "INSERT INTO notes VALUES ('paid')")
	})
	if !errors.Is(err, retry.ErrOutcomeUnknown) || errors.Is(err, poolgate.ErrOverloaded) || runs != 2 {
		t.Errorf("got %v after %d runs, want ErrOutcomeUnknown alone after 2", err, runs)
	}
	n.want(t, "paid")
}

// A dial that is reset, or gets no answer, has the same error as a statement that is.
func TestReadIsRetriedHoweverItsDialFails(t *testing.T) { Each(t, All, readDials, readDials) }

func readDials[T any](t *testing.T, e *Env[T]) {
	for name, fault := range map[string]func(){"reset": func() { e.Relay.Refuse(true) }, "silent": e.Relay.FreezeAll} {
		cold, runs := e.On(t, e.RelayDSN+e.Pick("&connect_timeout=2", "&readTimeout=2s"), 1), 0
		fault()
		// The waits outlast the login that finds the server back, which is slow under the race detector.
		err := cold.NewDB(t, retry.Config{BaseDelay: time.Second, MaxDelay: 5 * time.Second, MaxAttempts: 8}).With(retry.Options{ReadOnly: true}).Do(t.Context(), func(ctx context.Context) error {
			runs++
			defer e.Relay.Thaw()
			defer e.Relay.Refuse(false)
			return cold.ExecOnPool(ctx, "SELECT 1")
		})
		if err != nil || runs < 2 {
			t.Errorf("%s: got %v after %d runs, want success on a later one", name, err, runs)
		}
	}
}
