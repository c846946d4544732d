package gate

import (
	"cmp"
	"context"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

// Group admits the callers of one pool or handle.
type Group struct {
	gate  *Gate
	sched sched.Group
}

// NewGroup returns a group with no limit of its own yet. The parent may be nil;
// its limit covers its children together.
func (g *Gate) NewGroup(parent *Group) *Group {
	gr := &Group{gate: g}
	if parent != nil {
		gr.sched.Parent = &parent.sched
	}
	return gr
}

// SetLimit caps the group's leases. Zero lifts the cap.
func (gr *Group) SetLimit(leases int) {
	g := gr.gate
	g.mu.Lock()
	defer g.unlock()
	g.sched.SetGroupLimit(g.now(), &gr.sched, leases)
}

// Direct returns the group of poolgate.Gate.Acquire, whose callers use no pool.
func (g *Gate) Direct() *Group { return &g.direct }

// Acquire waits for a lease. It must run on the caller's goroutine, whose stack
// names the operation. The error is a *poolgate.Refusal, or the context's own
// error if that had ended before the call.
func (gr *Group) Acquire(ctx context.Context) (*Lease, error) {
	g := gr.gate
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	l := gr.arrive(ctx)
	t, now := &l.ticket, l.ticket.Arrived
	if code := cmp.Or(g.stagedLocked(l), g.ruleAgainstLocked(l)); code != sched.None {
		t.State, t.Reason = sched.Refused, code
		l.Decided(t)
	} else if !l.policy.breaks || !g.breakLocked(now, l) {
		g.sched.Arrive(now, t)
	}
	if t.State == sched.Waiting {
		g.queueLocked(l)
		l.countWouldLocked()
	}
	g.setTimerLocked()
	misnamed := l.tags.Class != "" && g.misnamedLocked(now, l)
	g.unlock()

	if misnamed {
		go l.policy.Logger().Warn("poolgate: no such class, so the work runs as default; define it in Config.Classes",
			"class", clip(l.tags.Class), "site", l.site.Long)
	}
	if l.ready != nil {
		g.wait(ctx, l)
	}
	if l.ready != nil || l.refusal != nil {
		if err := l.answer(ctx); err != nil {
			return nil, err
		}
	}
	if request := l.tags.Request; request != nil {
		request.CountLease()
	}
	if gr == &g.direct {
		l.mark.Store(int64(Held))
	}
	return l, nil
}

// answer tells OnWait of a call that queued or was refused, and returns its refusal.
func (l *Lease) answer(ctx context.Context) error {
	err := l.refused(ctx)
	if onWait := l.policy.OnWait; onWait != nil {
		onWait(ctx, l.class.Name, l.name(), l.gate.now()-l.ticket.Arrived, l.ticket.Why, err)
	}
	return err
}

// arrive describes a call by its context, its stack and the policy, and counts
// it as waiting. It returns with mu held.
func (gr *Group) arrive(ctx context.Context) *Lease {
	g := gr.gate
	l := &Lease{gate: g, tags: tags.From(ctx), done: ctx.Done(), goroutine: stack.Goroutine()}
	l.findVisit(ctx)
	l.deadline = g.timeOf(l.tags.Deadline(ctx))
	t := &l.ticket
	t.Owner, t.Group, t.Tenant, t.Cancellable = l, &gr.sched, l.tags.Tenant, l.done != nil
	t.Keys[1], t.Statement = sched.Key{Name: l.tags.Key, Limit: l.tags.KeyLimit}, l.tags.Statement
	// The door prices an adopted call's request. If the scheduler did too, the first calls
	// of a slow route would queue, holding nothing, and those of quick routes behind them.
	if !l.adopted {
		l.request = g.requests.slotOf(l.requestID())
	}
	fingerprint := stack.Fingerprint()
	g.mu.Lock()
	if l.site = g.operations.sites[fingerprint]; l.site == nil {
		g.mu.Unlock()
		resolved := stack.Resolve()
		g.mu.Lock()
		l.site = g.operations.addSite(fingerprint, resolved)
	}
	now := g.now()
	l.policy = g.policy.Load()
	if l.tags.Class == "" {
		l.class = l.site.classUnder(l.policy)
	} else {
		l.class = l.policy.class(l.tags.Class)
	}
	if l.visit != nil {
		l.joinVisitLocked(now)
	}
	l.op, t.Op = g.operations.find(now, l.site, operationKey{l.name(), l.class.Name})
	l.op.Waiting++
	t.Class, t.Path, t.Arrived, t.Deadline = l.class.state, l.site.Path+l.path, now, l.deadline
	if l.deadline != sched.Never {
		t.Deadline -= l.class.Margin
	}
	t.Nested = g.holders.heldBy(l.goroutine)
	l.recallRequestLocked(now)
	return l
}

func (l *Lease) name() string { return clip(cmp.Or(l.tags.Operation, l.site.Name)) }

// misnamedLocked reports, once for each call site, that l asks for a class
// that does not exist.
func (g *Gate) misnamedLocked(now sched.Time, l *Lease) bool {
	if l.class.Name == l.tags.Class || l.site.warned || l.policy.off() {
		return false
	}
	l.site.warned = g.inspector.mayReport(now)
	return l.site.warned
}

// started reports whether refusing l would waste what its request has done.
func (l *Lease) started() bool {
	t := &l.ticket
	return t.Started || t.Nested || t.Unsheddable && l.tags.Request != nil
}

// ruleAgainstLocked returns a reason to refuse l that does not depend on load.
func (g *Gate) ruleAgainstLocked(l *Lease) sched.Reason {
	p, t := l.policy, &l.ticket
	started := l.started()
	switch {
	case g.life == open && p.Enforce && !p.restricts:
		return sched.None
	case g.life == closed:
		return CodeClosed
	case g.life == shuttingDown && !started:
		return CodeDraining
	}
	limits := l.site.limitsUnder(p, l.name(), l.class)
	t.Keys[0], l.class = limits.cap, limits.class
	code := sched.None
	switch {
	case limits.blocked, p.RetriesFrozen && t.Repeat && !started:
		code = CodeBlocked
	case p.Draining && !started && l.class.Name != adminClass:
		code = CodeDraining
	case l.class.Paused && !p.Enforce:
		code = sched.Paused
	}
	if !p.Enforce {
		t.Would, code = code, sched.None
	}
	return code
}

func (g *Gate) queueLocked(l *Lease) {
	l.ticket.MaxWait = l.class.MaxWait
	if l.ready, _ = g.readyChannels.Get().(chan struct{}); l.ready == nil {
		l.ready = make(chan struct{}, 1)
	}
	g.waiters.push(l)
	if l.ticket.Nested {
		g.inspector.nested++
	}
}

// wait returns once l is decided.
func (g *Gate) wait(ctx context.Context, l *Lease) {
	// A limit of the gate's ends no wait unless the gate enforces. The caller's
	// own deadline ends it in every mode.
	if limit, code := l.waitLimit(); !g.waitUntil(l, limit, code) {
		g.waitUntil(l, l.deadline, sched.Expired)
	}
	g.readyChannels.Put(l.ready)
	// A grant can land just as the caller gives up. Pass it on.
	if l.refusal == nil && ctx.Err() != nil && !l.Carried() {
		l.takeBack(sched.Expired)
	}
}

// waitUntil reports whether l was decided. Past the limit it is refused with
// onTimeout, if the mode allows that.
func (g *Gate) waitUntil(l *Lease, limit sched.Time, onTimeout sched.Reason) bool {
	// The context's own deadline needs no timer.
	var timeout <-chan time.Time
	if limit != sched.Never && (limit != l.deadline || !l.tags.Budget.IsZero()) {
		timer := time.NewTimer(limit - g.now())
		defer timer.Stop()
		timeout = timer.C
	}
	if timeout == nil && l.done == nil {
		<-l.ready
		return true
	}
	code := sched.Expired
	select {
	case <-l.ready:
		return true
	case <-l.done:
	case <-timeout:
		code = onTimeout
	}
	g.mu.Lock()
	if l.ticket.State == sched.Waiting && (code == sched.Expired || g.policy.Load().Enforce) {
		g.sched.Leave(g.now(), &l.ticket, code)
	}
	decided := l.ticket.State != sched.Waiting
	g.unlock()
	if decided {
		l.Wake()
		<-l.ready
	}
	return decided
}

// waitLimit returns when the wait of l must end, and the reason to give then.
func (l *Lease) waitLimit() (sched.Time, sched.Reason) {
	t := &l.ticket
	if limit := l.class.MaxWait; limit > 0 && limit < t.Deadline-t.Arrived {
		return t.Arrived + limit, sched.MaxWait
	}
	return t.Deadline, sched.Doomed
}

// Decided is called by the scheduler, under mu.
func (l *Lease) Decided(t *sched.Ticket) {
	g := l.gate
	l.op.Waiting--
	if l.ready != nil {
		g.waiters.remove(l)
		g.wake = append(g.wake, l)
		if t.Nested {
			g.inspector.nested--
		}
	}
	if t.State == sched.Refused {
		g.refuseLocked(l, t.Reason)
		return
	}
	l.op.Running++
	g.holders.add(l)
	l.declared.expects, l.declared.watched = t.Expects(), t.Watched()
	if l.policy.breaks {
		g.inspector.breaker.granted(l)
	}
	if l.policy.Observe {
		if limit, code := l.waitLimit(); t.Would == sched.None && t.Granted > limit {
			t.Would = code
		}
		l.countWouldLocked()
	}
}

// countWouldLocked counts, once, a call that enforce mode would have refused.
func (l *Lease) countWouldLocked() {
	if would := l.ticket.Would; would != sched.None && l.policy.Observe && !l.counted {
		l.counted = true
		l.op.WouldRefuse[would]++
	}
}
