package pgxgate

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/internal/gate"
)

// This file pings as pgxpool does. pgxpool's own ping would return or destroy a
// connection without telling us.

// pgxpool's idle time before a ping, and its limit on a ping that its caller has left.
const pingAfter, orphanPingTimeout = time.Second, time.Minute

// ping is a ping under way, which may outlast its caller.
type ping struct {
	done   chan struct{}
	err    error
	cancel context.CancelFunc
}

// shouldPing turns pgxpool's pings off, except in a pool built from our config.
func (b *bridge) shouldPing(ctx context.Context, params pgxpool.ShouldPingParams) bool {
	return b.linkOf(params.Conn) == nil && b.userShouldPing(ctx, params)
}

func (b *bridge) userShouldPing(ctx context.Context, params pgxpool.ShouldPingParams) bool {
	if b.user.ShouldPing != nil {
		return b.user.ShouldPing(ctx, params)
	}
	return params.IdleDuration > pingAfter
}

// ping pings l if that is due. If the caller leaves first, the ping goes on,
// and a.pinging is set.
func (a *acquisition) ping(l *link) error {
	if !a.bridge.userShouldPing(a.Context, pgxpool.ShouldPingParams{Conn: l.conn, IdleDuration: a.ticket.Rested}) {
		return nil
	}
	a.ticket.Waited = true
	deadline, limited := a.Deadline()
	if timeout := a.bridge.user.PingTimeout; timeout > 0 && (!limited || timeout < time.Until(deadline)) {
		deadline = time.Now().Add(timeout)
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(a.Context))
	p := &ping{done: make(chan struct{}), cancel: cancel}
	l.ping.Store(p)
	go func() {
		defer close(p.done)
		defer cancel()
		if !deadline.IsZero() {
			var stop context.CancelFunc
			ctx, stop = context.WithDeadline(ctx, deadline)
			defer stop()
		}
		p.err = l.conn.Ping(ctx)
	}()
	select {
	case <-p.done:
		return p.err
	case <-a.Done():
		a.pinging, a.settled = l, true
		a.ticket.Lease.Abandon()
		a.ticket.Lease.SetState(gate.Stopping)
		return a.Err()
	}
}

// takeBackLocked takes a connection whose ping goes on out of the pgxpool,
// unless that has destroyed it meanwhile.
func (b *bridge) takeBackLocked(l *link) {
	idle := b.takeIdleLocked()
	if i := slices.Index(idle, l); i >= 0 {
		idle = slices.Delete(idle, i, i+1)
		go l.finishPing()
	}
	b.putBack(idle)
}

func (l *link) finishPing() {
	p := l.ping.Load()
	defer time.AfterFunc(orphanPingTimeout, p.cancel).Stop()
	if <-p.done; p.err != nil {
		l.Drop()
		l.Dismiss()
	} else {
		l.Store()
	}
}

func (l *link) stopPing() {
	if p := l.ping.Load(); p != nil {
		p.cancel()
		<-p.done
	}
}
