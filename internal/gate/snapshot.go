package gate

import "slices"

// Load is the part of a Snapshot whose cost does not grow with the number of
// operations. poolgate.Stats explains the fields.
type Load struct {
	// Configured is Config.MaxConns, whatever a fleet's share is.
	Configured                        int
	MaxConns, Limit, RecommendedConns int
	Demand                            float64
	Running, Waiting                  int
	Conns                             PoolStatus
}

// Snapshot holds what becomes a poolgate.Stats.
type Snapshot struct {
	Load
	Draining   bool
	Classes    map[string]ClassStatus
	Operations []OperationTotals
	Unmatched  []Rule
}

// ClassStatus is what a class is doing now.
type ClassStatus struct {
	Paused, Shedding bool
	SlowLimit        int
}

// OperationTotals is the totals of one operation in one class.
type OperationTotals struct {
	Name, Class, Site string
	HeldBack          bool
	Totals
}

// Load returns how busy the gate is.
func (g *Gate) Load() Load {
	g.mu.Lock()
	load, pools := g.loadLocked(), slices.Clone(g.pools)
	g.unlock()
	load.Conns = load.Conns.with(pools)
	return load
}

// loadLocked leaves out the open pools, which must not be called under mu.
func (g *Gate) loadLocked() Load {
	g.sched.Tick(g.now())
	p := g.policy.Load()
	return Load{
		Configured: p.MaxConns, MaxConns: p.maxConns, Limit: g.sched.Limit(), RecommendedConns: g.sched.Recommended(),
		Demand: g.sched.Demand(), Running: g.sched.Running(), Waiting: g.sched.Waiting(), Conns: g.closedPools,
	}
}

// Histograms are copied for this many operations at a time, so that a snapshot
// never holds up the work for more than a few microseconds.
const operationsPerLock = 16

// Snapshot copies every count in one step, so that they agree, and then the histograms.
func (g *Gate) Snapshot() Snapshot {
	g.mu.Lock()
	p, pools := g.policy.Load(), slices.Clone(g.pools)
	s := Snapshot{
		Load: g.loadLocked(), Operations: g.totalsLocked(), Classes: map[string]ClassStatus{},
		Draining: p.Draining || g.life != open, Unmatched: p.unmatchedLocked(),
	}
	s.Conns.Breaker = g.breakerStateLocked()
	for name, c := range p.classes {
		s.Classes[name] = ClassStatus{c.Paused, c.state.Shedding(), g.sched.SlowLimit(c.state)}
	}
	g.unlock()
	for chunk := range slices.Chunk(s.Operations, operationsPerLock) {
		copies := make([]Times, len(chunk))
		g.mu.Lock()
		for i := range chunk {
			copies[i] = *chunk[i].Times
			chunk[i].Times = &copies[i]
		}
		g.mu.Unlock()
	}
	s.Conns = s.Conns.with(pools)
	return s
}

func (g *Gate) totalsLocked() []OperationTotals {
	g.operations.flush()
	p := g.policy.Load()
	// A lease counts as admitted once it is used, when it can no longer be refused.
	inUse := map[*operation]uint64{}
	for l := g.holders.head; l != nil; l = l.next {
		if l.used() {
			inUse[l.op]++
		}
	}
	ops := make([]OperationTotals, 0, len(g.operations.byKey))
	for _, op := range g.operations.byKey {
		// The middleware's question about a request makes an operation with no call.
		if op.Totals != (Totals{Times: op.Times}) {
			ops = append(ops, OperationTotals{op.name, op.class, op.site, p.Enforce && op.sched.HeldBack(), op.Totals})
			ops[len(ops)-1].Admitted += inUse[op]
		}
	}
	return ops
}
