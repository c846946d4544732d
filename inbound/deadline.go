package inbound

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// tieDelay is the longest that an awaited deadlineContext goes untied, and so
// how late its Done channel can follow a client that hangs up.
const tieDelay = 5 * time.Millisecond

// deadlineContext acts as context.WithDeadline does. But a timer and a place
// among the parent's children cost more than all the rest of the middleware, so
// it is tied to the two only if somebody waits on it and it lasts a few
// milliseconds. Err is exact throughout.
type deadlineContext struct {
	expiry expiry
	untied *untied

	// own is a child of expiry. Being of package context, it takes children of
	// its own without a goroutine each.
	own     context.Context
	awaited atomic.Bool // own is set
	ended   atomic.Bool

	mu            sync.Mutex
	cancel, untie context.CancelFunc
}

// expiry is a parent whose one child ends when expire is called.
type expiry struct {
	parent   context.Context
	deadline time.Time
	expire   func()
	// timed is what WithDeadline gives. It is set before expire is called.
	timed atomic.Pointer[context.Context]
}

var never = make(chan struct{})

func (e *expiry) current() context.Context {
	if timed := e.timed.Load(); timed != nil {
		return *timed
	}
	return e.parent
}

func (e *expiry) Deadline() (time.Time, bool) { return e.deadline, true }
func (e *expiry) Done() <-chan struct{}       { return never }
func (e *expiry) Err() error                  { return e.current().Err() }
func (e *expiry) Value(key any) any           { return e.current().Value(key) }

// AfterFunc is how package context attaches the child.
func (e *expiry) AfterFunc(expire func()) (stop func() bool) {
	e.expire = expire
	return func() bool { return true }
}

func (c *deadlineContext) start(parent context.Context, timeout time.Duration, u *untied) {
	c.expiry.parent, c.expiry.deadline, c.untied = parent, time.Now().Add(timeout), u
	if earlier, ok := parent.Deadline(); ok && earlier.Before(c.expiry.deadline) {
		c.expiry.deadline = earlier
	}
}

func (c *deadlineContext) await() context.Context {
	if c.awaited.Load() {
		return c.own
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.own != nil {
		return c.own
	}
	c.own, c.cancel = context.WithCancel(&c.expiry)
	switch {
	case c.ended.Load():
		c.cancel()
	case c.endsWithin(2 * tieDelay):
		c.tieLocked()
	default:
		c.untied.add(c)
	}
	c.awaited.Store(true)
	return c.own
}

func (c *deadlineContext) endsWithin(d time.Duration) bool {
	return c.expiry.parent.Err() != nil || time.Until(c.expiry.deadline) <= d
}

func (c *deadlineContext) tie() {
	if !c.ended.Load() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.tieLocked()
	}
}

func (c *deadlineContext) tieLocked() {
	if c.untie == nil && !c.ended.Load() {
		timed, cancel := context.WithDeadline(c.expiry.parent, c.expiry.deadline)
		c.expiry.timed.Store(&timed)
		stop := context.AfterFunc(timed, c.expiry.expire)
		c.untie = func() { stop(); cancel() }
	}
	if c.untie != nil && c.expiry.Err() != nil {
		c.expiry.expire()
	}
}

func (c *deadlineContext) end() {
	if c.untied == nil {
		return // it was never started
	}
	_ = c.Err() // if it is over already, that reason stands
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended.Store(true)
	if c.cancel != nil {
		c.cancel()
	}
	if c.untie != nil {
		c.untie()
	}
}

func (c *deadlineContext) Deadline() (time.Time, bool) { return c.expiry.Deadline() }

func (c *deadlineContext) Done() <-chan struct{} { return c.await().Done() }

func (c *deadlineContext) Err() error {
	if c.awaited.Load() {
		if err := c.own.Err(); err != nil {
			return err // even if the wall clock has been set back since
		}
	}
	if !c.ended.Load() && !c.endsWithin(0) {
		return nil
	}
	own := c.await()
	c.tie()
	return own.Err()
}

// Value leads to own once there is one, which is how package context finds its
// cause and attaches children.
func (c *deadlineContext) Value(key any) any {
	if c.awaited.Load() {
		return c.own.Value(key)
	}
	return c.expiry.parent.Value(key)
}

// untied holds the contexts that were first awaited in the last tieDelay. One
// timer serves them all.
type untied struct {
	mu       sync.Mutex
	contexts []*deadlineContext
}

func (u *untied) add(c *deadlineContext) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.contexts = append(u.contexts, c); len(u.contexts) == 1 {
		time.AfterFunc(tieDelay, u.tieAll)
	}
}

func (u *untied) tieAll() {
	u.mu.Lock()
	due := u.contexts
	u.contexts = make([]*deadlineContext, 0, len(due))
	u.mu.Unlock()
	for _, c := range due {
		c.tie()
	}
}
