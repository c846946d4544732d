package fallback

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/write/txn"
)

// CacheConfig describes a [Cache]. Its zero value is a good default.
type CacheConfig struct {
	// MaxEntries caps the answers held, over all tenants. Zero means 10,000.
	MaxEntries int
}

// Freshness says how old an answer a caller accepts. Age counts from when the
// value was last known to be current, so a replica's lag is part of it. The
// zero value accepts only what the primary says after the call has begun.
type Freshness struct {
	// MaxAge is the age that is good enough at any time.
	MaxAge time.Duration
	// MaxStale is the age that is better than an error, when the gate refuses the
	// read or the database does not answer. Zero means that the error is returned.
	MaxStale time.Duration
}

// Item is an answer from a [Cache].
type Item[V any] struct {
	// Value is shared with other callers: do not change what it points to.
	Value V
	// Age is the most that the value was out of date when the call began.
	Age time.Duration
	// Stale is true if Age is past the caller's MaxAge.
	Stale bool
}

// Cache remembers the answers to one kind of read. It is safe for concurrent
// use, and has nothing to close.
type Cache[K comparable, V any] struct {
	fetch   func(ctx context.Context, key K, since time.Time, via route) (entry[V], error)
	entries *otter.Cache[ownedKey[K], entry[V]]

	// A tenant's entry counts only while versions holds its version, so that
	// Invalidate reaches every tenant by deleting one thing.
	versions    *otter.Cache[K, uint64]
	lastVersion atomic.Uint64

	// invalidatedAt holds, by a hash of the key, the time since epoch of the latest
	// Invalidate. An entry could not carry it, as entries are evicted. Keys that
	// share a slot merely lose the use of a replica for a moment.
	invalidatedAt [1 << 14]atomic.Int64
	seed          maphash.Seed
	epoch         time.Time

	mu      sync.Mutex
	flights map[flightKey[K]]*flight[V]
}

// ownedKey keeps tenants apart, as a loader may read the tenant from its context.
type ownedKey[K comparable] struct {
	key    K
	tenant string
}

type entry[V any] struct {
	value V
	// absent is the loader's error for a key with no row.
	absent  error
	asOf    time.Time
	version uint64
}

// NewCache returns a cache that calls load on a pool chosen by reads, which need
// have no replicas. For a key that does not exist, load returns sql.ErrNoRows or
// pgx.ErrNoRows, and that is remembered like a value. Other errors are not.
//
// One call of load may serve many callers, so its answer must depend only on the
// key and on the tenant that [poolgate.WithTenant] or the middleware has set.
func NewCache[H, K comparable, V any](reads *Reads[H], cfg CacheConfig, load func(ctx context.Context, db H, key K) (V, error)) (*Cache[K, V], error) {
	if reads == nil || load == nil {
		return nil, errors.New("fallback: NewCache needs a *Reads and a function to load with")
	}
	if err := txn.NotNegative("fallback: CacheConfig.MaxEntries", cfg.MaxEntries); err != nil {
		return nil, err
	}
	size := cmp.Or(cfg.MaxEntries, 10_000)
	entries, err := otter.New(&otter.Options[ownedKey[K], entry[V]]{MaximumSize: size})
	if err != nil {
		return nil, err
	}
	versions, err := otter.New(&otter.Options[K, uint64]{MaximumSize: size})
	if err != nil {
		return nil, err
	}
	fetch := func(ctx context.Context, key K, since time.Time, via route) (e entry[V], err error) {
		// What a caller's open transaction sees must not reach other callers.
		e.asOf, err = reads.read(txn.Outside(ctx), since, via, func(ctx context.Context, db H) (err error) {
			e.value, err = load(ctx, db, key)
			return err
		})
		if errors.Is(err, sql.ErrNoRows) {
			return entry[V]{absent: err, asOf: e.asOf}, nil
		}
		return e, err
	}
	return &Cache[K, V]{
		fetch:    fetch,
		entries:  entries,
		versions: versions,
		seed:     maphash.MakeSeed(),
		epoch:    time.Now(),
		flights:  map[flightKey[K]]*flight[V]{},
	}, nil
}

// Get returns the value of key. It tries, in order:
//
//  1. the cache, then a replica, then the primary, within MaxAge;
//  2. if the read was refused or not answered, the cache and then a replica,
//     within MaxStale.
//
// If all fail, the error is that of the first step. For an absent key it is the
// loader's ErrNoRows, and the Item gives the age of that answer. Concurrent
// misses of one key, tenant, class and freshness share one read, but not its error.
func (c *Cache[K, V]) Get(ctx context.Context, key K, fresh Freshness) (Item[V], error) {
	if fresh.MaxAge < 0 || fresh.MaxStale < 0 {
		return Item[V]{}, errors.Join(
			txn.NotNegative("fallback: Freshness.MaxAge", fresh.MaxAge),
			txn.NotNegative("fallback: Freshness.MaxStale", fresh.MaxStale))
	}
	now := time.Now()
	via := anywhere
	if fresh.MaxAge == 0 {
		via = primaryOnly
	}
	e, err := c.find(ctx, key, now, fresh.MaxAge, via)
	if err != nil && fresh.MaxStale > fresh.MaxAge && unanswered(err) {
		if stale, staleErr := c.find(ctx, key, now, fresh.MaxStale, replicasOnly); staleErr == nil {
			e, err = stale, nil
		}
	}
	if err != nil {
		return Item[V]{}, err
	}
	age := max(0, now.Sub(e.asOf))
	return Item[V]{Value: e.value, Age: age, Stale: age > fresh.MaxAge}, e.absent
}

func unanswered(err error) bool {
	return errors.Is(err, poolgate.ErrOverloaded) || errors.Is(err, ErrNoReplica) || dialect.FailureOf(err) != dialect.FailurePermanent
}

// Invalidate forgets key, for every tenant. Call it after a write has committed,
// and no later Get in this process returns what was there before: not as a stale
// value, from a lagging replica or from a read that was already under way.
func (c *Cache[K, V]) Invalidate(key K) {
	// On a coarse clock, a read from before the commit can have the same time, hence the 1.
	slot, now := c.slotOf(key), int64(time.Since(c.epoch))+1
	for old := slot.Load(); old < now && !slot.CompareAndSwap(old, now); {
		old = slot.Load()
	}
	c.entries.Invalidate(ownedKey[K]{key: key})
	c.versions.Invalidate(key)
}

func (c *Cache[K, V]) slotOf(key K) *atomic.Int64 {
	return &c.invalidatedAt[maphash.Comparable(c.seed, key)%uint64(len(c.invalidatedAt))]
}

// afterInvalidate returns since, or the instant after the latest Invalidate of key if that is later.
func (c *Cache[K, V]) afterInvalidate(key K, since time.Time) time.Time {
	if at := c.slotOf(key).Load(); at != 0 {
		if invalidated := c.epoch.Add(time.Duration(at)); invalidated.After(since) {
			return invalidated
		}
	}
	return since
}

// keep stores e, unless the key has a later entry or was invalidated since. The
// check runs under the key's lock, which Invalidate takes after noting its time.
// A version that was drawn before the check is one that Invalidate has yet to delete.
func (c *Cache[K, V]) keep(k ownedKey[K], e entry[V]) {
	if k.tenant != "" {
		e.version, _ = c.versions.ComputeIfAbsent(k.key, func() (uint64, bool) { return c.lastVersion.Add(1), false })
	}
	c.entries.Compute(k, func(old entry[V], found bool) (entry[V], otter.ComputeOp) {
		if found && old.version == e.version && old.asOf.After(e.asOf) || c.afterInvalidate(k.key, e.asOf).After(e.asOf) {
			return old, otter.CancelOp
		}
		return e, otter.WriteOp
	})
}
