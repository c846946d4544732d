package faults

import (
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

// PgBouncer goes on accepting logins while its server is down.
func TestBreakerOpensAndClosesBehindPgBouncerAsOnADirectConnection(t *testing.T) {
	t.Parallel()
	for name, mode := range map[string]string{"direct": "", "transaction": "transaction", "session": "session"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db, postgres := testdb.PrivatePostgres(t, nil)
			ways := map[Kind]*rig{}
			handles := map[Kind]*Handle{}
			for _, k := range Postgres {
				way := *db
				if mode != "" {
					// By default it tries its server again only after 15 s.
					way.Endpoint = db.PgBouncer(t, server.PgBouncerOptions{Mode: mode, Settings: server.Settings{"server_login_retry": "1"}}).Endpoint
				}
				r := rigOn(t, k, &way)
				r.dsn += sessionless(k)
				ways[k], handles[k] = r, r.open(t, poolgate.Config{MaxConns: 4})
				handles[k].Warm(t, 4)
				Must(t, handles[k].Exec(t.Context(), "select 1"))
			}

			Must(t, postgres.Crash(t.Context()))
			together(t, Postgres, func(t *testing.T, k Kind) { breakerStaysOpen(t, ways[k], handles[k]) })

			Must(t, postgres.Start(t.Context()))
			together(t, Postgres, func(t *testing.T, k Kind) {
				h := handles[k]
				testdb.Eventually(t, "the breaker to close, with no caller", func() bool { return h.Gate.Stats().Conns.Breaker == poolgate.BreakerClosed })
				Must(t, h.Exec(Within(t, 5*slack), "select 1"))
				Must(t, pinAll(h, 4))
			})
		})
	}
}

// breakerStaysOpen sends calls to a server that is down.
func breakerStaysOpen(t *testing.T, r *rig, h *Handle) {
	// PgBouncer holds the calls that come before it has failed to reach the server.
	call := func() error { return h.Exec(Within(t, slack), "select 1") }
	callers := StartCrowd(t, 8, call)
	testdb.Within(t, 10*slack, "the breaker to open", func() bool { return h.Gate.Stats().Conns.Breaker == poolgate.BreakerOpen })
	_ = callers.Stop() // all have failed
	testdb.Eventually(t, "a refusal", func() bool { return ReasonOf(call()) == poolgate.ReasonUnavailable })

	before := len(r.relay.Dials())
	for end := time.Now().Add(3 * time.Second); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		if err := call(); ReasonOf(err) != poolgate.ReasonUnavailable {
			t.Fatalf("got %v while the server was down; want it refused as unavailable", err)
		}
	}
	AtMost(t, "dials with the breaker open", len(r.relay.Dials())-before, calmDials)
	r.log.Await(t, "cannot connect")
	if back := r.log.With("connected to the database again"); len(back) > 0 {
		t.Errorf("logged while the server was down: %s", back)
	}
}
