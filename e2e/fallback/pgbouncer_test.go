package fallback_test

import (
	"context"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/fallback"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestThroughPgBouncer(t *testing.T) {
	onCluster(t, func(t testing.TB) *cluster {
		c := postgresCluster(t)
		c.pooled = true
		return c
	}, false)
}

// bouncer starts a PgBouncer in transaction mode that leads the plain user to addr.
func (c *cluster) bouncer(t testing.TB, addr, maxClients string) *server.PgBouncer {
	target := *c.primary
	target.Endpoint, target.Addr = c.user, addr
	return target.PgBouncer(t, server.PgBouncerOptions{Settings: server.Settings{
		"max_client_conn": maxClients,
		// By default, it takes minutes to give up on a server and to try it again.
		"query_wait_timeout": "3", "client_login_timeout": "10", "server_login_retry": "1",
	}})
}

// pooledDSN keeps pgx from naming statements, which older PgBouncers cannot track.
func (k kit[H]) pooledDSN(e server.Endpoint) string {
	if k.Driver == "postgres" {
		return e.DSN()
	}
	return e.DSN() + "&default_query_exec_mode=exec"
}

func TestPgBouncersOwnFailuresCountAsTheServers(t *testing.T) {
	t.Parallel()
	c := postgresCluster(t)
	// A plain pool has no breaker to put its own error in the place of PgBouncer's.
	t.Run("pgx", pgxKit(c, Plain[0]).pgBouncerFailures)
	t.Run("stdlib", sqlKit(c, Plain[1]).pgBouncerFailures)
	t.Run("pq", sqlKit(c, Plain[2]).pgBouncerFailures)
}

// path is a pool's way to a server: the front relay, a PgBouncer, the back relay.
type path struct {
	pool        Pool
	front, back *relay.Relay
}

func (k kit[H]) path(t *testing.T, db *testdb.DB) (p path) {
	p.back, _ = db.Relay(t)
	e := k.bouncer(t, p.back.Addr(), "100").Endpoint
	var err error
	p.front, err = relay.Start(e.Addr)
	Must(t, err)
	t.Cleanup(p.front.Close)
	e.Addr = p.front.Addr()
	p.pool = k.Open(t, k.pooledDSN(e), 2)
	return p
}

func (k kit[H]) pgBouncerFailures(t *testing.T) {
	for name, fault := range map[string]func(*testing.T, path){
		"the server crashes": func(_ *testing.T, p path) { p.back.DropReply(relay.Contains("prices")) },
		"the server is down": func(_ *testing.T, p path) {
			p.back.Refuse(true)
			p.back.Cut()
		},
		"max_client_conn": func(t *testing.T, p path) {
			full := k.bouncer(t, k.primary.Addr, "1")
			only := Plain[1].Open(t, full.DSN(), 1).SQL
			testdb.Eventually(t, "the only client to log in", func() bool { return only.Ping() == nil })
			Must(t, p.front.Redirect(full.Addr))
			p.front.Cut()
		},
	} {
		if k.Driver == "postgres" && name != "max_client_conn" {
			continue // past the login, lib/pq reports a fatal error as driver.ErrBadConn
		}
		// fail returns PgBouncer's error. The driver may first report a connection as cut.
		fail := func(ctx context.Context, t *testing.T, p path) (err error) {
			fault(t, p)
			testdb.Eventually(t, "an error of PgBouncer's own", func() bool {
				_, err = k.price(ctx, k.handle(p.pool), 1)
				return dialect.SQLState(err) == "08P01"
			})
			return err
		}
		t.Run(name+"/a read moves to the primary", func(t *testing.T) {
			replica, tried := k.path(t, k.replica), false
			reads := k.reads(t, k.open(t, k.primary), fallback.Replica[H]{DB: k.handle(replica.pool)})
			var got price
			Must(t, reads.Read(t.Context(), time.Hour, func(ctx context.Context, db H) (err error) {
				if db == k.handle(replica.pool) {
					tried = true
					return fail(ctx, t, replica)
				}
				got, err = k.price(ctx, db, 1)
				return err
			}))
			Equal(t, "the replica was tried", tried, true)
			Equal(t, "the price", got, price{100, false})
		})
		t.Run(name+"/the cache gives a stale value", func(t *testing.T) {
			primary, loads := k.path(t, k.primary), 0
			cache, err := fallback.NewCache(k.reads(t, primary.pool), fallback.CacheConfig{}, func(ctx context.Context, db H, id int) (price, error) {
				if loads++; loads > 1 {
					return price{}, fail(ctx, t, primary)
				}
				return k.price(ctx, db, id)
			})
			Must(t, err)
			for _, stale := range []bool{false, true} {
				item, err := cache.Get(t.Context(), 1, fallback.Freshness{MaxStale: time.Hour})
				if err != nil || item.Value.cents != 100 || item.Stale != stale {
					t.Errorf("got %+v, %v; want 100 cents, stale %t", item, err, stale)
				}
			}
		})
	}
}
