package conns

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate/internal/hook"
)

const (
	// How long the attempt to stop a backend goes on after its slot is written off.
	overtime = 15 * time.Second
	// The same behind a pooler: PgBouncer's default query_wait_timeout.
	poolerOvertime = 2 * time.Minute
	// How long Close waits for holders, and then for backends.
	closePatience = 500 * time.Millisecond
	// The same once the context of Shutdown has ended.
	lastMoment = 50 * time.Millisecond
)

// Retire closes a connection that is broken or unwanted, without blocking. Its
// slot and lease are freed when its backend has stopped or StopTimeout has
// passed. Calling it again does nothing.
func (c *Conn) Retire() { c.retire(broken) }

// Lost is Retire for a connection that failed by no fault of its holder, which
// casts doubt on the others.
func (c *Conn) Lost() {
	c.retire(broken)
	c.pool.doubtAll(maybeDead)
}

// Dismiss is Retire for a connection with nothing wrong with it.
func (c *Conn) Dismiss() { c.retire(surplus) }

// Closed is closed when Link.Close has returned, or will never be called.
func (c *Conn) Closed() <-chan struct{} { return c.closed }

// Retiring reports whether the connection is closing or closed.
func (c *Conn) Retiring() bool {
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	return c.retiringLocked()
}

func (c *Conn) retiringLocked() bool {
	return c.phase == closing || c.phase == writtenOff || c.phase == gone
}

func (c *Conn) retire(f fate) {
	p := c.pool
	p.mu.Lock()
	if c.retiringLocked() {
		p.mu.Unlock()
		return
	}
	p.moveLocked(c, closing)
	switch f {
	case aged:
		p.totals.ClosedLifetime++
	case broken:
		p.totals.ClosedBroken++
	default:
		p.totals.ClosedIdle++
	}
	p.settleLocked(p.now())
	p.mu.Unlock()
	c.SetState(hook.Stopping)
	go c.close()
}

func (c *Conn) close() {
	p := c.pool
	timeout := p.policy.Load().stopTimeout
	writeOff := time.AfterFunc(timeout, c.writeOff)
	var pooler tap
	if c.pooled() {
		pooler.open(c.socket)
	}
	ctx, cancel := context.WithTimeout(p.stopCtx, timeout+overtime)
	defer cancel()
	c.link.Close(ctx)
	c.mu.Lock()
	c.tap.close()
	for c.watches != nil {
		c.watches.endLocked()
	}
	c.mu.Unlock()
	close(c.closed)
	pooler.awaitPooler(p.stopCtx)
	writeOff.Stop()
	c.shift(closing, gone)
	c.shift(writtenOff, gone)
	c.releaseLease()
}

func (c *Conn) pooled() bool { return c.socket != nil && c.dialect.Pooled(c.backend.ID) }

// writeOff frees the slot of a connection whose backend was not seen to stop.
//
// PgBouncer neither cancels nor reads a client that waits for a server, so one
// that has left stays in the queue, and its replacement would only join it. From
// here that looks like a dead network. So a pool's worth may be written off,
// which recovers from the one, and no more, which bounds the other.
func (c *Conn) writeOff() {
	p := c.pool
	p.mu.Lock()
	due := c.phase == closing
	if due && c.pooled() && !p.closed && p.count[writtenOff] >= p.cap {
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
		p.Warn("written off", "poolgate: a closed connection's backend was not seen to stop; it no longer counts against MaxConns", slog.Bool("pooler", c.pooled()))
	}
}

// Shutdown refuses new work, waits for the holders until ctx ends, and closes
// the pool. The error names the holders that remained.
func (p *Pool) Shutdown(ctx context.Context) error {
	var err error
	if p.alone() {
		err = p.gate.Shutdown(ctx)
	} else {
		err = p.drain(ctx)
	}
	p.Stop(false)
	patience := closePatience
	if err != nil {
		patience = lastMoment
	}
	p.sever(patience)
	return err
}

// drain is Shutdown's wait for a pool whose gate goes on serving others.
func (p *Pool) drain(ctx context.Context) error {
	p.mu.Lock()
	p.refuseLocked()
	p.mu.Unlock()
	poll := time.NewTicker(5 * time.Millisecond)
	defer poll.Stop()
	for len(p.held()) > 0 {
		select {
		case <-poll.C:
		case <-ctx.Done():
			var sites []string
			for _, c := range p.held() {
				if lease := c.Lease(); lease != nil {
					sites = append(sites, lease.Site())
				}
			}
			return fmt.Errorf("poolgate: shutdown: connections still held by %s: %w", strings.Join(sites, ", "), ctx.Err())
		}
	}
	return nil
}

func (p *Pool) held() []*Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.inPhaseLocked(busy)
}

func (p *Pool) refuseLocked() {
	p.draining = true
	p.mirrorQueueLocked()
	for _, w := range p.waiters {
		w.wake()
	}
}

// Close closes the pool within about a second. Connections still held after
// half of that are taken from their holders.
func (p *Pool) Close() {
	p.Stop(false)
	p.await(closePatience)
	p.sever(closePatience)
}

// Release closes the pool as database/sql would: a held connection closes when
// its holder is done with it.
func (p *Pool) Release(keepGate bool) {
	p.Stop(keepGate)
	if len(p.held()) == 0 {
		p.await(closePatience)
	}
}

func (p *Pool) sever(patience time.Duration) {
	for _, c := range p.held() {
		if lease := c.Lease(); lease != nil {
			go c.seize(lease, ErrClosed)
		}
	}
	p.await(patience)
	// Abandoned statements still get a moment in which to be stopped.
	time.AfterFunc(closePatience-patience, p.endStops)
}

func (p *Pool) await(patience time.Duration) {
	timer := time.NewTimer(patience)
	defer timer.Stop()
	select {
	case <-p.emptied:
	case <-timer.C:
	}
}

// Abort undoes New, in place of Start.
func (p *Pool) Abort() {
	p.endDials()
	p.endStops()
	p.leave()
}

// Stop begins to close the pool, and does not wait.
func (p *Pool) Stop(keepGate bool) {
	p.mu.Lock()
	if p.closed {
		p.mu.Unlock()
		return
	}
	p.closed = true
	p.refuseLocked()
	p.mu.Unlock()

	p.endDials()
	p.source.Close()
	if p.leave() && !keepGate {
		p.gate.Close()
	}
	p.mu.Lock()
	p.left = true
	p.finishLocked()
	p.mu.Unlock()
}

// finishLocked lets go of the rest once a closed pool has no connection left.
func (p *Pool) finishLocked() {
	if !p.left || p.finished || p.liveLocked()+p.count[dialing]+p.count[closing] > 0 {
		return
	}
	p.finished = true
	go func() {
		p.endStops()
		p.control.close()
		p.detach()
		p.mu.Lock()
		p.pools = slices.DeleteFunc(p.pools, func(q *Pool) bool { return q == p })
		p.mu.Unlock()
		close(p.emptied)
	}()
}
