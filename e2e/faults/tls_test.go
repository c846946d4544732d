package faults

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/e2e/tlstest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

// survivesFaultsUnderTLS repeats the cases in which the pool reaches for a
// connection's socket, which TLS wraps.
func survivesFaultsUnderTLS(t *testing.T, r *rig) {
	h := r.open(t, poolgate.Config{MaxConns: 2, Conns: poolgate.ConnConfig{StopTimeout: 200 * time.Millisecond}})
	h.Warm(t, 2)
	abandon, began := r.running(t, h, r.Sleep(time.Minute)), time.Now()
	abandon()
	AtMost(t, "the wait of a caller that left", time.Since(began), slack)
	testdb.Within(t, time.Second+slack, "the statement to stop", func() bool { return r.db.Running(t) == 0 })

	Must(t, pinAll(h, 2))
	r.db.Terminate(t)
	time.Sleep(100 * time.Millisecond)
	Must(t, pinAll(h, 2))

	if err := giveUpOn(t, r, h, freezeWhileIdle, slack); !r.Ended(err, context.Canceled) {
		t.Errorf("silent network: %v; want the context's error", err)
	}
	testdb.Within(t, 5*time.Second+slack, "service to resume", func() bool { return h.Exec(Within(t, time.Second), "select 1") == nil })
}

func TestPostgresFaultsUnderTLS(t *testing.T) {
	t.Parallel()
	admin, _ := testdb.PrivatePostgres(t, nil)
	tlstest.Offer(t, admin)
	for _, k := range Postgres { // in turn, since they share a database
		t.Run(k.Name, func(t *testing.T) {
			r := rigOn(t, k, admin)
			r.dsn = strings.Replace(r.dsn, "sslmode=disable", "sslmode=require", 1)
			survivesFaultsUnderTLS(t, r)
		})
	}
}

func TestMariaDBFaultsUnderTLS(t *testing.T) {
	t.Parallel()
	file, err := tlstest.WriteFile()
	Must(t, err)
	t.Cleanup(func() { Must(t, os.Remove(file)) })
	admin, _ := testdb.PrivateMySQL(t, server.Settings{"ssl_cert": file, "ssl_key": file})
	r := rigOn(t, MySQL, admin)
	r.dsn += "&tls=skip-verify"
	survivesFaultsUnderTLS(t, r)
}
