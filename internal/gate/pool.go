package poolgate

import (
	"context"
	"slices"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/hook"
)

// gateHooks is a Gate with the methods of hook.Gate.
type gateHooks Gate

func (h *gateHooks) NewGroup(parent hook.Group) hook.Group {
	gr := &group{gate: (*Gate)(h)}
	if p, ok := parent.(*group); ok {
		gr.sched.Parent = &p.sched
	}
	return gr
}

func (h *gateHooks) Attach(p hook.Pool) func() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pools = append(h.pools, p)
	return func() {
		last := p.Status()
		h.mu.Lock()
		defer h.mu.Unlock()
		if i := slices.Index(h.pools, p); i >= 0 {
			h.pools = slices.Delete(h.pools, i, i+1)
			h.closedPools.addTotals(last)
		}
	}
}

func (h *gateHooks) Refuse(ctx context.Context, o hook.Obstacle) error {
	g := (*Gate)(h)
	l := g.newLease(ctx, &g.direct)
	g.enter(l)
	l.op.waiting--
	g.refuseLocked(l, obstacleCode(o))
	g.mu.Unlock()
	return l.refusedFor(o)
}

func (h *gateHooks) Shedding(ctx context.Context) error {
	g := (*Gate)(h)
	if !g.troubled.Load() {
		return nil
	}
	l := g.newLease(ctx, &g.direct)
	g.enter(l)
	l.op.waiting--
	code := g.objectionLocked(l)
	if code == sched.None && g.sched.Sheds(g.now(), &l.ticket) {
		code = sched.Shed
	}
	if code != sched.None {
		g.refuseLocked(l, code)
	}
	g.unlock() // asking lets time pass, which may decide waiters
	if code == sched.None {
		return nil
	}
	return l.refused(ctx)
}

func (h *gateHooks) Crowded(ctx context.Context) error {
	g := (*Gate)(h)
	l := g.newLease(ctx, &g.direct)
	g.enter(l)
	l.op.waiting--
	switch l.policy.Mode {
	case Enforce:
		g.refuseLocked(l, codeInFlight)
	case Observe:
		l.op.wouldRefuse[codeInFlight]++
	}
	g.mu.Unlock()
	if l.refusal == nil {
		return nil
	}
	return l.refused(ctx)
}

func (h *gateHooks) Class(name string) hook.Class {
	c := h.policy.Load().class(Class(name))
	return hook.Class{
		Name: string(c.name), Priority: c.Priority, Reserve: c.Reserve,
		Confined: c.Paused || c.MaxConns > 0, MaxStatement: c.MaxStatement, MaxHold: c.MaxHold,
	}
}

func (h *gateHooks) SetShare(conns int) {
	g := (*Gate)(h)
	g.updating.Lock()
	defer g.updating.Unlock()
	g.share = conns
	g.apply(g.base)
}

func (h *gateHooks) Cap() int { return h.policy.Load().maxConns }

func (h *gateHooks) Load() hook.Load {
	g := (*Gate)(h)
	g.mu.Lock()
	g.sched.Tick(g.now())
	p, pools := g.policy.Load(), slices.Clone(g.pools)
	load := hook.Load{
		Configured: p.MaxConns, MaxConns: p.maxConns, Limit: g.sched.Limit(), RecommendedConns: g.sched.Recommended(),
		Demand: g.sched.Demand(), Running: g.sched.Running(), Waiting: g.sched.Waiting(),
	}
	g.unlock()
	conns := ConnStats{Breaker: BreakerClosed}.with(pools)
	load.Open, load.Hijacked, load.Control = conns.Open, conns.Hijacked, conns.Control
	return load
}

// group implements hook.Group.
type group struct {
	gate  *Gate
	sched sched.Group
}

func (gr *group) Acquire(ctx context.Context) (hook.Lease, error) {
	l, err := gr.gate.acquire(ctx, gr)
	if err != nil {
		return nil, err
	}
	return l, nil
}

func (gr *group) SetLimit(leases int) {
	g := gr.gate
	g.mu.Lock()
	defer g.unlock()
	g.sched.SetGroupLimit(g.now(), &gr.sched, leases)
}
