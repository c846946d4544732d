package poolgate

import (
	"cmp"
	"slices"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/breaker"
	"github.com/poolgate/poolgate/internal/gate/sched"
)

var leaseStates = [...]LeaseState{
	gate.Held: StateHeld, gate.InSQL: StateInSQL, gate.RowsUnread: StateRowsUnread,
	gate.IdleInTx: StateIdleInTx, gate.Pinned: StatePinned, gate.Stopping: StateStopping,
}

var breakerStates = [...]BreakerState{breaker.Closed: BreakerClosed, breaker.HalfOpen: BreakerHalfOpen, breaker.Open: BreakerOpen}

// Stats returns a snapshot. It uses no connection.
func (g *Gate) Stats() Stats {
	s := g.engine().Snapshot()
	slices.SortFunc(s.Operations, func(a, b gate.OperationTotals) int {
		return cmp.Or(cmp.Compare(b.Times.Hold.Sum, a.Times.Hold.Sum), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Class, b.Class))
	})
	stats := Stats{
		Mode: g.layers().InForce().Mode, MaxConns: s.MaxConns, Limit: s.Limit, Demand: s.Demand, RecommendedConns: s.RecommendedConns, Draining: s.Draining,
		Classes: map[Class]ClassStats{}, Operations: make([]OperationStats, len(s.Operations)), Conns: connStatsOf(s.Conns),
	}
	all, classes := gate.Totals{Times: new(gate.Times)}, map[string]*gate.Totals{}
	for class := range s.Classes {
		classes[class] = &gate.Totals{Times: new(gate.Times)}
	}
	for i := range s.Operations {
		op := &s.Operations[i]
		stats.Operations[i] = OperationStats{Name: op.Name, Class: Class(op.Class), Site: op.Site, HeldBack: op.HeldBack, Usage: usageOf(&op.Totals)}
		if classes[op.Class] == nil { // it has since left the config
			classes[op.Class] = &gate.Totals{Times: new(gate.Times)}
		}
		classes[op.Class].Add(&op.Totals)
		all.Add(&op.Totals)
	}
	for class, t := range classes {
		c := s.Classes[class]
		stats.Classes[Class(class)] = ClassStats{Usage: usageOf(t), Paused: c.Paused, Shedding: c.Shedding, SlowLimit: c.SlowLimit}
	}
	for _, rule := range s.Unmatched {
		stats.Unmatched = append(stats.Unmatched, Rule(rule))
	}
	stats.Usage = usageOf(&all)
	return stats
}

func usageOf(t *gate.Totals) Usage {
	of := func(h *gate.Histogram) Distribution { return Distribution{h.Count, h.Sum, h.Buckets} }
	return Usage{
		Running: t.Running, Waiting: t.Waiting, Admitted: t.Admitted,
		Refused: byReason(t.Refused[:]), Expired: t.Refused[sched.Expired], WouldRefuse: byReason(t.WouldRefuse[:]),
		Abandoned: t.Abandoned, RolledBack: t.RolledBack, Repeats: t.Repeats, WaitedInVain: t.WaitedInVain,
		Wait: of(&t.Times.Wait), Hold: of(&t.Times.Hold), SQL: of(&t.Times.SQL),
	}
}

func byReason(counts []uint64) map[Reason]uint64 {
	var m map[Reason]uint64
	for code, n := range counts {
		if reason := Reason(gate.Reasons[code]); n > 0 && reason != "" && reason != ReasonExpired {
			if m == nil {
				m = map[Reason]uint64{}
			}
			m[reason] = n
		}
	}
	return m
}

func connStatsOf(s gate.PoolStatus) ConnStats {
	c := ConnStats{
		Open: s.Open, Idle: s.Idle, Connecting: s.Connecting, Stopping: s.Stopping,
		Control: s.Control, Hijacked: s.Hijacked, WrittenOff: s.WrittenOff, Dials: s.Dials, DialErrors: s.DialErrors,
		ClosedIdle: s.ClosedIdle, ClosedLifetime: s.ClosedLifetime, ClosedBroken: s.ClosedBroken, Breaker: breakerStates[s.Breaker],
	}
	if s.LastDialError != nil {
		c.LastDialError = s.LastDialError.Error()
	}
	return c
}

// Holders lists the live leases, oldest first.
func (g *Gate) Holders() []Holder { return holdersOf(g.engine().Holders()) }

func holdersOf(held []gate.Holder) []Holder {
	holders := make([]Holder, len(held))
	for i, h := range held {
		holders[i] = holderOf(h)
	}
	return holders
}

func holderOf(h gate.Holder) Holder {
	return Holder{
		Site: h.Site, Operation: h.Operation, Class: Class(h.Class), Tenant: h.Tenant, Labels: h.Labels,
		State: leaseStates[h.State], Age: h.Age, Leaked: h.Leaked, Backend: Backend(h.Backend),
		Statement: h.Statement, Lock: h.Lock, Blocker: (*Blocker)(h.Blocker), Unseen: h.Unseen,
	}
}

func errorOf(r *gate.Refusal) error {
	return &Refusal{
		Reason: Reason(gate.Reasons[r.Reason]), Class: Class(r.Class), Operation: r.Operation, Site: r.Site, named: r.Named,
		Waited: r.Waited, RetryAfter: r.RetryAfter, Running: r.Running, Limit: r.Limit, Waiting: r.Waiting,
		Bound: boundOf(r.Why), Holders: holdersOf(r.Holders), Cause: r.Cause,
	}
}
