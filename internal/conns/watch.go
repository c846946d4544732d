package conns

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/hook"
)

// ErrStatementLimit ends a statement that ran past its class's MaxStatement,
// into its Margin, or past its budget.
var ErrStatementLimit = fmt.Errorf("poolgate: statement ran out of time: %w", context.DeadlineExceeded)

// RollbackTimeout limits a rollback whose own context has ended.
const RollbackTimeout = 250 * time.Millisecond

// A driver that was told to stop has this long before its socket times out.
// lib/pq would wait for the server, and MySQL's commit watches no context.
const backstop = 20 * time.Millisecond

// Watch stands between a statement's context and the driver. When the context
// ends it waits out the grace, and only then interrupts the statement.
//
// Since there is a grace to wait anyway, nothing is registered with the
// context. The pool polls its open watches instead, which costs a statement
// less than the driver's own watching would.
//
// A Watch is the context that the driver sees: the caller's values, and an end
// that comes with the interruption.
type Watch struct {
	context.Context
	conn   *Conn
	cancel context.CancelFunc // set, in place of conn, if the driver does the watching

	expired atomic.Pointer[error] // why it interrupted

	// Guarded by conn.mu.
	next    *Watch
	timer   *time.Timer
	overdue int // polls that found the context ended
	ended   bool
	gentle  bool
}

// Polls come this many times in a grace, within these bounds.
const (
	pollsPerGrace            = 3
	fastestPoll, slowestPoll = time.Millisecond, 10 * time.Millisecond
)

// Watch returns the context for a statement, which must also end by the given
// time unless that is zero. An interruption cuts the connection. The caller
// must call End, which accepts nil.
func (c *Conn) Watch(ctx context.Context, by time.Time) (context.Context, *Watch) {
	return c.watch(ctx, by, false)
}

// Cuttable reports whether the pool can end a call on c. If not, the driver
// sees the caller's own context and deals with it in its own way.
func (c *Conn) Cuttable() bool { return c.socket != nil }

// LeaveContexts, called during the dial, has the driver watch the contexts of
// statements although the connection is Cuttable. cancels says that the driver
// may then send a cancel request and keep the connection.
func (c *Conn) LeaveContexts(cancels bool) { c.ownWatch, c.ownCancels = true, cancels }

// countCancel is Limit for such a driver. A statement that ends by itself
// leaves the request on its way, where it could hit the next holder's.
func (c *Conn) countCancel(ctx context.Context, by time.Time) (context.Context, *Watch) {
	ctx, limit := Limit(ctx, by)
	return ctx, &Watch{cancel: sync.OnceFunc(func() {
		if ctx.Err() != nil {
			c.cancelsOut++
		}
		limit.End()
	})}
}

// Watched reports whether Watch hides a context's end from the driver.
func (c *Conn) Watched() bool { return c.socket != nil && !c.ownWatch }

// Limit is Watch for a driver that is left to watch the context itself.
func Limit(ctx context.Context, by time.Time) (context.Context, *Watch) {
	if by.IsZero() {
		return ctx, nil
	}
	limited, cancel := context.WithDeadline(ctx, by)
	return limited, &Watch{cancel: cancel}
}

// WatchGently is Watch for a driver that StopsOnTimeout and closes itself when
// it must. An interruption only makes the socket time out until End, so that a
// result which had already arrived costs no connection.
func (c *Conn) WatchGently(ctx context.Context, by time.Time) (context.Context, *Watch) {
	return c.watch(ctx, by, true)
}

func (c *Conn) watch(ctx context.Context, by time.Time, gentle bool) (context.Context, *Watch) {
	if c.ownCancels {
		return c.countCancel(ctx, by)
	}
	if !c.Watched() {
		return Limit(ctx, by)
	}
	p := c.pool
	cancellable := ctx.Done() != nil
	if !cancellable && by.IsZero() && !p.policy.Load().holdLimited {
		return ctx, nil
	}
	w := &Watch{Context: ctx, conn: c, gentle: gentle}
	c.mu.Lock()
	w.next, c.watches = c.watches, w
	if !by.IsZero() {
		w.timer = time.AfterFunc(time.Until(by), func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			w.interruptLocked(ErrStatementLimit)
		})
	}
	c.mu.Unlock()
	if cancellable {
		p.keepPolling()
	}
	return w, w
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
			if err := w.Context.Err(); err != nil {
				if w.overdue++; w.overdue >= patience {
					w.interruptLocked(err)
				}
			}
			open = open || w.expired.Load() == nil && w.Context.Done() != nil
		}
		c.mu.Unlock()
	}
	if open {
		p.keepPolling()
	}
}

func (w *Watch) interruptLocked(cause error) {
	if w.ended || !w.expired.CompareAndSwap(nil, &cause) {
		return
	}
	if w.gentle {
		_ = w.conn.socket.SetDeadline(time.Now()) // fails only on a closed socket
	} else {
		w.conn.cutLocked(cause)
	}
}

// End stops watching. From its return on, this watch cannot interrupt anything.
func (w *Watch) End() {
	if w == nil {
		return
	}
	c := w.conn
	if c == nil {
		w.cancel()
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	w.endLocked()
}

func (w *Watch) endLocked() {
	c := w.conn
	if w.ended {
		return
	}
	w.ended = true
	link := &c.watches
	for *link != w {
		link = &(*link).next
	}
	*link = w.next
	if w.timer != nil {
		w.timer.Stop()
	}
	if w.gentle && w.expired.Load() != nil && c.Cause() == nil {
		_ = c.socket.SetDeadline(time.Time{})
	}
}

// Deadline implements context.Context.
func (*Watch) Deadline() (time.Time, bool) { return time.Time{}, false }

// Done implements context.Context.
func (w *Watch) Done() <-chan struct{} {
	if w.conn.dialect.StopsOnTimeout {
		return nil
	}
	return w.conn.halt.Done()
}

// Err implements context.Context.
func (w *Watch) Err() error {
	cause := w.conn.Cause()
	if own := w.expired.Load(); own != nil {
		cause = *own
	}
	switch {
	case cause == nil:
		return nil
	case errors.Is(cause, context.DeadlineExceeded):
		return context.DeadlineExceeded
	}
	return context.Canceled
}

// Value implements context.Context. Asking halt first lets a derived context
// attach to it without a goroutine.
func (w *Watch) Value(key any) any {
	if !w.conn.dialect.StopsOnTimeout {
		if v := w.conn.halt.Value(key); v != nil {
			return v
		}
	}
	return w.Context.Value(key)
}

// cutLocked makes any call on the connection return. A cut connection is never
// used again, so no cancel request can reach another caller's statement.
func (c *Conn) cutLocked(cause error) {
	if !c.cause.CompareAndSwap(nil, &cause) {
		return
	}
	if c.lease != nil {
		c.lease.Abandon()
	}
	if c.socket == nil {
		return
	}
	c.cancelling = c.lease == nil || c.state == hook.InSQL || c.state == hook.RowsUnread
	if c.dialect.Mark == nil {
		c.tap.open(c.socket) // before the driver closes it
	}
	c.endHalt()
	// An error means that the socket is closed, which serves as well.
	if c.dialect.StopsOnTimeout {
		_ = c.socket.SetDeadline(time.Now())
		return
	}
	_ = c.socket.SetReadDeadline(time.Now().Add(backstop))
	_ = c.socket.SetWriteDeadline(time.Now().Add(2 * backstop))
}
