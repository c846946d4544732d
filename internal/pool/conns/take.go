package conns

import (
	"context"
	"fmt"
	"math"
	"runtime"
	"slices"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

// Ticket follows one admitted caller until it has a connection.
type Ticket struct {
	Lease *gate.Lease
	// WantsNew asks for a dial although connections are idle.
	WantsNew bool

	// These describe the connection that was taken last.
	New    bool // it was dialed for this caller
	Rested time.Duration
	doubt  doubt
	fate   fate

	// Waited makes the time until Lend count as wait, and not as hold.
	Waited bool
}

// waiter is an admitted caller for whom no connection was idle.
type waiter struct {
	ctx    context.Context
	ticket Ticket
	since  time.Duration
	by     time.Time
	news   chan struct{}

	// Guarded by shared.mu.
	conn    *Conn
	attempt *attempt // its dial, while that is under way
	failed  *attempt // the same once it has failed
	mayTry  bool     // the source's store has a connection for it
}

// boundLocked reports whether w has a dial that ends with its context.
func (w *waiter) boundLocked() bool { return w.attempt != nil && w.attempt.bound }

func (w *waiter) wake() {
	select {
	case w.news <- struct{}{}:
	default:
	}
}

const (
	// A connection counts as idle a moment before the source's store can hand
	// it out. Yielding covers that moment, unless the releasing thread lost its CPU.
	yields   = 8
	yieldNap = 50 * time.Microsecond
)

// Obtain returns an idle connection, or one that is dialed for the caller, who
// must pass it to Vet. Callers are served in order. If try finds a connection
// in the source's own store, Obtain returns none, and the caller must pass that
// one to Take first. On an error the lease is released.
func (p *Pool) Obtain(ctx context.Context, t *Ticket, try func() bool) (*Conn, error) {
	for i := 0; i < yields && p.shelved.Load() > 0 && p.queued.Load() == 0; i++ {
		if try() {
			return nil, nil
		}
		runtime.Gosched()
	}
	now := p.now()
	p.mu.Lock()
	if len(p.idle) > 0 && !t.WantsNew && !p.draining { // no waiter has a use for it, or it would be gone
		defer p.mu.Unlock()
		return p.popLocked(t, now), nil
	}
	if err := ctx.Err(); err != nil {
		p.mu.Unlock()
		t.Lease.Discard()
		return nil, err
	}
	t.Waited = true
	w := &waiter{ctx: ctx, ticket: *t, since: now, by: t.Lease.WaitBy(), news: make(chan struct{}, 1)}
	p.waiters = append(p.waiters, w)
	p.countWaitersLocked(1)
	p.lastAsked = now
	p.mu.Unlock()

	found := p.wait(w, try)

	p.mu.Lock()
	if found && w.conn != nil { // its dial ended at that very moment
		w.conn.lease = nil
		go w.conn.link.Store()
		w.conn = nil
	}
	var fail func() error
	if !found && w.conn == nil {
		fail = p.failureLocked(w)
	}
	p.removeLocked(w)
	p.settleLocked(p.now())
	p.mu.Unlock()
	if fail != nil {
		return nil, fail()
	}
	*t = w.ticket
	return w.conn, nil
}

// popLocked takes the newest idle connection, as the plain pools do. A caller
// that had to wait gets the one whose release let it in: it runs next on the
// core that released it, where the socket's buffers still are.
func (p *Pool) popLocked(t *Ticket, now time.Duration) *Conn {
	i := len(p.idle) - 1
	if inherited := t.Lease.Inherited(); inherited != nil {
		for j := i; j >= 0; j-- {
			if &p.idle[j].backend == inherited {
				i = j
				break
			}
		}
	}
	c := p.idle[i]
	p.idle = slices.Delete(p.idle, i, i+1)
	c.takeLocked(t, now)
	return c
}

func (c *Conn) takeLocked(t *Ticket, now time.Duration) {
	t.New, t.Rested, t.doubt, t.fate = false, now-c.since, c.doubt, c.fateLocked(now)
	c.lease, c.since, c.doubt, c.used = t.Lease, now, trusted, true
	c.pool.moveLocked(c, busy)
}

// Take claims a connection that has left the source's store. It fails if the
// pool has closed that connection meanwhile. The ticket may have no lease.
func (c *Conn) Take(t *Ticket) bool {
	p := c.pool
	now := p.now()
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.phase != idle {
		return false
	}
	p.shelved.Add(-1)
	c.takeLocked(t, now)
	if p.waiting > 0 {
		p.settleLocked(now)
	}
	return true
}

// Shelve undoes Obtain, for a caller that will Take the connection from the
// source's store. The ticket keeps its lease.
func (c *Conn) Shelve(t *Ticket) {
	p := c.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.phase == busy {
		c.lease, c.since, c.doubt, c.used = nil, c.since-t.Rested, t.doubt, !t.New
		p.moveLocked(c, idle)
		p.shelved.Add(1)
		if p.waiting > 0 {
			p.settleLocked(p.now())
		}
	}
}

// Idle reports whether the connection is still there to be taken.
func (c *Conn) Idle() bool {
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	return c.phase == idle
}

// removeLocked takes w out of the queue, if it is there. Its dial goes on.
func (p *Pool) removeLocked(w *waiter) {
	if i := slices.Index(p.waiters, w); i >= 0 {
		p.waiters = slices.Delete(p.waiters, i, i+1)
		p.countWaitersLocked(-1)
	}
	if w.attempt != nil {
		w.attempt.owner, w.attempt = nil, nil
	}
	w.wake()
}

// countWaitersLocked also keeps callers off the fast path of a pool that is ending.
func (p *Pool) countWaitersLocked(delta int) {
	p.waiting += delta
	if p.draining {
		p.queued.Store(math.MaxInt32)
	} else {
		p.queued.Store(int32(len(p.waiters)))
	}
}

// serveLocked gives each waiter, in order, an idle connection or a dial, or
// wakes it if it can hope for neither.
func (p *Pool) serveLocked(now time.Duration) {
	shelved, checked := int(p.shelved.Load()), p.count[checking]
	p.short = 0
	for i := 0; i < len(p.waiters); i++ {
		w := p.waiters[i]
		w.mayTry = false
		switch wantsNew := w.ticket.WantsNew && w.failed == nil && (p.open < p.cap || p.count[closing] > 0); {
		case p.blockedLocked(w, now):
			w.wake()
		case w.boundLocked(): // its dial would be lost if it took another connection
		case len(p.idle) > 0 && !wantsNew:
			w.conn = p.popLocked(&w.ticket, now)
			p.removeLocked(w)
			i--
		case shelved > 0:
			shelved--
			w.mayTry = true
			w.wake()
		case checked > 0:
			checked--
		case w.attempt != nil, w.failed != nil, p.startDialLocked(w, now):
		case p.refuseAtOnceLocked(w, now):
			w.failed = &attempt{refuse: true}
			w.wake()
		default:
			p.short++
		}
	}
}

// blockedLocked reports whether the wait of w is over, with no connection.
func (p *Pool) blockedLocked(w *waiter, now time.Duration) bool {
	return p.draining || w.failed != nil && (!w.failed.mayWait || !p.servingLocked(now))
}

// wait returns when w has a connection or will get none. It reports whether try found one.
func (p *Pool) wait(w *waiter, try func() bool) bool {
	var timeout <-chan time.Time
	if !w.by.IsZero() {
		timer := time.NewTimer(time.Until(w.by))
		defer timer.Stop()
		timeout = timer.C
	}
	done := w.ctx.Done()
	for misses := 0; ; {
		now := p.now()
		p.mu.Lock()
		p.settleLocked(now)
		over, mayTry := w.conn != nil || p.blockedLocked(w, now), w.mayTry
		select {
		case <-w.news: // what has just been read
		default:
		}
		p.mu.Unlock()
		var nap <-chan time.Time
		switch {
		case over:
			return false
		case !mayTry:
		case try():
			return true
		case misses < yields:
			misses++
			runtime.Gosched()
			continue
		default:
			nap = time.After(yieldNap)
		}
		select {
		case <-w.news:
		case <-nap:
		case <-timeout:
			return false
		case <-done:
			p.mu.Lock()
			bound := w.boundLocked() // its dial may have begun while it slept
			p.mu.Unlock()
			if !bound {
				return false
			}
			// The driver has the same context, and its error is the plain pool's.
			done, timeout = nil, time.After(dialLinger)
		}
	}
}

// failureLocked returns a function that releases the lease of w and gives its
// error. That is the plain pool's unless the pool stood in the way.
func (p *Pool) failureLocked(w *waiter) func() error {
	lease, policy := w.ticket.Lease, p.policy.Load()
	plainError := func(err error) func() error {
		return func() error {
			lease.Discard()
			if panicked, ok := err.(*Panic); ok { //nolint:errorlint // never wrapped
				panicked.again()
			}
			return err
		}
	}
	refuse := func(code sched.Reason, cause error, retryAfter time.Duration) func() error {
		return func() error { return lease.Refuse(code, cause, retryAfter) }
	}
	dialErr := p.totals.LastDialError
	cause := w.ctx.Err()
	if deadline := tags.From(w.ctx).Deadline(w.ctx); cause == nil && !deadline.IsZero() && !time.Now().Before(deadline) {
		cause = context.DeadlineExceeded // a budget does not end its context
	}
	ownDial := w.attempt != nil || w.failed != nil && w.failed.cutShort
	if ownDial {
		p.cutShort++
	}
	switch {
	case p.closed:
		return plainError(poolgate.ErrClosed)
	case p.draining:
		return refuse(gate.CodeUnavailable, poolgate.ErrClosed, 0)
	case w.failed != nil && w.failed.refuse:
		return refuse(gate.CodeUnavailable, dialErr, p.retryAfterLocked())
	case w.failed != nil:
		return plainError(w.failed.err)
	case !policy.enforce && cause != nil, ownDial && w.ctx.Err() != nil && p.cutShort <= cutShortLimit:
		return plainError(cause)
	case p.fault < unreachable:
		return refuse(gate.CodeConnecting, cause, 0)
	case cause != nil:
		dialErr = fmt.Errorf("%w; the latest dial failed: %w", cause, dialErr)
	}
	return refuse(gate.CodeUnavailable, dialErr, p.retryAfterLocked())
}

func (p *Pool) waitingSinceLocked() time.Duration {
	if len(p.waiters) == 0 {
		return math.MaxInt64
	}
	return p.waiters[0].since
}
