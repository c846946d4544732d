package poolgate

import (
	"cmp"
	"context"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

// Acquire waits for a slot. Pools call it for you; call it yourself only on a
// gate that guards something else. The error is a [*Refusal], or that of ctx
// if it had ended before the call. The caller must release the lease.
//
// A lease may be handed to another goroutine. The gate cannot see it in use, so
// it counts toward a nested deadlock only once it is older than Config.LeakAfter.
func (g *Gate) Acquire(ctx context.Context) (*Lease, error) {
	l, err := g.acquire(ctx, &g.direct)
	return (*Lease)(l), err
}

func (g *Gate) acquire(ctx context.Context, via *group) (*lease, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	l := g.newLease(ctx, via)
	now := g.enter(l)
	t := &l.ticket
	if code := g.objectionLocked(l); code != sched.None {
		t.State, t.Reason = sched.Refused, code
		l.Decided(t)
	} else if !l.policy.breaks || !g.breakLocked(now, l) {
		g.sched.Arrive(now, t)
	}
	if t.State == sched.Waiting {
		g.queueLocked(l)
	}
	g.watchLocked()
	misnamed := l.tags.Class != "" && g.misnamedLocked(now, l)
	g.unlock()

	if misnamed {
		go g.logger().Warn("poolgate: no such class, so the work runs as default; define it in Config.Classes",
			"class", clip(l.tags.Class), "site", l.site.Long)
	}
	if l.ready != nil {
		g.wait(ctx, l)
	}
	if l.refusal != nil {
		err := l.refused(ctx)
		l.reportWait(ctx)
		return nil, err
	}
	l.reportWait(ctx)
	if request := l.tags.Request; request != nil {
		request.CountLease()
	}
	if via == &g.direct {
		l.used.Store(true)
	}
	return l, nil
}

func (g *Gate) newLease(ctx context.Context, via *group) *lease {
	l := &lease{gate: g, tags: tags.From(ctx), done: ctx.Done(), goroutine: stack.Goroutine(), deadline: sched.Never}
	if deadline := l.tags.Deadline(ctx); !deadline.IsZero() {
		l.deadline = min(deadline.Sub(g.epoch), sched.Never)
	}
	t := &l.ticket
	t.Owner, t.Group, t.Tenant, t.Cancellable = l, &via.sched, l.tags.Tenant, l.done != nil
	t.Keys[1] = sched.Key{Name: l.tags.Key, Limit: l.tags.KeyLimit}
	return l
}

// enter takes mu, and fills in what the call stack and the policy say about l.
func (g *Gate) enter(l *lease) sched.Time {
	fingerprint := stack.Fingerprint()
	g.mu.Lock()
	if l.site = g.operations.sites[fingerprint]; l.site == nil {
		g.mu.Unlock()
		resolved := stack.Resolve()
		g.mu.Lock()
		l.site = g.operations.addSite(fingerprint, resolved)
	}
	now, t := g.now(), &l.ticket
	l.policy = g.policy.Load()
	if l.tags.Class == "" {
		l.class = l.site.classUnder(l.policy)
	} else {
		l.class = l.policy.class(Class(l.tags.Class))
	}
	l.op, t.Op = g.operations.find(now, l.site, operationKey{l.name(), l.class.name})
	l.op.waiting++
	t.Class, t.Path, t.Arrived, t.Deadline = l.class.state, l.site.Path, now, l.deadline
	if l.deadline != sched.Never {
		t.Deadline -= l.class.Margin
	}
	t.Nested = g.holders.heldBy(l.goroutine)
	g.requests.mark(now, l)
	return now
}

func (l *lease) name() string { return clip(cmp.Or(l.tags.Operation, l.site.Short)) }

// misnamedLocked reports, once for each call site, that l asks for a class
// that does not exist.
func (g *Gate) misnamedLocked(now sched.Time, l *lease) bool {
	if l.class.name == Class(l.tags.Class) || l.site.warned || l.policy.Mode == Off {
		return false
	}
	l.site.warned = g.watch.mayReport(now)
	return l.site.warned
}

// started reports whether refusing l would waste what its request has done.
func (l *lease) started() bool {
	t := &l.ticket
	return t.Started || t.Nested || t.Unsheddable && l.tags.Request != nil
}

// objectionLocked returns a reason to refuse l that does not depend on load.
func (g *Gate) objectionLocked(l *lease) sched.Reason {
	p, t := l.policy, &l.ticket
	started := l.started()
	switch {
	case g.life == closed:
		return codeClosed
	case g.life == shuttingDown && !started:
		return codeDraining
	}
	name, limits := l.site.limitsUnder(p, l.name())
	t.Keys[0] = sched.Key{Name: name, Limit: limits.MaxConns}
	code := sched.None
	switch {
	case limits.Blocked, p.RetriesFrozen && t.Repeat && !started:
		code = codeBlocked
	case p.Draining && !started && l.class.name != Admin:
		code = codeDraining
	case l.class.Paused && !p.enforcing():
		code = sched.Paused
	}
	if !p.enforcing() {
		t.Would, code = code, sched.None
	}
	return code
}

func (g *Gate) queueLocked(l *lease) {
	if l.ready, _ = g.readyChannels.Get().(chan struct{}); l.ready == nil {
		l.ready = make(chan struct{}, 1)
	}
	g.waiters.push(l)
	if l.ticket.Nested {
		g.watch.nested++
	}
}

// wait returns once l is decided.
func (g *Gate) wait(ctx context.Context, l *lease) {
	// A limit of the gate's ends no wait unless the gate enforces. The caller's
	// own deadline ends it in every mode.
	if limit, code := l.waitLimit(); !g.waitUntil(l, limit, code) {
		g.waitUntil(l, l.deadline, sched.Expired)
	}
	g.readyChannels.Put(l.ready)
	// A grant can land just as the caller gives up. Pass it on.
	if l.refusal == nil && ctx.Err() != nil {
		l.takeBack(sched.Expired)
	}
}

// waitUntil reports whether l was decided. Past the limit it is refused with
// onTimeout, if the mode allows that.
func (g *Gate) waitUntil(l *lease, limit sched.Time, onTimeout sched.Reason) bool {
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
	if l.ticket.State == sched.Waiting && (code == sched.Expired || g.policy.Load().enforcing()) {
		g.sched.Leave(g.now(), &l.ticket, code)
	}
	decided := l.ticket.State != sched.Waiting
	g.unlock()
	if decided {
		<-l.ready
	}
	return decided
}

// waitLimit returns when the wait of l must end, and the reason to give then.
func (l *lease) waitLimit() (sched.Time, sched.Reason) {
	t := &l.ticket
	if limit := l.class.MaxWait; limit > 0 && limit < t.Deadline-t.Arrived {
		return t.Arrived + limit, sched.MaxWait
	}
	return t.Deadline, sched.Doomed
}

// Decided is called by the scheduler, under mu.
func (l *lease) Decided(t *sched.Ticket) {
	g := l.gate
	l.op.waiting--
	if l.ready != nil {
		g.waiters.remove(l)
		g.wake = append(g.wake, l)
		if t.Nested {
			g.watch.nested--
		}
	}
	if t.State == sched.Refused {
		g.refuseLocked(l, t.Reason)
		return
	}
	l.op.running++
	g.holders.add(l)
	if l.policy.breaks {
		g.watch.breaker.granted(l)
	}
	if l.policy.Mode == Observe {
		if limit, code := l.waitLimit(); t.Would == sched.None && t.Granted > limit {
			t.Would = code
		}
		l.op.wouldRefuse[t.Would]++
	}
}
