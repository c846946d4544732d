package retry_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/txntest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/retry"
)

var plainBounced = []Handle{{Driver: "pgxpool", Bounced: true}, {Driver: "pgx", Bounced: true}, {Driver: "postgres", Bounced: true}}

// outlasts checks that a write is retried until the fault is mended, and is then made once.
func outlasts[T any](t *testing.T, n notes[T], mend func()) {
	t.Helper()
	n.Server.Exec(t, "DELETE FROM notes")
	db := n.NewDB(t, retry.Config{MaxAttempts: 50, MaxDelay: 5 * time.Second})
	done := make(chan error, 1)
	go func() { done <- db.Tx(t.Context(), n.write("once")) }()
	testdb.Eventually(t, "a retry", func() bool { return db.Stats().Retries > 0 || len(done) > 0 })
	mend()
	Must(t, <-done)
	if db.Stats().Retries == 0 {
		t.Error("the fault did not bite")
	}
	n.want(t, "once")
}

// occupy opens a session, and returns the function that closes it.
func occupy(t *testing.T, login server.Endpoint) (leave func()) {
	other, err := sql.Open(login.Driver(), login.DSN())
	Must(t, err)
	t.Cleanup(func() { Must(t, other.Close()) })
	testdb.Eventually(t, "a place on the server", func() bool { return other.PingContext(t.Context()) == nil })
	return func() { Must(t, other.Close()) }
}

func TestAccountsConnectionLimitIsRetried(t *testing.T) { Each(t, All, accountLimit, accountLimit) }

func accountLimit[T any](t *testing.T, e *Env[T]) {
	user := e.Server.NewUser(t)
	e.Server.Exec(t, "ALTER USER "+user.User+e.Pick(" CONNECTION LIMIT 1", " WITH MAX_USER_CONNECTIONS 1"))
	leave := occupy(t, user)
	outlasts(t, withNotes(t, e.On(t, user.DSN(), 1)), leave)
}

func TestRefusalAfterADialThatTimedOutIsRetried(t *testing.T) {
	Each(t, Gated, silentServer, silentServer)
}

func silentServer[T any](t *testing.T, e *Env[T]) {
	n := withNotes(t, e)
	connectTimeout := func(d time.Duration) {
		Must(t, e.Gate.Update(func(c *poolgate.Config) { c.Conns.ConnectTimeout = d }))
	}
	connectTimeout(200 * time.Millisecond)
	e.Relay.FreezeAll()
	outlasts(t, n, func() {
		connectTimeout(0)
		e.Relay.Thaw()
	})
}

func TestPgBouncersOwnFailuresAreRetried(t *testing.T) {
	Each(t, slices.Concat(Bounced, plainBounced), bouncerFails, bouncerFails)
}

func bouncerFails[T any](t *testing.T, e *Env[T]) {
	n, runs := withNotes(t, e), 0
	Must(t, e.DB.Tx(t.Context(), n.writeThen("crash", func(ctx context.Context, tx T) error {
		if runs++; runs == 1 {
			e.Behind.DropRequest(relay.Contains("SELECT 42"))
		}
		return e.Exec(ctx, tx, "SELECT 42")
	})))
	Equal(t, "runs after the server crashed in a transaction", runs, 2)
	// lib/pq's own error is driver.ErrBadConn, which promises that nothing was done.
	err := e.DB.Tx(t.Context(), n.armed("commit", &runs, e.Behind.DropReply))
	if !errors.Is(err, retry.ErrOutcomeUnknown) || errors.Is(err, driver.ErrBadConn) {
		t.Errorf("the server crashed at COMMIT: got %v, want ErrOutcomeUnknown alone", err)
	}
	n.want(t, "commit crash")

	// PgBouncer holds a client until it has failed to reach the server, and turns down the next.
	e.Behind.Refuse(true)
	e.Behind.Cut()
	down := *e.Server
	down.Addr = e.Behind.Addr()
	impatient := down.PgBouncer(t, server.PgBouncerOptions{Settings: server.Settings{"server_login_retry": "0.1", "client_login_timeout": "1", "query_wait_timeout": "1"}})
	outlasts(t, notes[T]{e.On(t, impatient.DSN()+e.Unprepared(), 1)}, func() { e.Behind.Refuse(false) })

	full := e.Server.PgBouncer(t, server.PgBouncerOptions{Settings: server.Settings{"max_client_conn": "1"}})
	leave := occupy(t, full.Endpoint)
	outlasts(t, notes[T]{e.On(t, full.DSN()+e.Unprepared(), 1)}, leave)

	login := e.Server.PgBouncer(t, server.PgBouncerOptions{}).Endpoint
	login.Password = "wrong"
	stranger := e.On(t, login.DSN(), 1).DB
	if err := stranger.Tx(t.Context(), fail); err == nil || errors.Is(err, errBusiness) || stranger.Stats().Retries > 0 {
		t.Errorf("a wrong password: got %v and %+v, want no retry", err, stranger.Stats())
	}
}
