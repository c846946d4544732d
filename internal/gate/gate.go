package poolgate

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/hook"
)

// Gate is the admission point in front of one database's connections. The
// pgxgate and sqlgate packages make one for each pool. It is safe for
// concurrent use.
type Gate struct {
	hooks
	overlayHook
	epoch  time.Time
	direct group // for Acquire
	policy atomic.Pointer[policy]
	// A channel must stay in the synctest bubble that made it, so this is not global.
	readyChannels sync.Pool
	// troubled is false while no new request can expect a refusal, so that
	// asking costs nothing when all is well.
	troubled atomic.Bool

	// updating orders changes of policy, which call user code before they take mu.
	updating sync.Mutex
	share    int           // guarded by updating; negative without a fleet
	base     Config        // guarded by updating; the policy beneath the overlay
	overlay  func(*Config) // guarded by updating; a config manager's phase and overrides

	// What every call writes lies next to the lock, in few cache lines.
	mu          sync.Mutex
	waiters     leaseList
	wake        []*lease // decided, and to be told once mu is released
	holders     holders
	sched       sched.Scheduler
	operations  operations
	requests    requests
	watch       watch
	pools       []hook.Pool
	closedPools ConnStats // their totals, so that the gate's never fall
	life        life
	drained     chan struct{} // closed when nothing is left after Shutdown
}

// The aliases keep the embedded fields out of the public API.
type (
	hooks       = hook.Handle
	overlayHook = hook.Overlay[Config]
)

type life uint8

const (
	open life = iota
	shuttingDown
	closed
)

// New returns a gate that is not tied to a pool: use it to guard some other
// resource with [Gate.Acquire], or to put several pools under one cap.
func New(cfg Config) (*Gate, error) {
	mode, err := modeFromEnv()
	if err := errors.Join(err, cfg.Validate()); err != nil {
		return nil, err
	}
	if mode != "" {
		cfg.Mode = mode
	}
	g := &Gate{epoch: time.Now(), share: -1, drained: make(chan struct{})}
	g.hooks = hook.NewHandle((*gateHooks)(g))
	g.overlayHook = hook.NewOverlay(g.changeOverlay)
	g.direct.gate = g
	g.apply(cfg.clone())
	return g, nil
}

func (g *Gate) now() sched.Time { return time.Since(g.epoch) }

// Config returns a copy of the policy in force. MaxConns, MaxQueue, Mode and
// LeakAfter have their defaults filled in.
func (g *Gate) Config() Config { return g.policy.Load().clone() }

// Update changes the policy in one step. It hands change a copy of the present
// one; if the result is not valid, nothing changes. Leases already held keep
// their limits, and none is taken back. change must not update the gate itself.
//
// The phase and overrides of a config manager lie over what Update sees and
// sets: a field that they hide takes effect when they end.
func (g *Gate) Update(change func(*Config)) error {
	g.updating.Lock()
	defer g.updating.Unlock()
	cfg := g.base.clone()
	change(&cfg)
	if err := cfg.Validate(); err != nil {
		return err
	}
	g.apply(cfg.clone())
	return nil
}

// Resize sets MaxConns. Growth admits waiters at once; after a shrink,
// connections close as their holders release them.
func (g *Gate) Resize(maxConns int) error {
	if maxConns < 1 {
		return fmt.Errorf("poolgate: Resize: MaxConns is %d; want 1 or more", maxConns)
	}
	return g.Update(func(c *Config) { c.MaxConns = maxConns })
}

// SetMode switches the mode.
func (g *Gate) SetMode(mode Mode) error { return g.Update(func(c *Config) { c.Mode = mode }) }

// Pause makes the callers of a class wait, within their limits, until Resume.
func (g *Gate) Pause(class Class) error { return g.setPaused(class, true) }

// Resume undoes Pause.
func (g *Gate) Resume(class Class) error { return g.setPaused(class, false) }

func (g *Gate) setPaused(class Class, paused bool) error {
	if g.policy.Load().classes[class] == nil {
		return fmt.Errorf("poolgate: no class %q; want a built-in class or one in Config.Classes", class)
	}
	return g.Update(func(c *Config) {
		cc := c.Classes[class]
		cc.Paused = paused
		c.Classes[class] = cc
	})
}

func (g *Gate) changeOverlay(overlay func(*Config)) bool {
	g.updating.Lock()
	defer g.updating.Unlock()
	if overlay != nil && g.overlay != nil {
		return false
	}
	g.overlay = overlay
	g.apply(g.base)
	return true
}

func (g *Gate) apply(cfg Config) {
	if g.base = cfg.withDefaults(); g.overlay != nil {
		cfg = g.base.clone()
		g.overlay(&cfg)
	}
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

// unlock releases mu and then wakes the callers that were decided under it.
func (g *Gate) unlock() {
	if g.life != open {
		g.noteDrainedLocked()
	}
	if troubled := g.life != open || g.sched.Shedding() || g.policy.Load().objects; troubled != g.troubled.Load() {
		g.troubled.Store(troubled)
	}
	if len(g.wake) == 0 {
		g.mu.Unlock()
		return
	}
	var few [4]*lease
	wake := append(few[:0], g.wake...)
	clear(g.wake)
	g.wake = g.wake[:0]
	g.mu.Unlock()
	for _, l := range wake {
		l.ready <- struct{}{}
	}
}

func (g *Gate) noteDrainedLocked() {
	select {
	case <-g.drained:
	default:
		if g.sched.Running()+g.sched.Waiting() == 0 {
			close(g.drained)
		}
	}
}

// Shutdown refuses new work, lets waiters and started requests go on, and
// closes the gate once every lease is back. If ctx ends first it closes the
// gate all the same, and returns an error that names the remaining holders.
func (g *Gate) Shutdown(ctx context.Context) error {
	g.mu.Lock()
	g.life = max(g.life, shuttingDown)
	g.unlock()
	select {
	case <-g.drained:
	case <-ctx.Done():
	}
	g.Close()
	holders := g.Holders()
	if len(holders) == 0 || ctx.Err() == nil {
		return nil
	}
	var names []string
	for _, h := range holders[:min(len(holders), holdersNamed)] {
		names = append(names, h.String())
	}
	return fmt.Errorf("poolgate: shut down with %d still held (%s): %w", len(holders), strings.Join(names, "; "), ctx.Err())
}

// Close refuses every waiter and all later work, and returns at once. Leases
// that are held stay valid until they are released.
func (g *Gate) Close() {
	g.mu.Lock()
	defer g.unlock()
	g.life = closed
	// Newest first, so that none is handed a key on the way out.
	for g.waiters.tail != nil {
		g.sched.Leave(g.now(), &g.waiters.tail.ticket, codeClosed)
	}
	g.watch.stop()
}

func (g *Gate) logger() *slog.Logger {
	if l := g.policy.Load().Logger; l != nil {
		return l
	}
	return slog.Default()
}
