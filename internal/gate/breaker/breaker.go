// Package breaker is a circuit breaker as a state machine that is handed the
// time. It has no lock, timer or goroutine.
package breaker

import (
	"math"
	"time"
)

// Config shapes a Breaker.
type Config struct {
	// Trip is how many rounds of attempts must fail in a row to open it.
	Trip int
	// The pause after a failure is drawn evenly from zero to a ceiling, which
	// starts at Base and doubles with each failed round up to Max.
	Base, Max time.Duration
	// Settle is how long it stays half open after the first success.
	Settle time.Duration
	// Rand returns a number in [0, 1).
	Rand func() float64
}

// Breaker paces attempts at something that may be down. After a failure it
// allows one attempt at a time, each after a pause. After it has been open,
// each success allows one more at once, so their number doubles every round.
type Breaker struct {
	cfg       Config
	round     Round
	failures  int
	retryAt   time.Time
	settleAt  time.Time
	successes int
}

// Round identifies the attempts begun since the latest failure. However many
// of them fail, they count once: they all met the same fault.
type Round uint64

// State is the state of a breaker. A higher value is worse.
type State int

// The states of a breaker.
const (
	Closed State = iota
	HalfOpen
	Open
)

// New returns a closed breaker.
func New(cfg Config) *Breaker { return &Breaker{cfg: cfg} }

// State returns the state at now.
func (b *Breaker) State(now time.Time) State {
	switch {
	case b.failures >= b.cfg.Trip:
		return Open
	case now.Before(b.settleAt):
		return HalfOpen
	}
	return Closed
}

// Allowed returns how many attempts may be under way at now.
func (b *Breaker) Allowed(now time.Time) int {
	switch {
	case now.Before(b.retryAt):
		return 0
	case b.failures > 0:
		return 1
	case now.Before(b.settleAt):
		return b.successes + 1
	}
	return math.MaxInt
}

// RetryAt returns when the pause after the latest failure ends.
func (b *Breaker) RetryAt() time.Time { return b.retryAt }

// Round returns the round of an attempt that begins now.
func (b *Breaker) Round() Round { return b.round }

// Succeed records an attempt that worked.
func (b *Breaker) Succeed(now time.Time) {
	if b.failures >= b.cfg.Trip {
		b.settleAt, b.successes = now.Add(b.cfg.Settle), 0
	}
	b.successes++
	b.failures, b.retryAt = 0, time.Time{}
}

// Fail records a failed attempt of round r. One failure reopens a breaker that
// is half open.
func (b *Breaker) Fail(now time.Time, r Round) {
	if r != b.round {
		return
	}
	b.round++
	b.failures++
	if now.Before(b.settleAt) {
		b.failures = max(b.failures, b.cfg.Trip)
	}
	ceiling := min(float64(b.cfg.Max), math.Ldexp(float64(b.cfg.Base), b.failures-1))
	b.retryAt = now.Add(time.Duration(b.cfg.Rand() * ceiling))
}

// Open records a failure so clear that it opens the breaker at once.
func (b *Breaker) Open(now time.Time, r Round) {
	if r == b.round {
		b.failures = max(b.failures, b.cfg.Trip-1)
		b.Fail(now, r)
	}
}
