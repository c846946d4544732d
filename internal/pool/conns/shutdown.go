package conns

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
)

const (
	// How long Close waits for holders, and then for backends.
	closePatience = 500 * time.Millisecond
	// The same once the context of Shutdown has ended.
	lastMoment = 50 * time.Millisecond
)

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
			for _, lease := range p.held() {
				sites = append(sites, lease.Site())
			}
			return fmt.Errorf("poolgate: shutdown: connections still held by %s: %w", strings.Join(sites, ", "), ctx.Err())
		}
	}
	return nil
}

func (p *Pool) held() map[*Conn]*gate.Lease {
	p.mu.Lock()
	defer p.mu.Unlock()
	held := map[*Conn]*gate.Lease{}
	for _, c := range p.inPhaseLocked(busy) {
		if c.lease != nil {
			held[c] = c.lease
		}
	}
	return held
}

func (p *Pool) refuseLocked() {
	p.draining = true
	p.countWaitersLocked(0)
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
	p.source.Tend() // a connection that has just been hijacked is not ours to take
	for c, lease := range p.held() {
		go c.seize(lease, poolgate.ErrClosed)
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

// Closed reports whether the pool has begun to close.
func (p *Pool) Closed() bool { return p.dialCtx.Err() != nil }

// Stop closes the idle connections, and each held one when it comes back.
func (p *Pool) Stop(keepGate bool) {
	p.mu.Lock()
	if p.closed {
		p.mu.Unlock()
		return
	}
	p.closed = true
	p.refuseLocked()
	for _, c := range p.inPhaseLocked(dialing) {
		c.attempt.cancel()
	}
	p.mu.Unlock()

	p.endDials()
	p.source.Tend()
	for _, c := range p.WithdrawKept(func(*Conn) bool { return true }) {
		c.Dismiss()
	}
	p.source.Close()
	if p.leave() && !keepGate {
		p.gate.Close()
	}
	p.mu.Lock()
	p.left = true
	p.finishLocked()
	p.mu.Unlock()
}

// finishLocked closes the control connection and leaves the gate once a closed pool has no connection left.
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
