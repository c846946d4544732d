package fallback

import (
	"context"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/tags"
	"github.com/poolgate/poolgate/internal/write/txn"
)

// flightKey says which callers may share a read. With the class in it, critical
// work never waits in the place of a batch job.
type flightKey[K comparable] struct {
	ownedKey[K]
	class  poolgate.Class
	maxAge time.Duration
	via    route
}

// flight is a read under way. It runs on the goroutine and with the context of
// the caller that started it, so it leaves nothing running and the gate sees a
// real call site and deadline.
type flight[V any] struct {
	done chan struct{}
	// The rest is written before done closes. The zero entry is too old for anybody.
	entry entry[V]
	// failed is false if the read ended because its starter left.
	failed bool
}

// maxFailedFlights is how many reads a caller sees fail before it makes its own.
// Without a limit, callers would take turns at being refused, each wait after
// the other.
const maxFailedFlights = 2

// find returns an entry that is at most maxAge older than now, from the cache or
// by a read. Only answers are shared. Errors are not, because one may be due to the
// deadline or operation of the caller that got it, and because the gate must record
// a refusal on each request that it fails.
func (c *Cache[K, V]) find(ctx context.Context, key K, now time.Time, maxAge time.Duration, via route) (entry[V], error) {
	since := now.Add(-maxAge)
	owned := ownedKey[K]{key: key, tenant: tags.From(ctx).Tenant}
	if e, ok := c.cached(owned, since); ok {
		return e, nil
	}
	since = c.afterInvalidate(key, since)
	id := flightKey[K]{ownedKey: owned, class: classOf(ctx), maxAge: maxAge, via: via}
	// A caller that holds a connection must wait where the gate can see a deadlock.
	for failures := 0; failures < maxFailedFlights && !txn.InTx(ctx); {
		if err := ctx.Err(); err != nil {
			return entry[V]{}, err
		}
		f, first := c.join(id)
		if first {
			return c.lead(ctx, id, f, since)
		}
		if err := f.wait(ctx); err != nil {
			return entry[V]{}, err
		}
		// A read that began before this call may be too old for it. The next is not.
		if f.entry.asOf.After(since) {
			return f.entry, nil
		}
		if f.failed {
			failures++
		}
	}
	return c.load(ctx, id, since)
}

// wait ends at the deadline of poolgate.WithBudget too, as a wait in the gate does.
func (f *flight[V]) wait(ctx context.Context) error {
	if by := tags.From(ctx).Budget; !by.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, by)
		defer cancel()
	}
	select {
	case <-f.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *Cache[K, V]) cached(k ownedKey[K], since time.Time) (entry[V], bool) {
	e, ok := c.entries.GetIfPresent(k)
	if ok && k.tenant != "" {
		version, _ := c.versions.GetIfPresent(k.key)
		ok = version == e.version
	}
	return e, ok && e.asOf.After(since)
}

// join returns the read under way for id. If there is none it makes one, which the
// caller must run with lead.
func (c *Cache[K, V]) join(id flightKey[K]) (f *flight[V], first bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := c.flights[id]; f != nil {
		return f, false
	}
	f = &flight[V]{done: make(chan struct{})}
	c.flights[id] = f
	return f, true
}

func (c *Cache[K, V]) lead(ctx context.Context, id flightKey[K], f *flight[V], since time.Time) (entry[V], error) {
	defer func() { // on a panic too, after which another caller takes over
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.flights, id)
		close(f.done)
	}()
	e, err := c.load(ctx, id, since)
	if err == nil {
		f.entry = e
	} else if by := tags.From(ctx).Deadline(ctx); ctx.Err() == nil {
		f.failed = by.IsZero() || time.Until(by) > 0
	}
	return e, err
}

func (c *Cache[K, V]) load(ctx context.Context, id flightKey[K], since time.Time) (entry[V], error) {
	// Another read may have finished since this caller missed.
	if e, ok := c.cached(id.ownedKey, since); ok {
		return e, nil
	}
	e, err := c.fetch(ctx, id.key, since, id.via)
	if err == nil {
		c.keep(id.ownedKey, e)
	}
	return e, err
}
