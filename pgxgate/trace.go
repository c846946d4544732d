package pgxgate

import (
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/multitracer"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

func tracersOf(user pgx.QueryTracer) *multitracer.Tracer {
	if user == nil {
		return multitracer.New()
	}
	return multitracer.New(user)
}

// tracer is the tracer of the pgxpool and its connections. It calls the user's,
// which is all that it does for a connection made from a copy of their config.
type tracer struct {
	*bridge
	link *link // nil under New2, which has one tracer for all
}

func (t *tracer) user() *multitracer.Tracer {
	if t.link != nil {
		return t.link.tracers
	}
	return t.tracers
}

func (t *tracer) route(conn *pgx.Conn) *link {
	if t.link == nil {
		return t.linkOf(conn)
	}
	if t.link.attached.Load() != conn {
		return nil
	}
	return t.link
}

func (t *tracer) TraceQueryStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	ctx, outer := t.callerOf(ctx)
	ctx = t.user().TraceQueryStart(ctx, conn, data)
	l := t.route(conn)
	l.declare(ctx, data.SQL, data.Args, sched.Refuse)
	l.before(ctx, data.SQL, data.Args, false)
	return l.begin(ctx, data.SQL, kindOf(data.Args), outer)
}

func (t *tracer) TraceQueryEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceQueryEndData) {
	ctx, s := t.callerOf(ctx)
	s.end(data.CommandTag, data.Err)
	t.user().TraceQueryEnd(ctx, conn, data)
}

func (t *tracer) TraceBatchStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	ctx = t.user().TraceBatchStart(ctx, conn, data)
	l := t.route(conn)
	for _, q := range data.Batch.QueuedQueries {
		l.declare(ctx, q.SQL, q.Arguments, sched.Run)
		l.before(ctx, q.SQL, q.Arguments, true)
	}
	return l.begin(ctx, "", plain, nil)
}

func (t *tracer) TraceBatchQuery(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchQueryData) {
	ctx, _ = t.callerOf(ctx)
	t.user().TraceBatchQuery(ctx, conn, data)
}

func (t *tracer) TraceBatchEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchEndData) {
	ctx, s := t.callerOf(ctx)
	s.end(pgconn.CommandTag{}, data.Err)
	t.user().TraceBatchEnd(ctx, conn, data)
}

func (t *tracer) TraceCopyFromStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceCopyFromStartData) context.Context {
	return t.route(conn).begin(t.user().TraceCopyFromStart(ctx, conn, data), "", copying, nil)
}

func (t *tracer) TraceCopyFromEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceCopyFromEndData) {
	ctx, s := t.callerOf(ctx)
	s.end(data.CommandTag, data.Err)
	t.user().TraceCopyFromEnd(ctx, conn, data)
}

func (t *tracer) TracePrepareStart(ctx context.Context, conn *pgx.Conn, data pgx.TracePrepareStartData) context.Context {
	ctx, outer := t.callerOf(ctx)
	l := t.route(conn)
	cmp.Or(l, t.linkIn(ctx)).name(data.Name, data.SQL) // a connect hook may prepare too
	return l.begin(t.user().TracePrepareStart(ctx, conn, data), "", plain, outer)
}

func (t *tracer) TracePrepareEnd(ctx context.Context, conn *pgx.Conn, data pgx.TracePrepareEndData) {
	ctx, s := t.callerOf(ctx)
	s.end(pgconn.CommandTag{}, data.Err)
	// pgx traces no end of a copy whose table it cannot describe.
	if data.Err != nil && s != nil && s.outer != nil && s.outer.kind == copying && !conn.PgConn().IsBusy() {
		s.outer.end(pgconn.CommandTag{}, data.Err)
	}
	t.user().TracePrepareEnd(ctx, conn, data)
}
