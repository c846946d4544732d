package pgxgate

import (
	"context"
	"errors"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/virtual"
)

// This file makes the engine the virtual.Source of its *sql.DB handles.

// watchesPool reports whether the user has a hook on acquires or releases.
func (e *engine) watchesPool() bool {
	beforeAcquire := e.user.BeforeAcquire //nolint:staticcheck // deprecated, but users still set it
	return len(e.tracers.PoolAcquireTracers)+len(e.tracers.PoolReleaseTracers) > 0 ||
		e.user.PrepareConn != nil || beforeAcquire != nil || e.user.AfterRelease != nil || e.user.ShouldPing != nil
}

// share has idle connections wait in the pgxpool from now on.
func (e *engine) share() {
	e.shared.Store(true)
	for _, c := range e.conns.WithdrawKept(func(*conns.Conn) bool { return true }) {
		c.Link().Store()
	}
}

// sqlCall is the context with which a *sql.DB enters Acquire.
type sqlCall struct{ acquisition }

func (e *engine) Get(ctx context.Context, group *gate.Group) (r *virtual.Real, _ *gate.Lease, err error) {
	call := &sqlCall{acquisition{Context: ctx, engine: e, group: group, forSQL: true}}
	if e.shared.Load() {
		r, err = e.getShelved(call)
	} else {
		r, err = e.getKept(call)
	}
	return r, call.ticket.Lease, err
}

// getKept takes a connection that has stayed out of the pgxpool.
func (e *engine) getKept(call *sqlCall) (*virtual.Real, error) {
	for {
		l, err := call.obtain()
		if err != nil {
			return nil, err
		}
		if l == nil {
			return e.getShelved(call)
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

func (e *engine) getShelved(call *sqlCall) (*virtual.Real, error) {
	for {
		held, err := e.pool.Acquire(call)
		if err == nil {
			l := e.linkOf(held.Conn())
			l.held = held
			return &l.Real, nil
		}
		if !errors.Is(err, errStray) {
			return nil, err
		}
	}
}

func (e *engine) Put(r *virtual.Real, lease *gate.Lease, bad bool) {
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
	if reusable && !e.shared.Load() {
		l.Put(nil)
	} else {
		l.release()
	}
}
