package pgxgate

import (
	"cmp"
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/puddle/v2"

	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

var (
	errNoDial = errors.New("poolgate: not dialing")
	// errStray sends a caller that can ask again back for an idle connection.
	errStray = errors.New("poolgate: the idle connection was gone")
)

type linkKey struct{}

func (b *bridge) newLink(ctx context.Context, c *conns.Conn) *link {
	l := &link{bridge: b, tracers: b.tracers, buildHandler: b.user.ConnConfig.BuildContextWatcherHandler}
	l.Conn, l.dialCtx = c, context.WithValue(ctx, linkKey{}, l)
	return l
}

// beginDial runs first in every dial of the pgxpool. It returns no link for a
// pool that was built from our pool's Config.
func (b *bridge) beginDial(ctx context.Context) (*link, error) {
	if er, ok := ctx.Value(ownCallKey{}).(*ownCall); ok && er.bridge == b {
		if er.poolCtx != nil {
			*er.poolCtx = ctx
			return nil, errNoDial
		}
		close(er.popped)
		return er.link, nil
	}
	a, ok := ctx.Value(acquisitionKey{}).(*acquisition)
	if !ok || a.bridge != b {
		return nil, nil
	}
	// A caller found nothing idle after all: Reset or pgxpool's health check
	// came between. It cannot be made to look again, so its dial gets a slot.
	a.unlock()
	if a.forSQL {
		return nil, errStray
	}
	dialCtx, c, end := b.conns.Adopt(a.Context)
	if end == nil {
		return nil, cmp.Or(a.Err(), puddle.ErrClosedPool)
	}
	l := b.newLink(dialCtx, c)
	l.adopted = end
	a.stray.Store(l)
	return l, nil
}

// endDial reports the result of a dial that the bridge did not ask for.
func (l *link) endDial(err error) error {
	if end := l.adopted; end != nil {
		l.adopted = nil
		end(err)
	}
	return err
}

// dialing returns the link of the dial that ctx belongs to, or nil.
func (b *bridge) dialing(ctx context.Context) *link {
	if er, ok := ctx.Value(ownCallKey{}).(*ownCall); ok && er.bridge == b {
		return er.link
	}
	if a, ok := ctx.Value(acquisitionKey{}).(*acquisition); ok && a.bridge == b {
		return a.stray.Load()
	}
	return nil
}

// linkIn returns the link whose dial has the context ctx, or nil.
func (b *bridge) linkIn(ctx context.Context) *link {
	if l, ok := ctx.Value(linkKey{}).(*link); ok && l.bridge == b && l.attached.Load() == nil {
		return l
	}
	return nil
}

// TraceConnectStart puts a dial under the pool's context. Under New2 no hook comes earlier.
func (t *tracer) TraceConnectStart(ctx context.Context, data pgx.TraceConnectStartData) context.Context {
	l := t.link
	if l == nil {
		var err error
		if l, err = t.beginDial(ctx); err != nil {
			return &failed{ctx, err}
		}
	}
	// With no link, or with one that has been dialed, someone is connecting
	// with a copy of our config.
	if l == nil || t.dialing(ctx) != l {
		return t.user().TraceConnectStart(ctx, data)
	}
	return l.tracers.TraceConnectStart(l.dialCtx, data)
}

func (t *tracer) TraceConnectEnd(ctx context.Context, data pgx.TraceConnectEndData) {
	if _, ours := ctx.(*failed); ours {
		return
	}
	t.user().TraceConnectEnd(ctx, data)
	if l := t.linkIn(ctx); l != nil && data.Err != nil {
		_ = l.endDial(data.Err) // pgx returns it
	}
}

func (b *bridge) afterConnect(ctx context.Context, conn *pgx.Conn) error {
	l, hook := b.dialing(ctx), b.user.AfterConnect
	if hook == nil {
		hook = func(context.Context, *pgx.Conn) error { return nil }
	}
	if l == nil {
		return hook(ctx, conn)
	}
	l.conn = conn
	err := conns.Guard(func() error { return hook(l.dialCtx, conn) })
	if err == nil {
		err = l.Label(l.dialCtx, dialect.Pgx, l)
	}
	if err == nil {
		l.attach()
	}
	return l.endDial(err)
}

func (l *link) attach() {
	pg := l.conn.PgConn()
	l.dialCtx = nil
	l.Alive = func() bool { return !pg.IsClosed() }
	// pgx runs any text that is prepared as a prepared statement, whatever the mode.
	l.Forgets = l.conn.Config().DefaultQueryExecMode != pgx.QueryExecModeCacheStatement
	pg.CustomData()[customDataKey] = l
	traits := conns.Traits{
		Dialect: dialect.Pgx, Socket: pg.Conn(), ID: uint64(pg.PID()), Hooked: l.bridge.hasConnectHook(),
		Cancel:      func(ctx context.Context) { _ = pg.CancelRequest(ctx) }, // the pool waits for its effect
		Uncommitted: func() bool { return pg.TxStatus() != 'I' },
	}
	// The user's reaction to an ended context replaces the grace. Any but a
	// deadline may send a cancel request.
	if l.buildHandler != nil {
		traits.NoGrace, l.cancels = ownHandler(l.buildHandler(pg))
	}
	l.Attach(l, traits)
	l.attached.Store(l.conn)
}

func (b *bridge) hasConnectHook() bool {
	return b.user.AfterConnect != nil || b.user.ConnConfig.AfterConnect != nil ||
		b.user.New2Options != nil && b.user.New2Options.Connection.AfterConnect != nil
}

func ownHandler(handler ctxwatch.Handler) (own, cancels bool) {
	deadline, ok := handler.(*pgconn.DeadlineContextWatcherHandler)
	return !ok || deadline.DeadlineDelay != 0, !ok
}
