// Package conns runs the life of real connections for every kind of pool: the
// cap, dialing, the breaker, checks, lifetimes and closing.
//
// A pool keeps its idle connections itself, or shelves them: it leaves them in the
// store of its [Source], since a pgxpool must hold its own. All counts follow from
// the phase of each [Conn], so a source that acts on its own cannot make them drift.
package conns

import (
	"cmp"
	"context"
	"database/sql/driver"
	"log/slog"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/breaker"
)

// Source opens connections.
type Source interface {
	// Dial opens a connection and calls c.Attach.
	Dial(ctx context.Context, c *Conn) error
	// Withdraw takes the connections that pick accepts out of the source's store.
	Withdraw(pick func(*Conn) bool)
	// Tend is called ten times a second.
	Tend()
	// Close closes the source's store. It must not block.
	Close()
}

// Limits are settings that come from a driver's config or a handle's setters.
// Those in poolgate.ConnConfig override them. Zero means not set.
type Limits struct {
	Min, MinIdle int
	// A connection retires at Lifetime plus a random part of Jitter.
	Lifetime, Jitter time.Duration
	IdleTime         time.Duration
	// CheckEvery is how often the plain pool looks at its idle connections, and
	// tries again to reach Min.
	CheckEvery     time.Duration
	ConnectTimeout time.Duration
	// Single means that the handle is limited to one connection.
	Single bool
}

// Options describes a new pool.
type Options struct {
	Gate *poolgate.Gate
	// OwnGate has the gate closed with the last of the pools on it.
	OwnGate bool
	Source  Source
	Limits  Limits
	// BindsDials ends a dial with its caller's context, as database/sql does.
	// Otherwise it goes on and serves the next caller, as in pgxpool.
	BindsDials bool
	// Values, if set, has the values for the dials that first warm the pool.
	Values context.Context
	// Control opens the control connection, when something first needs it.
	Control driver.Connector
}

const (
	defaultStopTimeout = 2 * time.Second
	defaultDials       = 16
	// Longer than a busy machine keeps a backend off the CPU, and short beside
	// any deadline that a caller would set.
	defaultGrace = 30 * time.Millisecond
)

// policy is everything that is configured about a pool, with defaults filled in.
type policy struct {
	Limits
	maxDials                      int
	grace, pollEvery, stopTimeout time.Duration
	enforce                       bool
	breaks                        bool // the breaker may refuse callers
	quiet                         bool
	ownTimeout                    bool // ConnectTimeout is not the driver's
	holdLimited                   bool
	single, multiplexed           bool
	discardChanged                bool
	logger                        *slog.Logger
}

// Pool is one set of real connections behind a gate.
type Pool struct {
	*shared
	source     Source
	group      *gate.Group
	policy     atomic.Pointer[policy]
	control    control
	warned     warnings
	inquiries  inquiries
	detach     func()
	bindsDials bool

	// dialCtx ends when the pool closes, and stopCtx a little later.
	dialCtx, stopCtx   context.Context
	endDials, endStops context.CancelFunc

	// How many callers wait, and how many idle connections the source has.
	// They are written under shared.mu.
	queued, shelved atomic.Int32

	suspicious   atomic.Bool // upkeep is to verify the doubted connections
	poolerDown   atomic.Bool
	closingLocal sync.Mutex

	poller  *time.Timer
	polling atomic.Bool

	configMu     sync.Mutex
	base, handle Limits

	// Guarded by shared.mu.
	conns          map[*Conn]struct{}
	count          [phases]int
	idle           []*Conn // those that the pool keeps itself, oldest first
	waiters        []*waiter
	short          int // waiters that no connection is on its way to
	adopting       int // dials of the source's that wait for a slot
	fault          fault
	cutShort       int           // callers in a row that left before their dial ended
	overdue        int           // dials
	patience       time.Duration // until a dial is overdue
	warmValues     context.Context
	warmAfter      time.Duration
	lastCheck      time.Duration
	breaker        *breaker.Breaker
	totals         gate.PoolStatus
	started        time.Duration
	lastAsked      time.Duration // when a caller last needed a dial
	lastTried      time.Duration // when a dial last ended
	lastDemoted    time.Duration // when all were last suspected of being on a demoted server
	reprobing      bool          // the failure that opened the breaker is stale, and a new dial is under way
	draining       bool
	closed         bool
	left, finished bool          // it has left shared; its last cleanup has begun
	emptied        chan struct{} // closed once the pool is closed and has no connection left
}

// New returns a pool that does nothing until Start is called.
func New(o Options) *Pool {
	p := &Pool{
		source:  o.Source,
		group:   (*gate.Gate)(o.Gate).NewGroup(nil),
		base:    o.Limits,
		conns:   map[*Conn]struct{}{},
		emptied: make(chan struct{}),
		breaker: newBreaker(),

		bindsDials: o.BindsDials, warmValues: cmp.Or(o.Values, context.Background()), patience: firstPatience, lastAsked: -probeWindow,
	}
	p.dialCtx, p.endDials = context.WithCancel(context.Background())
	p.stopCtx, p.endStops = context.WithCancel(context.Background())
	p.control.connector = &controlConnector{Connector: &paced{Connector: o.Control, breaker: newBreaker()}, pool: p}
	p.poller = time.AfterFunc(math.MaxInt64, p.poll)
	p.poller.Stop()
	p.shared = join(o.Gate, o.OwnGate)
	p.configure()
	return p
}

func newBreaker() *breaker.Breaker {
	return breaker.New(breaker.Config{Trip: 3, Base: 25 * time.Millisecond, Max: time.Second, Settle: 2 * time.Second, Rand: rand.Float64})
}

// Start begins upkeep. The source must be ready for calls.
func (p *Pool) Start() {
	p.detach = p.engine.Attach(p)
	p.mu.Lock()
	p.started = p.now()
	p.lastCheck = p.started
	p.pools = append(p.pools, p)
	p.mu.Unlock()
	p.Changed()
}

// Gate returns the pool's gate.
func (p *Pool) Gate() *poolgate.Gate { return p.gate }

// Group admits the pool's callers.
func (p *Pool) Group() *gate.Group { return p.group }

// Enforcing is false in the modes that never refuse, shrink or kill.
func (p *Pool) Enforcing() bool { return p.policy.Load().enforce }

// Full reports whether a caller might have to wait.
func (p *Pool) Full() bool { return p.shelved.Load() == 0 }

// SetLimits adopts the values of a handle's setters.
func (p *Pool) SetLimits(set Limits) {
	p.configMu.Lock()
	same := p.handle == set
	p.handle = set
	p.configMu.Unlock()
	if !same {
		p.configure()
	}
}

// Changed implements gate.Pool.
func (p *Pool) Changed() {
	p.configure()
	if p.policy.Load().CheckEvery == 0 { // Config.Conns.Min may be new
		p.mu.Lock()
		p.warmAfter = 0
		p.mu.Unlock()
	}
	p.kick()
}

func (p *Pool) configure() {
	p.configMu.Lock()
	defer p.configMu.Unlock()
	cfg := p.gate.Config()
	next := &policy{
		Limits:         p.base,
		maxDials:       cmp.Or(cfg.Conns.MaxDials, max(defaultDials, cfg.MaxConns/4)),
		stopTimeout:    cmp.Or(cfg.Conns.StopTimeout, defaultStopTimeout),
		enforce:        cfg.Mode == poolgate.Enforce,
		breaks:         cfg.Mode == poolgate.Enforce && cfg.Breaker.Force != poolgate.BreakerClosed,
		quiet:          cfg.Mode == poolgate.Off,
		discardChanged: cfg.Conns.DiscardChanged && cfg.Mode == poolgate.Enforce,
		logger:         cfg.Logger,
	}
	next.single, next.multiplexed = cfg.MaxConns == 1 || p.handle.Single, cfg.Conns.Multiplexed
	next.Min = cmp.Or(cfg.Conns.Min, next.Min)
	next.IdleTime = cmp.Or(cfg.Conns.MaxIdleTime, p.handle.IdleTime, next.IdleTime)
	next.ConnectTimeout, next.ownTimeout = cmp.Or(cfg.Conns.ConnectTimeout, next.ConnectTimeout), cfg.Conns.ConnectTimeout > 0
	if p.handle.Lifetime > 0 {
		next.Lifetime, next.Jitter = p.handle.Lifetime, 0
	}
	if p.handle.Lifetime > 0 || p.handle.IdleTime > 0 {
		next.CheckEvery = time.Second // database/sql's shortest interval
	}
	if own := cfg.Conns; own.MaxLifetime > 0 {
		next.Lifetime, next.Jitter, next.CheckEvery = own.MaxLifetime, -own.MaxLifetime/4, 0
	} else if own.MaxIdleTime > 0 || own.Min > 0 {
		next.CheckEvery = 0
	}
	if next.enforce {
		next.grace = cmp.Or(cfg.Conns.Grace, defaultGrace)
		for _, class := range cfg.Classes {
			next.holdLimited = next.holdLimited || class.MaxHold > 0
		}
	}
	next.pollEvery = min(max(cmp.Or(next.grace, defaultGrace)/pollsPerGrace, fastestPoll), slowestPoll)
	p.policy.Store(next)
	p.refreshCap()
}

// Status implements gate.Pool.
func (p *Pool) Status() gate.PoolStatus {
	control, replaced := p.control.open(), p.control.connector.writtenOff()
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.totals
	s.Open = p.liveLocked() + p.count[dialing] + p.count[closing]
	s.Idle = p.count[idle] + p.count[checking]
	s.Connecting, s.Stopping = p.count[dialing], p.count[closing]
	s.Control, s.Hijacked, s.WrittenOff = control, p.count[hijacked], p.count[writtenOff]+replaced
	s.Breaker = p.breaker.State(time.Now())
	if !p.policy.Load().breaks || s.Breaker == breaker.Open && (!p.downLocked() || p.servingLocked(p.now())) {
		s.Breaker = breaker.Closed // it refuses nobody
	}
	return s
}

func (p *Pool) liveLocked() int { return p.count[idle] + p.count[busy] + p.count[checking] }
