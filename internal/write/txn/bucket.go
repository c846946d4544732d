package txn

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"weak"
)

// The bucket counts in tenths of a retry.
const (
	retryCost  = 10
	bucketSize = 100 * retryCost
	// A tenth comes back every refillEvery, so that a quiet service gets a retry a
	// second without having to earn it.
	refillEvery = 100 * time.Millisecond
)

// bucket is a token bucket, the manual's retry budget. It limits the retries of
// everything that uses one database. Calls that get an answer fill it and retries
// drain it, so when nothing works, retries stop. The zero value is full.
type bucket struct {
	spent atomic.Int64

	mu       sync.Mutex
	refilled time.Time
}

// earn writes nothing while the bucket is full, which is the usual case.
func (b *bucket) earn(tenths int64) {
	for {
		spent := b.spent.Load()
		if spent == 0 || b.spent.CompareAndSwap(spent, max(0, spent-tenths)) {
			return
		}
	}
}

// spend pays for one retry, if that leaves at least keep.
func (b *bucket) spend(keep int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := time.Now()
	if idle := now.Sub(b.refilled); idle >= refillEvery {
		b.earn(int64(idle / refillEvery))
		b.refilled = now
	}
	if b.spent.Load()+retryCost > bucketSize-keep {
		return false
	}
	b.spent.Add(retryCost)
	return true
}

var buckets sync.Map // a weak pointer to the owner → *bucket

// bucketOf returns the one bucket of a gate or a pool, which lasts as long as
// its owner does.
func bucketOf[O any](owner *O) *bucket {
	key := weak.Make(owner)
	b, loaded := buckets.LoadOrStore(key, new(bucket))
	if !loaded {
		runtime.AddCleanup(owner, func(key weak.Pointer[O]) { buckets.Delete(key) }, key)
	}
	shared, _ := b.(*bucket)
	return shared
}
