package config

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// Pool is a gate and its name in the file, the admin API and the metrics.
type Pool struct {
	// Name has up to 64 letters, digits, - and _.
	Name string
	Gate *poolgate.Gate
}

// process is what the managers of one file share.
type process struct {
	options  Options
	managers []*Manager // the main pool's first
	stop     context.CancelFunc
	poller   sync.WaitGroup

	// mu also guards the fields of each manager.
	mu       sync.Mutex
	closed   bool
	unlogged []pendingEvent
}

// Manage reads the file and the environment into the gate, and goes on
// watching the file until Close. If either has a fault, it changes nothing and
// returns an error. A gate can have one manager at a time. Its pool is named "default".
func Manage(gate *poolgate.Gate, options Options) (*Manager, error) {
	return ManageAll(options, Pool{"default", gate})
}

// ManageAll is [Manage] for several pools with one file. The first is the main
// pool, which is meant by any key or variable that names none. ManageAll returns
// its manager, and [Manager.All] the others.
//
// A version, a trial, a phase and Close apply to all the pools together,
// whichever manager is called. Overrides and a fleet belong to one.
func ManageAll(options Options, pools ...Pool) (*Manager, error) {
	m, err := start(options, pools)
	if err != nil {
		return nil, fmt.Errorf("config: %w", err)
	}
	return m, nil
}

func start(options Options, pools []Pool) (*Manager, error) {
	text, err := []byte("{}"), checkPools(pools)
	if err == nil && options.File != "" {
		text, err = strictyaml.ReadFile(options.File)
	}
	if err != nil {
		return nil, err
	}
	options.EnvPrefix = cmp.Or(options.EnvPrefix, "POOLGATE_")
	p := &process{options: options}
	p.mu.Lock()
	defer p.unlock()
	for _, pool := range pools {
		m := &Manager{process: p, pool: pool.Name, gate: pool.Gate}
		m.layers.Store(new(layers))
		if !m.setOverlay(func(c *poolgate.Config) { m.layers.Load().writeTo(c, func(string) {}) }) {
			p.closeLocked()
			return nil, fmt.Errorf("the gate of the pool %q already has a manager", pool.Name)
		}
		p.managers = append(p.managers, m)
	}
	if err := p.loadLocked(text, Author{}); err != nil {
		p.closeLocked()
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	if p.stop = stop; options.File != "" {
		p.poller.Go(func() { p.poll(ctx, text) })
	}
	return p.managers[0], nil
}

var poolName = regexp.MustCompile(`^[\w-]{1,64}$`)

func checkPools(pools []Pool) error {
	if len(pools) == 0 {
		return errors.New("there is no pool to manage")
	}
	for i, pool := range pools {
		switch {
		case !poolName.MatchString(pool.Name):
			return fmt.Errorf("a pool is named %.70q; want from 1 to 64 letters, digits, - and _", pool.Name)
		case pool.Gate == nil:
			return fmt.Errorf("the pool %q has no gate", pool.Name)
		}
		for _, earlier := range pools[:i] {
			switch {
			case variableName(earlier.Name) == variableName(pool.Name):
				return fmt.Errorf("two pools are named %q and %q; want names that differ in more than case and punctuation", earlier.Name, pool.Name)
			case earlier.Gate == pool.Gate:
				return fmt.Errorf("the pools %q and %q share a gate, and so one config; name only one of them", earlier.Name, pool.Name)
			}
		}
	}
	return nil
}

// Pool returns the name of the pool that m manages.
func (m *Manager) Pool() string { return m.pool }

// All returns the managers that share m's file, m among them, the main pool's first.
func (m *Manager) All() []*Manager { return slices.Clone(m.managers) }

// Of returns the one of [Manager.All] that manages the named pool. The error matches [ErrNotFound].
func (m *Manager) Of(pool string) (*Manager, error) {
	if i := slices.Index(m.names(), pool); i >= 0 {
		return m.managers[i], nil
	}
	return nil, fmt.Errorf("pool %.70q: %w; the pools are %s", pool, ErrNotFound, strings.Join(m.names(), ", "))
}

// For returns the one of [Manager.All] that manages gate, or m if none does.
func (m *Manager) For(gate *poolgate.Gate) *Manager {
	for _, other := range m.managers {
		if other.gate == gate {
			return other
		}
	}
	return m
}

func (p *process) names() []string {
	names := make([]string, len(p.managers))
	for i, m := range p.managers {
		names[i] = m.pool
	}
	return names
}

func (m *Manager) isMain() bool { return m == m.managers[0] }

// Close stops watching the file and ends the trial, the phase and every
// override, which could no longer expire. The file's settings stay.
func (m *Manager) Close() {
	m.stop()
	m.poller.Wait()
	m.mu.Lock()
	defer m.unlock()
	if !m.closed {
		m.closeLocked()
	}
}

func (p *process) closeLocked() {
	p.closed = true
	for _, m := range p.managers {
		m.overrides, m.trial, m.phases.current = nil, nil, ActivePhase{}
		if m.timer != nil {
			m.timer.Stop()
		}
		m.setOverlay(nil)
	}
}
