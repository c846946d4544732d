package plan

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func read(text string) (Plan, error) {
	p, errorf, err := Parse("plan.yaml", []byte(text))
	if err != nil {
		return p, err
	}
	return p, p.Validate(errorf)
}

// pool returns the size that s would have under the proposal.
func (p *Proposal) pool(s Service) int {
	if i := slices.IndexFunc(p.Pools, func(pp ProposedPool) bool { return pp.Service == s.name() }); i >= 0 {
		return p.Pools[i].Pool
	}
	return s.Pool
}

func TestEveryConnectionCountsAgainstItsLimit(t *testing.T) {
	// At its peak api has 10 + 3 + 1 instances of 20 + 1 + 2 connections, 322 in all; jobs has 10.
	const base = `
database: {max_connections: 400, reserved: 5, direct: 7}
allowances: {migrations: 1, monitoring: 2, failover: 4}
services:
  - {name: api, instances: 6, autoscale_max: 10, surge: 25%, terminating: 1, pool: 20, listeners: 2}
  - {name: jobs, instances: 2, pool: 5, control: false, direct: true}
`
	for extra, want := range map[string]string{
		"": "[database 346/395] true",
		"pooler: {instances: 2, max_clients: 200, server_conns: 50}":                "[pooler 329/400 database 117/395] true",
		"pooler: {instances: 2, max_clients: 200, server_conns: 50, mode: Session}": "[pooler 329/100 database 117/395] false",
		"pooler: {max_clients: 329, server_conns: 379}":                             "[pooler 329/329 database 396/395] false",
		"fleet: {budget: 100, floor: 2}":                                            "[fleet 70/100 database 124/395] true",
		"fleet: {budget: 280}":                                                      "[fleet 182/280 database 304/395] true", // floors of 10
		"fleet: {budget: 69}":                                                       "[fleet 56/69 database 93/395] true",    // floors of 3, or 2, would not fit
		"fleet: {budget: 55}":                                                       "[fleet 56/55 database 79/395] false",
	} {
		p, err := read(base + extra)
		Must(t, err)
		r := Check(p)
		var limits []string
		for _, l := range r.Limits {
			limits = append(limits, fmt.Sprintf("%s %d/%d", l.Name, l.Needed, l.Available))
		}
		Equal(t, "with "+extra, fmt.Sprint(limits, r.Fits), want)
	}
}

func TestProposalFitsAndIsMissingOnlyIfNothingWould(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := func(least, most int) int { return rapid.IntRange(least, most).Draw(t, "n") }
		p := New()
		p.Database.MaxConnections, p.Database.UserLimit, p.Allowances.Failover = n(4, 400), n(0, 1)*n(1, 400), n(0, 20)
		p.Headroom = Extra{n: n(0, 30), percent: n(0, 1) == 1, stated: n(0, 1) == 1}
		if n(0, 1) == 1 {
			p.Pooler = &Pooler{n(0, 3), n(1, 400), n(1, 200), []string{"", "session"}[n(0, 1)]}
		}
		if n(0, 2) == 2 {
			p.Fleet = &Fleet{n(1, 500), n(0, 3)}
		}
		for i := range n(1, 4) {
			p.Services = append(p.Services, Service{Name: fmt.Sprint(i), Instances: n(1, 9), Pool: n(1, 80), Listeners: n(0, 1), Hold: time.Second, Direct: n(0, 3) == 3})
		}
		r := Check(p)
		if r.Fits {
			return
		}
		next := p.clone()
		if r.Proposal == nil {
			for i, s := range next.Services {
				if s.Direct || p.Fleet == nil {
					next.Services[i].Pool = 1
				}
			}
			if next.Fleet != nil {
				next.Fleet.Budget = next.leastBudget()
			}
			for fits := next.fits(); fits || next.Pooler != nil && next.Pooler.ServerConns > 1; fits = next.fits() {
				if fits {
					t.Fatalf("no proposal, though the least sizes fit %+v and %+v:\n%s", next.Pooler, next.Fleet, r)
				}
				next.Pooler.ServerConns--
			}
			return
		}
		for i, s := range next.Services {
			next.Services[i].Pool = r.Proposal.pool(s)
			if got := r.Services[i].Capacity.PerInstance; got != float64(next.Services[i].Pool) {
				t.Fatalf("a capacity of %v is not that of the proposal:\n%s", got, r)
			}
		}
		if conns := r.Proposal.PoolerServerConns; conns > 0 {
			next.Pooler.ServerConns = conns
		}
		if f := r.Proposal.Fleet; f != nil && (p.Fleet != nil || n(0, 1) == 1) {
			next.Fleet = &Fleet{Budget: f.Budget, Floor: cmp.Or(p.Fleet, &Fleet{}).Floor}
			for i, s := range p.Services {
				if !s.Direct {
					next.Services[i].Pool = s.Pool
				}
			}
		}
		if !next.fits() {
			t.Fatalf("the proposal does not fit:\n%s", r)
		}
	})
}

func TestProposalLeavesASessionPoolerEnoughForItsClients(t *testing.T) {
	p, err := read(`
database: {max_connections: 18}
headroom: 0
pooler: {instances: 2, max_clients: 100, server_conns: 2, mode: session}
allowances: {failover: 4}
services: [{instances: 1, pool: 27, direct: true}]`)
	Must(t, err)
	if r := Check(p); r.Proposal == nil || r.Proposal.PoolerServerConns != 0 || r.Proposal.Pools[0].Pool != 10 {
		t.Errorf("want a pool of 10 and the pooler as it is:\n%s", r)
	}
}

// The formula is checked against a queue that is played out call by call.
func TestPoolForMeetsTheWaitWithLittleToSpare(t *testing.T) {
	const load, hold, wait, calls = 20, 50 * time.Millisecond, 10 * time.Millisecond, 200_000
	late := func(pool int) float64 {
		r, free := rand.New(rand.NewPCG(1, 2)), make([]float64, pool)
		now, late := 0.0, 0
		for range calls {
			now += r.ExpFloat64() * hold.Seconds() / load
			i := slices.Index(free, slices.Min(free))
			start := max(now, free[i])
			if free[i] = start + r.ExpFloat64()*hold.Seconds(); start-now > wait.Seconds() {
				late++
			}
		}
		return float64(late) / calls
	}
	if pool := poolFor(load, hold, wait); late(pool) > 0.011 || late(pool-2) < 0.01 {
		t.Errorf("a pool of %d has %.4f late, and two fewer have %.4f; want them either side of 0.01", pool, late(pool), late(pool-2))
	}
}

func FuzzPlanFile(f *testing.F) {
	shop, err := os.ReadFile("testdata/shop.yaml")
	Must(f, err)
	f.Add(string(shop))
	f.Add("database: {max_connections: 9}\nfleet: {budget: 1000000, floor: 1000000}\n" +
		"services: [{instances: 1000000, surge: 1000%, pool: 1000000, rate: 1e9, hold: 1us, attempts: [100, 100]}]")
	f.Fuzz(func(t *testing.T, text string) {
		p, err := read(text)
		if err != nil {
			return
		}
		r := Check(p)
		_, err = json.Marshal(r)
		for _, l := range r.Limits {
			if l.Needed < 0 || l.Available < 1 || r.Fits && l.Needed > l.Available {
				err = errors.Join(err, fmt.Errorf("limit %+v", l))
			}
		}
		if r.Proposal != nil && p.Fleet == nil {
			next := p.clone()
			for i, s := range p.Services {
				next.Services[i].Pool = r.Proposal.pool(s)
			}
			if conns := r.Proposal.PoolerServerConns; conns > 0 {
				next.Pooler.ServerConns = conns
			}
			if !next.fits() {
				err = errors.Join(err, errors.New("the proposal does not fit"))
			}
		}
		if text := r.String(); err != nil {
			t.Fatalf("%v in\n%s", err, text)
		}
	})
}
