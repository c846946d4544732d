package fleet_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	_ "modernc.org/sqlite"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/e2e/fleettest"
	"github.com/poolgate/poolgate/fleet"
	"github.com/poolgate/poolgate/fleet/storetest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/metrics"
	"github.com/poolgate/poolgate/sqlgate"
)

// Two seats leave 8 of this budget to lend.
var small = fleet.Config{Budget: 12, MaxInstances: 2, Floor: 1, Lease: 1200 * time.Millisecond}

func openPlain(t *testing.T, driver, dsn string) *sql.DB {
	plain, err := sql.Open(driver, dsn)
	Must(t, err)
	t.Cleanup(func() { Must(t, plain.Close()) })
	return plain
}

// eachServer runs a test with an ordinary user's way to an empty database.
func eachServer(t *testing.T, test func(t *testing.T, db *testdb.DB, dsn string)) {
	t.Parallel()
	for name, start := range map[string]func(testing.TB) *testdb.DB{"PostgreSQL": testdb.Postgres, "MariaDB": testdb.MySQL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := start(t)
			test(t, db, db.NewUser(t).DSN())
		})
	}
	t.Run("PgBouncer", func(t *testing.T) {
		t.Parallel()
		db := testdb.Postgres(t)
		test(t, db, db.PgBouncer(t, server.PgBouncerOptions{Mode: "transaction"}).DSN()+"&default_query_exec_mode=exec")
	})
}

func openPool(t *testing.T, driver, dsn string) *sqlgate.Pool {
	pool, err := sqlgate.Open(driver, dsn, poolgate.Config{MaxConns: 20, Logger: slog.New(slog.NewTextHandler(t.Output(), nil))})
	Must(t, err)
	t.Cleanup(func() { Must(t, pool.Close()) })
	return pool
}

func join(t *testing.T, pool *sqlgate.Pool, cfg fleet.Config) *fleet.Member {
	member, err := fleet.Join(t.Context(), pool.Gate(), cfg)
	Must(t, err)
	t.Cleanup(func() { _ = member.Close() }) // some tests leave it without a store
	return member
}

func awaitShare(t *testing.T, m *fleet.Member, share int) {
	t.Helper()
	fleettest.Await(t, fmt.Sprint("a share of ", share), func() bool { return m.Share() == share })
}

func TestTableConforms(t *testing.T) {
	eachServer(t, func(t *testing.T, db *testdb.DB, dsn string) {
		storetest.Run(t, fleet.NewTable(openPlain(t, db.Driver(), dsn)))
	})
}

// severed is a store that stops answering once it is cut.
type severed struct {
	fleet.Store
	cut atomic.Bool
}

func (s *severed) Get(ctx context.Context, keys ...string) ([]fleet.Record, error) {
	if s.cut.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return s.Store.Get(ctx, keys...)
}

func TestShareIsNotLentAgainWhileTheServerShowsItsConnections(t *testing.T) {
	eachServer(t, func(t *testing.T, db *testdb.DB, dsn string) {
		store := &severed{Store: fleet.NewTable(db.Observer)}
		cfg := small
		cfg.Store = store
		pool := openPool(t, db.Driver(), dsn)
		Must(t, pool.DB().PingContext(t.Context())) // a connection from before Join must not escape the count
		silent := join(t, pool, cfg)
		Must(t, silent.Wait(t.Context()))
		var held []*sql.Tx
		fleettest.Await(t, "six transactions", func() bool {
			// It is refused while a stall has cost the share.
			if tx, err := pool.DB().BeginTx(t.Context(), nil); err == nil {
				held = append(held, tx)
			} else if !errors.Is(err, poolgate.ErrOverloaded) {
				t.Fatal(err)
			}
			return len(held) == 6
		})
		store.cut.Store(true)
		awaitShare(t, silent, 1)
		fleettest.Await(t, "the store to be named", func() bool { return storeLost(pool) })
		// With its record lost as well, only the server knows of it.
		db.Exec(t, "DELETE FROM poolgate_fleet")

		other := join(t, openPool(t, db.Driver(), dsn), small)
		Must(t, other.Wait(t.Context()))
		fleettest.Await(t, "a share of 4", func() bool {
			got := other.Share()
			if got > 4 {
				t.Fatalf("the share is %d; want 4, with 5 still lent to the silent instance", got)
			}
			return got == 4
		})
		for _, tx := range held {
			Must(t, tx.Commit())
		}
		Must(t, pool.DB().PingContext(t.Context()))
		if strings.Contains(t.Name(), "PgBouncer") {
			// An idle backend keeps its last client's label.
			fleettest.Await(t, "the pool to shrink", func() bool { return pool.Gate().Stats().Conns.Open <= 1 })
			db.Terminate(t)
		}
		awaitShare(t, other, 9)
		store.cut.Store(false)
		fleettest.Await(t, "the store to be back", func() bool { return !storeLost(pool) })
	})
}

func storeLost(pool *sqlgate.Pool) bool {
	return slices.ContainsFunc(metrics.NewReader(pool.Gate(), metrics.Config{}).Read().Samples, func(s metrics.Sample) bool {
		return s.Name == "fleet_store_lost" && s.Value == 1
	})
}

func TestMembersDivideTheBudgetAndShowInTheStatus(t *testing.T) {
	eachServer(t, func(t *testing.T, db *testdb.DB, dsn string) {
		pool := openPool(t, db.Driver(), dsn)
		web, jobs := small, small
		web.Service, web.Instance, web.Weight, web.Manager = "web", "web-1", 3, stage.Manage(t, pool.Gate())
		jobs.Service = "jobs"
		first, second := join(t, pool, web), join(t, openPool(t, db.Driver(), dsn), jobs)
		want := config.FleetMember{Instance: "web-1", Service: "web", Share: 7, State: "leader", Self: true}
		fleettest.Await(t, "both in the status", func() bool {
			s := web.Manager.FleetStatus()
			if len(s.Members) == 2 && s.Members[0].State == "leader" {
				s.Members[1].State = "leader" // on a slow machine it may have changed hands
			}
			return s.Budget == 12 && len(s.Members) == 2 && s.Members[0].Share == 3 && s.Members[1] == want
		})
		Must(t, first.Close())
		Equal(t, "the cap after Close", pool.Gate().Stats().MaxConns, 1)
		awaitShare(t, second, 9)
	})
}

func TestPublishedOverrideBindsPresentAndLaterInstances(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	start := func() (*poolgate.Gate, *config.Manager, *fleet.Member) {
		pool, cfg := openPool(t, db.Driver(), db.DSN()), small
		cfg.MaxInstances, cfg.Manager = 3, stage.Manage(t, pool.Gate())
		return pool.Gate(), cfg.Manager, join(t, pool, cfg)
	}
	paused := func(g *poolgate.Gate) bool { return g.Config().Classes[poolgate.Batch].Paused }
	gate, manager, member := start()
	present, _, _ := start()
	publish := func(o config.Override, d time.Duration) {
		o.Owner, o.Reason, o.Expires = "on-call", "incident", time.Now().Add(d)
		_, err := manager.Publish(t.Context(), o)
		Must(t, err)
	}
	publish(config.Override{ID: "pause", Kind: config.PauseClass, Target: "batch"}, time.Hour)
	publish(config.Override{Kind: config.Resize, Conns: 500}, time.Hour)
	// As if the publisher's clock were decades behind.
	db.Exec(t, `UPDATE poolgate_fleet SET value = replace(value, '"expires":"20', '"expires":"19')`)
	later, _, _ := start()
	if !paused(gate) || !paused(later) {
		t.Fatalf("paused: publisher %v, new instance %v; want both at once", paused(gate), paused(later))
	}
	fleettest.Await(t, "the running instance to pause", func() bool { return paused(present) })
	fleettest.Await(t, "an even share", func() bool { return member.Share() == 3 })
	if asked, allowed := gate.Config().MaxConns, gate.Stats().MaxConns; asked != 500 || allowed > 7 {
		t.Errorf("MaxConns is %d and the cap %d; want 500, held to the share", asked, allowed)
	}

	// As if the hour were nearly over. Members take a record's time from the store when it changes.
	db.Exec(t, `UPDATE poolgate_fleet SET value = replace(value, 'incident', 'ending'), expires_ms = (extract(epoch FROM now()) * 1000)::bigint + 500
		WHERE name LIKE '%/pause'`)
	fleettest.Await(t, "the override to expire everywhere", func() bool { return !paused(gate) && !paused(present) && !paused(later) })
}

func TestInstanceServesFromItsFloorWithoutAStore(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	pool, store := openPool(t, db.Driver(), db.DSN()), &severed{Store: fleet.NewTable(db.Observer)}
	store.cut.Store(true)
	cfg := small
	cfg.Store, cfg.Floor = store, 2
	member := join(t, pool, cfg)
	Must(t, pool.DB().PingContext(t.Context()))
	Equal(t, "the cap with no store", pool.Gate().Stats().MaxConns, 2)
	store.cut.Store(false)
	awaitShare(t, member, 8)
}

// By default each of these two seats has a floor of 5, and a share of 9.
var even = fleet.Config{Budget: 20, MaxInstances: 2, Lease: small.Lease}

// joinBoth returns once the members on two pools have equal shares.
func joinBoth(t *testing.T, cfg fleet.Config, first, second *sqlgate.Pool) (a, b *fleet.Member) {
	t.Helper()
	a, b = join(t, first, cfg), join(t, second, cfg)
	fleettest.Await(t, "shares of 9 and 9", func() bool { return a.Share() == 9 && b.Share() == 9 })
	return a, b
}

// hold takes n connections at once, and keeps them until release.
func hold(t *testing.T, pool *sqlgate.Pool, n int) (release func()) {
	t.Helper()
	var held []*sql.Tx
	for range n {
		tx, err := pool.DB().BeginTx(t.Context(), nil)
		Must(t, err)
		held = append(held, tx)
	}
	return func() {
		for _, tx := range held {
			Must(t, tx.Commit())
		}
	}
}

func TestLockedTableLeavesEachInstanceHalfOfAnEvenSplit(t *testing.T) {
	eachServer(t, func(t *testing.T, db *testdb.DB, dsn string) {
		first, second := openPool(t, db.Driver(), dsn), openPool(t, db.Driver(), dsn)
		a, b := joinBoth(t, even, first, second)
		lock, unlock := "BEGIN; LOCK TABLE poolgate_fleet", "ROLLBACK"
		if db.Protocol == server.MySQLProtocol {
			lock, unlock = "LOCK TABLES poolgate_fleet WRITE", "UNLOCK TABLES"
		}
		locker, err := db.Observer.Conn(t.Context())
		Must(t, err)
		defer locker.Close()
		_, err = locker.ExecContext(t.Context(), lock)
		Must(t, err)
		peak := db.PeakBackends(t)

		fleettest.Await(t, "both leases to run out", func() bool { return a.Share() < 9 && b.Share() < 9 })
		if a.Share() != 5 || b.Share() != 5 {
			t.Fatalf("the shares are %d and %d; want 5 each", a.Share(), b.Share())
		}
		// No condition marks the rounds that could each leave a backend waiting.
		time.Sleep(3 * even.Lease)
		defer hold(t, first, 5)()
		defer hold(t, second, 5)()

		_, err = locker.ExecContext(t.Context(), unlock)
		Must(t, err)
		awaitShare(t, a, 9)
		awaitShare(t, b, 9)
		if n := peak(); n > even.Budget {
			t.Errorf("%d backends for a budget of %d", n, even.Budget)
		}
	})
}

func TestJoinNamesWhatIsWrong(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	user := db.NewUser(t)
	db.Exec(t, "REVOKE CREATE ON SCHEMA public FROM PUBLIC, "+user.User)
	gate, joined := openPool(t, db.Driver(), user.DSN()).Gate(), openPool(t, db.Driver(), db.DSN())
	bare, err := poolgate.New(poolgate.Config{})
	Must(t, err)
	expect := func(gate *poolgate.Gate, cfg fleet.Config, want string) {
		t.Helper()
		_, err := fleet.Join(t.Context(), gate, cfg)
		Says(t, err, want)
	}
	expect(gate, fleet.Config{}, "Config.Budget is 0")
	expect(gate, fleet.Config{Budget: 29, MaxInstances: 10, Floor: 2}, "want at least 30")
	expect(gate, fleet.Config{Budget: 9, MaxInstances: 2, Lease: 3}, "Config.Lease is 3ns")
	expect(gate, fleet.Config{Budget: 9, MaxInstances: 2, Name: "a/b"}, "Config.Name")
	expect(openPool(t, "sqlite", ":memory:").Gate(), small, "must be PostgreSQL, MySQL or MariaDB")
	expect(bare, small, "open the pool before Join")
	expect(gate, fleet.Config{Budget: 9, MaxInstances: 2, Lease: time.Minute}, "have its owner run CREATE TABLE")
	Equal(t, "the cap after a failed Join", gate.Stats().MaxConns, 20)
	member := join(t, joined, small)
	expect(joined.Gate(), small, "in a fleet already")
	expect(joined.Gate(), fleet.Config{Budget: 9, MaxInstances: 2, Store: fleet.NewTable(joined.DB())}, "the pool that the budget limits")
	Must(t, errors.Join(member.Close(), member.Close()))
}
