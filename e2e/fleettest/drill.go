package fleettest

import (
	"context"
	"encoding/json"
	"flag"
	"slices"
	"testing"
	"time"

	"github.com/poolgate/poolgate/fleet"
	"github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

var full = flag.Bool("fleet.full", false, "run 30 processes at the default lease, and judge goodput and times")

// Server is the server of a store.
type Server struct {
	Addr    string
	Control interface {
		Start(context.Context) error
		Stop(context.Context) error
		Crash(context.Context) error
	}
	// Store is the test's own way in.
	Store fleet.Store
	// Fork returns a server that has the records as they are now, and no later ones.
	Fork func() Server
}

// member is a process, and its own way to the store.
type member struct {
	*Process
	toStore *relay.Relay
}

type drill struct {
	t    *testing.T
	spec Spec

	db       *testdb.DB
	toDB     *relay.Relay
	store    Server
	separate bool
	members  []member
	peaks    []func() int
}

// Run takes a fleet through a skewed load, a rollout, scaling under overload,
// kill -9, a cut from the store, its restart and a failover that loses writes,
// and counts backends on the server throughout. A nil store means the table in
// the database.
func Run(t *testing.T, store *Server) {
	d := &drill{t: t, spec: Spec{Budget: 48, MaxInstances: 9, Lease: 1500 * time.Millisecond}}
	if *full {
		d.spec = Spec{Budget: 150, MaxInstances: 30, Lease: 3 * time.Second}
	}
	// The lowest floor leaves the most to move.
	d.spec.MaxConns, d.spec.Floor = d.spec.Budget, 1
	db, postgres := testdb.PrivatePostgres(t, server.Settings{"max_connections": "300"})
	d.toDB, d.spec.DSN = db.Relay(t)
	if d.store, d.separate = d.table(db, postgres), store != nil; d.separate {
		d.store = *store
	}
	d.db = db

	d.skew()
	d.rollOut()
	d.scale()
	d.kill()
	d.cut()
	d.restart()
	d.failOver()

	peak := 0
	for _, stop := range d.peaks {
		peak = max(peak, stop())
	}
	t.Logf("peak backends: %d of a budget of %d", peak, d.spec.Budget)
	if peak > d.spec.Budget {
		t.Error("the budget was exceeded")
	}
}

// table counts the backends of a database, and returns it as a store's server.
func (d *drill) table(db *testdb.DB, postgres *server.Postgres) Server {
	db.Observer.SetMaxIdleConns(2)
	d.peaks = append(d.peaks, db.PeakBackends(d.t))
	return Server{Addr: db.Addr, Control: postgres, Store: fleet.NewTable(db.Observer), Fork: func() Server {
		copied, replica := testdb.Replica(d.t, db, postgres)
		expect.Must(d.t, replica.Promote(d.t.Context()))
		return d.table(copied, replica)
	}}
}

func (d *drill) add(n, workers int) {
	for range n {
		toStore, err := relay.Start(d.store.Addr)
		expect.Must(d.t, err)
		d.t.Cleanup(toStore.Close)
		spec, control := d.spec, d.db.Endpoint
		if control.Addr = toStore.Addr(); d.separate {
			spec.StoreAddr = toStore.Addr()
		} else {
			spec.ControlDSN = control.DSN()
		}
		p := Start(d.t, spec)
		p.Load(workers)
		d.members = append(d.members, member{p, toStore})
	}
}

// lendable is the budget less a floor of one and a control connection for each seat.
func (d *drill) lendable() int { return d.spec.Budget - 2*d.spec.MaxInstances }

// overload is enough workers to swamp an even share.
func (d *drill) overload() int { return d.spec.Budget / 4 }

// awaitEven waits until members have all there is to lend, in equal parts.
func (d *drill) awaitEven(what string, members []member, count func(Reading) int) {
	d.t.Helper()
	start := time.Now()
	Await(d.t, what, func() bool {
		var counts []int
		total := 0
		for _, m := range members {
			counts = append(counts, count(m.Now()))
			total += counts[len(counts)-1]
		}
		return total == d.lendable()+len(members) && slices.Max(counts)-slices.Min(counts) <= 1
	})
	d.t.Logf("%s: %d instances settled in %v", what, len(members), since(start))
}

func share(r Reading) int { return r.Share }

// inUse counts the connections that are open within the share.
func inUse(r Reading) int { return min(r.Share, r.Open) }

func since(start time.Time) time.Duration { return time.Since(start).Round(10 * time.Millisecond) }

// awaitGoodput observes for at least the given time, in which goodput could
// still fall, and judges the last moment that it was too low. Rates depend on
// the machine, so a short run asks only that m work on all there is to lend.
func (d *drill) awaitGoodput(what string, m member, want float64, atLeast time.Duration) {
	d.t.Helper()
	if !*full {
		done := m.Now().Done
		Await(d.t, what, func() bool { return m.Now().Running > d.lendable() && m.Now().Done > done+int64(d.lendable()) })
		return
	}
	start, low := time.Now(), time.Duration(0)
	Await(d.t, what, func() bool {
		enough := m.Goodput() >= want
		if !enough {
			low = since(start)
		}
		return enough && time.Since(start) >= atLeast
	})
	d.t.Logf("%s: %.0f/s after %v", what, want, low)
	if low > 5*time.Second {
		d.t.Errorf("%s: want it within 5s", what)
	}
}

// focus puts all the load on one member.
func (d *drill) focus(busy member) {
	for _, m := range d.members {
		m.Load(0)
	}
	busy.Load(d.spec.Budget)
}

// steadyGoodput waits until m has all there is to lend. Only a full run then measures.
func (d *drill) steadyGoodput(m member) float64 {
	if !*full {
		d.awaitGoodput("one instance to have it all", m, 0, 0)
		return 0
	}
	return m.steadyGoodput(d.lendable()+1, 2*window)
}

func (d *drill) skew() {
	d.add(6, 0)
	var baseline float64
	if even := d.spec.Budget / 6; *full {
		static := Start(d.t, Spec{DSN: d.spec.DSN, MaxConns: even})
		static.Load(2 * even)
		baseline = static.steadyGoodput(even, 2*window)
		static.Stop()
		static.Wait()
	}
	d.awaitEven("cold start", d.members, share)

	d.focus(d.members[0])
	d.awaitGoodput("all load on one of six, three times a static split", d.members[0], 3*baseline, 0)
	if *full {
		d.t.Logf("all load on one of six: %.0f/s; with a static split %.0f/s", d.steadyGoodput(d.members[0]), baseline)
	}
}

func (d *drill) rollOut() {
	for _, m := range d.members {
		m.Load(d.overload())
	}
	waves := 1
	if *full {
		waves = 3
	}
	for range waves {
		d.add(2, d.overload())
		for _, m := range d.members[6:] {
			Await(d.t, "a new instance to get a share", func() bool { return inUse(m.Now()) > 1 })
		}
		old := d.members[:2]
		d.members = d.members[2:]
		old[0].Stop()
		old[1].Stop()
		old[0].Wait()
		old[1].Wait()
	}
}

func (d *drill) scale() {
	d.add(d.spec.MaxInstances-len(d.members), d.overload())
	d.awaitEven("scaling under overload", d.members, inUse)
}

// head returns the round of the store's head record, and the leader's name.
func (d *drill) head(store fleet.Store) (round, leader string) {
	var head struct {
		Term, Leader string
		Round        json.Number
	}
	var report struct{ Instance string }
	read := func(key string, into any) bool {
		records, err := store.Get(d.t.Context(), "default/"+key)
		return err == nil && len(records) == 1 && json.Unmarshal([]byte(records[0].Value), into) == nil
	}
	Await(d.t, "a leader", func() bool { return read("head", &head) && read("member/"+head.Leader, &report) })
	return head.Term + "/" + head.Round.String(), report.Instance
}

func (d *drill) kill() {
	var i int
	Await(d.t, "a running instance to lead", func() bool {
		_, leader := d.head(d.store.Store)
		i = slices.IndexFunc(d.members, func(m member) bool { return m.Name() == leader })
		return i >= 0
	})
	d.members[0], d.members[i] = d.members[i], d.members[0]
	for _, m := range d.members[:3] {
		m.Kill()
	}
	d.members = d.members[3:]
	d.awaitEven("kill -9 of the leader and two more", d.members, inUse)
}

func (d *drill) cut() {
	cut := d.members[0]
	cut.toStore.Refuse(true)
	cut.toStore.Cut()
	d.awaitEven("one cut from the store", d.members[1:], inUse)
	Await(d.t, "the cut instance to serve from its floor", func() bool {
		return cut.Now().Share == 1 && cut.Now().Open == 1 && cut.Goodput() > 0
	})
	cut.toStore.Refuse(false)
}

func (d *drill) restart() {
	busy := d.members[1]
	d.focus(busy)
	before := d.steadyGoodput(busy)
	expect.Must(d.t, d.store.Control.Stop(d.t.Context()))
	Await(d.t, "the lease to run out", func() bool { return busy.Now().Share == 1 })
	expect.Must(d.t, d.store.Control.Start(d.t.Context()))
	d.awaitGoodput("store back after longer than a lease, 90% of goodput", busy, 0.9*before, window)
}

// failOver moves the budget between two members and loses every write of that,
// so the store shows it with the one while the other holds it.
func (d *drill) failOver() {
	standby := d.store.Fork()
	busy := d.members[2]
	d.focus(busy)
	before := d.steadyGoodput(busy)
	last, _ := d.head(d.store.Store)
	if kept, _ := d.head(standby.Store); kept == last {
		d.t.Fatal("the standby has lost nothing")
	}
	expect.Must(d.t, d.store.Control.Crash(d.t.Context()))
	Await(d.t, "the loss to show", func() bool { return d.separate || busy.Goodput() == 0 })
	if !d.separate {
		expect.Must(d.t, d.toDB.Redirect(standby.Addr))
	}
	for _, m := range d.members {
		expect.Must(d.t, m.toStore.Redirect(standby.Addr))
	}
	d.awaitGoodput("failover, 90% of goodput", busy, 0.9*before, d.spec.Lease+window)

	for _, m := range d.members {
		m.Load(d.overload())
	}
	d.awaitEven("overload after the failover", d.members, inUse)
}
