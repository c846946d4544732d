package pgxgate

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/dialect"
)

var (
	errNoDial = errors.New("poolgate: not dialing")
	// errStray sends a caller that can ask again back for an idle connection.
	errStray = errors.New("poolgate: the idle connection was gone")
)

type linkKey struct{}

func (e *engine) newLink(ctx context.Context, c *conns.Conn) *link {
	l := &link{engine: e, tracers: e.tracers, buildHandler: e.user.ConnConfig.BuildContextWatcherHandler}
	l.Conn, l.dialCtx = c, context.WithValue(ctx, linkKey{}, l)
	return l
}

// beginDial runs first in every dial of the pgxpool. It returns no link for a
// pool that was built from our pool's Config.
func (e *engine) beginDial(ctx context.Context) (*link, error) {
	if er, ok := ctx.Value(errandKey{}).(*errand); ok && er.engine == e {
		if er.poolCtx != nil {
			*er.poolCtx = ctx
			return nil, errNoDial
		}
		close(er.popped)
		return er.link, nil
	}
	a, ok := ctx.Value(acquisitionKey{}).(*acquisition)
	if !ok || a.engine != e {
		return nil, nil
	}
	// A caller found nothing idle after all: Reset or pgxpool's health check
	// came between. It cannot be made to look again, so its dial gets a slot.
	a.unlock()
	if a.forSQL {
		return nil, errStray
	}
	attempt, err := e.conns.Adopt(a.Context)
	if err != nil {
		return nil, err
	}
	l := e.newLink(attempt.Ctx, attempt.Conn)
	l.adopted = attempt
	a.stray.Store(l)
	return l, nil
}

// endDial reports the result of a dial that the engine did not ask for.
func (l *link) endDial(err error) error {
	if attempt := l.adopted; attempt != nil {
		l.adopted = nil
		if err == nil {
			l.engine.hijacks.add(l)
		}
		attempt.End(err)
	}
	return err
}

// dialing returns the link of the dial that ctx belongs to, or nil.
func (e *engine) dialing(ctx context.Context) *link {
	if er, ok := ctx.Value(errandKey{}).(*errand); ok && er.engine == e {
		return er.link
	}
	if a, ok := ctx.Value(acquisitionKey{}).(*acquisition); ok && a.engine == e {
		return a.stray.Load()
	}
	return nil
}

// dialTracer is the tracer of connections. It puts a dial under the pool's context.
type dialTracer struct {
	*engine
	link *link // nil under New2, where no hook comes earlier
}

func (t *dialTracer) TraceConnectStart(ctx context.Context, data pgx.TraceConnectStartData) context.Context {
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
		return t.tracers.TraceConnectStart(ctx, data)
	}
	return l.tracers.TraceConnectStart(l.dialCtx, data)
}

func (t *dialTracer) TraceConnectEnd(ctx context.Context, data pgx.TraceConnectEndData) {
	if _, ours := ctx.(*failed); ours {
		return
	}
	l, ok := ctx.Value(linkKey{}).(*link)
	if !ok {
		t.tracers.TraceConnectEnd(ctx, data)
		return
	}
	l.tracers.TraceConnectEnd(ctx, data)
	if data.Err != nil {
		_ = l.endDial(data.Err) // pgx returns it
	}
}

const customDataKey = "poolgate"

// linkOf returns nil for a connection that is not, or not yet, in a gated pool.
func linkOf(conn *pgconn.PgConn) *link {
	l, _ := conn.CustomData()[customDataKey].(*link)
	return l
}

func (e *engine) afterConnect(ctx context.Context, conn *pgx.Conn) error {
	l := e.dialing(ctx)
	if l != nil {
		ctx = l.dialCtx
	}
	var err error
	if e.user.AfterConnect != nil {
		err = e.user.AfterConnect(ctx, conn)
	}
	if l == nil {
		return err
	}
	if err == nil {
		err = l.Label(dialect.Pgx, func(statement string) error { return conn.PgConn().Exec(ctx, statement).Close() })
	}
	if err == nil {
		l.conn, l.dialCtx = conn, nil
		l.Alive = func() bool { return !conn.IsClosed() }
		for i, name := range reported {
			l.settings[i] = conn.PgConn().ParameterStatus(name)
		}
		conn.PgConn().CustomData()[customDataKey] = l
		l.Identify(uint64(conn.PgConn().PID()))
		l.Attach(l, dialect.Pgx, conn.PgConn().Conn())
		l.respectHandler(conn.PgConn())
	}
	return l.endDial(err)
}
