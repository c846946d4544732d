package pgxgate

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/hook"
)

// failed is a context that has ended with err. pgxpool returns its Err as it
// is, which is the one way to refuse a call before it takes a connection.
type failed struct {
	context.Context
	err error
}

var ended = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

func (*failed) Done() <-chan struct{} { return ended }
func (f *failed) Err() error          { return f.err }

// acquisition is the context of an admitted caller inside pgxpool's Acquire.
type acquisition struct {
	context.Context
	engine *engine
	ticket conns.Ticket
	stray  atomic.Pointer[link]
	locked atomic.Bool // it holds popMu
	forSQL bool
	// settled means that the lease has been released or has its connection.
	settled bool
}

type acquisitionKey struct{}

func (a *acquisition) Value(key any) any {
	if key == (acquisitionKey{}) {
		return a
	}
	return a.Context.Value(key)
}

// await returns with popMu held and a connection idle in the pgxpool.
func (a *acquisition) await() error {
	e := a.engine
	err := e.conns.Await(a.Context, &a.ticket, func() bool {
		e.popMu.Lock()
		if !e.hasIdle() && (!e.endPassing() || !e.hasIdle()) {
			e.popMu.Unlock()
			return false
		}
		a.locked.Store(true)
		return true
	})
	a.settled = err != nil
	return err
}

func (e *engine) hasIdle() bool { return e.pool.Stat().IdleConns() > 0 }

func (a *acquisition) unlock() {
	if a.locked.Swap(false) {
		a.engine.popMu.Unlock()
	}
}

// TraceAcquireStart blocks until the caller is admitted and a connection is idle.
func (e *engine) TraceAcquireStart(ctx context.Context, pool *pgxpool.Pool, data pgxpool.TraceAcquireStartData) context.Context {
	var a *acquisition
	switch ours := ctx.(type) {
	case *errand:
		return ctx
	case *sqlCall:
		a, ctx = &ours.acquisition, ours.Context
	}
	ctx = e.tracers.TraceAcquireStart(ctx, pool, data)
	if pool != e.pool {
		return ctx
	}
	if a == nil {
		lease, err := e.conns.Group().Acquire(ctx)
		if err != nil {
			return &failed{ctx, err}
		}
		a = &acquisition{engine: e, ticket: conns.Ticket{Lease: lease}}
	}
	a.Context = ctx
	if err := a.await(); err != nil {
		return &failed{ctx, err}
	}
	return a
}

func (e *engine) TraceAcquireEnd(ctx context.Context, pool *pgxpool.Pool, data pgxpool.TraceAcquireEndData) {
	switch ours := ctx.(type) {
	case *errand:
		return
	case *failed:
		ctx = ours.Context
	case *acquisition:
		ctx = ours.Context
		ours.unlock()
		if !ours.settled && !errors.Is(data.Err, errStray) {
			// pgxpool returns its own error; the refusal only counts it.
			_ = ours.ticket.Lease.Refuse(hook.Obstacle{Connecting: ctx.Err() != nil, Cause: data.Err})
		}
	}
	e.tracers.TraceAcquireEnd(ctx, pool, data)
}

// shouldPing leaves the pings of our own connections to Take.
func (e *engine) shouldPing(ctx context.Context, params pgxpool.ShouldPingParams) bool {
	switch ctx.(type) {
	case *acquisition, *errand:
		return false
	}
	return e.userShouldPing(ctx, params)
}

func (e *engine) userShouldPing(ctx context.Context, params pgxpool.ShouldPingParams) bool {
	if e.user.ShouldPing != nil {
		return e.user.ShouldPing(ctx, params)
	}
	return params.IdleDuration > conns.StaleAfter
}

// prepareConn is the first hook after pgxpool has picked a connection. If it
// returns false and no error, pgxpool picks another.
func (e *engine) prepareConn(ctx context.Context, conn *pgx.Conn) (bool, error) {
	l := linkOf(conn.PgConn())
	switch ours := ctx.(type) {
	case *acquisition:
		return ours.prepare(l)
	case *errand:
		if ours.link != nil && ours.link != l {
			return true, errFoundIdle
		}
		return true, nil
	}
	if l != nil { // the user's own AcquireAllIdle
		l.Borrow()
	}
	return e.userPrepare(ctx, conn)
}

func (e *engine) userPrepare(ctx context.Context, conn *pgx.Conn) (bool, error) {
	beforeAcquire := e.user.BeforeAcquire //nolint:staticcheck // deprecated, but users still set it
	switch {
	case e.user.PrepareConn != nil:
		return e.user.PrepareConn(ctx, conn)
	case beforeAcquire != nil:
		return beforeAcquire(ctx, conn), nil
	}
	return true, nil
}

func (a *acquisition) prepare(l *link) (bool, error) {
	a.unlock()
	if !l.Take(a.Context, &a.ticket) {
		return false, a.await()
	}
	ok, err := a.engine.userPrepare(a.Context, l.conn)
	// Only a dial of the engine's own has a database/sql side.
	if ok = ok && (l.Driver != nil || !a.forSQL); !ok {
		l.Dismiss()
	}
	switch {
	case err != nil:
		a.settled = true
		if ok {
			l.Put()
		}
		a.ticket.Lease.Release()
		return ok, err
	case !ok:
		return false, a.await()
	}
	a.settled, l.forSQL = true, a.forSQL
	if a.forSQL {
		l.Lend(&a.ticket, hook.InSQL)
	} else {
		l.lease = a.ticket.Lease
		l.lent.Store(a.engine.hijacks.clock.Load())
		l.Lend(&a.ticket, hook.Held)
	}
	return true, nil
}

// TraceRelease runs just before pgxpool stores or destroys the connection.
func (e *engine) TraceRelease(pool *pgxpool.Pool, data pgxpool.TraceReleaseData) {
	l := linkOf(data.Conn.PgConn())
	if l != nil && l.storing {
		l.storing, l.skipHook = false, true
		return
	}
	e.tracers.TraceRelease(pool, data)
	if l == nil {
		return
	}
	l.endStatement()
	l.lease, l.skipHook = nil, false
	l.lent.Store(0)
	if !l.reusable() {
		l.SetState(hook.Stopping) // BeforeClose is next
		return
	}
	l.compareSettings()
	if e.user.AfterRelease == nil {
		l.Put()
	}
}

// afterReleaseHook is nil unless the user has one, since pgxpool runs it on a new goroutine.
func (e *engine) afterReleaseHook() func(*pgx.Conn) bool {
	if e.user.AfterRelease == nil {
		return nil
	}
	return func(conn *pgx.Conn) bool {
		l := linkOf(conn.PgConn())
		if l != nil && l.skipHook {
			return true
		}
		return e.user.AfterRelease(conn) && (l == nil || l.Put())
	}
}

// beforeClose runs, on a goroutine of its own, for each connection that pgxpool destroys.
func (e *engine) beforeClose(conn *pgx.Conn) {
	l := linkOf(conn.PgConn())
	if l == nil {
		e.userBeforeClose(conn)
		return
	}
	e.hijacks.remove(l)
	// If the pool is closing it already, pgx's side is not ours to look at.
	switch {
	case l.Retiring():
	case l.abandoned:
		l.Retire()
	case conn.IsClosed():
		l.Lost()
	default:
		l.Dismiss()
	}
	<-l.Closed()
	l.farewell()
}

func (e *engine) userBeforeClose(conn *pgx.Conn) {
	if e.user.BeforeClose != nil {
		e.user.BeforeClose(conn)
	}
}
