package conns

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"
)

// RollbackTimeout limits a rollback whose own context has ended.
const RollbackTimeout = 250 * time.Millisecond

// A driver that waits for the server's answer to its cancel request gets this
// long, after which the network is taken for silent.
const cancelAnswerTimeout = 500 * time.Millisecond

// Grace is the context that the driver gets for a statement. It gives one that
// has been sent a little longer to finish after the caller's context has ended.
// A driver that calls Err or Done after that end learns of it at once, and sends
// nothing more. One that is already waiting for the server is woken only when
// the grace period is over, and then does what it would in a plain pool.
//
// Nothing is registered with the caller's context. The pool polls every open
// Grace instead, which costs less.
type Grace struct {
	context.Context
	conn    *Conn
	lasting bool
	cancel  context.CancelFunc // set, in place of conn, if there is no grace

	fired atomic.Pointer[error]
	after atomic.Pointer[func()]
	heard atomic.Int32 // untold, told or ignored
	ended atomic.Bool
	quiet atomic.Bool

	// Guarded by conn.mu.
	halt    chan struct{} // made when it is asked for, and closed when the grace fires
	next    *Grace
	timer   *time.Timer
	overdue int // polls that found the context ended
}

// What the driver knows of the end of the caller's context. Once told, it cannot be ignored.
const (
	untold int32 = iota
	told
	ignored
)

// Polls come this many times in a grace, within these bounds.
const (
	pollsPerGrace            = 3
	fastestPoll, slowestPoll = time.Millisecond, 10 * time.Millisecond
)

// WithGrace returns the context for a statement, which must also end by the given
// time unless that is zero. The caller must call End, which accepts nil.
func (c *Conn) WithGrace(ctx context.Context, by time.Time) (context.Context, *Grace) {
	p, cancellable := c.pool, ctx.Done() != nil
	if !cancellable && by.IsZero() || !c.Cuttable() || c.traits.NoGrace || p.policy.Load().grace == 0 {
		return Limit(ctx, by)
	}
	g := &Grace{Context: ctx, conn: c}
	c.mu.Lock()
	g.next, c.graces = c.graces, g
	if !by.IsZero() {
		g.timer = time.AfterFunc(time.Until(by), g.expire)
	}
	c.mu.Unlock()
	if cancellable {
		p.keepPolling()
	}
	return g, g
}

// Limit is WithGrace with no grace.
func Limit(ctx context.Context, by time.Time) (context.Context, *Grace) {
	if by.IsZero() {
		return ctx, nil
	}
	limited, cancel := context.WithDeadline(ctx, by)
	return limited, &Grace{cancel: cancel}
}

func (p *Pool) keepPolling() {
	if !p.polling.Load() && p.polling.CompareAndSwap(false, true) {
		p.poller.Reset(p.policy.Load().pollEvery)
	}
}

func (p *Pool) poll() {
	p.polling.Store(false) // first, so that a grace that we miss starts the next poll
	policy := p.policy.Load()
	// Counting polls, not time, keeps a stall of the whole process from using up the grace.
	patience := int(policy.grace / policy.pollEvery)
	p.mu.Lock()
	all := slices.AppendSeq(make([]*Conn, 0, len(p.conns)), maps.Keys(p.conns))
	p.mu.Unlock()
	open := false
	for _, c := range all {
		c.mu.Lock()
		for g := c.graces; g != nil; g = g.next {
			if err := g.Context.Err(); err != nil && g.heard.Load() != ignored {
				if g.overdue++; g.overdue >= patience {
					g.fireLocked(err)
				}
			}
			open = open || g.fired.Load() == nil && g.Context.Done() != nil
		}
		c.mu.Unlock()
	}
	if open {
		p.keepPolling()
	}
}

func (g *Grace) expire() {
	g.conn.mu.Lock()
	defer g.conn.mu.Unlock()
	g.fireLocked(context.DeadlineExceeded)
}

func (g *Grace) fireLocked(cause error) {
	c := g.conn
	if g.ended.Load() || !g.fired.CompareAndSwap(nil, &cause) {
		return
	}
	if c.Dialect().AwaitsCancel {
		c.openTapLocked() // before the driver closes the socket
		// An error means that the socket is closed, which serves as well.
		_ = c.traits.Socket.SetReadDeadline(time.Now().Add(cancelAnswerTimeout))
		_ = c.traits.Socket.SetWriteDeadline(time.Now().Add(2 * cancelAnswerTimeout))
	}
	if g.quiet.Load() {
		_ = c.traits.Socket.SetDeadline(time.Now())
	}
	if g.halt != nil {
		close(g.halt)
	}
	if f := g.after.Swap(nil); f != nil {
		go (*f)()
	}
}

// Lasting marks the grace of a whole transaction, whose end must not touch the
// socket under another statement. It returns g, which may be nil.
func (g *Grace) Lasting() *Grace {
	if g != nil {
		g.lasting = true
	}
	return g
}

// CutAfterGrace is CutAfter the grace.
func (c *Conn) CutAfterGrace() (stop func() bool) { return c.CutAfter(c.pool.policy.Load().grace) }

// CutAfter closes the socket after d, unless stop is called first.
func (c *Conn) CutAfter(d time.Duration) (stop func() bool) {
	return time.AfterFunc(d, func() {
		if c.Cuttable() {
			_ = innermost(c.traits.Socket).Close() // an error means that it is closed
		}
	}).Stop
}

// Outlast makes the grace ignore its context's end from now on, so that a
// rollback can be sent. It reports whether it could. It accepts nil.
func (g *Grace) Outlast() bool {
	if g == nil || g.conn == nil {
		return false
	}
	g.conn.mu.Lock()
	defer g.conn.mu.Unlock()
	return g.fired.Load() == nil && g.heard.CompareAndSwap(untold, ignored)
}

// End ends the grace. It may be called again, and from any goroutine.
func (g *Grace) End() {
	if g == nil || g.ended.Load() {
		return
	}
	c := g.conn
	if c == nil {
		g.cancel()
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if g.ended.Swap(true) {
		return
	}
	link := &c.graces
	for *link != g {
		link = &(*link).next
	}
	*link = g.next
	if g.timer != nil {
		g.timer.Stop()
	}
	if g.fired.Load() != nil && (c.Dialect().AwaitsCancel || g.quiet.Load()) {
		_ = c.traits.Socket.SetDeadline(time.Time{}) // it fails only on a closed socket
	}
}

// Done implements context.Context.
func (g *Grace) Done() <-chan struct{} {
	if g.Err() != nil {
		return Ended
	}
	if g.ended.Load() {
		return g.Context.Done()
	}
	g.conn.mu.Lock()
	defer g.conn.mu.Unlock()
	if g.fired.Load() != nil {
		return Ended
	}
	if g.halt == nil {
		g.halt = make(chan struct{})
	}
	return g.halt
}

// Ended is the Done channel of a context that has ended.
var Ended <-chan struct{} = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// Quiet is a Grace with no Done channel, for pgx alone. Given a channel, pgx makes
// several allocations for each statement, only to time out the socket when that
// closes. Quiet times the socket out itself.
type Quiet Grace

// Quietly returns the Quiet of a context that is a Grace, and any other as it is.
func Quietly(ctx context.Context) context.Context {
	g, ok := ctx.(*Grace)
	if !ok || g.lasting {
		return ctx
	}
	g.quiet.Store(true)
	return (*Quiet)(g)
}

// Done implements context.Context.
func (q *Quiet) Done() <-chan struct{} {
	if q.Err() != nil {
		return Ended
	}
	return nil
}

// Err implements context.Context.
func (q *Quiet) Err() error { return (*Grace)(q).Err() }

// Err implements context.Context.
func (g *Grace) Err() error {
	if cause := g.fired.Load(); cause != nil {
		return *cause
	}
	err := g.Context.Err()
	if err != nil && !g.ended.Load() && !g.heard.CompareAndSwap(untold, told) && g.heard.Load() == ignored {
		return nil
	}
	return err
}

// AfterFunc spares context.AfterFunc, which pgx calls for each statement, a goroutine.
func (g *Grace) AfterFunc(f func()) (stop func() bool) {
	if g.ended.Load() || !g.after.CompareAndSwap(nil, &f) {
		return context.AfterFunc(struct{ context.Context }{g}, f)
	}
	stop = func() bool { return g.after.CompareAndSwap(&f, nil) }
	if g.fired.Load() != nil && stop() {
		go f()
	}
	return stop
}
