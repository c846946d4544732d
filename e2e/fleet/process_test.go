package fleet_test

import (
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate/e2e/fleettest"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestMain(m *testing.M) { fleettest.Main(m, nil) }

func TestProcessesStayWithinTheBudget(t *testing.T) {
	t.Parallel()
	fleettest.Run(t, nil)
}

// Six pools of 10 would take 60 of the 27 connections that the server has for them.
func TestRolloutNeverRunsTheServerOutOfConnections(t *testing.T) {
	t.Parallel()
	db, postgres := testdb.PrivatePostgres(t, server.Settings{"max_connections": "30", "superuser_reserved_connections": "3"})
	spec := fleettest.Spec{DSN: db.NewUser(t).DSN(), MaxConns: 10, Budget: 27, MaxInstances: 6, Lease: 1500 * time.Millisecond}
	const floor = 3 // half of an even split
	var running []*fleettest.Process
	scaleTo := func(n int) {
		for len(running) < n {
			running = append(running, fleettest.Start(t, spec))
			running[len(running)-1].Load(12)
		}
		fleettest.Await(t, "all to serve on the whole budget", func() bool {
			open := 0
			for _, p := range running {
				if r := p.Now(); r.Share >= floor && r.Open == r.Share && p.Goodput() > 0 {
					open += r.Open
				}
			}
			return open == 27-6*(floor+1)+n*floor
		})
	}
	scaleTo(4)
	scaleTo(6)
	// Only now, since a superuser's session also counts against ordinary users.
	log := postgres.Log()
	if n := db.Backends(t); n > 27 {
		t.Errorf("an administrator sees %d backends; want at most 27", n)
	}
	if strings.Contains(log, "connection slots are reserved") || strings.Contains(log, "too many clients") {
		t.Errorf("the server refused connections:\n%s", log)
	}
}
