package poolgate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/poolgate/poolgate/internal/diagnosis"
	"github.com/poolgate/poolgate/internal/gate"
)

// Gate is the admission point in front of one database's connections. The
// pgxgate and sqlgate packages make one for each pool. It is safe for
// concurrent use.
type Gate gate.Gate

func (g *Gate) engine() *gate.Gate { return (*gate.Gate)(g) }

func (g *Gate) layers() *gate.Layers[Config] { return gate.Local[gate.Layers[Config]](g.engine()) }

// New returns a gate that is not tied to a pool: use it to guard some other
// resource with [Gate.Acquire], or to put several pools under one cap.
func New(cfg Config) (*Gate, error) {
	mode, err := modeFromEnv()
	if err := errors.Join(err, cfg.Validate()); err != nil {
		return nil, err
	}
	cfg.Mode = cmp.Or(mode, cfg.Mode)
	g := (*Gate)(gate.New())
	g.layers().Init(g.engine(), cfg, Config.filled, Config.compile)
	g.engine().Watch(new(diagnosis.Log).Look)
	return g, nil
}

// Acquire waits for a slot. Pools call it for you; call it yourself only on a
// gate that guards something else. The error is a [*Refusal], or that of ctx
// if it had ended before the call. The caller must release the lease.
//
// A lease may be handed to another goroutine. The gate cannot see it in use, so
// it counts toward a nested deadlock only once it is older than Config.LeakAfter.
func (g *Gate) Acquire(ctx context.Context) (*Lease, error) {
	l, err := g.engine().Direct().Acquire(ctx)
	return (*Lease)(l), err
}

// Lease is one hold of one slot, from [Gate.Acquire].
type Lease gate.Lease

// Release frees the slot. Calling it again does nothing.
func (l *Lease) Release() { (*gate.Lease)(l).Release() }

// Config returns a copy of the policy in force. MaxConns, MaxQueue, Mode and
// LeakAfter have their defaults filled in.
func (g *Gate) Config() Config { return g.layers().InForce().filled() }

// Update changes the policy in one step. It hands change a copy of the present
// one; if the result is not valid, nothing changes. Leases already held keep
// their limits, and none is taken back. change must not update the gate itself.
//
// The phase and overrides of a config manager lie over what Update sees and
// sets: a field that they hide takes effect when they end.
func (g *Gate) Update(change func(*Config)) error {
	return g.layers().Update(func(c *Config) error {
		change(c)
		return c.Validate()
	})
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
	if g.engine().Class(string(class)).Name != string(class) {
		return fmt.Errorf("poolgate: no class %q; want a built-in class or one in Config.Classes", class)
	}
	return g.Update(func(c *Config) {
		cc := c.Classes[class]
		cc.Paused = paused
		c.Classes[class] = cc
	})
}

// Shutdown refuses new work, lets waiters and started requests go on, and
// closes the gate once every lease is back. If ctx ends first it closes the
// gate all the same, and returns an error that names the remaining holders.
func (g *Gate) Shutdown(ctx context.Context) error {
	g.engine().Shutdown(ctx)
	holders := g.Holders()
	if len(holders) == 0 || ctx.Err() == nil {
		return nil
	}
	var names []string
	for _, h := range holders[:min(len(holders), gate.HoldersNamed)] {
		names = append(names, h.String())
	}
	return fmt.Errorf("poolgate: shut down with %d still held (%s): %w", len(holders), strings.Join(names, "; "), ctx.Err())
}

// Close refuses every waiter and all later work, and returns at once. Leases
// that are held stay valid until they are released.
func (g *Gate) Close() { g.engine().Close() }
