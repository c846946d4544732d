package writes_test

import (
	"context"
	"database/sql"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/idempotent"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/retry"
)

// cluster is a primary with a real standby.
type cluster struct {
	primary, standby *testdb.DB
	// login is no superuser, whose writes a MySQL replica would take.
	login          server.Endpoint
	crash, promote func(context.Context) error
}

func newCluster(t *testing.T, h Handle) cluster {
	if h.Driver == "mysql" {
		db, primary := testdb.PrivateMySQL(t, server.Settings{"log_bin": "bin"})
		copied, standby := testdb.Replica(t, db, primary)
		return cluster{db, copied, db.NewUser(t), primary.Crash, standby.Promote}
	}
	db, primary := testdb.PrivatePostgres(t, nil)
	copied, standby := testdb.Replica(t, db, primary)
	return cluster{db, copied, db.NewUser(t), primary.Crash, standby.Promote}
}

func TestFailoverNeitherRepeatsNorDeniesAWrite(t *testing.T) {
	EachHandle(t, append(Bounced[:1:1], Gated...), func(t *testing.T, h Handle) {
		c := newCluster(t, h)
		if h.Driver == "pgxpool" {
			failover(t, c, NewAt[pgx.Tx](t, h, c.primary, c.login))
		} else {
			failover(t, c, NewAt[*sql.Tx](t, h, c.primary, c.login))
		}
	})
}

// failover crashes the primary under three transactions. Two have committed and
// reached the standby, but have no reply. The third has not sent its COMMIT.
func failover[T any](t *testing.T, c cluster, e *Env[T]) {
	ctx := t.Context()
	db := e.NewDB(t, retry.Config{MaxAttempts: 50, MaxDelay: 5 * time.Second})
	keys, err := idempotent.New(db, idempotent.Config{})
	Must(t, err)
	t.Cleanup(keys.Close)
	Must(t, keys.Migrate(ctx))
	c.primary.Exec(t, "CREATE TABLE charges (cents int)")

	reached, moved := make(chan (<-chan struct{}), 50), make(chan struct{})
	chargeUnanswered := func(ctx context.Context, tx T, cents int) error {
		err := e.Exec(ctx, tx, "INSERT INTO charges VALUES (?)", cents)
		reached <- e.Behind.WithholdReply(relay.Commit)
		return err
	}
	plain, keyed, open := make(chan error, 1), make(chan error, 1), make(chan error, 1)
	go func() {
		plain <- db.Tx(ctx, func(ctx context.Context, tx T) error { return chargeUnanswered(ctx, tx, 1) })
	}()
	<-<-reached
	go func() {
		_, replayed, err := idempotent.Do(ctx, keys, idempotent.Request{Key: "k", Scope: "shop", Payload: []byte("10")},
			func(ctx context.Context, tx T) (int, error) { return 10, chargeUnanswered(ctx, tx, 10) })
		if err == nil && !replayed {
			err = errors.New("the keyed write was not replayed")
		}
		keyed <- err
	}()
	<-<-reached
	go func() {
		open <- db.Tx(ctx, func(ctx context.Context, tx T) error {
			err := e.Exec(ctx, tx, "INSERT INTO charges VALUES (100)")
			reached <- nil
			select {
			case <-moved:
			case <-ctx.Done():
			}
			return errors.Join(err, e.Exec(ctx, tx, "SELECT 1"))
		})
	}()
	<-reached
	testdb.Eventually(t, "two charges to reach the standby", func() bool {
		var cents int
		return c.standby.Observer.QueryRowContext(ctx, "SELECT sum(cents) FROM charges").Scan(&cents) == nil && cents == 11
	})

	// A client that finds the standby too early is told the truth: nothing was written.
	c.login.Addr = c.standby.Addr
	early := NewAt[T](t, e.Handle, c.standby, c.login)
	charge := func(ctx context.Context, tx T) error { return e.Exec(ctx, tx, "INSERT INTO charges VALUES (1000)") }
	if err := early.DB.Tx(ctx, charge); err == nil || errors.Is(err, retry.ErrOutcomeUnknown) {
		t.Errorf("a write on the standby: got %v, want the server's error", err)
	}

	Must(t, c.crash(ctx))
	Must(t, c.promote(ctx))
	Must(t, e.Behind.Redirect(c.standby.Addr))
	e.Behind.Cut()
	close(moved)
	Is(t, <-plain, retry.ErrOutcomeUnknown)
	Must(t, <-keyed)
	Must(t, <-open)
	testdb.Eventually(t, "the early client to write", func() bool { return early.DB.Tx(ctx, charge) == nil })
	Equal(t, "cents charged", c.standby.Int(t, "SELECT sum(cents) FROM charges"), 1111)
}
