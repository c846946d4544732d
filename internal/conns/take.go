package conns

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/hook"
	"github.com/poolgate/poolgate/internal/tags"
)

// Ticket follows one admitted caller until it has a connection.
type Ticket struct {
	Lease  hook.Lease
	tries  int32
	waited bool
}

type waiter struct {
	ctx   context.Context
	since time.Duration
	news  chan struct{}
	err   error // a dial's error, passed on as a plain pool would
}

func (w *waiter) wake() {
	select {
	case w.news <- struct{}{}:
	default:
	}
}

const (
	// A connection counts as idle a moment before its store can hand it out.
	// Yielding covers that moment, unless the releasing thread lost its CPU.
	yields   = 8
	yieldNap = 50 * time.Microsecond
	// Past this idle time, a look at the socket shows whether the server hung
	// up. Busier connections are spared the system call.
	peekAfter = 5 * time.Millisecond
	// A caller may meet a whole pool of dead connections, and then this many more.
	spareTries = 8
)

var errRejected = errors.New("poolgate: every connection was rejected by a check or a hook")

// Await returns once try has found an idle connection, which the caller must
// pass to Take. Callers are served in order. On an error the lease is released.
func (p *Pool) Await(ctx context.Context, t *Ticket, try func() bool) error {
	if t.tries++; t.tries == 1 {
		for i := 0; i < yields && p.queued.Load() == 0 && p.stored.Load() > 0; i++ {
			if try() {
				return nil
			}
			runtime.Gosched()
		}
	}
	t.waited = true
	w := &waiter{ctx: ctx, since: p.now(), news: make(chan struct{}, 1)}
	p.mu.Lock()
	if int(t.tries) > p.cap+spareTries {
		w.err = errRejected
	}
	p.waiters = append(p.waiters, w)
	p.countWaitersLocked(1)
	p.lastAsked = w.since
	p.mu.Unlock()

	obstacle, ok := p.wait(w, t.Lease.WaitBy(), try)

	p.mu.Lock()
	p.waiters = slices.DeleteFunc(p.waiters, func(x *waiter) bool { return x == w })
	p.countWaitersLocked(-1)
	p.settleLocked(p.now())
	p.mu.Unlock()
	switch {
	case ok:
		return nil
	case !p.Enforcing() && obstacle.Cause != nil:
		t.Lease.Release()
		return obstacle.Cause
	}
	return t.Lease.Refuse(obstacle)
}

func (p *Pool) countWaitersLocked(delta int) {
	p.waiting += delta
	p.mirrorQueueLocked()
}

// mirrorQueueLocked also keeps callers off the fast path of a pool that is ending.
func (p *Pool) mirrorQueueLocked() {
	if p.draining {
		p.queued.Store(math.MaxInt32)
	} else {
		p.queued.Store(int32(len(p.waiters)))
	}
}

func (p *Pool) wait(w *waiter, by time.Time, try func() bool) (_ hook.Obstacle, ok bool) {
	var timeout <-chan time.Time
	if !by.IsZero() {
		timer := time.NewTimer(time.Until(by))
		defer timer.Stop()
		timeout = timer.C
	}
	for misses := 0; w.ctx.Err() == nil; {
		now := p.now()
		p.mu.Lock()
		p.settleLocked(now)
		ready := p.waiters[0] == w && p.count[idle] > 0
		obstacle, blocked := p.obstacleLocked(w, now)
		p.mu.Unlock()
		var nap <-chan time.Time
		switch {
		case blocked:
			return obstacle, false
		case !ready:
		case try():
			return hook.Obstacle{}, true
		case misses < yields:
			misses++
			runtime.Gosched()
			continue
		default:
			// Settling wakes the first waiter for the very connection it missed.
			select {
			case <-w.news:
			default:
			}
			nap = time.After(yieldNap)
		}
		select {
		case <-w.news:
		case <-nap:
		case <-w.ctx.Done():
		case <-timeout:
			return p.outOfTime(w.ctx, by), false
		}
	}
	return p.outOfTime(w.ctx, by), false
}

func (p *Pool) obstacleLocked(w *waiter, now time.Duration) (hook.Obstacle, bool) {
	switch {
	case p.draining:
		return hook.Obstacle{Cause: ErrClosed}, true
	case w.err != nil:
		return hook.Obstacle{Cause: w.err}, true
	case p.hopelessLocked(now):
		return hook.Obstacle{Cause: p.totals.LastDialError, RetryAfter: p.retryAfterLocked()}, true
	}
	return hook.Obstacle{}, false
}

func (p *Pool) outOfTime(ctx context.Context, by time.Time) hook.Obstacle {
	cause := ctx.Err()
	if deadline := tags.From(ctx).Deadline(ctx); cause == nil && !deadline.IsZero() && !by.Before(deadline) {
		cause = context.DeadlineExceeded // a budget ended, or our timer beat the context's
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	dialErr := p.totals.LastDialError
	switch {
	case dialErr == nil || !p.Enforcing():
		return hook.Obstacle{Connecting: true, Cause: cause}
	case cause != nil:
		dialErr = fmt.Errorf("%w; the latest dial failed: %w", cause, dialErr)
	}
	return hook.Obstacle{Cause: dialErr, RetryAfter: p.retryAfterLocked()}
}

func (p *Pool) waitingSinceLocked() time.Duration {
	if len(p.waiters) == 0 {
		return math.MaxInt64
	}
	return p.waiters[0].since
}

// Take vets a connection that has just left the store. If it is unfit, Take
// retires it, and the caller must Await another.
func (c *Conn) Take(ctx context.Context, t *Ticket) bool {
	p := c.pool
	now := p.now()
	p.mu.Lock()
	if c.phase != idle {
		p.mu.Unlock()
		return false
	}
	p.moveLocked(c, busy)
	rested, doubt, fate := now-c.since, c.doubt, c.fateLocked(now)
	c.since, c.doubt, c.used = now, trusted, true
	if p.waiting > 0 {
		p.settleLocked(now)
	}
	p.mu.Unlock()

	if fate != kept {
		c.retire(fate)
		return false
	}
	if doubt == trusted {
		if !c.link.Stale(ctx, rested) && (rested < peekAfter || !readable(c.raw)) {
			return true
		}
		doubt = maybeDead
	}
	t.waited = true
	return c.verify(ctx, doubt)
}

// verify settles a doubt, and retires the connection if it was well founded.
func (c *Conn) verify(ctx context.Context, d doubt) bool {
	watched, w := c.Watch(ctx, time.Now().Add(c.pool.policy.Load().PingTimeout))
	var demoted bool
	var err error
	if d == maybeDemoted {
		demoted, err = c.link.ReadOnly(watched)
	} else {
		err = c.link.Ping(watched)
	}
	w.End()
	switch {
	case err != nil || c.Cause() != nil:
		d = maybeDead
	case !demoted:
		return true
	default:
		c.pool.Warn("demoted", "poolgate: closing connections to a server that takes no writes")
	}
	c.retire(broken)
	c.pool.doubtAll(d)
	return false
}

// doubtAll has every connection verified before its next use, since what
// befell one has often befallen all.
func (p *Pool) doubtAll(d doubt) {
	now := p.now()
	p.mu.Lock()
	defer p.mu.Unlock()
	// A pool that is meant to be on a replica must not be emptied by each stray write.
	if d == maybeDemoted {
		if p.lastDemoted != 0 && now-p.lastDemoted < time.Second {
			return
		}
		p.lastDemoted = now
	}
	for c := range p.conns {
		if (c.phase == idle || c.phase == busy) && c.dialect.Remote {
			c.doubt = max(c.doubt, d)
		}
	}
	p.kick()
}

// fateLocked returns why c must not be lent again, or kept.
func (c *Conn) fateLocked(now time.Duration) fate {
	if c.fate != kept {
		return c.fate
	}
	limits := &c.pool.policy.Load().Limits
	lifetime, spread := limits.Lifetime, limits.Spread
	if lifetime == 0 && c.dialect.Remote {
		lifetime = defaultLifetime
	}
	if spread == 0 {
		spread = lifetime / 4
	}
	// However short the lifetime, the caller that waited for the dial gets its turn.
	fresh := !c.used && now-c.born < time.Second
	if lifetime > 0 && !fresh && now-c.born > lifetime-time.Duration(c.jitter*float64(spread)) {
		return aged
	}
	return kept
}
