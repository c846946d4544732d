package pgxgate

import (
	"context"
	"errors"
	"time"

	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/hook"
	"github.com/poolgate/poolgate/internal/virtual"
)

// This file makes the engine the virtual.Source of its *sql.DB.
//
// While its callers queue and their statements are quick, a connection passes
// from each to the one that its release lets in, and stays checked out of the
// pgxpool. [conns.Stack] says why.

// passFor is how long a connection may go on passing. A Reset of the pgxpool
// reaches it only when it is back there.
const passFor = 2 * time.Millisecond

// watchesPool reports whether the user has a hook on acquires or releases.
func (e *engine) watchesPool() bool {
	beforeAcquire := e.user.BeforeAcquire //nolint:staticcheck // deprecated, but users still set it
	return len(e.tracers.PoolAcquireTracers)+len(e.tracers.PoolReleaseTracers) > 0 ||
		e.user.PrepareConn != nil || beforeAcquire != nil || e.user.AfterRelease != nil
}

// endPassing returns to the pgxpool what no caller has claimed, and reports
// whether there was any.
func (e *engine) endPassing() bool {
	var unclaimed []*conns.Conn
	e.passing.Withdraw(func(c *conns.Conn) bool {
		unclaimed = append(unclaimed, c)
		return true
	})
	giveBack(unclaimed)
	return unclaimed != nil
}

func giveBack(passing []*conns.Conn) {
	for _, c := range passing {
		l, _ := c.Link().(*link)
		l.giveBack()
	}
}

// sqlCall is the context with which the *sql.DB enters Acquire, already admitted.
type sqlCall struct{ acquisition }

func (e *engine) Get(ctx context.Context, lease hook.Lease) (*virtual.Real, error) {
	ticket := conns.Ticket{Lease: lease}
	if c := e.passing.Claim(e.conns, lease); c != nil {
		l, _ := c.Link().(*link)
		if time.Until(l.passUntil) <= 0 {
			l.giveBack()
		} else if c.Take(ctx, &ticket) {
			l.Lend(&ticket, hook.InSQL)
			return &l.Real, nil
		}
	}
	for {
		held, err := e.pool.Acquire(&sqlCall{acquisition{Context: ctx, engine: e, ticket: ticket, forSQL: true}})
		if err == nil {
			l := linkOf(held.Conn().PgConn())
			l.held = held
			if e.mayPass && lease.Inherited() != nil {
				l.passUntil = time.Now().Add(passFor)
			}
			return &l.Real, nil
		}
		if !errors.Is(err, errStray) {
			return nil, err
		}
	}
}

func (e *engine) Put(r *virtual.Real) {
	l, _ := r.Link().(*link)
	if l.passUntil.IsZero() || !l.reusable() {
		l.release()
		return
	}
	l.compareSettings()
	if !l.Put() && l.Seized() {
		e.Dispose(r)
	}
}

func (*engine) Dispose(r *virtual.Real) {
	l, _ := r.Link().(*link)
	_ = l.conn.Close(context.Background()) // its socket is closed
	l.release()
}
