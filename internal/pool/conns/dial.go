package conns

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/poolgate/poolgate/internal/gate/breaker"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

const (
	// How long a driver gets to notice that its dial's context has ended.
	dialLinger = 100 * time.Millisecond
	// After this many callers in a row have left before their dial ended, dials
	// go on without their callers. Otherwise a pool whose handshake outlasts its
	// deadlines would never connect.
	cutShortLimit = 8
	// pgxpool's limit on a dial that nobody waits for.
	warmTimeout = time.Minute
	// pgxpool replaces a connection that it needs for its minimum this much later.
	refillDelay = 500 * time.Millisecond
)

// attempt is a dial that holds a slot. Its fields are guarded by shared.mu.
type attempt struct {
	conn   *Conn
	ctx    context.Context
	cancel context.CancelFunc
	round  breaker.Round
	began  time.Duration
	// owner is the caller whose context it has, for as long as that caller waits.
	owner *waiter
	// bound means that it ends with that context. Otherwise it has only the values.
	bound   bool
	overdue bool

	// Set for the owner when it fails.
	err      error
	cutShort bool // by its caller
	mayWait  bool // for a live connection, before it returns err
	refuse   bool // the breaker is open
}

// dialAheadLocked dials with no caller waiting for it: to reach Min, or to probe.
func (p *Pool) dialAheadLocked(now time.Duration) {
	policy := p.policy.Load()
	for now >= p.warmAfter {
		spare := p.count[dialing] + p.count[checking] + p.count[idle]
		if spare+p.count[busy] >= policy.Min && spare >= policy.MinIdle {
			p.warmAfter, p.warmValues = p.lastCheck+policy.CheckEvery, context.Background()
			break
		}
		if !p.startDialLocked(nil, now) {
			break
		}
	}
	if p.fault >= unreachable && policy.enforce && p.downLocked() && now-p.lastAsked < probeWindow {
		p.startDialLocked(nil, now)
	}
}

// startDialLocked starts a dial for w, or for nobody, if there is room for one.
func (p *Pool) startDialLocked(w *waiter, now time.Duration) bool {
	if p.draining {
		return false
	}
	if p.dialRoomLocked(w != nil, now) == 0 {
		if pause := time.Until(p.breaker.RetryAt()); pause > 0 {
			p.kickAtLocked(now, now+pause)
		}
		return false
	}
	if p.open >= p.cap {
		p.evictOverdueLocked()
		return false
	}
	var a *attempt
	if w == nil {
		a = p.beginLocked(p.warmValues, false, warmTimeout)
	} else {
		a = p.beginLocked(w.ctx, p.bindsDials && w.by.IsZero() && (p.cutShort < cutShortLimit || !p.Enforcing()), 0)
		a.owner, w.attempt = w, a
	}
	go p.dial(a)
	return true
}

func (p *Pool) beginLocked(ctx context.Context, bound bool, timeout time.Duration) *attempt {
	now := p.now()
	c := &Conn{pool: p, jitter: rand.Float64(), closed: make(chan struct{})}
	a := &attempt{conn: c, ctx: ctx, cancel: func() {}, round: p.breaker.Round(), began: now, bound: bound}
	a.refuse = p.downLocked() && p.policy.Load().breaks
	if !bound {
		a.ctx, a.cancel = context.WithCancel(context.WithoutCancel(ctx))
	}
	if own := p.policy.Load().ConnectTimeout; own > 0 {
		timeout = own
	}
	if timeout > 0 {
		limited, stop := context.WithTimeoutCause(a.ctx, timeout, errConnectTimeout)
		a.ctx, a.cancel = limited, stop
	}
	c.attempt = a
	p.conns[c] = struct{}{}
	p.moveLocked(c, dialing)
	p.totals.Dials++
	// After a spell without probes, callers wait for this one's answer.
	p.reprobing = p.reprobing || now-p.lastTried > failureStaleAfter
	return a
}

var errConnectTimeout = errors.New("poolgate: no connection within the time allowed for a dial")

// Panic carries a panic in a connect hook from the dial's goroutine to the caller's.
type Panic struct {
	value any // nil for runtime.Goexit
	stack []byte
}

func (p *Panic) Error() string { return fmt.Sprint("poolgate: a connect hook panicked: ", p.value) }

func (p *Panic) again() {
	if p.value == nil {
		runtime.Goexit()
	}
	panic(p.value)
}

// Guard runs f, and returns a panic in it as a *Panic.
func Guard(f func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = &Panic{value, debug.Stack()}
		}
	}()
	return f()
}

func (p *Pool) dial(a *attempt) {
	result := make(chan error, 1)
	go func() {
		var err error = &Panic{}
		defer func() { result <- err }()
		err = Guard(func() error { return p.source.Dial(a.ctx, a.conn) })
		if err == nil {
			err = a.conn.provePooler(a.ctx)
		}
	}()
	select {
	case err := <-result:
		a.end(err, gone)
		return
	case <-a.ctx.Done():
	}
	patience := dialLinger
	if a.bound && !errors.Is(context.Cause(a.ctx), errConnectTimeout) {
		patience = p.policy.Load().stopTimeout // its caller does not wait for this
	}
	select {
	case err := <-result:
		a.end(err, gone)
	case <-time.After(patience):
		// The driver ignores its context, as lib/pq does in the handshake.
		a.end(a.ctx.Err(), writtenOff)
		if <-result == nil {
			a.conn.closeDriver()
		}
		a.conn.shift(writtenOff, gone)
	}
}

// Outlasting returns the context for the pool's own statements at the end of a
// dial. It ends StopTimeout after the dial's: a driver that gave one of them up
// would free the slot while the server is still running it.
func (p *Pool) Outlasting(dial context.Context) (_ context.Context, stop func() bool) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(dial))
	return ctx, context.AfterFunc(dial, func() { time.AfterFunc(p.policy.Load().stopTimeout, cancel) })
}

// Adopt gives a slot to a dial that the source began unasked. At the cap it
// first waits for an idle connection to close. The caller must call end,
// unless that is nil because the wait was in vain.
func (p *Pool) Adopt(values context.Context) (_ context.Context, _ *Conn, end func(error)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.adopting++; p.open >= p.cap && !p.closed && values.Err() == nil; {
		p.mu.Unlock()
		p.kick()
		time.Sleep(time.Millisecond)
		p.mu.Lock()
	}
	if p.adopting--; p.open >= p.cap || p.closed {
		return nil, nil, nil
	}
	a := p.beginLocked(values, false, 0)
	return a.ctx, a.conn, func(err error) { a.end(err, gone) }
}

// end records the dial's result, and passes it to the caller if that still waits.
func (a *attempt) end(err error, failed phase) {
	c, p := a.conn, a.conn.pool
	if panicked, ok := errors.AsType[*Panic](err); ok {
		err = panicked
		p.Warn("panic", panicked.Error(), slog.String("stack", string(panicked.stack)))
	}
	timedOut := errors.Is(context.Cause(a.ctx), errConnectTimeout)
	cutShort := a.ctx.Err() != nil && !timedOut || a.bound && deadlinePassed(a.ctx) && !timedOut
	now := p.now()

	p.mu.Lock()
	wasDown, w := p.downLocked(), a.owner
	c.attempt = nil
	if a.overdue {
		p.overdue--
	}
	switch {
	case err == nil:
		c.dialed, c.born, c.since = a.began, now, now
		p.moveLocked(c, checking)
		p.succeedLocked(now)
	case cutShort, p.closed:
		p.moveLocked(c, failed)
	default:
		p.moveLocked(c, failed)
		p.totals.DialErrors++
		p.failLocked(a.round, err, timedOut)
		p.warmAfter = now + p.policy.Load().CheckEvery
	}
	switch {
	case w == nil:
	case err == nil:
		c.takeLocked(&w.ticket, now)
		w.conn, w.ticket.New = c, true
		p.removeLocked(w)
	default:
		a.err, a.cutShort = err, cutShort
		a.mayWait = p.Enforcing() && !cutShort && p.fault >= denied
		a.refuse = !cutShort && (a.refuse || timedOut && p.policy.Load().ownTimeout) && p.downLocked() && p.policy.Load().breaks
		w.attempt, w.failed = nil, a
	}
	isDown, hidden := p.downLocked(), w != nil && a.mayWait && p.servingLocked(now)
	p.settleLocked(now)
	p.mu.Unlock()

	if err != nil {
		a.cancel()
	} else if w == nil {
		c.link.Store()
	}
	if hidden || w == nil && err != nil && !cutShort {
		p.warnOfDial(err) // no caller may ever see it
	}
	p.announce(wasDown, isDown, err)
}

// deadlinePassed covers a socket's deadline that beats its context's timer.
func deadlinePassed(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ok && !time.Now().Before(deadline)
}

// provePooler makes sure, after a pooler has said that it has no server, that it
// has one again. Its login does not show that.
func (c *Conn) provePooler(ctx context.Context) error {
	if !c.pool.poolerDown.Load() {
		return nil
	}
	driverCtx, grace := c.WithGrace(ctx, time.Time{})
	defer grace.End()
	err := c.link.Exec(driverCtx, "select 1")
	if err != nil {
		c.closeDriver()
	}
	if errors.Is(err, driver.ErrBadConn) {
		return fmt.Errorf("the pooler took the login, but gave no server: %w", err)
	}
	return err
}

// asCause returns a dial's error as the cause of a refusal, which must pass
// neither for the caller's deadline nor for an error that database/sql retries.
func asCause(err error) error {
	if errors.Is(err, driver.ErrBadConn) || errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("%w: %s", dialect.ErrConnecting, err.Error())
	}
	return err
}

func (p *Pool) faultOf(err error) fault {
	switch {
	case dialect.Denied(err):
		return denied
	case errors.Is(err, driver.ErrBadConn) && !p.poolerDown.Load():
		return otherFault // it asks database/sql to dial again, and says nothing of the server
	case dialect.FailureOf(err) == dialect.FailurePermanent:
		return otherFault
	}
	return unreachable
}
