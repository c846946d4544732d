// Package gate is the engine behind poolgate.Gate. It owns the lock, the timers
// and the totals around the scheduler, and gives out leases.
//
// The root package has the types that users see, and imports this one. A
// *poolgate.Gate converts to a *Gate and back.
package gate

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// Gate is the admission point in front of one database's connections. It is
// safe for concurrent use.
type Gate struct {
	epoch    time.Time
	requests requests
	direct   Group    // for callers that come through no pool
	locals   sync.Map // see Local
	policy   atomic.Pointer[policy]
	// A channel must stay in the synctest bubble that made it, so this is not global.
	readyChannels sync.Pool
	// troubled is false while no new request can expect a refusal. Shedding then takes no lock.
	troubled atomic.Bool

	// updating orders changes of policy, which call user code before they take mu.
	updating sync.Mutex
	share    int // guarded by updating; negative without a fleet

	// What every call writes lies next to the lock, in few cache lines.
	mu          sync.Mutex
	waiters     leaseList
	wake        []*Lease // decided, and to be told once mu is released
	holders     holders
	sched       sched.Scheduler
	operations  operations
	inspector   inspector
	door        door
	advisor     advisor
	window      window
	staged      []*Staged
	pools       []Pool
	closedPools PoolStatus // their totals, so that the gate's never fall
	life        life
	drained     context.Context // ends when nothing is left after Shutdown
	endDrain    context.CancelFunc
}

type life uint8

const (
	open life = iota
	shuttingDown
	closed
)

// New returns a gate that can be used once [Layers.Init] has given it a config.
func New() *Gate {
	g := &Gate{epoch: time.Now(), share: -1}
	g.drained, g.endDrain = context.WithCancel(context.Background())
	g.direct.gate, g.operations.byKey = g, map[operationKey]*operation{}
	return g
}

// Local returns the gate's one value of type T, which starts as zero. Packages
// that import this one keep their state for each gate there.
func Local[T any](g *Gate) *T {
	key := (*T)(nil)
	value, ok := g.locals.Load(key)
	if !ok {
		value, _ = g.locals.LoadOrStore(key, new(T))
	}
	return value.(*T)
}

func (g *Gate) now() sched.Time { return time.Since(g.epoch) }

// timeOf converts a deadline, which is zero for none.
func (g *Gate) timeOf(deadline time.Time) sched.Time {
	if deadline.IsZero() {
		return sched.Never
	}
	return min(deadline.Sub(g.epoch), sched.Never)
}

// applyLocked puts cfg in force, under the fleet's share. It needs updating, not mu.
func (g *Gate) applyLocked(cfg Config) {
	p := newPolicy(cfg, g.share, g.policy.Load())
	g.mu.Lock()
	g.policy.Store(p)
	g.sched.SetPolicy(g.now(), p.sched)
	pools := slices.Clone(g.pools)
	g.unlock()
	for _, pool := range pools {
		pool.Changed()
	}
}

// SetShare caps the gate at its share of a fleet's budget. A negative share lifts the cap.
func (g *Gate) SetShare(conns int) {
	g.updating.Lock()
	defer g.updating.Unlock()
	g.share = conns
	g.applyLocked(g.policy.Load().Config)
}

// unlock releases mu and then wakes the callers that were decided under it.
func (g *Gate) unlock() {
	if g.life != open && g.sched.Running()+g.sched.Waiting() == 0 {
		g.endDrain()
	}
	if troubled := g.life != open || g.sched.Shedding() || g.policy.Load().restricts; troubled != g.troubled.Load() {
		g.troubled.Store(troubled)
	}
	if len(g.wake) == 0 {
		g.mu.Unlock()
		return
	}
	var few [4]*Lease
	wake := append(few[:0], g.wake...)
	clear(g.wake)
	g.wake = g.wake[:0]
	g.mu.Unlock()
	for _, l := range wake {
		l.ready <- struct{}{}
	}
}

// Shutdown refuses new work, and closes the gate once every lease is back or ctx ends.
func (g *Gate) Shutdown(ctx context.Context) {
	g.mu.Lock()
	g.life = max(g.life, shuttingDown)
	g.unlock()
	select {
	case <-g.drained.Done():
	case <-ctx.Done():
	}
	g.Close()
}

// Close refuses every waiter and all later work.
func (g *Gate) Close() {
	g.mu.Lock()
	defer g.unlock()
	g.life = closed
	// Newest first, so that none is handed a key on the way out.
	for g.waiters.tail != nil {
		g.sched.Leave(g.now(), &g.waiters.tail.ticket, CodeClosed)
	}
	if timer := g.inspector.timer; timer != nil {
		timer.Stop()
	}
	if timer := g.window.timer; timer != nil {
		timer.Stop()
	}
}
