package health_test

import (
	"context"
	"database/sql"
	"sync"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/health"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/testdb"
)

type database struct {
	*sql.DB
	gate  *poolgate.Gate
	relay *relay.Relay
	sleep string // a statement that takes a second
}

func eachDatabase(t *testing.T, cfg poolgate.Config, test func(*testing.T, database)) {
	handletest.Each(t, []handletest.Kind{handletest.PgxDB, handletest.MySQL}, func(t *testing.T, k handletest.Kind) {
		server, _ := k.NewDB(t)
		r, dsn := server.Relay(t)
		h := k.Open(t, dsn, cfg)
		test(t, database{h.DB, h.Gate, r, k.Sleep(time.Second)})
	})
}

func TestAPoolFullOfWorkersIsBusyNotDown(t *testing.T) {
	cfg := poolgate.Config{MaxConns: 6, Classes: map[poolgate.Class]poolgate.ClassConfig{poolgate.Critical: {Reserve: 1}}}
	eachDatabase(t, cfg, func(t *testing.T, db database) {
		c := Got(health.New(db.gate, health.Config{
			Probe: db.PingContext, ProbeEvery: time.Millisecond, ProbeTimeout: 50 * time.Millisecond, UnreadyAfter: time.Millisecond,
		}))
		ctx, stop := context.WithCancel(t.Context())
		var wg sync.WaitGroup
		defer wg.Wait()
		defer stop()
		for range 50 {
			wg.Go(func() {
				for ctx.Err() == nil {
					if _, err := db.ExecContext(ctx, db.sleep); err != nil && ctx.Err() == nil {
						t.Error(err)
						return
					}
				}
			})
		}
		testdb.Eventually(t, "a queue", func() bool { return db.gate.Stats().Waiting >= 40 })
		for range 15 {
			if _, err := db.ExecContext(poolgate.WithClass(t.Context(), poolgate.Critical), "SELECT 1"); err != nil {
				t.Fatalf("heartbeat: %v", err)
			}
			if got, err := c.Check(t.Context()), c.Ready(); got.Status != health.Busy || err != nil {
				t.Fatalf("got %+v and %v, want busy and ready", got, err)
			}
			time.Sleep(100 * time.Millisecond)
		}
	})
}

func TestAnOutageIsSeenAndSoIsItsEnd(t *testing.T) {
	for name, fault := range map[string]struct{ begin, end func(*relay.Relay) }{
		"refused": {func(r *relay.Relay) { r.Refuse(true); r.Cut() }, func(r *relay.Relay) { r.Refuse(false) }},
		"silent":  {(*relay.Relay).FreezeAll, (*relay.Relay).Thaw},
	} {
		t.Run(name, func(t *testing.T) {
			eachDatabase(t, poolgate.Config{MaxConns: 4}, func(t *testing.T, db database) {
				c := Got(health.New(db.gate, health.Config{
					Probe: db.PingContext, ProbeEvery: 50 * time.Millisecond, ProbeTimeout: 500 * time.Millisecond,
					UnreadyAfter: 100 * time.Millisecond, ReadyAfter: 100 * time.Millisecond,
				}))
				up := func() bool { return c.Check(t.Context()).Status != health.Down && c.Ready() == nil }
				testdb.Eventually(t, "up", up)
				fault.begin(db.relay)
				testdb.Eventually(t, "down and unready", func() bool { return c.Check(t.Context()).Status == health.Down && c.Ready() != nil })
				fault.end(db.relay)
				testdb.Eventually(t, "up again, with no traffic", up)
			})
		})
	}
}

func TestTrafficAloneShowsAnOutage(t *testing.T) {
	eachDatabase(t, poolgate.Config{MaxConns: 4}, func(t *testing.T, db database) {
		c := Got(health.New(db.gate, health.Config{}))
		becomes := func(want health.Status) {
			testdb.Eventually(t, string(want), func() bool {
				ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
				defer cancel()
				_ = db.PingContext(ctx)
				return (c.Check(t.Context()).Status == health.Down) == (want == health.Down)
			})
		}
		becomes(health.Up)
		db.relay.Refuse(true)
		db.relay.Cut()
		becomes(health.Down)
		db.relay.Refuse(false)
		becomes(health.Up)
	})
}

func TestAServerThatOnlyTurnsAwayMoreConnectionsIsNotDown(t *testing.T) {
	eachDatabase(t, poolgate.Config{MaxConns: 4}, func(t *testing.T, db database) {
		held := Got(db.Conn(t.Context()))
		defer held.Close()
		db.relay.Refuse(true)
		c := Got(health.New(db.gate, health.Config{Probe: db.PingContext, ProbeEvery: time.Millisecond, ProbeTimeout: time.Minute}))
		testdb.Eventually(t, "several probes to find no connection", func() bool {
			if got := c.Check(t.Context()); got.Status == health.Down {
				t.Fatalf("got %+v while a connection stands", got)
			}
			return db.gate.Stats().Conns.DialErrors >= 3
		})
	})
}
