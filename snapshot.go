package poolgate

import (
	"cmp"
	"slices"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/hook"
)

// Distributions are copied for this many operations at a time, so that a
// snapshot never holds up the work for more than a few microseconds.
const operationsPerLock = 16

var breakerStates = [...]BreakerState{
	hook.BreakerClosed: BreakerClosed, hook.BreakerHalfOpen: BreakerHalfOpen, hook.BreakerOpen: BreakerOpen,
}

// Stats returns a snapshot. It uses no connection.
func (g *Gate) Stats() Stats {
	stats, ops, pools := g.snapshot()
	for chunk := range slices.Chunk(ops, operationsPerLock) {
		copies := make([]times, len(chunk))
		g.mu.Lock()
		for i := range chunk {
			copies[i] = *chunk[i].times
			chunk[i].times = &copies[i]
		}
		g.mu.Unlock()
	}
	slices.SortFunc(ops, func(a, b operationTotals) int {
		return cmp.Or(cmp.Compare(b.times.hold.Sum, a.times.hold.Sum), cmp.Compare(a.name, b.name), cmp.Compare(a.class, b.class))
	})

	all := totals{times: new(times)}
	classes := map[Class]*totals{}
	for class := range stats.Classes {
		classes[class] = &totals{times: new(times)}
	}
	stats.Operations = make([]OperationStats, len(ops))
	for i := range ops {
		op := &ops[i]
		stats.Operations[i] = OperationStats{Name: op.name, Class: op.class, Site: op.site, Usage: op.usage()}
		if classes[op.class] == nil { // it has since left the config
			classes[op.class] = &totals{times: new(times)}
		}
		classes[op.class].merge(&op.totals)
		all.merge(&op.totals)
	}
	for class, t := range classes {
		c := stats.Classes[class]
		c.Usage = t.usage()
		stats.Classes[class] = c
	}
	stats.Usage, stats.Conns = all.usage(), stats.Conns.with(pools)
	return stats
}

type operationTotals struct {
	operationKey
	site string
	totals
}

// snapshot copies every count in one step, so that they agree.
func (g *Gate) snapshot() (Stats, []operationTotals, []hook.Pool) {
	g.mu.Lock()
	defer g.unlock()
	g.sched.Tick(g.now())
	g.operations.flush()
	p := g.policy.Load()
	stats := Stats{
		Mode: p.Mode, MaxConns: p.maxConns, Limit: g.sched.Limit(), Draining: p.Draining || g.life != open,
		Demand: g.sched.Demand(), RecommendedConns: g.sched.Recommended(), Classes: map[Class]ClassStats{},
	}
	stats.Conns = g.closedPools
	stats.Conns.Breaker = breakerStates[g.breakerStateLocked()]
	for name, c := range p.classes {
		stats.Classes[name] = ClassStats{Paused: c.Paused, Shedding: c.state.Shedding()}
	}
	// A lease counts as admitted once it is used, when it can no longer be refused.
	inUse := map[*operation]uint64{}
	for l := g.holders.head; l != nil; l = l.next {
		if l.used.Load() {
			inUse[l.op]++
		}
	}
	ops := make([]operationTotals, 0, len(g.operations.byKey))
	for _, op := range g.operations.byKey {
		// The middleware's question about a request makes an operation with no call.
		if op.totals != (totals{times: op.times}) {
			ops = append(ops, operationTotals{op.operationKey, op.site, op.totals})
			ops[len(ops)-1].admitted += inUse[op]
		}
	}
	return stats, ops, slices.Clone(g.pools)
}

func (t *totals) usage() Usage {
	return Usage{
		Running: t.running, Waiting: t.waiting, Admitted: t.admitted,
		Refused: byReason(&t.refused), Expired: t.refused[sched.Expired], WouldRefuse: byReason(&t.wouldRefuse),
		Abandoned: t.abandoned, RolledBack: t.rolledBack, Repeats: t.repeats, WaitedInVain: t.waitedInVain,
		Wait: t.times.wait, Hold: t.times.hold, SQL: t.times.sql,
	}
}

func byReason(counts *[codeCount]uint64) map[Reason]uint64 {
	var m map[Reason]uint64
	for code, n := range counts {
		if reason := reasons[code]; n > 0 && reason != "" && reason != ReasonExpired {
			if m == nil {
				m = map[Reason]uint64{}
			}
			m[reason] = n
		}
	}
	return m
}

func (c ConnStats) with(pools []hook.Pool) ConnStats {
	worst := hook.Breaker(slices.Index(breakerStates[:], c.Breaker))
	for _, pool := range pools {
		s := pool.Status()
		c.Open += s.Open
		c.Idle += s.Idle
		c.Connecting += s.Connecting
		c.Stopping += s.Stopping
		c.Control += s.Control
		c.Hijacked += s.Hijacked
		c.WrittenOff += s.WrittenOff
		c.addTotals(s)
		worst = max(worst, s.Breaker)
		if s.LastDialError != nil {
			c.LastDialError = s.LastDialError.Error()
		}
	}
	c.Breaker = breakerStates[worst]
	return c
}

func (c *ConnStats) addTotals(s hook.PoolStatus) {
	c.Dials += s.Dials
	c.DialErrors += s.DialErrors
	c.ClosedIdle += s.ClosedIdle
	c.ClosedLifetime += s.ClosedLifetime
	c.ClosedBroken += s.ClosedBroken
}
