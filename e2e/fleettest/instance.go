// Package fleettest runs a fleet of real processes against real servers, for
// the tests of each store.
package fleettest

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/fleet"
	"github.com/poolgate/poolgate/pgxgate"
)

// specEnv makes the test binary an instance.
const specEnv = "POOLGATE_FLEET_INSTANCE"

// hold is long, so that connections and not CPUs bound the goodput.
const hold = 100 * time.Millisecond

// Spec describes one instance.
type Spec struct {
	DSN      string
	MaxConns int
	// Budget is zero for an instance in no fleet.
	Budget, MaxInstances, Floor int
	Lease                       time.Duration
	// ControlDSN and StoreAddr lead to the store. At most one is set.
	ControlDSN, StoreAddr string
}

// Reading is what an instance prints twenty times a second.
type Reading struct {
	// At is by the instance's own clock.
	At                   time.Duration
	Done                 int64
	Share, Open, Running int
}

// Main is the body of a TestMain. In an instance it calls connect, if the spec
// has a StoreAddr, and serves until its standard input ends.
func Main(m *testing.M, connect func(addr string) (fleet.Store, error)) {
	text := os.Getenv(specEnv)
	if text == "" {
		os.Exit(m.Run())
	}
	if err := serve(text, connect); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func serve(text string, connect func(string) (fleet.Store, error)) error {
	var spec Spec
	if err := json.Unmarshal([]byte(text), &spec); err != nil {
		return err
	}
	ctx := context.Background()
	pool, err := pgxgate.Open(ctx, spec.DSN, poolgate.Config{MaxConns: spec.MaxConns, Conns: poolgate.ConnConfig{ControlDSN: spec.ControlDSN}})
	if err != nil {
		return err
	}
	defer pool.Close()
	if spec.Budget == 0 {
		work(pool)
		return nil
	}
	cfg := fleet.Config{Budget: spec.Budget, MaxInstances: spec.MaxInstances, Floor: spec.Floor, Lease: spec.Lease, Instance: strconv.Itoa(os.Getpid())}
	if spec.StoreAddr != "" {
		if cfg.Store, err = connect(spec.StoreAddr); err != nil {
			return err
		}
	}
	member, err := fleet.Join(ctx, pool.Gate(), cfg)
	if err != nil {
		return err
	}
	work(pool)
	if err := member.Close(); err != nil {
		fmt.Fprintln(os.Stderr, err) // the share comes back when its lease runs out
	}
	return nil
}

// work runs as many workers as the latest line of standard input says.
func work(pool *pgxgate.Pool) {
	var done atomic.Int64
	go func() {
		start, out := time.Now(), json.NewEncoder(os.Stdout)
		for range time.Tick(50 * time.Millisecond) {
			stats := pool.Gate().Stats()
			_ = out.Encode(Reading{time.Since(start), done.Load(), stats.MaxConns, stats.Conns.Open, stats.Running}) // the test may be gone
		}
	}()
	call := func() {
		ctx, cancel := context.WithTimeout(context.Background(), 20*hold)
		defer cancel()
		_, err := pool.Pgx().Exec(ctx, "select pg_sleep($1)", hold.Seconds())
		if err == nil {
			done.Add(1)
			return
		}
		time.Sleep(hold)
	}
	var workers sync.WaitGroup
	stop := new(atomic.Bool)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		stop.Store(true)
		stopped := new(atomic.Bool)
		stop = stopped
		n, _ := strconv.Atoi(lines.Text()) // anything else means none
		for range n {
			workers.Go(func() {
				for !stopped.Load() {
					call()
				}
			})
		}
	}
	stop.Store(true)
	workers.Wait()
}
