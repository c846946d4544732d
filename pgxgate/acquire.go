package pgxgate

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/puddle/v2"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/internal/pool/conns"
)

// failed is a context that has ended with err. pgxpool returns its Err as it
// is, which is the one way to refuse a call before it takes a connection.
type failed struct {
	context.Context
	err error
}

func (*failed) Done() <-chan struct{} { return conns.Ended }
func (f *failed) Err() error          { return f.err }

// acquisition is the context of a caller inside pgxpool's Acquire.
type acquisition struct {
	context.Context
	bridge   *bridge
	ticket   conns.Ticket
	group    *gate.Group
	stray    atomic.Pointer[link]
	locked   atomic.Bool // it holds popMu
	forSQL   bool
	forReads bool
	// settled means that the lease has been released or has its connection.
	settled  bool
	rejected int
	pinging  *link // whose ping the caller has left
}

type acquisitionKey struct{}

func (a *acquisition) Value(key any) any {
	if key == (acquisitionKey{}) {
		return a
	}
	return a.Context.Value(key)
}

// obtain returns a connection that is out of the pgxpool. If it returns none
// and no error, it holds popMu and one is idle in there.
func (a *acquisition) obtain() (*link, error) {
	b := a.bridge
	if a.ticket.Lease == nil {
		b.hijacks.lookIfFull(b)
		lease, err := a.group.Acquire(a.Context)
		if a.settled = err != nil; a.settled {
			return nil, err
		}
		a.ticket.Lease = lease
	}
	c, err := b.conns.Obtain(a.Context, &a.ticket, func() bool {
		if a.lock(); !b.hasIdle() {
			a.unlock()
		}
		return a.locked.Load()
	})
	if a.settled = err != nil; c == nil {
		return nil, err
	}
	l, _ := c.Link().(*link)
	return l, nil
}

// await returns with popMu held and a connection idle in the pgxpool.
func (a *acquisition) await() error {
	for {
		l, err := a.obtain()
		if err != nil && !a.forSQL {
			return a.bridge.plainError(err)
		}
		if l == nil || a.offer(l) {
			return err
		}
	}
}

// offer puts l in the pgxpool for this caller. It fails if that destroys l, as
// it does after a Reset.
func (a *acquisition) offer(l *link) bool {
	a.lock()
	l.Shelve(&a.ticket)
	l.giveBack()
	// With an AfterRelease hook, pgxpool stores it on another goroutine.
	for misses := 0; !a.bridge.hasIdle(); misses++ {
		if !l.Idle() {
			a.unlock()
			return false
		}
		if runtime.Gosched(); misses > offerYields {
			time.Sleep(offerNap)
		}
	}
	return true
}

const offerYields, offerNap = 100, 50 * time.Microsecond

func (b *bridge) hasIdle() bool { return b.idle() > 0 }

// plainError turns the error of a closed pool into that of a closed pgxpool.
func (b *bridge) plainError(err error) error {
	if (errors.Is(err, poolgate.ErrOverloaded) || errors.Is(err, poolgate.ErrClosed)) && b.conns.Closed() {
		return puddle.ErrClosedPool
	}
	return err
}

func (a *acquisition) lock() {
	a.bridge.popMu.Lock()
	a.locked.Store(true)
}

func (a *acquisition) unlock() {
	if a.locked.Swap(false) {
		a.bridge.popMu.Unlock()
	}
}

// TraceAcquireStart blocks until the caller is admitted and a connection is idle.
func (b *bridge) TraceAcquireStart(ctx context.Context, pool *pgxpool.Pool, data pgxpool.TraceAcquireStartData) context.Context {
	var a *acquisition
	switch ours := ctx.(type) {
	case *ownCall:
		return ctx
	case *sqlCall:
		a, ctx = &ours.acquisition, ours.Context
	}
	ctx = b.tracers.TraceAcquireStart(ctx, pool, data)
	if pool != b.pool {
		return ctx
	}
	if a == nil {
		a = &acquisition{bridge: b, group: b.conns.Group()}
	}
	if a.Context = ctx; a.locked.Load() {
		return a
	}
	if err := a.await(); err != nil {
		return &failed{ctx, err}
	}
	return a
}

func (b *bridge) TraceAcquireEnd(ctx context.Context, pool *pgxpool.Pool, data pgxpool.TraceAcquireEndData) {
	switch ours := ctx.(type) {
	case *ownCall:
		return
	case *failed:
		ctx = ours.Context
	case *acquisition:
		ctx = ours.Context
		if ours.pinging != nil {
			b.takeBackLocked(ours.pinging)
		}
		ours.unlock()
		if !ours.settled && !errors.Is(data.Err, errStray) {
			ours.ticket.Lease.Discard()
		}
		if ours.forReads && data.Conn != nil && len(b.tracers.PoolAcquireTracers) > 0 {
			b.reads().sender.Trace(data.Conn, func() { b.tracers.TraceAcquireEnd(ctx, pool, data) })
			return
		}
	}
	b.tracers.TraceAcquireEnd(ctx, pool, data)
}

// prepareConn is the first hook after pgxpool has picked a connection. If it
// returns false and no error, pgxpool picks another.
func (b *bridge) prepareConn(ctx context.Context, conn *pgx.Conn) (ok bool, err error) {
	l := b.linkOf(conn)
	switch ours := ctx.(type) {
	case *acquisition:
		ok, err = ours.prepare(l)
	case *ownCall:
		if ok = true; ours.link != nil && ours.link != l {
			err = errFoundIdle
		}
	default: // the user's own AcquireAllIdle
		if ok = l == nil || l.Take(new(conns.Ticket)); ok {
			ok, err = b.userPrepare(ctx, conn)
		}
		if ok && err == nil && l != nil {
			b.hijacks.pin(l, nil)
		}
	}
	return ok, err
}

func (b *bridge) userPrepare(ctx context.Context, conn *pgx.Conn) (bool, error) {
	beforeAcquire := b.user.BeforeAcquire //nolint:staticcheck // deprecated, but users still set it
	switch {
	case b.user.PrepareConn != nil:
		return b.user.PrepareConn(ctx, conn)
	case beforeAcquire != nil:
		return beforeAcquire(ctx, conn), nil
	}
	return true, nil
}

func (a *acquisition) prepare(l *link) (bool, error) {
	if a.unlock(); !l.Take(&a.ticket) {
		return false, a.await()
	}
	returned := false
	defer func() {
		if !returned { // a hook has panicked, and pgxpool will never see l again
			l.Dismiss()
		}
	}()
	ok, err := a.check(l)
	returned = true
	switch {
	case a.pinging != nil:
		a.lock() // so that nobody takes it before TraceAcquireEnd does
	case !ok && err == nil:
		return false, a.await()
	case err != nil && ok:
		a.settled = true
		return l.Put(leave), err
	case ok:
		a.lend(l)
	}
	return ok, err
}

// check does what pgxpool does before it lends a connection, and closes one
// that is not ok.
func (a *acquisition) check(l *link) (ok bool, err error) {
	if !l.Vet(a.Context, &a.ticket) {
		return false, nil
	}
	// Only a dial of the bridge's own has a database/sql side.
	if a.forSQL && l.Driver == nil {
		l.Reject()
		return false, nil
	}
	if err := a.ping(l); a.pinging != nil {
		return true, err
	} else if err != nil {
		l.RejectDead()
		return false, a.reject(fmt.Errorf("%s: ping failed: %w", tooManyAttempts, err))
	}
	if ok, err = a.bridge.userPrepare(a.Context, l.conn); ok {
		return true, err
	}
	if l.Reject(); err != nil {
		return false, err
	}
	return false, a.reject(errRejected)
}

// pgxpool's own message. It would give it only after MaxConns attempts, which we set to 2³¹.
const tooManyAttempts = "pgxpool: too many failed attempts acquiring connection"

var errRejected = errors.New(tooManyAttempts + "; likely bug in PrepareConn, BeforeAcquire, or ShouldPing hook")

// reject returns err once more connections than the pool holds have been rejected.
func (a *acquisition) reject(err error) error {
	if a.rejected++; a.rejected <= a.bridge.conns.Gate().Config().MaxConns {
		return nil
	}
	return err
}

func (a *acquisition) lend(l *link) {
	a.settled, l.forSQL = true, a.forSQL
	l.noteSettings()
	if !a.forSQL {
		l.holder.Store(a)
		if a.ticket.Lease.Entry() == stack.Pin {
			a.bridge.hijacks.pin(l, a.ticket.Lease)
		}
	}
	l.Lend(&a.ticket)
}
