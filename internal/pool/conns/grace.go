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

// Watch is a statement's context as the driver sees it. A driver that asks
// after the caller's context has ended learns so at once, and sends nothing
// more. One that is already waiting for an answer is woken only after the
// grace. What it does then is its own affair, as on a bare pool.
//
// Since there is a grace to wait anyway, nothing is registered with the
// caller's context. The pool polls its open watches instead, which costs less.
type Watch struct {
	context.Context
	conn    *Conn
	lasting bool
	cancel  context.CancelFunc // set, in place of conn, if there is no grace

	fired atomic.Pointer[error]
	after atomic.Pointer[func()]
	heard atomic.Int32 // what it has made of the end of the caller's context
	ended atomic.Bool
	quiet atomic.Bool

	// Guarded by conn.mu.
	halt    chan struct{} // made when it is asked for, and closed when the watch fires
	next    *Watch
	timer   *time.Timer
	overdue int // polls that found the context ended
}

// An end that the driver has been told of cannot be taken back.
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

// Watch returns the context for a statement, which must also end by the given
// time unless that is zero. The caller must call End, which accepts nil.
func (c *Conn) Watch(ctx context.Context, by time.Time) (context.Context, *Watch) {
	p, cancellable := c.pool, ctx.Done() != nil
	if !cancellable && by.IsZero() || !c.Cuttable() || c.traits.NoGrace || p.policy.Load().grace == 0 {
		return Limit(ctx, by)
	}
	w := &Watch{Context: ctx, conn: c}
	c.mu.Lock()
	w.next, c.watches = c.watches, w
	if !by.IsZero() {
		w.timer = time.AfterFunc(time.Until(by), w.expire)
	}
	c.mu.Unlock()
	if cancellable {
		p.keepPolling()
	}
	return w, w
}

// Limit is Watch with no grace.
func Limit(ctx context.Context, by time.Time) (context.Context, *Watch) {
	if by.IsZero() {
		return ctx, nil
	}
	limited, cancel := context.WithDeadline(ctx, by)
	return limited, &Watch{cancel: cancel}
}

func (p *Pool) keepPolling() {
	if !p.polling.Load() && p.polling.CompareAndSwap(false, true) {
		p.poller.Reset(p.policy.Load().pollEvery)
	}
}

func (p *Pool) poll() {
	p.polling.Store(false) // first, so that a watch that we miss starts the next poll
	policy := p.policy.Load()
	// Counting polls, not time, keeps a stall of the whole process from using up the grace.
	patience := int(policy.grace / policy.pollEvery)
	p.mu.Lock()
	all := slices.AppendSeq(make([]*Conn, 0, len(p.conns)), maps.Keys(p.conns))
	p.mu.Unlock()
	open := false
	for _, c := range all {
		c.mu.Lock()
		for w := c.watches; w != nil; w = w.next {
			if err := w.Context.Err(); err != nil && w.heard.Load() != ignored {
				if w.overdue++; w.overdue >= patience {
					w.fireLocked(err)
				}
			}
			open = open || w.fired.Load() == nil && w.Context.Done() != nil
		}
		c.mu.Unlock()
	}
	if open {
		p.keepPolling()
	}
}

func (w *Watch) expire() {
	w.conn.mu.Lock()
	defer w.conn.mu.Unlock()
	w.fireLocked(context.DeadlineExceeded)
}

func (w *Watch) fireLocked(cause error) {
	c := w.conn
	if w.ended.Load() || !w.fired.CompareAndSwap(nil, &cause) {
		return
	}
	if c.Dialect().AwaitsCancel {
		c.openTapLocked() // before the driver closes the socket
		// An error means that the socket is closed, which serves as well.
		_ = c.traits.Socket.SetReadDeadline(time.Now().Add(cancelAnswerTimeout))
		_ = c.traits.Socket.SetWriteDeadline(time.Now().Add(2 * cancelAnswerTimeout))
	}
	if w.quiet.Load() {
		_ = c.traits.Socket.SetDeadline(time.Now())
	}
	if w.halt != nil {
		close(w.halt)
	}
	if f := w.after.Swap(nil); f != nil {
		go (*f)()
	}
}

// Lasting marks the watch of a whole transaction, whose end must not touch the
// socket under another statement. It returns w, which may be nil.
func (w *Watch) Lasting() *Watch {
	if w != nil {
		w.lasting = true
	}
	return w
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

// Outlast makes the watch ignore its context's end from now on, so that a
// rollback can be sent. It reports whether it could. It accepts nil.
func (w *Watch) Outlast() bool {
	if w == nil || w.conn == nil {
		return false
	}
	w.conn.mu.Lock()
	defer w.conn.mu.Unlock()
	return w.fired.Load() == nil && w.heard.CompareAndSwap(untold, ignored)
}

// End stops watching. It may be called again, and from any goroutine.
func (w *Watch) End() {
	if w == nil || w.ended.Load() {
		return
	}
	c := w.conn
	if c == nil {
		w.cancel()
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if w.ended.Swap(true) {
		return
	}
	link := &c.watches
	for *link != w {
		link = &(*link).next
	}
	*link = w.next
	if w.timer != nil {
		w.timer.Stop()
	}
	if w.fired.Load() != nil && (c.Dialect().AwaitsCancel || w.quiet.Load()) {
		_ = c.traits.Socket.SetDeadline(time.Time{}) // it fails only on a closed socket
	}
}

// Done implements context.Context.
func (w *Watch) Done() <-chan struct{} {
	if w.Err() != nil {
		return Ended
	}
	if w.ended.Load() {
		return w.Context.Done()
	}
	w.conn.mu.Lock()
	defer w.conn.mu.Unlock()
	if w.fired.Load() != nil {
		return Ended
	}
	if w.halt == nil {
		w.halt = make(chan struct{})
	}
	return w.halt
}

// Ended is the Done channel of a context that has ended.
var Ended <-chan struct{} = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// Quiet is a Watch as only pgx itself may see it. It has nothing to wait for:
// after the grace the socket times out, which is all that pgx would have made of
// the context's end, at the cost of several allocations for each statement.
type Quiet Watch

// Quietly returns the Quiet of a context that is a Watch, and any other as it is.
func Quietly(ctx context.Context) context.Context {
	w, ok := ctx.(*Watch)
	if !ok || w.lasting {
		return ctx
	}
	w.quiet.Store(true)
	return (*Quiet)(w)
}

// Done implements context.Context.
func (q *Quiet) Done() <-chan struct{} {
	if q.Err() != nil {
		return Ended
	}
	return nil
}

// Err implements context.Context.
func (q *Quiet) Err() error { return (*Watch)(q).Err() }

// Err implements context.Context.
func (w *Watch) Err() error {
	if cause := w.fired.Load(); cause != nil {
		return *cause
	}
	err := w.Context.Err()
	if err != nil && !w.ended.Load() && !w.heard.CompareAndSwap(untold, told) && w.heard.Load() == ignored {
		return nil
	}
	return err
}

// AfterFunc spares context.AfterFunc, which pgx calls for each statement, a goroutine.
func (w *Watch) AfterFunc(f func()) (stop func() bool) {
	if w.ended.Load() || !w.after.CompareAndSwap(nil, &f) {
		return context.AfterFunc(struct{ context.Context }{w}, f)
	}
	stop = func() bool { return w.after.CompareAndSwap(&f, nil) }
	if w.fired.Load() != nil && stop() {
		go f()
	}
	return stop
}
