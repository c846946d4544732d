package fallback

import (
	"context"
	"errors"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/tags"
)

// flightKey says which callers may share a read. With the class in it, critical
// work never waits in the place of a batch job.
type flightKey[K comparable] struct {
	key    K
	class  poolgate.Class
	maxAge time.Duration
	via    route
}

// flight is a read under way. It runs on the goroutine and with the context of
// the caller that started it, so it leaves nothing running and the gate sees a
// real call site and deadline.
type flight[V any] struct {
	done chan struct{}
	// The rest is written before done closes.
	entry entry[V]
	err   error
	// shared is false if the read ended for a reason of its starter's own.
	shared bool
}

// find returns an entry that is at most maxAge older than now, from the cache or
// by a read.
func (c *Cache[K, V]) find(ctx context.Context, key K, now time.Time, maxAge time.Duration, via route) (entry[V], error) {
	since := now.Add(-maxAge)
	if e, ok := c.cached(key, since); ok {
		return e, nil
	}
	since = c.raise(key, since)
	id := flightKey[K]{key: key, class: classOf(ctx), maxAge: maxAge, via: via}
	for ctx.Err() == nil {
		f, first := c.board(id)
		if first {
			c.fly(ctx, id, f, since)
			return f.entry, f.err
		}
		if err := f.wait(ctx); err != nil {
			return entry[V]{}, err
		}
		// A read that began before this call may be too old for it. The next is not.
		if f.shared && (f.err != nil || !f.entry.asOf.Before(since)) {
			return f.entry, f.err
		}
	}
	return entry[V]{}, ctx.Err()
}

// wait honours the caller's budget as the gate would have.
func (f *flight[V]) wait(ctx context.Context) error {
	if budget := tags.From(ctx).Budget; !budget.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, budget)
		defer cancel()
	}
	select {
	case <-f.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *Cache[K, V]) cached(key K, since time.Time) (entry[V], bool) {
	e, ok := c.entries.GetIfPresent(key)
	return e, ok && e.asOf.After(since)
}

func (c *Cache[K, V]) board(id flightKey[K]) (f *flight[V], first bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.flights[id]; f != nil {
		return f, false
	}
	f = &flight[V]{done: make(chan struct{})}
	c.flights[id] = f
	return f, true
}

func (c *Cache[K, V]) fly(ctx context.Context, id flightKey[K], f *flight[V], since time.Time) {
	defer func() { // on a panic too, after which another caller takes over
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.flights, id)
		close(f.done)
	}()
	// Another flight may have landed since this caller missed.
	if f.entry, f.shared = c.cached(id.key, since); f.shared {
		return
	}
	if f.entry, f.err = c.fetch(ctx, id.key, since, id.via); f.err == nil {
		c.keep(id.key, f.entry)
	}
	// That the starter ran short of time says nothing of a caller with more.
	f.shared = f.err == nil || ctx.Err() == nil && !errors.Is(f.err, context.DeadlineExceeded)
}
