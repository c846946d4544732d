package retry_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/e2e/txntest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/retry"
)

// armed writes a note, counts the run, and sets a trap for the COMMIT.
func (n notes[T]) armed(note string, runs *int, trap func(relay.Match) <-chan struct{}) func(context.Context, T) error {
	return n.writeThen(note, func(context.Context, T) error {
		*runs++
		trap(relay.Commit)
		return nil
	})
}

func TestLostCommitIsReportedAndNeverReplayed(t *testing.T) {
	Each(t, Everywhere, lostCommit, lostCommit)
}

func lostCommit[T any](t *testing.T, e *Env[T]) {
	n := withNotes(t, e)
	db := e.NewDB(t, retry.Config{CommitTimeout: time.Second}).With(retry.Options{Idempotent: true})
	for _, c := range []struct {
		name string
		trap func(relay.Match) <-chan struct{}
	}{
		{"withheld", e.Relay.WithholdReply}, // only CommitTimeout can end this one
		{"dropped", e.Relay.DropReply},
		{"unsent", e.Relay.DropRequest},
	} {
		runs := 0
		// Not even a layer above may try again.
		err := db.Do(context.Background(), func(ctx context.Context) error {
			return db.Tx(ctx, n.armed(c.name, &runs, c.trap))
		})
		if !errors.Is(err, retry.ErrOutcomeUnknown) || errors.Is(err, retry.ErrRolledBack) {
			t.Errorf("%s: got %v, want ErrOutcomeUnknown alone", c.name, err)
		}
		Equal(t, c.name+": runs", runs, 1)
		if e.Gated {
			testdb.Eventually(t, c.name+": the connection to be given up", func() bool { return e.InUse() == 0 })
		}
	}
	Equal(t, "unknown outcomes", db.Stats().Unknown, 3)
	e.Relay.Cut()
	n.want(t, "dropped withheld")
}

func TestDeadlineBoundsCommitAndRollback(t *testing.T) {
	Each(t, Everywhere, deadlineBounds, deadlineBounds)
}

func deadlineBounds[T any](t *testing.T, e *Env[T]) {
	const deadline = 1500 * time.Millisecond
	for result, want := range map[error]error{nil: retry.ErrOutcomeUnknown, errBusiness: errBusiness} {
		Must(t, e.DB.Tx(t.Context(), func(context.Context, T) error { return nil })) // dials
		ctx, cancel := context.WithTimeout(t.Context(), deadline)
		start := time.Now()
		var over atomic.Bool // a trap that nothing sprang must not catch the next round
		Is(t, e.DB.Tx(ctx, func(context.Context, T) error {
			e.Relay.WithholdRequest(func(request []byte) bool {
				return !over.Load() && (relay.Commit(request) || bytes.Contains(bytes.ToUpper(request), []byte("ROLLBACK")))
			})
			return result
		}), want)
		// Without the deadline, a rollback would take five seconds and a commit thirty.
		if took := time.Since(start); took > deadline+2*time.Second {
			t.Errorf("the call took %v with a deadline of %v", took, deadline)
		}
		cancel()
		e.Relay.Cut()
		over.Store(true)
	}
}

func TestHangingUpDoesNotLoseACommit(t *testing.T) { Each(t, Everywhere, hangUp, hangUp) }

func hangUp[T any](t *testing.T, e *Env[T]) {
	n := withNotes(t, e)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	Must(t, e.DB.Tx(ctx, n.writeThen("kept", func(context.Context, T) error {
		sprung := e.Relay.WithholdReply(relay.Commit)
		go func() {
			<-sprung
			cancel()
			time.Sleep(100 * time.Millisecond) // time enough for a driver to give up
			e.Relay.Thaw()
		}()
		return nil
	})))
	n.want(t, "kept")
}

func TestConfirmReconcilesALostCommit(t *testing.T) {
	Each(t, slices.Concat(Gated, Bounced), confirm, confirm)
}

func confirm[T any](t *testing.T, e *Env[T]) {
	n := withNotes(t, e)
	confirming := func(note string) *retry.DB[T] {
		return e.DB.With(retry.Options{Confirm: func(ctx context.Context) (found bool, err error) {
			err = e.DB.Tx(ctx, func(ctx context.Context, tx T) error {
				return e.Scan(ctx, tx, "SELECT count(*) > 0 FROM notes WHERE note = '"+note+"'", &found)
			})
			return found, err
		}})
	}
	runs := 0
	Must(t, confirming("done").Tx(t.Context(), n.armed("done", &runs, e.Relay.DropReply)))
	Is(t, confirming("unsent").Tx(t.Context(), n.armed("unsent", &runs, e.Relay.DropRequest)), retry.ErrOutcomeUnknown)
	Equal(t, "runs", runs, 2)
	n.want(t, "done")
}

func TestCommitThatTheServerRefusesIsKnown(t *testing.T) {
	Each(t, slices.Concat(OnPostgres, Bounced), refusedCommit, refusedCommit)
}

func refusedCommit[T any](t *testing.T, e *Env[T]) {
	n := withNotes(t, e)
	e.Server.Exec(t, "CREATE TABLE seats (seat int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
	err := e.DB.Tx(t.Context(), func(ctx context.Context, tx T) error {
		return e.Exec(ctx, tx, "INSERT INTO seats VALUES (1), (1)")
	})
	if err == nil || errors.Is(err, retry.ErrOutcomeUnknown) {
		t.Errorf("a deferred constraint: got %v, want the server's error", err)
	}

	// Each transaction counts the notes and adds one. The first to commit wins,
	// and the other learns of it at its COMMIT.
	serializable := e.DB.With(retry.Options{Isolation: sql.LevelSerializable})
	other := e.On(t, e.DSN, 1).DB.With(retry.Options{Isolation: sql.LevelSerializable})
	countAndWrite := func(ctx context.Context, tx T) error {
		var count string
		return errors.Join(e.Scan(ctx, tx, "SELECT CAST(count(*) AS text) FROM notes", &count), n.write(count)(ctx, tx))
	}
	interfere := true
	Must(t, serializable.Tx(t.Context(), func(ctx context.Context, tx T) error {
		Must(t, countAndWrite(ctx, tx))
		if interfere {
			interfere = false
			Must(t, other.Tx(t.Context(), countAndWrite))
		}
		return nil
	}))
	n.want(t, "0 1")
}
