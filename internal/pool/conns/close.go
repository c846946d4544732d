package conns

import (
	"context"
	"log/slog"
	"time"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

const (
	// How long the attempt to stop a backend goes on after its slot is written off.
	stopEffort = 15 * time.Second
	// The same behind a pooler: PgBouncer's default query_wait_timeout.
	poolerStopEffort = 2 * time.Minute
	// The driver's last message to the server gets this long to be written.
	goodbyeTimeout = time.Second
	// How long the driver's own cancel request gets, before the pool sends one.
	cancelPatience = 100 * time.Millisecond
	// What a backend gets to exit in, if the driver closed its socket before we could tap it.
	unseenExit = 20 * time.Millisecond
	// The same as cancelPatience behind a pooler, which also needs the driver's goodbye to drop
	// a statement that is still in its queue.
	poolerPatience = 500 * time.Millisecond
)

// Dismiss closes a connection with nothing wrong with it. Its slot and lease
// are freed when its backend has stopped or StopTimeout has passed.
func (c *Conn) Dismiss() { c.retire(surplus) }

// Discard has the connection closed, and not kept, when it is next put back.
func (c *Conn) Discard() {
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	c.fate = max(c.fate, surplus)
}

// Drop gives up a broken connection that its holder still has: the backend is
// stopped now, and the driver's side is left for Dismiss or Put.
func (c *Conn) Drop() { c.beginClose(broken) }

// DropAfter is Drop for a connection that has failed under a statement. If the
// caller had left, that statement may still be running. If not, the others are in
// doubt, unless the driver gave up for a reason of its own, such as a bad argument.
func (c *Conn) DropAfter(err error, callerLeft bool) {
	if callerLeft {
		c.abandoned.Store(true)
	}
	if c.beginClose(broken) && !callerLeft && dialect.FailureOf(err) != dialect.FailurePermanent {
		c.pool.doubtAll(maybeDead)
	}
}

func (c *Conn) retire(f fate) {
	c.beginClose(f)
	c.closeDriver()
}

// closeDriver closes the driver's side, once.
func (c *Conn) closeDriver() {
	c.closer.Do(func() {
		defer close(c.closed)
		if c.Cuttable() {
			_ = c.traits.Socket.SetWriteDeadline(time.Now().Add(goodbyeTimeout)) // it fails only on a closed socket
		} else if c.Dialect().Database == dialect.SQLite {
			// Two SQLite connections that close at once each leave the checkpoint to the other.
			c.pool.closingLocal.Lock()
			defer c.pool.closingLocal.Unlock()
		}
		c.link.Close()
	})
}

// beginClose starts to follow the connection's end, unless that has begun.
func (c *Conn) beginClose(f fate) bool {
	p := c.pool
	p.mu.Lock()
	if c.closingLocked() {
		p.mu.Unlock()
		return false
	}
	if c.phase == idle {
		p.shelved.Add(-1) // the pool withdraws its own first
	}
	f = max(f, c.fate)
	c.fate = f
	p.moveLocked(c, closing)
	switch f {
	case aged:
		p.totals.ClosedLifetime++
	case broken:
		p.totals.ClosedBroken++
	default:
		p.totals.ClosedIdle++
	}
	if c.lease != nil {
		p.warmAfter = min(p.warmAfter, p.now()+refillDelay)
	}
	p.settleLocked(p.now())
	lease := c.lease
	p.mu.Unlock()
	if lease != nil {
		lease.SetState(gate.Stopping)
	}
	go c.follow(c.endTap(), f == broken && (lease != nil || c.abandoned.Load()))
	return true
}

func (c *Conn) closingLocked() bool {
	return c.phase == closing || c.phase == writtenOff || c.phase == gone
}

// follow frees the slot once the backend is gone, and stops its statement if it may have one.
func (c *Conn) follow(tap tap, running bool) {
	p := c.pool
	timeout := p.policy.Load().stopTimeout
	writeOff := time.AfterFunc(timeout, c.writeOff)
	ctx, cancel := context.WithTimeout(p.stopCtx, timeout+stopEffort)
	defer cancel()
	switch {
	case !running:
		<-c.closed
	case c.traits.Kill != nil:
		// A session that lost its socket may still be running its statement,
		// though more likely the server is down.
		tap.closeWrite()
		p.Kill(ctx, c.traits.Kill, c.abandoned.Load())
	case c.traits.Cancel != nil:
		c.cancel(ctx, tap)
	case !c.Cuttable():
		<-c.closed
	}
	switch {
	case c.pooled():
		tap.awaitPooler(p.stopCtx)
	case tap.file == nil && c.abandoned.Load() && c.traits.Kill == nil:
		time.Sleep(unseenExit)
	default:
		tap.awaitEnd(ctx)
	}
	if tap.close(); running && c.Cuttable() {
		_ = innermost(c.traits.Socket).Close() // pgx may still be reading it
	}
	writeOff.Stop()
	c.shift(closing, gone)
	c.shift(writtenOff, gone)
	c.releaseLease()
}

// cancel sends cancel requests until the backend is gone. Drivers send their
// own, but not on every path, and one that comes before its statement is lost.
func (c *Conn) cancel(ctx context.Context, tap tap) {
	patience := cancelPatience
	if c.pooled() {
		patience = poolerPatience
	}
	seized := c.Cause() != nil
	if seized { // the driver knows nothing of it
		c.traits.Cancel(ctx)
	}
	for ; !tap.ends(ctx, patience); patience *= 4 {
		c.traits.Cancel(ctx)
		if c.pooled() {
			return
		}
		tap.closeWrite()
	}
}

func (c *Conn) releaseLease() {
	c.pool.mu.Lock()
	lease := c.lease
	c.lease = nil
	c.pool.mu.Unlock()
	if lease != nil {
		lease.Release()
	}
}

func (c *Conn) pooled() bool { return c.Cuttable() && c.Dialect().Pooled(c.backend.ID) }

// writeOff frees the slot of a connection whose backend was not seen to stop.
//
// Its network may be dead. Or it is alive, on a server too busy to stop it or in
// PgBouncer's queue, and its replacement would only join it. So a pool's worth may
// be written off, which recovers from the one, and no more, which bounds the other.
func (c *Conn) writeOff() {
	p := c.pool
	p.mu.Lock()
	due := c.phase == closing
	if due && !p.closed && p.count[writtenOff] >= p.cap {
		due = false
		time.AfterFunc(tick, c.writeOff)
	}
	if due {
		p.moveLocked(c, writtenOff)
		p.settleLocked(p.now())
	}
	p.mu.Unlock()
	if due {
		c.releaseLease()
		p.doubtAll(maybeDead)
		p.verifyIdle()
		p.Warn("written off", "poolgate: a closed connection's backend was not seen to stop; it no longer counts against MaxConns", slog.Bool("pooler", c.pooled()))
	}
}
