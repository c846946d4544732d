package conns

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/hook"
)

// budget is what the pools on one gate share: the cap, the lock that guards
// their counts, and the goroutine that does their upkeep.
type budget struct {
	gate  *poolgate.Gate
	hooks hook.Gate
	epoch time.Time
	kicks chan struct{}
	done  chan struct{}

	// Guarded by budgets.mu.
	members int
	ownGate bool

	capMu sync.Mutex // keeps an older reading of the cap from replacing a newer

	mu      sync.Mutex
	pools   []*Pool
	cap     int
	open    int // connections in a phase that counts against cap
	waiting int
	alarm   *time.Timer
	alarmAt time.Duration
}

var budgets = struct {
	mu sync.Mutex
	of map[*poolgate.Gate]*budget
}{of: map[*poolgate.Gate]*budget{}}

func joinBudget(g *poolgate.Gate, ownGate bool) *budget {
	budgets.mu.Lock()
	defer budgets.mu.Unlock()
	b := budgets.of[g]
	if b == nil {
		b = &budget{
			gate: g, hooks: hook.Of(g), epoch: time.Now(),
			kicks: make(chan struct{}, 1), done: make(chan struct{}),
		}
		b.alarm = time.AfterFunc(math.MaxInt64, b.kick)
		budgets.of[g] = b
		go b.run()
	}
	b.members++
	b.ownGate = b.ownGate || ownGate
	return b
}

// leave reports whether the gate is now the caller's to close.
func (b *budget) leave() bool {
	budgets.mu.Lock()
	defer budgets.mu.Unlock()
	if b.members--; b.members > 0 {
		return false
	}
	delete(budgets.of, b.gate)
	close(b.done)
	return b.ownGate
}

// alone reports whether the gate exists for one pool only.
func (b *budget) alone() bool {
	budgets.mu.Lock()
	defer budgets.mu.Unlock()
	return b.ownGate && b.members == 1
}

// now reads the monotonic clock alone, at half the cost of time.Now.
func (b *budget) now() time.Duration { return time.Since(b.epoch) }

func (b *budget) refreshCap() {
	b.capMu.Lock()
	defer b.capMu.Unlock()
	limit := b.hooks.Cap()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.cap = limit
}

// kick asks for a round of upkeep now.
func (b *budget) kick() {
	select {
	case b.kicks <- struct{}{}:
	default:
	}
}

func (b *budget) kickAtLocked(now, at time.Duration) {
	if b.alarmAt <= now || at < b.alarmAt {
		b.alarmAt = at
		b.alarm.Reset(at - now)
	}
}

// settleLocked serves the waiters, those of the longest waiter's pool first,
// and starts the spare dials that are due.
func (b *budget) settleLocked(now time.Duration) {
	slices.SortStableFunc(b.pools, func(p, q *Pool) int {
		return cmp.Compare(p.waitingSinceLocked(), q.waitingSinceLocked())
	})
	unused := false
	for _, p := range b.pools {
		p.serveLocked(now)
		unused = unused || p.count[idle] > 0
	}
	for _, p := range b.pools {
		p.spareLocked(now)
	}
	if len(b.pools) > 1 && b.open >= b.cap && b.excessLocked(now) > 0 && unused {
		b.kickAtLocked(now, now+time.Millisecond)
	}
}

// giveWayAfter is how long a waiter hopes for one of its own pool's
// connections before another pool must close one. Without it, two busy pools
// would trade slots at the price of a dial for almost every call.
const giveWayAfter = 20 * time.Millisecond

// excessLocked returns how many idle connections must close, to get under the
// cap or to make room for the waiters of other pools.
func (b *budget) excessLocked(now time.Duration) int {
	excess := b.open - b.cap
	for _, p := range b.pools {
		excess += p.adopting - p.count[closing]
		if p.short == 0 {
			continue
		}
		if due := p.waitingSinceLocked() + giveWayAfter; now < due && p.liveLocked() > 0 {
			b.kickAtLocked(now, due)
			continue
		}
		excess += min(p.short, p.dialRoomLocked(true, now))
	}
	return excess
}
