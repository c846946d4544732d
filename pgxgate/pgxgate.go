// Package pgxgate puts a gate in front of a pgx pool. It returns a real
// [*pgxpool.Pool] and a real [*sql.DB] on one set of connections, under one cap.
//
// Hooks, tracers and dialers in the pgx config keep working.
package pgxgate

import (
	"context"
	"database/sql"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/peek"
)

// Pool is a gated pool. It is safe for concurrent use.
type Pool struct {
	gate    *poolgate.Gate
	build   func(context.Context) (*bridge, error)
	db      *sql.DB
	sharing atomic.Pointer[bridge] // bridge, once it has a handle other than db

	mu      sync.Mutex
	bridge  *bridge
	pgxUsed bool
	// suspended means that db was closed before any other handle was asked for. That closed bridge; Pgx builds a new one.
	suspended bool
}

// Open is [pgxpool.New] behind a gate of its own. It does not wait for a
// connection. A zero cfg.MaxConns takes pool_max_conns or pgx's default.
func Open(ctx context.Context, dsn string, cfg poolgate.Config) (*Pool, error) {
	config, err := parseConfig(dsn)
	if err != nil {
		return nil, err
	}
	return New(ctx, config, cfg)
}

// New is [pgxpool.NewWithConfig] behind a gate of its own. It does not change
// or keep config. A zero cfg.MaxConns takes config.MaxConns.
func New(ctx context.Context, config *pgxpool.Config, cfg poolgate.Config) (*Pool, error) {
	r, err := fromConfig(config)
	if err != nil {
		return nil, err
	}
	return startOwn(ctx, r, cfg)
}

// New2 is [pgxpool.New2] behind a gate of its own. A zero cfg.MaxConns takes
// the size that pgxpool.New2 would have.
func New2(ctx context.Context, dsn string, opts pgxpool.Options, cfg poolgate.Config) (*Pool, error) {
	r, err := fromOptions(ctx, dsn, opts)
	if err != nil {
		return nil, err
	}
	return startOwn(ctx, r, cfg)
}

// OpenOn is [Open] behind an existing gate, whose cap the pool shares with the
// others on it. A gate that came with a pool closes with the last pool on it;
// one from [poolgate.New] is yours to close.
func OpenOn(ctx context.Context, gate *poolgate.Gate, dsn string) (*Pool, error) {
	config, err := parseConfig(dsn)
	if err != nil {
		return nil, err
	}
	return NewOn(ctx, gate, config)
}

// NewOn is [New] behind an existing gate, as with [OpenOn]. config.MaxConns is
// not used.
func NewOn(ctx context.Context, gate *poolgate.Gate, config *pgxpool.Config) (*Pool, error) {
	if gate == nil {
		return nil, errors.New("poolgate: pgxgate needs a gate; got nil")
	}
	r, err := fromConfig(config)
	if err != nil {
		return nil, err
	}
	return start(ctx, r, gate, false)
}

// largestPool is the most that Config.MaxConns takes. pgx takes more, to mean no limit.
const largestPool = 1_000_000

func startOwn(ctx context.Context, r recipe, cfg poolgate.Config) (*Pool, error) {
	if cfg.MaxConns == 0 {
		cfg.MaxConns = min(int(r.user.MaxConns), largestPool)
	}
	gate, err := poolgate.New(cfg)
	if err != nil {
		return nil, err
	}
	return start(ctx, r, gate, true)
}

func start(ctx context.Context, r recipe, gate *poolgate.Gate, ownGate bool) (*Pool, error) {
	p := &Pool{gate: gate}
	p.build = func(ctx context.Context) (*bridge, error) { return newBridge(ctx, r, gate, ownGate, p.dbClosed) }
	var err error
	if p.bridge, err = p.build(ctx); err != nil {
		return nil, err
	}
	p.db = p.bridge.db
	return p, nil
}

// Pgx returns the pool's pgx handle. Closing it closes the pool, and like any
// [pgxpool.Pool.Close] waits for every holder.
func (p *Pool) Pgx() *pgxpool.Pool { return p.shared().pool }

func (p *Pool) shared() *bridge {
	if b := p.sharing.Load(); b != nil {
		return b
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pgxUsed = true
	if p.suspended {
		p.suspended = false
		// It cannot fail where it once worked. If it does, the closed handle says so.
		if b, err := p.build(context.Background()); err == nil {
			p.bridge = b
		}
	}
	p.bridge.share()
	p.sharing.Store(p.bridge)
	return p.bridge
}

// DB returns the pool's database/sql handle, on the same connections. Closing
// it leaves [Pool.Pgx] working, since migration tools close the handle that
// they are given; if Pgx was never called, it leaves nothing running.
func (p *Pool) DB() *sql.DB { return p.db }

// OpenDB is stdlib.OpenDBFromPool: it returns a new database/sql handle on the
// pool's connections. Closing it, or calling its setters, affects no other handle.
func (p *Pool) OpenDB() *sql.DB { return p.shared().openDB(false, func() {}) }

func (p *Pool) dbClosed(b *bridge) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.pgxUsed && b == p.bridge {
		p.suspended = true
		b.conns.Release(true)
	}
}

// Gate returns the pool's gate, for stats and live control.
func (p *Pool) Gate() *poolgate.Gate { return p.gate }

// Shutdown refuses new work, waits for the work that has started, and closes
// the pool. If ctx ends first, it takes the remaining connections from their
// holders and returns an error that names them.
func (p *Pool) Shutdown(ctx context.Context) error {
	b := p.ending()
	defer b.finish()
	return b.conns.Shutdown(ctx)
}

// Close closes the pool within about a second. Holders get half of that to
// finish; then their connections are closed, and open transactions roll back.
func (p *Pool) Close() {
	b := p.ending()
	defer b.finish()
	b.conns.Close()
}

func (p *Pool) ending() *bridge {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pgxUsed, p.suspended = true, false
	return p.bridge
}

// GateOf returns the gate behind an open handle from [Pool.Pgx], and nil for
// any other. For a [*sql.DB], use sqlgate.GateOf.
func GateOf(pool *pgxpool.Pool) *poolgate.Gate {
	field, ok := peek.Field[pgxpool.AcquireTracer](pool, "acquireTracer")
	if !ok {
		return nil
	}
	if ours, ok := (*field).(*tracer); ok && !ours.conns.Closed() {
		return ours.conns.Gate()
	}
	return nil
}
