package fleet

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/conns"
)

const (
	// warnEvery spaces the warnings about a fault that lasts.
	warnEvery = time.Minute
	// storeTimeout limits the uses of the store that a caller waits for.
	storeTimeout = 5 * time.Second
)

// Member is one gate's membership of a fleet. It is safe for concurrent use.
type Member struct {
	gate     *poolgate.Gate
	name     string
	node     *node
	epoch    time.Time
	alarm    *time.Timer
	server   *database
	labels   labels
	life     context.Context
	end      context.CancelFunc
	tasks    sync.WaitGroup
	closing  sync.Once
	granted  chan struct{} // closed at the first grant of a share
	override overrides
	status   statusCache

	// Only the goroutine that runs the rounds uses these.
	want     int
	wantedAt time.Duration
	leased   bool
	warnedAt time.Time
}

// Join caps gate at cfg.Floor, or 1, and makes it a member of the fleet, which raises
// and lowers that cap from then on; the gate's own MaxConns stays the most it
// takes. Call it once the pool is open and before it serves.
//
// Join talks to the store for at most five seconds, so that published overrides
// are in force when it returns. If the store cannot be reached it logs that and
// succeeds: the instance serves from its floor and keeps trying. ctx covers
// Join only. Close the member before the pool.
func Join(ctx context.Context, gate *poolgate.Gate, cfg Config) (*Member, error) {
	if gate == nil {
		return nil, errors.New("fleet: Join needs a gate")
	}
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	if cfg = cfg.withDefaults(); cfg.Manager != nil {
		cfg.Manager = cfg.Manager.For(gate)
	}
	m := &Member{
		gate: gate, name: cfg.Name, epoch: time.Now(), granted: make(chan struct{}),
		server: &database{open: func() (*sql.DB, error) { return conns.Control(gate) }},
	}
	if _, err := m.server.open(); err != nil {
		return nil, fmt.Errorf("fleet: open the pool before Join: %w", err)
	}
	if cfg.Store == nil {
		cfg.Store = &Table{db: m.server}
	} else if t, ok := cfg.Store.(*Table); ok && t.gate == gate {
		return nil, errors.New("fleet: Config.Store is a table on the pool that the budget limits, so overload would cost the share; leave it nil")
	}
	m.life, m.end = context.WithCancel(context.WithoutCancel(ctx))
	first, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	id := newID()
	if !m.startLabels(first, id, cfg.NoLabels) {
		m.end()
		return nil, errors.New("fleet: the gate is in a fleet already")
	}
	m.node = newNode(cfg, id, (*gateHost)(m))
	m.alarm = time.AfterFunc(math.MaxInt64, m.node.holder.lapse)

	err := m.node.round(first)
	if err = cmp.Or(ctx.Err(), err); ctx.Err() != nil || errors.Is(err, errSetup) {
		m.stop()
		(*gateHost)(m).setShare(-1)
		return nil, err
	}
	m.note(err)
	if cfg.Manager != nil {
		cfg.Manager.SetFleet((*managed)(m))
	}
	m.tasks.Go(m.run)
	return m, nil
}

func newID() string {
	var id [6]byte
	_, _ = rand.Read(id[:]) // it never fails
	return hex.EncodeToString(id[:])
}

func (m *Member) run() {
	next := time.NewTimer(m.node.tick())
	defer next.Stop()
	for {
		select {
		case <-m.life.Done():
			return
		case <-next.C:
		}
		began := time.Now()
		ctx, cancel := m.background()
		m.note(m.node.round(ctx))
		cancel()
		next.Reset(m.node.tick() - time.Since(began))
	}
}

// background limits a use of the store, so that a dead connection to it is
// replaced in time to save the lease. Close does not cancel it, which would
// cost the control connection.
func (m *Member) background() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(m.life), m.node.cfg.Lease/2)
}

// note logs what has changed in a round.
func (m *Member) note(err error) {
	h := m.node.holder.state()
	if h.allotted {
		select {
		case <-m.granted:
		default:
			close(m.granted)
		}
	}
	if m.leased && !h.leased {
		m.log(slog.LevelWarn, "poolgate: the fleet lease ran out; serving from the floor", slog.Int("floor", h.floor))
	}
	var lost error
	if m.leased = h.leased; !h.leased {
		lost = err
	}
	(*gate.Gate)(m.gate).SetStoreError(m.name, lost)
	if time.Since(m.warnedAt) < warnEvery {
		return
	}
	switch r, seats := m.node.reign, m.node.cfg.MaxInstances; {
	case err != nil:
		m.log(slog.LevelWarn, "poolgate: a round with the fleet's store failed", slog.Any("error", err))
	case r != nil && r.active(time.Since(m.epoch)) > seats:
		m.log(slog.LevelWarn, "poolgate: the fleet has more instances than MaxInstances, and may exceed its budget",
			slog.Int("instances", r.active(time.Since(m.epoch))), slog.Int("max_instances", seats))
	default:
		return
	}
	m.warnedAt = time.Now()
}

func (m *Member) log(level slog.Level, message string, attrs ...slog.Attr) {
	attrs = append(attrs, slog.String("fleet", m.name))
	cmp.Or(m.gate.Config().Logger, slog.Default()).LogAttrs(m.life, level, message, attrs...)
}

// Share returns the most connections that the fleet now allows this instance.
func (m *Member) Share() int { return m.node.holder.state().share }

// Wait returns once the fleet has first given this instance a share: in about a
// third of a lease, or a lease and a half if the fleet or its leader is new.
// Call it before reporting ready, if the floor alone would be too little.
func (m *Member) Wait(ctx context.Context) error {
	select {
	case <-m.granted:
		return nil
	case <-m.life.Done():
		return errors.New("fleet: the member is closed")
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close gives the share back, and leaves the gate at Config.Floor, or 1. It waits
// at most half a lease and five seconds for the store; if that fails, the share comes
// back when its lease runs out. Calling it again does nothing.
func (m *Member) Close() error {
	var err error
	m.closing.Do(func() {
		if manager := m.node.cfg.Manager; manager != nil {
			manager.SetFleet(nil)
		}
		m.stop()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(m.life), storeTimeout)
		defer cancel()
		if err = m.node.leave(ctx); err != nil {
			err = fmt.Errorf("fleet: leaving: %w", err)
		}
	})
	return err
}

func (m *Member) stop() {
	m.status.mu.Lock() // no refresh starts from here on
	m.end()
	m.status.mu.Unlock()
	m.tasks.Wait()
	m.alarm.Stop()
	(*gate.Gate)(m.gate).SetStoreError(m.name, nil)
	m.labels.stop()
}

// gateHost is a Member with the methods of host.
type gateHost Member

func (h *gateHost) now() time.Duration      { return time.Since(h.epoch) }
func (h *gateHost) setShare(share int)      { (*gate.Gate)(h.gate).SetShare(share) }
func (h *gateHost) lapseIn(d time.Duration) { h.alarm.Reset(d) }

func (h *gateHost) usage() usage {
	load := (*gate.Gate)(h.gate).Load()
	want, most := load.RecommendedConns, load.Configured
	if load.Limit >= load.MaxConns {
		// Workers in a loop arrive no faster than they are served, so only the queue
		// shows what they want. If the gate keeps its limit below the cap, a larger
		// share would not help them.
		want = max(want, load.Running+load.Waiting)
	}
	// Want falls by a quarter a tick at most, or connections would chase noise.
	now := h.now()
	if want = min(want, most); want >= h.want || now-h.wantedAt >= tickOf(h.node.cfg.Lease)/2 {
		h.want, h.wantedAt = max(want, h.want*3/4), now
	}
	return usage{
		Open:    max(load.Conns.Open, load.Running),
		Outside: load.Conns.Hijacked + max(0, load.Conns.Control-controlConns),
		Want:    h.want, Max: most, Demand: math.Round(load.Demand*10) / 10,
	}
}
