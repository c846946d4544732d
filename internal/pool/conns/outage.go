package conns

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/poolgate/poolgate/internal/gate/breaker"
	"github.com/poolgate/poolgate/internal/gate/tags"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// This file decides what failed dials mean for the callers that come next.

const (
	// While dials fail, callers wait for the live connections as long as one
	// of them has changed hands this recently.
	servingWindow = time.Second
	// Probes of a database that is down stop this long after the last caller.
	probeWindow = time.Minute
	// A failure older than this says nothing of the database now.
	failureStaleAfter = 2 * time.Second
	// A dial that nobody waits for is overdue after the first of these times.
	// Each one that is ended for its slot doubles that, up to the second.
	firstPatience, lastPatience = 10 * time.Second, 40 * time.Second
)

// fault is what the latest dial met.
type fault uint8

const (
	noFault     fault = iota
	otherFault        // such as a hook's error, which may be its caller's alone
	denied            // the login was refused
	unreachable       // the server is down or full
	silent            // a dial is overdue, and may yet succeed
)

// downLocked reports whether the breaker is open.
func (p *Pool) downLocked() bool {
	return p.fault >= unreachable && p.breaker.State(time.Now()) == breaker.Open
}

// dialRoomLocked returns how many more dials may start. The breaker's pauses
// apply to a caller's dial only where the caller gains by waiting.
func (p *Pool) dialRoomLocked(forCaller bool, now time.Duration) int {
	policy := p.policy.Load()
	allowed := policy.maxDials
	if !forCaller || policy.enforce && p.fault != otherFault && (p.fault != denied || p.servingLocked(now)) {
		allowed = min(allowed, p.breaker.Allowed(time.Now()))
	}
	return max(0, allowed-p.count[dialing]+p.overdue)
}

// servingLocked reports whether a waiter can hope for a live connection.
func (p *Pool) servingLocked(now time.Duration) bool {
	for c := range p.conns {
		if c.phase == idle || c.phase == checking || c.phase == busy && now-c.since < servingWindow {
			return true
		}
	}
	return false
}

// refuseAtOnceLocked reports whether a waiter that cannot dial is to be refused at once.
func (p *Pool) refuseAtOnceLocked(w *waiter, now time.Duration) bool {
	if !p.downLocked() || !p.policy.Load().breaks || p.reprobing || p.servingLocked(now) {
		return false
	}
	deadline := tags.From(w.ctx).Deadline(w.ctx)
	return p.fault != silent || !deadline.IsZero() && time.Until(deadline) < firstPatience
}

func (p *Pool) retryAfterLocked() time.Duration {
	return max(time.Until(p.breaker.RetryAt()), 100*time.Millisecond)
}

func (p *Pool) succeedLocked(now time.Duration) {
	p.breaker.Succeed(time.Now())
	p.fault, p.totals.LastDialError = noFault, nil
	p.lastTried, p.reprobing = now, false
	p.cutShort, p.patience = 0, firstPatience
	p.poolerDown.Store(false)
}

func (p *Pool) failLocked(round breaker.Round, err error, timedOut bool) {
	p.lastTried, p.reprobing = p.now(), false
	p.fault, p.totals.LastDialError = p.faultOf(err), asCause(err)
	var timeout interface{ Timeout() bool }
	if timedOut || p.fault == unreachable && errors.As(err, &timeout) && timeout.Timeout() {
		p.fault = unreachable
		p.breaker.Open(time.Now(), round)
	} else {
		p.breaker.Fail(time.Now(), round)
	}
}

// findOverdue opens the breaker for dials that have had no answer and have no
// caller. They go on, since the driver's own timeout may be longer than ours.
func (p *Pool) findOverdue() {
	now := p.now()
	p.mu.Lock()
	wasDown := p.downLocked()
	for _, c := range p.inPhaseLocked(dialing) {
		if a := c.attempt; a.owner == nil && !a.bound && !a.overdue && now-a.began >= p.patience {
			a.overdue = true
			p.overdue++
			p.failLocked(a.round, fmt.Errorf("%w: no connection within %v", dialect.ErrConnecting, p.patience), true)
			p.fault = silent
		}
	}
	isDown, err := p.downLocked(), p.totals.LastDialError
	p.mu.Unlock()
	p.announce(wasDown, isDown, err)
}

// evictOverdueLocked ends one overdue dial, to make room for a new one.
func (p *Pool) evictOverdueLocked() {
	var oldest *attempt
	if p.overdue == 0 {
		return
	}
	for _, c := range p.inPhaseLocked(dialing) {
		if a := c.attempt; a.overdue && (oldest == nil || a.began < oldest.began) {
			oldest = a
		}
	}
	if !errors.Is(oldest.ctx.Err(), context.Canceled) {
		oldest.cancel()
		p.patience = min(2*p.patience, lastPatience)
	}
}

// poolerFailed counts a pooler's error that it has no server as a failed dial.
func (p *Pool) poolerFailed(err error) {
	p.mu.Lock()
	wasDown := p.downLocked()
	p.poolerDown.Store(true)
	p.failLocked(p.breaker.Round(), err, false)
	isDown := p.downLocked()
	p.mu.Unlock()
	p.announce(wasDown, isDown, err)
}

func (p *Pool) warnOfDial(err error) {
	p.Warn("dial", "poolgate: cannot connect to the database", slog.Any("error", err))
}

func (p *Pool) announce(wasDown, isDown bool, err error) {
	switch {
	case isDown && !wasDown:
		p.doubtAll(maybeDead)
		p.verifyIdle()
		p.warnOfDial(err)
	case wasDown && err == nil:
		p.Warn("rejoin", "poolgate: connected to the database again")
	}
}
