package faults

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
)

// outage takes the database away from 100 callers for d. It returns them, and
// the dials that they caused.
func outage(t *testing.T, r *rig, h *handle, d time.Duration) (*crowd, []time.Time) {
	h.Warm(t, 8)
	callers := startCrowd(t, 100, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		return h.Exec(ctx, r.Sleep(50*time.Millisecond))
	})
	callers.awaitServed(t, 8)
	before := len(r.relay.Dials())
	r.relay.Refuse(true)
	r.relay.Cut()
	time.Sleep(d)
	return callers, r.relay.Dials()[before:]
}

// calmDials is well above the dials of one failed round and five seconds of backoff.
const calmDials = 45

func TestRestartCausesNoConnectionStorm(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		const handshake = 500 * time.Millisecond
		h := r.open(t, poolgate.Config{MaxConns: 8})
		peak := r.db.PeakBackends(t)
		callers, dials := outage(t, r, h, 5*time.Second)
		if len(dials) > calmDials {
			t.Errorf("%d dials while the database was down; want at most %d", len(dials), calmDials)
		}
		var pauses []time.Duration
		for i := max(1, len(dials)-6); i < len(dials); i++ {
			pauses = append(pauses, dials[i].Sub(dials[i-1]))
		}
		if len(pauses) < 2 || slices.Max(pauses) < 100*time.Millisecond || slices.Max(pauses)-slices.Min(pauses) < 20*time.Millisecond {
			t.Errorf("the last probes came %v apart; want long, uneven pauses", pauses)
		}

		r.relay.SlowHandshakes(handshake)
		r.relay.Refuse(false)
		served := callers.served.Load()
		testdb.Within(t, 3*time.Second+slack, "service to resume", func() bool { return callers.served.Load() > served })
		testdb.Eventually(t, "a full pool", func() bool { s := h.Gate.Stats().Conns; return s.Open-s.Connecting-s.Stopping == 8 })
		var back []time.Time
		for _, c := range r.relay.Accepted() {
			if !c.Refused && !c.Cancel && c.At.After(dials[0]) {
				back = append(back, c.At)
			}
		}
		if gap := back[1].Sub(back[0]); gap < handshake {
			t.Errorf("a second dial came %v after the probe; want it to wait for the probe's answer", gap)
		}
		if n := peak(); n > 8+r.controls() {
			t.Errorf("%d backends; want at most %d", n, 8+r.controls())
		}
	})
}

func TestPlainRestartCausesAConnectionStorm(t *testing.T) {
	each(t, kinds{handletest.Pgx}, func(t *testing.T, r *rig) {
		outage(t, r, r.plain(t, 8), 0)
		testdb.Within(t, 5*time.Second+slack, "a storm", func() bool { return len(r.relay.Dials()) > 8+calmDials })
	})
}

func TestColdPoolIsNotCalledExhausted(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		r.relay.SlowHandshakes(200 * time.Millisecond)
		fourCalls := func(h *handle) []error {
			errs := make([]error, 4)
			var wg sync.WaitGroup
			for i := range errs {
				wg.Go(func() { errs[i] = h.Exec(within(t, 5*slack), "select 1") })
			}
			wg.Wait()
			return errs
		}
		must(t, errors.Join(fourCalls(r.open(t, poolgate.Config{MaxConns: 4}))...))

		r.relay.SlowHandshakes(time.Second)
		hasty := r.open(t, poolgate.Config{MaxConns: 4, MaxWait: 30 * time.Millisecond})
		for _, err := range fourCalls(hasty) {
			if reasonOf(err) != poolgate.ReasonConnecting {
				t.Errorf("got %v; want the reason %q", err, poolgate.ReasonConnecting)
			}
		}
		testdb.Eventually(t, "a dial to outlive its caller", func() bool { return hasty.Gate.Stats().Conns.Idle > 0 })
	})
}

func TestServerThatIsDownAtStartUpIsJoinedUnaided(t *testing.T) {
	t.Parallel()
	eachServer(t, func(t *testing.T, f family) {
		must(t, f.server.Stop(t.Context()))
		handles := map[handletest.Kind]*handle{}
		for _, k := range f.kinds {
			h := k.Open(t, f.admin.DSN(), poolgate.Config{MaxConns: 4, Conns: poolgate.ConnConfig{Min: 2}})
			err := resultWithin(slack, start(func() error { return h.Exec(context.Background(), "select 1") }))
			if !errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, driver.ErrBadConn) {
				t.Errorf("%s: %v; want the dial's error", k.Name, err)
			}
			handles[k] = h
		}
		must(t, f.server.Start(t.Context()))
		together(t, f.kinds, func(t *testing.T, k handletest.Kind) {
			testdb.Eventually(t, "the pool to warm itself", func() bool { return handles[k].Gate.Stats().Conns.Idle == 2 })
			must(t, handles[k].Exec(t.Context(), "select 1"))
		})
	})
}

func TestSilentServerGetsOneProbeAtATime(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		const timeout = time.Second
		r.relay.FreezeAll()
		h := r.open(t, poolgate.Config{MaxConns: 8, Conns: poolgate.ConnConfig{ConnectTimeout: timeout}})
		err := resultWithin(timeout+slack, start(func() error { return h.Exec(context.Background(), "select 1") }))
		if reasonOf(err) != poolgate.ReasonUnavailable || errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v; want it refused as unavailable, and not blamed on the caller's deadline", err)
		}
		callers := startCrowd(t, 8, func() error { return h.Exec(context.Background(), "select 1") })
		testdb.Eventually(t, "two more probes", func() bool { return len(r.relay.Dials()) >= 3 })
		if dials := r.relay.Dials(); dials[2].Sub(dials[1]) < timeout/2 || callers.failed.Load() < 8 {
			t.Errorf("probes %v apart and %d refusals; want one at a time, and callers not kept waiting", dials[2].Sub(dials[1]), callers.failed.Load())
		}
		must(t, h.Gate.Update(func(c *poolgate.Config) { c.Conns.ConnectTimeout = 0 })) // a login can take a second here
		r.relay.Thaw()
		callers.awaitServed(t, 1)
	})
}

// onlyDialsFail checks a pool of four that has two connections and can open no
// more until repair is called.
func onlyDialsFail(t *testing.T, r *rig, h *handle, cause string, repair func()) {
	callers := startCrowd(t, 8, func() error { return h.Exec(context.Background(), r.Sleep(20*time.Millisecond)) })
	testdb.Eventually(t, "dials to keep failing", func() bool { return h.Gate.Stats().Conns.DialErrors >= 6 })
	callers.awaitServed(t, 20)
	must(t, callers.stop())
	r.log.await(t, "cannot connect", cause)

	held := h.Hold(t, 2)
	if err := h.Exec(t.Context(), "select 1"); err == nil || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v; want an error that says %q", err, cause)
	}
	for _, pinned := range held {
		pinned.Release()
	}
	repair()
	testdb.Eventually(t, "the pool to fill", func() bool { return pinAll(h, 4) == nil })
}

func (r *rig) limitConnections(t *testing.T, user server.Endpoint, n int) {
	format := "alter role %s connection limit %d"
	if r.Kind == handletest.MySQL {
		format = "alter user %s with max_user_connections %d"
	}
	r.db.Exec(t, fmt.Sprintf(format, user.User, n))
}

func TestLiveConnectionsServeWhenTheServerHasTooManyClients(t *testing.T) {
	each(t, handletest.Servers, func(t *testing.T, r *rig) {
		user := r.asUser(t)
		r.limitConnections(t, user, 2)
		h := r.open(t, poolgate.Config{MaxConns: 4})
		h.Warm(t, 2)
		cause := "too many connections"
		if r.Kind == handletest.MySQL {
			cause = "max_user_connections"
		}
		onlyDialsFail(t, r, h, cause, func() { r.limitConnections(t, user, 10) })
	})
}

func TestLiveConnectionsServeWhenNoLocalPortIsFree(t *testing.T) {
	each(t, kinds{handletest.Pgx, handletest.PgxDB}, func(t *testing.T, r *rig) {
		config, err := pgxpool.ParseConfig(r.dsn)
		must(t, err)
		var exhausted atomic.Bool
		dial := config.ConnConfig.DialFunc
		config.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if exhausted.Load() {
				return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.EADDRNOTAVAIL}
			}
			return dial(ctx, network, addr)
		}
		pool, err := pgxgate.New(t.Context(), config, r.logged(poolgate.Config{MaxConns: 4}))
		h := r.OfPgx(t, pool, err)
		h.Warm(t, 2)
		exhausted.Store(true)
		onlyDialsFail(t, r, h, syscall.EADDRNOTAVAIL.Error(), func() { exhausted.Store(false) })
	})
}

func TestLifetimesEndApart(t *testing.T) {
	each(t, kinds{handletest.Pgx, handletest.MySQL}, func(t *testing.T, r *rig) {
		const size, lifetime = 20, 4 * time.Second
		h := r.open(t, poolgate.Config{MaxConns: size, Conns: poolgate.ConnConfig{MaxLifetime: lifetime}})
		var mu sync.Mutex
		var first []int
		born, age := map[int]time.Time{}, map[int]time.Duration{}
		query := strings.Replace(r.Sleep(50*time.Millisecond), "select 0", r.Backend(), 1)
		if r.Kind == handletest.MySQL {
			query += " + connection_id()"
		}
		callers := startCrowd(t, size, func() error {
			id, err := h.Int(context.Background(), query)
			mu.Lock()
			defer mu.Unlock()
			if born[id].IsZero() {
				born[id], first = time.Now(), append(first, id)
			}
			age[id] = time.Since(born[id])
			return err
		})
		testdb.Eventually(t, "the first generation to retire", func() bool { return h.Gate.Stats().Conns.ClosedLifetime >= size })
		must(t, callers.stop())

		var ages []time.Duration
		for _, id := range first[:size] {
			ages = append(ages, age[id])
		}
		slices.Sort(ages)
		// Twenty even draws from the last quarter; the middle sixteen span about 750 ms.
		if ages[size-3]-ages[2] < 250*time.Millisecond || ages[size-1] > lifetime+slack {
			t.Errorf("connections retired at the ages %v; want them spread below %v", ages, lifetime)
		}
	})
}

func TestRolesAndDriversOnOneGateShareItsCapThroughFaults(t *testing.T) {
	t.Parallel()
	const size = 4
	gate, err := poolgate.New(new(rig).logged(poolgate.Config{MaxConns: size}))
	must(t, err)
	t.Cleanup(gate.Close)
	db := testdb.Postgres(t)
	peak := db.PeakBackends(t)
	var handles []*handle
	var crowds []*crowd
	for _, k := range handletest.Postgres {
		r := rigOn(t, k, db)
		user := r.asUser(t)
		h := k.OpenOn(t, gate, r.dsn)
		handles = append(handles, h)
		crowds = append(crowds, startCrowd(t, 3, func() error {
			var role string
			err := h.QueryRow(t.Context(), "select current_user::text from pg_sleep(0.02)").Scan(&role)
			if err == nil && role != user.User {
				t.Errorf("%s ran as %s; want %s", k.Name, role, user.User)
			}
			return err
		}))
	}
	for i, c := range crowds {
		_ = handles[i].Exec(within(t, 300*time.Millisecond), handletest.Pgx.Sleep(time.Minute)) // abandoned or refused
		c.awaitServed(t, 3)
	}
	for _, c := range crowds {
		must(t, c.stop())
	}
	for _, h := range handles {
		must(t, pinAll(h, size))
	}
	if n := peak(); n > size {
		t.Errorf("%d backends; want at most %d", n, size)
	}
}
