package txn

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"weak"
)

// The budget counts in tenths of a retry.
const (
	retryCost  = 10
	budgetSize = 100 * retryCost
	// trickle restores a tenth, so that a quiet service gets a retry a second
	// without having to earn it.
	trickle = 100 * time.Millisecond
)

// budget limits the retries of everything that uses one database. Calls that
// get an answer earn it and retries spend it, so when nothing works, retries
// stop. The zero value is full.
type budget struct {
	spent atomic.Int64

	mu       sync.Mutex
	refilled time.Time
}

// earn writes nothing while the budget is full, which is the usual case.
func (b *budget) earn(tenths int64) {
	for {
		spent := b.spent.Load()
		if spent == 0 || b.spent.CompareAndSwap(spent, max(0, spent-tenths)) {
			return
		}
	}
}

// spend pays for one retry, if that leaves at least keep.
func (b *budget) spend(keep int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := time.Now()
	if idle := now.Sub(b.refilled); idle >= trickle {
		b.earn(int64(idle / trickle))
		b.refilled = now
	}
	if b.spent.Load()+retryCost > budgetSize-keep {
		return false
	}
	b.spent.Add(retryCost)
	return true
}

var budgets sync.Map // a weak pointer to the owner → *budget

// budgetOf returns the one budget of a gate or a pool, which lasts as long as
// its owner does.
func budgetOf[O any](owner *O) *budget {
	key := weak.Make(owner)
	b, loaded := budgets.LoadOrStore(key, new(budget))
	if !loaded {
		runtime.AddCleanup(owner, func(key weak.Pointer[O]) { budgets.Delete(key) }, key)
	}
	shared, _ := b.(*budget)
	return shared
}
