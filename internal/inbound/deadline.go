package inbound

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// deadlineContext acts as context.WithDeadline does, but starts its timer only
// once somebody waits on it. The timer costs more than all the rest of the
// middleware, and a request answered from memory never needs it.
type deadlineContext struct {
	parent   context.Context
	deadline time.Time

	armed  atomic.Bool // timed is set
	mu     sync.Mutex
	timed  context.Context
	cancel context.CancelFunc
	ended  atomic.Bool
}

func (c *deadlineContext) start(parent context.Context, timeout time.Duration) {
	c.parent, c.deadline = parent, time.Now().Add(timeout)
	if earlier, ok := parent.Deadline(); ok && earlier.Before(c.deadline) {
		c.deadline = earlier
	}
}

func (c *deadlineContext) arm() context.Context {
	if !c.armed.Load() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.timed == nil {
			c.timed, c.cancel = context.WithDeadline(c.parent, c.deadline)
			if c.ended.Load() {
				c.cancel()
			}
			c.armed.Store(true)
		}
	}
	return c.timed
}

func (c *deadlineContext) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended.Store(true)
	if c.cancel != nil {
		c.cancel()
	}
}

func (c *deadlineContext) Deadline() (time.Time, bool) { return c.deadline, true }

func (c *deadlineContext) Done() <-chan struct{} { return c.arm().Done() }

func (c *deadlineContext) Err() error {
	if !c.armed.Load() && !c.ended.Load() && c.parent.Err() == nil && time.Until(c.deadline) > 0 {
		return nil
	}
	return c.arm().Err()
}

// Value leads to the timed context once there is one, which is how package
// context finds its cause and attaches children without a goroutine each.
func (c *deadlineContext) Value(key any) any {
	if c.armed.Load() {
		return c.timed.Value(key)
	}
	return c.parent.Value(key)
}
