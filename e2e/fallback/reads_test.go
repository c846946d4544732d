package fallback_test

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/txntest"
	"github.com/poolgate/poolgate/fallback"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

var errBroken = errors.New("broken")

func TestOnPostgresReplica(t *testing.T) { onCluster(t, postgresCluster, false) }
func TestOnMariaDBReplica(t *testing.T)  { onCluster(t, mariaDBCluster, true) }

// onCluster runs its tests one after another, as they stall the one replica.
func onCluster(t *testing.T, start func(testing.TB) *cluster, mysql bool) {
	t.Parallel()
	c := start(t)
	for _, h := range Gated {
		switch {
		case mysql != (h.Driver == "mysql"):
		case h.Driver == "pgxpool":
			t.Run(h.String(), pgxKit(c, h).all)
		default:
			t.Run(h.String(), sqlKit(c, h).all)
		}
	}
}

func (k kit[H]) all(t *testing.T) {
	for name, test := range map[string]func(*testing.T){
		"BoundIsCheckedAgainstMeasuredLag":     k.bound,
		"ReadMovesOnFromAFullOrDeadReplica":    k.movesOn,
		"ReadMovesOnFromAPoolWithNoSession":    k.noSession,
		"ClassKeepsToItsOwnReplica":            k.reservedClass,
		"CacheFallsToStaleValueAndThenReplica": k.degrades,
		"ServerThatIsNoReplicaIsNeverUsed":     k.stranger,
	} {
		k.primary.Exec(t, "UPDATE prices SET cents = 100 WHERE id = 1")
		t.Run(name, test)
	}
}

func (k kit[H]) open(t *testing.T, db *testdb.DB) Pool { return k.Open(t, k.dsn(t, db.Addr), 2) }

func (k kit[H]) expect(ctx context.Context, t *testing.T, reads *fallback.Reads[H], maxAge time.Duration, want price) {
	t.Helper()
	var got price
	err := reads.Read(ctx, maxAge, func(ctx context.Context, db H) (err error) {
		got, err = k.price(ctx, db, 1)
		return err
	})
	if err != nil || got != want {
		t.Errorf("within %v: got %+v, %v; want %+v", maxAge, got, err, want)
	}
}

// fallBehind stalls the replica and changes a price on the primary. It returns
// once that commit is older than the bound that it returns.
func (k kit[H]) fallBehind(t *testing.T) time.Duration {
	const bound = 100 * time.Millisecond
	k.stall()
	t.Cleanup(k.resume)
	k.primary.Exec(t, "UPDATE prices SET cents = 101 WHERE id = 1")
	time.Sleep(bound)
	return bound
}

func (k kit[H]) bound(t *testing.T) {
	ctx := t.Context()
	reads := k.reads(t, k.open(t, k.primary), fallback.Replica[H]{DB: k.handle(k.open(t, k.replica))})
	caughtUp(t, reads, 0) // again, with no write since: an idle primary makes no lag
	k.expect(ctx, t, reads, time.Minute, price{100, true})
	k.expect(ctx, t, reads, 0, price{100, false})

	bound := k.fallBehind(t)
	k.expect(ctx, t, reads, bound, price{101, false})
	k.expect(ctx, t, reads, time.Minute, price{100, true})
	k.resume()
	caughtUp(t, reads, 0)
	k.expect(ctx, t, reads, time.Minute, price{101, true})
	Equal(t, "reads on the replica", reads.Status()[0].Reads, 3)
}

func (k kit[H]) movesOn(t *testing.T) {
	ctx := t.Context()
	link, _ := k.replica.Relay(t)
	first, second := k.Open(t, k.dsn(t, link.Addr()), 1), k.Open(t, k.dsn(t, k.replica.Addr), 1)
	reads := k.reads(t, k.open(t, k.primary), fallback.Replica[H]{DB: k.handle(first)}, fallback.Replica[H]{DB: k.handle(second)})

	// With its one connection taken, the second replica is at its cap.
	Must(t, second.Gate.Update(func(c *poolgate.Config) { c.MaxWait = 200 * time.Millisecond }))
	lease, err := second.Gate.Acquire(ctx)
	Must(t, err)
	defer lease.Release()
	for range 4 {
		k.expect(ctx, t, reads, time.Minute, price{100, true})
	}
	link.Refuse(true)
	link.Cut()
	k.expect(ctx, t, reads, time.Minute, price{100, false})
	testdb.Eventually(t, "the replica to be marked down", func() bool { return reads.Status()[0].Err != nil })
	link.Refuse(false)
	caughtUp(t, reads, 0)
	k.expect(ctx, t, reads, time.Minute, price{100, true})

	runs := 0
	if reads.Read(ctx, time.Minute, func(ctx context.Context, db H) error {
		runs++
		return errBroken
	}) == nil || runs != 1 {
		t.Errorf("an error of the read's own: %d runs, want 1 and the error", runs)
	}
}

// noSession has the read meet each fault before a probe can.
func (k kit[H]) noSession(t *testing.T) {
	stranger := k.user
	if stranger.Addr = k.replica.Addr; k.pooled {
		stranger = k.bouncer(t, k.replica.Addr, "100").Endpoint
	}
	stranger.Password = "wrong"
	closed := k.open(t, k.replica)
	if closed.Pgx != nil {
		closed.Pgx.Close()
	} else {
		Must(t, closed.SQL.Close())
	}
	broken := map[string]Pool{"a wrong password": k.Open(t, stranger.DSN(), 1), "a closed pool": closed}
	if k.Driver == "pgxpool" && !k.pooled { // the other drivers report it as a lost connection
		silent, dsn := k.replica.Relay(t)
		silent.FreezeAll()
		broken["a login that times out"] = k.Open(t, dsn+"&connect_timeout=1", 1)
	}
	replica := k.handle(k.open(t, k.replica))
	reads := k.reads(t, k.open(t, k.primary), fallback.Replica[H]{DB: replica})
	for name, pool := range broken {
		got, runs := price{}, 0
		err := reads.Read(t.Context(), time.Minute, func(ctx context.Context, db H) (err error) {
			if runs++; db == replica {
				db = k.handle(pool)
			}
			got, err = k.price(ctx, db, 1)
			return err
		})
		if err != nil || got != (price{100, false}) || runs != 2 {
			t.Errorf("%s: got %+v, %v after %d runs; want the primary's answer after 2", name, got, err, runs)
		}
	}
}

func (k kit[H]) reservedClass(t *testing.T) {
	batch := poolgate.WithClass(t.Context(), poolgate.Batch)
	reads := k.reads(t, k.open(t, k.primary),
		fallback.Replica[H]{DB: k.handle(k.open(t, k.replica)), Classes: []poolgate.Class{poolgate.Batch}})
	k.expect(batch, t, reads, time.Minute, price{100, true})
	k.expect(t.Context(), t, reads, time.Minute, price{100, false})
	Is(t, reads.Read(batch, k.fallBehind(t), func(context.Context, H) error { return nil }), fallback.ErrNoReplica)
}

func (k kit[H]) stranger(t *testing.T) {
	other := k.Database(t)
	reads, err := k.build(k.handle(k.open(t, k.primary)), fallback.Config[H]{
		Replicas: []fallback.Replica[H]{{Name: "stranger", DB: k.handle(k.Open(t, other.DSN(), 1))}},
		Logger:   Quiet,
	})
	Must(t, err)
	defer reads.Close()
	testdb.Eventually(t, "a measurement", func() bool {
		err := reads.Status()[0].Err
		return err == nil || !strings.Contains(err.Error(), "not measured yet")
	})
	k.expect(t.Context(), t, reads, time.Hour, price{100, false})
}

func (k kit[H]) degrades(t *testing.T) {
	ctx, primary := t.Context(), k.open(t, k.primary)
	reads := k.reads(t, primary, fallback.Replica[H]{DB: k.handle(k.open(t, k.replica))})
	cache, err := fallback.NewCache(reads, fallback.CacheConfig{}, k.price)
	Must(t, err)
	expect := func(id int, fresh fallback.Freshness, want price, stale bool) {
		t.Helper()
		if item, err := cache.Get(ctx, id, fresh); err != nil || item.Value != want || item.Stale != stale {
			t.Errorf("%d with %+v: got %+v, %v; want %+v, stale %v", id, fresh, item, err, want, stale)
		}
	}
	tolerant := fallback.Freshness{MaxStale: time.Minute}
	expect(1, tolerant, price{100, false}, false)

	refuse(t, primary, true)
	expect(1, tolerant, price{100, false}, true)
	// A measurement during the call can prove the replica current.
	if item, err := cache.Get(ctx, 2, tolerant); err != nil || item.Value != (price{200, true}) || item.Stale != (item.Age > 0) {
		t.Errorf("got %+v, %v; want the replica's value, stale if it has an age", item, err)
	}
	_, err = cache.Get(ctx, 3, tolerant)
	Is(t, err, sql.ErrNoRows)
	_, err = cache.Get(ctx, 1, fallback.Freshness{})
	Is(t, err, poolgate.ErrOverloaded)

	// After Invalidate, the lagging replica's value is no answer either.
	k.fallBehind(t)
	cache.Invalidate(1)
	_, err = cache.Get(ctx, 1, tolerant)
	Is(t, err, poolgate.ErrOverloaded)
	refuse(t, primary, false)
	expect(1, fallback.Freshness{MaxAge: time.Minute}, price{101, false}, false)
}

func TestCallerInATransactionDoesNotWaitUnseenForItsOwnConnection(t *testing.T) {
	t.Parallel()
	e := New[*sql.Tx](t, Gated[1])
	e = e.On(t, e.Server.DSN(), 1)
	reads, err := fallback.New(e.SQL, fallback.Config[*sql.DB]{})
	Must(t, err)
	defer reads.Close()
	cache, err := fallback.NewCache(reads, fallback.CacheConfig{}, func(ctx context.Context, db *sql.DB, _ string) (n int, err error) {
		err = db.QueryRowContext(ctx, "SELECT 1").Scan(&n)
		return n, err
	})
	Must(t, err)
	minute := fallback.Freshness{MaxAge: time.Minute}
	starter := make(chan error)
	err = e.DB.Tx(t.Context(), func(ctx context.Context, _ *sql.Tx) error {
		go func() { _, err := cache.Get(t.Context(), "k", minute); starter <- err }()
		testdb.Eventually(t, "the first read to wait", func() bool { return e.Gate.Stats().Waiting == 1 })
		_, err := cache.Get(ctx, "k", minute)
		return err
	})
	if refusal, ok := errors.AsType[*poolgate.Refusal](err); !ok || refusal.Reason != poolgate.ReasonDeadlock {
		t.Errorf("got %v, want a refusal for deadlock", err)
	}
	Must(t, <-starter)
}
