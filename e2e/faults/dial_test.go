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

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/pgxgate"
)

// outage takes the database away from 100 callers for d. It returns them, and
// the dials that they caused.
func outage(t *testing.T, r *rig, h *Handle, d time.Duration) (*Crowd, []time.Time) {
	h.Warm(t, 8)
	callers := StartCrowd(t, 100, func() error { return h.Exec(Within(t, 10*time.Second), r.Sleep(50*time.Millisecond)) })
	callers.AwaitServed(t, 8)
	before := len(r.relay.Dials())
	r.relay.Refuse(true)
	r.relay.Cut()
	time.Sleep(d)
	return callers, r.relay.Dials()[before:]
}

// calmDials is well above the dials of one failed round and five seconds of backoff.
const calmDials = 45

func TestRestartCausesNoConnectionStorm(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		const handshake = 500 * time.Millisecond
		h := r.open(t, poolgate.Config{MaxConns: 8})
		peak := r.db.PeakBackends(t)
		callers, dials := outage(t, r, h, 5*time.Second)
		AtMost(t, "dials while the database was down", len(dials), calmDials)
		var pauses []time.Duration
		for i := max(1, len(dials)-6); i < len(dials); i++ {
			pauses = append(pauses, dials[i].Sub(dials[i-1]))
		}
		if len(pauses) < 2 || slices.Max(pauses) < 100*time.Millisecond || slices.Max(pauses)-slices.Min(pauses) < 20*time.Millisecond {
			t.Errorf("the last probes came %v apart; want long, uneven pauses", pauses)
		}

		r.relay.SlowHandshakes(handshake)
		r.relay.Refuse(false)
		served := callers.Served.Load()
		testdb.Within(t, 3*time.Second+slack, "service to resume", func() bool { return callers.Served.Load() > served })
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
		AtMost(t, "backends", peak(), 8+controls)
	})
}

func TestPlainRestartCausesAConnectionStorm(t *testing.T) {
	each(t, []Kind{Pgx}, func(t *testing.T, r *rig) {
		outage(t, r, r.plain(t, 8), 0)
		testdb.Within(t, 5*time.Second+slack, "a storm", func() bool { return len(r.relay.Dials()) > 8+calmDials })
	})
}

func TestColdPoolIsNotCalledExhausted(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		r.relay.SlowHandshakes(200 * time.Millisecond)
		patient := r.open(t, poolgate.Config{MaxConns: 4})
		Concurrently(t, 4, 1, func(int) error { return patient.Exec(Within(t, 5*slack), "select 1") })

		r.relay.SlowHandshakes(time.Second)
		hasty := r.open(t, poolgate.Config{MaxConns: 4, MaxWait: 30 * time.Millisecond})
		Concurrently(t, 4, 1, func(int) error {
			Equal(t, "the reason", ReasonOf(hasty.Exec(Within(t, 5*slack), "select 1")), poolgate.ReasonConnecting)
			return nil
		})
		testdb.Eventually(t, "a dial to outlive its caller", func() bool { return hasty.Gate.Stats().Conns.Idle > 0 })
	})
}

func TestServerThatIsDownAtStartUpIsJoinedUnaided(t *testing.T) {
	t.Parallel()
	eachServer(t, func(t *testing.T, f family) {
		Must(t, f.server.Stop(t.Context()))
		handles := map[Kind]*Handle{}
		for _, k := range f.kinds {
			h := k.Open(t, f.admin.DSN(), poolgate.Config{MaxConns: 4, Conns: poolgate.ConnConfig{Min: 2}})
			err := resultWithin(slack, start(func() error { return h.Exec(context.Background(), "select 1") }))
			if !errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, driver.ErrBadConn) {
				t.Errorf("%s: %v; want the dial's error", k.Name, err)
			}
			handles[k] = h
		}
		Must(t, f.server.Start(t.Context()))
		together(t, f.kinds, func(t *testing.T, k Kind) {
			testdb.Eventually(t, "the pool to warm itself", func() bool { return handles[k].Gate.Stats().Conns.Idle == 2 })
			Must(t, handles[k].Exec(t.Context(), "select 1"))
		})
	})
}

func TestSilentServerGetsOneProbeAtATime(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		const timeout = time.Second
		r.relay.FreezeAll()
		h := r.open(t, poolgate.Config{MaxConns: 8, Conns: poolgate.ConnConfig{ConnectTimeout: timeout}})
		err := resultWithin(timeout+slack, start(func() error { return h.Exec(context.Background(), "select 1") }))
		if ReasonOf(err) != poolgate.ReasonUnavailable || errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v; want it refused as unavailable, and not blamed on the caller's deadline", err)
		}
		callers := StartCrowd(t, 8, func() error { return h.Exec(context.Background(), "select 1") })
		testdb.Eventually(t, "two more probes", func() bool { return len(r.relay.Dials()) >= 3 })
		if dials := r.relay.Dials(); dials[2].Sub(dials[1]) < timeout/2 || callers.Failed.Load() < 8 {
			t.Errorf("probes %v apart and %d refusals; want one at a time, and callers not kept waiting", dials[2].Sub(dials[1]), callers.Failed.Load())
		}
		Must(t, h.Gate.Update(func(c *poolgate.Config) { c.Conns.ConnectTimeout = 0 })) // a login can take a second here
		r.relay.Thaw()
		callers.AwaitServed(t, 1)
	})
}

// onlyDialsFail checks a pool of four that has two connections and can open no
// more until repair is called.
func onlyDialsFail(t *testing.T, r *rig, h *Handle, cause string, repair func()) {
	callers := StartCrowd(t, 8, func() error { return h.Exec(context.Background(), r.Sleep(20*time.Millisecond)) })
	testdb.Eventually(t, "dials to keep failing", func() bool { return h.Gate.Stats().Conns.DialErrors >= 6 })
	callers.AwaitServed(t, 20)
	Must(t, callers.Stop())
	Equal(t, "the breaker", h.Gate.Stats().Conns.Breaker, poolgate.BreakerClosed)
	r.log.Await(t, "cannot connect", cause)

	held := h.Hold(t, 2)
	Says(t, h.Exec(t.Context(), "select 1"), cause)
	for _, pinned := range held {
		pinned.Release()
	}
	repair()
	testdb.Eventually(t, "the pool to fill", func() bool { return pinAll(h, 4) == nil })
}

func (r *rig) limitConnections(t *testing.T, user server.Endpoint, n int) {
	format := "alter role %s connection limit %d"
	if r.Kind == MySQL {
		format = "alter user %s with max_user_connections %d"
	}
	r.db.Exec(t, fmt.Sprintf(format, user.User, n))
}

func TestLiveConnectionsServeWhenTheServerHasTooManyClients(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		user := r.asUser(t)
		r.limitConnections(t, user, 2)
		h := r.open(t, poolgate.Config{MaxConns: 4})
		h.Warm(t, 2)
		cause := "too many connections"
		if r.Kind == MySQL {
			cause = "max_user_connections"
		}
		onlyDialsFail(t, r, h, cause, func() { r.limitConnections(t, user, 10) })
	})
}

func TestLiveConnectionsServeWhileNewOnesAreReset(t *testing.T) {
	each(t, Servers, func(t *testing.T, r *rig) {
		h := r.open(t, poolgate.Config{MaxConns: 4})
		h.Warm(t, 2)
		r.relay.Refuse(true)
		onlyDialsFail(t, r, h, "", func() { r.relay.Refuse(false) }) // each driver has its own words for a reset
	})
}

func TestLiveConnectionsServeWhenNoLocalPortIsFree(t *testing.T) {
	each(t, []Kind{Pgx, PgxDB}, func(t *testing.T, r *rig) {
		config := PgxConfig(t, r.dsn, 4)
		var exhausted atomic.Bool
		dial := config.ConnConfig.DialFunc
		config.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if exhausted.Load() {
				return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.EADDRNOTAVAIL}
			}
			return dial(ctx, network, addr)
		}
		pool, err := pgxgate.New(t.Context(), config, r.log.Attach(poolgate.Config{MaxConns: 4}))
		h := r.OfPgx(t, pool, err)
		h.Warm(t, 2)
		exhausted.Store(true)
		onlyDialsFail(t, r, h, syscall.EADDRNOTAVAIL.Error(), func() { exhausted.Store(false) })
	})
}

func TestLifetimesEndApart(t *testing.T) {
	each(t, []Kind{Pgx, MySQL}, func(t *testing.T, r *rig) {
		const size, lifetime = 20, 4 * time.Second
		h := r.open(t, poolgate.Config{MaxConns: size, Conns: poolgate.ConnConfig{MaxLifetime: lifetime}})
		var mu sync.Mutex
		var first []int
		born, age := map[int]time.Time{}, map[int]time.Duration{}
		query := strings.Replace(r.Sleep(50*time.Millisecond), "select 0", r.Backend(), 1)
		if r.Kind == MySQL {
			query += " + connection_id()"
		}
		callers := StartCrowd(t, size, func() error {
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
		Must(t, callers.Stop())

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
	gate, err := poolgate.New(new(Log).Attach(poolgate.Config{MaxConns: size}))
	Must(t, err)
	t.Cleanup(gate.Close)
	db := testdb.Postgres(t)
	peak := db.PeakBackends(t)
	var handles []*Handle
	var crowds []*Crowd
	for _, k := range Postgres {
		r := rigOn(t, k, db)
		user := r.asUser(t)
		h := k.OpenOn(t, gate, r.dsn)
		handles = append(handles, h)
		crowds = append(crowds, StartCrowd(t, 3, func() error {
			var role string
			err := h.QueryRow(t.Context(), "select current_user::text from pg_sleep(0.02)").Scan(&role)
			if err == nil && role != user.User {
				t.Errorf("%s ran as %s; want %s", k.Name, role, user.User)
			}
			return err
		}))
	}
	for i, c := range crowds {
		_ = handles[i].Exec(Within(t, 300*time.Millisecond), Pgx.Sleep(time.Minute)) // abandoned or refused
		c.AwaitServed(t, 3)
	}
	for _, c := range crowds {
		Must(t, c.Stop())
	}
	for _, h := range handles {
		Must(t, pinAll(h, size))
	}
	AtMost(t, "backends", peak()-gate.Stats().Conns.Control, size)
}
