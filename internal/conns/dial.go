package conns

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"time"

	"github.com/poolgate/poolgate/internal/breaker"
	"github.com/poolgate/poolgate/internal/hook"
)

const (
	// While dials fail, callers wait for the live connections as long as one
	// of them has changed hands this recently.
	servingWindow = time.Second
	// Probes of a database that is down stop this long after the last caller.
	probeWindow = time.Minute
	// A failure older than this says nothing of the database now.
	verdictLife = 2 * time.Second
	// How long a driver gets to notice that its dial's context has ended.
	dialLinger = 100 * time.Millisecond
)

// shortLocked returns how many waiters no connection is on its way to.
func (p *Pool) shortLocked() int {
	return len(p.waiters) - p.count[idle] - p.count[dialing] - p.count[checking]
}

// wantsSpareLocked reports whether to dial with no caller waiting for it: to
// warm the pool, or to probe.
func (p *Pool) wantsSpareLocked(now time.Duration) bool {
	if p.count[dialing] > 0 {
		return false
	}
	policy := p.policy.Load()
	if p.liveLocked() < policy.Min || p.count[idle]+p.count[checking] < policy.MinIdle {
		return true
	}
	return p.totals.LastDialError != nil && policy.enforce && now-p.lastAsked < probeWindow
}

func (p *Pool) dialRoomLocked() int {
	policy := p.policy.Load()
	allowed := policy.maxDials
	if policy.enforce || len(p.waiters) == 0 {
		allowed = min(allowed, p.breaker.Allowed(time.Now()))
	}
	return max(0, allowed-p.count[dialing])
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

// hopelessLocked reports whether waiters are to be refused at once.
func (p *Pool) hopelessLocked(now time.Duration) bool {
	if p.totals.LastDialError == nil || !p.policy.Load().breaks {
		return false
	}
	return p.breaker.State(time.Now()) == hook.BreakerOpen && !p.dormant && !p.servingLocked(now)
}

func (p *Pool) retryAfterLocked() time.Duration {
	return max(time.Until(p.breaker.RetryAt()), 100*time.Millisecond)
}

// Attempt is a dial that holds a slot.
type Attempt struct {
	Conn *Conn
	// Ctx limits the dial. It has the values of a waiting caller's context,
	// but ends with no caller.
	Ctx    context.Context
	cancel func()
	round  breaker.Round
}

func (p *Pool) startDialLocked(now time.Duration) bool {
	if p.draining {
		return false
	}
	if p.dialRoomLocked() == 0 {
		if pause := time.Until(p.breaker.RetryAt()); pause > 0 {
			p.kickAtLocked(now, now+pause)
		}
		return false
	}
	if p.open >= p.cap {
		if len(p.pools) > 1 && p.shortLocked() > 0 && p.excessLocked(now) > 0 && p.othersIdleLocked() {
			p.kickAtLocked(now, now+time.Millisecond)
		}
		return false
	}
	values := context.Background()
	if len(p.waiters) > 0 {
		values = p.waiters[len(p.waiters)-1].ctx
	}
	go p.dial(p.beginLocked(values))
	return true
}

func (p *Pool) othersIdleLocked() bool {
	for _, q := range p.pools {
		if q != p && q.count[idle] > 0 {
			return true
		}
	}
	return false
}

func (p *Pool) beginLocked(values context.Context) *Attempt {
	c := &Conn{pool: p, jitter: rand.Float64(), closed: make(chan struct{})}
	p.conns[c] = struct{}{}
	p.moveLocked(c, dialing)
	p.totals.Dials++
	// After a spell without probes, callers wait for this one's answer.
	p.dormant = p.dormant || p.now()-p.lastTried > verdictLife
	ctx, cancel := context.WithTimeout(context.WithoutCancel(values), p.policy.Load().ConnectTimeout)
	stop := context.AfterFunc(p.dialCtx, cancel)
	return &Attempt{Conn: c, Ctx: ctx, cancel: func() { stop(); cancel() }, round: p.breaker.Round()}
}

func (p *Pool) dial(a *Attempt) {
	result := make(chan error, 1)
	go func() { result <- p.source.Dial(a.Ctx, a.Conn) }()
	var err error
	select {
	case err = <-result:
	case <-a.Ctx.Done():
		select {
		case err = <-result:
		case <-time.After(dialLinger):
			// The driver ignores its context, as lib/pq does in the handshake.
			a.end(a.Ctx.Err(), writtenOff)
			if <-result == nil {
				a.Conn.link.Close(p.stopCtx)
			}
			close(a.Conn.closed)
			a.Conn.shift(writtenOff, gone)
			return
		}
	}
	a.End(err)
}

// Adopt gives a slot to a dial that the source began unasked. At the cap it
// first waits for an idle connection to close. The caller must call End.
func (p *Pool) Adopt(values context.Context) (*Attempt, error) {
	p.mu.Lock()
	a := p.beginLocked(values)
	for p.open > p.cap && a.Ctx.Err() == nil {
		p.mu.Unlock()
		p.kick()
		time.Sleep(time.Millisecond)
		p.mu.Lock()
	}
	p.mu.Unlock()
	if err := a.Ctx.Err(); err != nil {
		a.cancel()
		a.Conn.shift(dialing, gone)
		return nil, fmt.Errorf("poolgate: no room for another connection: %w", err)
	}
	return a, nil
}

// End records the dial's result, and stores the connection if there is one.
func (a *Attempt) End(err error) { a.end(err, gone) }

func (a *Attempt) end(err error, failed phase) {
	c, p := a.Conn, a.Conn.pool
	timedOut := errors.Is(a.Ctx.Err(), context.DeadlineExceeded)
	a.cancel()
	now := p.now()

	p.mu.Lock()
	wasOpen := p.breaker.State(time.Now()) == hook.BreakerOpen
	p.lastTried, p.dormant = now, false
	if err == nil {
		c.born, c.since = now, now
		p.moveLocked(c, idle)
		p.breaker.Succeed(time.Now())
		p.totals.LastDialError = nil
	} else {
		p.moveLocked(c, failed)
		p.failLocked(a.round, err, timedOut)
	}
	isOpen := p.breaker.State(time.Now()) == hook.BreakerOpen
	dialErr := p.totals.LastDialError
	p.settleLocked(now)
	p.mu.Unlock()

	if err == nil {
		c.link.Store()
	}
	switch {
	case isOpen && !wasOpen:
		p.doubtAll(maybeDead)
		p.Warn("dial", "poolgate: cannot connect to the database", slog.Any("error", dialErr))
	case wasOpen && !isOpen:
		p.Warn("rejoin", "poolgate: connected to the database again")
	}
}

func (p *Pool) failLocked(round breaker.Round, err error, timedOut bool) {
	if p.closed {
		return
	}
	p.totals.DialErrors++
	if !p.Enforcing() {
		for _, w := range p.waiters {
			if w.err == nil {
				w.err = err
				w.wake()
				break
			}
		}
	}
	// A refusal matches its cause, and must pass neither for the caller's
	// deadline nor for an error that database/sql retries.
	var timeout interface{ Timeout() bool }
	silent := timedOut || errors.As(err, &timeout) && timeout.Timeout()
	switch {
	case timedOut:
		err = fmt.Errorf("no connection within %v: %s", p.policy.Load().ConnectTimeout, err.Error())
	case errors.Is(err, driver.ErrBadConn), errors.Is(err, context.DeadlineExceeded):
		err = fmt.Errorf("connecting: %s", err.Error())
	}
	p.totals.LastDialError = err
	if silent {
		p.breaker.Open(time.Now(), round)
	} else {
		p.breaker.Fail(time.Now(), round)
	}
}
