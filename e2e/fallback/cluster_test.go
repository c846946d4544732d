package fallback_test

import (
	"context"
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/fallback"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/internal/write/txn"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

// cluster is a primary and its replica, with a table of prices.
type cluster struct {
	primary, replica *testdb.DB
	// user has no special privilege.
	user server.Endpoint
	// stall cuts the replica off from the primary, and resume undoes that.
	stall, resume func()
	// onReplica is an expression that is true there.
	onReplica string
	// pooled puts a PgBouncer in front of each pool's server.
	pooled bool
}

const (
	postgresOnReplica = "pg_is_in_recovery()"
	mysqlOnReplica    = "concat(@@global.read_only) NOT IN ('0', 'OFF')"
)

func postgresCluster(t testing.TB) *cluster {
	primary, srv := testdb.PrivatePostgres(t, nil)
	c := &cluster{primary: primary, onReplica: postgresOnReplica}
	c.fill(t)
	c.replica, _ = testdb.Replica(t, primary, srv)
	c.stall = func() { c.replica.Exec(t, "SELECT pg_wal_replay_pause()") }
	c.resume = func() { c.replica.Exec(t, "SELECT pg_wal_replay_resume()") }
	return c
}

func mariaDBCluster(t testing.TB) *cluster {
	primary, srv := testdb.PrivateMySQL(t, server.Settings{"log_bin": "bin"})
	c := &cluster{primary: primary, onReplica: mysqlOnReplica}
	c.fill(t)
	var replica *server.MariaDB
	c.replica, replica = testdb.Replica(t, primary, srv)

	// A frozen link is the failure that the replica's own estimate misses.
	link, _ := primary.Relay(t)
	c.stall, c.resume = link.FreezeAll, link.Thaw
	Must(t, replica.Follow(t.Context(), link.Addr()))
	return c
}

func (c *cluster) fill(t testing.TB) {
	c.primary.Exec(t, "CREATE TABLE prices (id int PRIMARY KEY, cents int)")
	c.primary.Exec(t, "INSERT INTO prices VALUES (1, 100), (2, 200)")
	c.user = c.primary.NewUser(t)
}

// dsn leads the plain user to addr.
func (k kit[H]) dsn(t testing.TB, addr string) string {
	if k.pooled {
		return k.pooledDSN(k.bouncer(t, addr, "100").Endpoint)
	}
	user := k.user
	user.Addr = addr
	return user.DSN()
}

// kit hides the type of a pool.
type kit[H comparable] struct {
	*cluster
	Handle
	handle   func(Pool) H
	build    func(H, fallback.Config[H]) (*fallback.Reads[H], error)
	queryRow func(ctx context.Context, db H, query string, args ...any) txn.Row
}

func pgxKit(c *cluster, h Handle) kit[*pgxpool.Pool] {
	return kit[*pgxpool.Pool]{c, h, func(p Pool) *pgxpool.Pool { return p.Pgx }, fallback.NewPgx[*pgxpool.Pool],
		func(ctx context.Context, db *pgxpool.Pool, query string, args ...any) txn.Row {
			return db.QueryRow(ctx, query, args...)
		}}
}

func sqlKit(c *cluster, h Handle) kit[*sql.DB] {
	return kit[*sql.DB]{c, h, func(p Pool) *sql.DB { return p.SQL }, fallback.New,
		func(ctx context.Context, db *sql.DB, query string, args ...any) txn.Row {
			return db.QueryRowContext(ctx, query, args...)
		}}
}

func (k kit[H]) start(t testing.TB, primary Pool, replicas ...fallback.Replica[H]) *fallback.Reads[H] {
	reads, err := k.build(k.handle(primary), fallback.Config[H]{Replicas: replicas, ProbeEvery: 20 * time.Millisecond, Logger: Quiet})
	Must(t, err)
	t.Cleanup(reads.Close)
	return reads
}

// reads returns Reads whose replicas have all been measured.
func (k kit[H]) reads(t testing.TB, primary Pool, replicas ...fallback.Replica[H]) *fallback.Reads[H] {
	reads := k.start(t, primary, replicas...)
	for i := range replicas {
		caughtUp(t, reads, i)
	}
	return reads
}

// caughtUp waits until a replica is known to have everything committed so far.
func caughtUp[H comparable](t testing.TB, reads *fallback.Reads[H], i int) {
	t.Helper()
	start := time.Now()
	defer func() {
		if t.Failed() {
			t.Logf("status: %+v", reads.Status())
		}
	}()
	testdb.Eventually(t, "the replica to catch up", func() bool {
		since := time.Since(start)
		status := reads.Status()[i]
		return status.Err == nil && status.Lag < since
	})
}

type price struct {
	cents     int
	onReplica bool
}

func (k kit[H]) price(ctx context.Context, db H, id int) (p price, err error) {
	err = k.queryRow(ctx, db, fmt.Sprintf("SELECT cents, %s FROM prices WHERE id = %d", k.onReplica, id)).Scan(&p.cents, &p.onReplica)
	return p, err
}

// refuse has a gate turn away all work of the default class, or stop doing so.
func refuse(t testing.TB, p Pool, on bool) {
	Must(t, p.Gate.Update(func(c *poolgate.Config) {
		c.Classes[poolgate.Default] = poolgate.ClassConfig{Paused: on, MaxWait: time.Millisecond}
		if !on {
			delete(c.Classes, poolgate.Default)
		}
	}))
}
