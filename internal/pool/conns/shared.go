package conns

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
)

// shared is what the pools on one gate have in common: the cap, the lock that
// guards their counts, and the goroutine that does their upkeep.
type shared struct {
	gate   *poolgate.Gate
	engine *gate.Gate
	state  *gateState
	epoch  time.Time
	kicks  chan struct{}
	done   chan struct{}

	// Guarded by state.mu.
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

// gateState is what this package keeps in each gate.
type gateState struct {
	label atomic.Pointer[Labeler]
	// sawPooler is set once a connection has ended at a pooler, which the control connection may bypass.
	sawPooler atomic.Bool

	mu     sync.Mutex
	shared *shared // nil while the gate has no pool
}

func stateOf(g *poolgate.Gate) *gateState { return gate.Local[gateState]((*gate.Gate)(g)) }

// eachPool calls visit for every pool on the gate, under the pools' lock.
func (state *gateState) eachPool(visit func(*Pool)) {
	state.mu.Lock()
	s := state.shared
	state.mu.Unlock()
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.pools {
		visit(p)
	}
}

func join(g *poolgate.Gate, ownGate bool) *shared {
	state := stateOf(g)
	state.mu.Lock()
	defer state.mu.Unlock()
	s := state.shared
	if s == nil {
		s = &shared{
			gate: g, engine: (*gate.Gate)(g), state: state, epoch: time.Now(),
			kicks: make(chan struct{}, 1), done: make(chan struct{}),
		}
		s.alarm = time.AfterFunc(math.MaxInt64, s.kick)
		state.shared = s
		go s.run()
	}
	s.members++
	s.ownGate = s.ownGate || ownGate
	return s
}

// leave reports whether the gate is now the caller's to close.
func (s *shared) leave() bool {
	s.state.mu.Lock()
	defer s.state.mu.Unlock()
	if s.members--; s.members > 0 {
		return false
	}
	s.state.shared = nil
	close(s.done)
	return s.ownGate
}

// alone reports whether the gate exists for one pool only.
func (s *shared) alone() bool {
	s.state.mu.Lock()
	defer s.state.mu.Unlock()
	return s.ownGate && s.members == 1
}

// now reads the monotonic clock alone, at half the cost of time.Now.
func (s *shared) now() time.Duration { return time.Since(s.epoch) }

func (s *shared) refreshCap() {
	s.capMu.Lock()
	defer s.capMu.Unlock()
	limit := s.engine.Cap()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cap = limit
}

// kick asks for a round of upkeep now.
func (s *shared) kick() {
	select {
	case s.kicks <- struct{}{}:
	default:
	}
}

func (s *shared) kickAtLocked(now, at time.Duration) {
	if s.alarmAt <= now || at < s.alarmAt {
		s.alarmAt = at
		s.alarm.Reset(at - now)
	}
}

// settleLocked serves the waiters, those of the longest waiter's pool first,
// and starts the dials that no caller waits for.
func (s *shared) settleLocked(now time.Duration) {
	slices.SortStableFunc(s.pools, func(p, q *Pool) int {
		return cmp.Compare(p.waitingSinceLocked(), q.waitingSinceLocked())
	})
	unused := false
	for _, p := range s.pools {
		p.serveLocked(now)
		unused = unused || p.count[idle] > 0
	}
	for _, p := range s.pools {
		p.dialAheadLocked(now)
	}
	if len(s.pools) > 1 && s.open >= s.cap && s.excessLocked(now) > 0 && unused {
		s.kickAtLocked(now, now+time.Millisecond)
	}
}

// giveWayAfter is how long a waiter hopes for one of its own pool's
// connections before another pool must close one. Without it, two busy pools
// would trade slots at the price of a dial for almost every call.
const giveWayAfter = 20 * time.Millisecond

// excessLocked returns how many idle connections must close, to get under the
// cap or to make room for the waiters of other pools.
func (s *shared) excessLocked(now time.Duration) int {
	excess := s.open - s.cap
	for _, p := range s.pools {
		excess += p.adopting - p.count[closing]
		if p.short == 0 {
			continue
		}
		if due := p.waitingSinceLocked() + giveWayAfter; now < due && p.liveLocked() > 0 {
			s.kickAtLocked(now, due)
			continue
		}
		excess += min(p.short, p.dialRoomLocked(true, now))
	}
	return excess
}
