package pgxgate

import (
	"context"
	"errors"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/virtual"
)

// This file makes the bridge the virtual.Source of its *sql.DB handles.

// hasPoolHooks reports whether the user has a hook on acquires or releases.
func (b *bridge) hasPoolHooks() bool {
	beforeAcquire := b.user.BeforeAcquire //nolint:staticcheck // deprecated, but users still set it
	return len(b.tracers.PoolAcquireTracers)+len(b.tracers.PoolReleaseTracers) > 0 ||
		b.user.PrepareConn != nil || beforeAcquire != nil || b.user.AfterRelease != nil || b.user.ShouldPing != nil
}

// share has idle connections wait in the pgxpool from now on.
func (b *bridge) share() {
	b.shared.Store(true)
	for _, c := range b.conns.WithdrawKept(func(*conns.Conn) bool { return true }) {
		c.Link().Store()
	}
}

// sqlCall is the context with which a *sql.DB enters Acquire.
type sqlCall struct{ acquisition }

func (b *bridge) Get(ctx context.Context, group *gate.Group, _ int) (r *virtual.Real, _ *gate.Lease, err error) {
	call := &sqlCall{acquisition{Context: ctx, bridge: b, group: group, forSQL: true}}
	if b.shared.Load() {
		r, err = b.getShelved(call)
	} else {
		r, err = b.getKept(call)
	}
	return r, call.ticket.Lease, err
}

// getKept takes a connection that has stayed out of the pgxpool.
func (b *bridge) getKept(call *sqlCall) (*virtual.Real, error) {
	for {
		l, err := call.obtain()
		if err != nil {
			return nil, err
		}
		if l == nil {
			return b.getShelved(call)
		}
		switch ok, err := call.check(l); {
		case call.pinging != nil:
			go l.finishPing()
			return nil, err
		case err != nil:
			call.ticket.Lease.Discard()
			return nil, err
		case ok:
			call.lend(l)
			return &l.Real, nil
		}
	}
}

func (b *bridge) getShelved(call *sqlCall) (*virtual.Real, error) {
	for {
		held, err := b.pool.Acquire(call)
		if err == nil {
			l := b.linkOf(held.Conn())
			l.held = held
			return &l.Real, nil
		}
		if !errors.Is(err, errStray) {
			return nil, err
		}
	}
}

func (b *bridge) Put(r *virtual.Real, lease *gate.Lease, bad bool) {
	l, _ := r.Link().(*link)
	if bad {
		l.Discard()
	}
	l.endStatements()
	pg := l.conn.PgConn()
	reusable := !pg.IsClosed() && !pg.IsBusy() && pg.TxStatus() == 'I'
	if reusable {
		l.tidy(lease)
	}
	if reusable && !b.shared.Load() {
		l.Put(nil)
	} else {
		l.release()
	}
}
