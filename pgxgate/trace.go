package pgxgate

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/multitracer"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/hook"
	"github.com/poolgate/poolgate/internal/stack"
)

func tracersOf(user pgx.QueryTracer) *multitracer.Tracer {
	if user == nil {
		return multitracer.New()
	}
	return multitracer.New(user)
}

// statement is what a holder that came through Pgx() is running. The *sql.DB
// keeps track of its own.
type statement struct {
	depth  int // a statement on a busy connection fails, but is traced
	sql    string
	caller context.Context
	watch  *conns.Watch
	isCopy bool
}

// route returns the user's tracers for conn, and its link if its statements are ours to follow.
func (e *engine) route(conn *pgx.Conn) (*multitracer.Tracer, *link) {
	l := linkOf(conn.PgConn())
	switch {
	case l == nil:
		return e.tracers, nil
	case l.lease == nil, l.statement.depth == 0 && l.lent.Load() == disowned:
		return l.tracers, nil
	}
	return l.tracers, l
}

// begin returns the context under which pgx runs a statement. l may be nil.
func (l *link) begin(ctx context.Context, sql string) context.Context {
	if l == nil {
		return ctx
	}
	if l.statement.depth++; l.statement.depth > 1 {
		return ctx
	}
	l.statement.sql, l.statement.caller = sql, ctx
	l.inSQL.Store(true)
	l.SetState(hook.InSQL)
	ends := sql == "commit" || sql == "rollback"
	by := l.lease.StatementBy(ctx, ends)
	left, late := ctx.Err() != nil, !by.IsZero() && time.Until(by) <= 0
	// pgx closes a connection whose BEGIN or ROLLBACK it could not send.
	if sql == "rollback" && (left || late) || sql == "begin" && late && !left {
		l.lease.Abandon()
		ctx, by = context.WithoutCancel(ctx), time.Now().Add(conns.RollbackTimeout)
		left, late = false, false
	}
	switch {
	case late && l.Seized():
		return &failed{ctx, l.Cause()} // which says more than a deadline
	case left || late:
		ctx, l.statement.watch = conns.Limit(ctx, by)
	default:
		ctx, l.statement.watch = l.WatchGently(ctx, by)
	}
	return ctx
}

// unwatched returns the context that the user's tracer returned.
func unwatched(ctx context.Context) context.Context {
	if w, ok := ctx.(*conns.Watch); ok {
		return w.Context
	}
	return ctx
}

func (l *link) end(ctx context.Context, tag pgconn.CommandTag, err error) {
	if l == nil || l.statement.depth == 0 {
		return
	}
	if l.statement.depth--; l.statement.depth > 0 {
		return
	}
	pg, sql := l.conn.PgConn(), l.statement.sql
	if err != nil {
		l.failed(ctx, err)
	} else if name := dialect.Setting(sql); name != "" {
		l.NoteSetting(name)
	}
	if sql == "rollback" || sql == "commit" && (err != nil || tag.String() == "ROLLBACK") {
		l.lease.RolledBack()
	}
	l.endStatement()
	if inTx := pg.TxStatus() != 'I'; inTx != l.inTx.Load() {
		l.inTx.Store(inTx)
	}
	l.rest()
}

func (l *link) rest() {
	if l.inTx.Load() {
		l.SetState(hook.IdleInTx)
	} else {
		l.SetState(hook.Held)
	}
}

func (l *link) failed(ctx context.Context, err error) {
	pg := l.conn.PgConn()
	l.Observe(err)
	if ctx.Err() == nil && l.statement.caller.Err() == nil {
		return
	}
	l.lease.Abandon()
	l.abandoned = pg.IsClosed()
	// pgx would close the connection to end a transaction whose COMMIT it did not send.
	if l.statement.sql == "commit" && pgconn.SafeToRetry(err) && !pg.IsClosed() && !pg.IsBusy() && inTxCommit() {
		l.statement.watch.End()
		detached, cancel := context.WithTimeout(context.Background(), conns.RollbackTimeout)
		defer cancel()
		_ = pg.Exec(detached, "rollback").Close() // if it fails, pgx does close it
	}
}

// inTxCommit tells pgx's Tx.Commit from a hand-written COMMIT. Its caller may
// send that again, and after a rollback would take the empty success for a commit.
func inTxCommit() bool {
	return slices.Contains(stack.Resolve().Functions, "github.com/jackc/pgx/v5.(*dbTx).Commit")
}

func (l *link) endStatement() {
	l.statement.watch.End()
	l.statement = statement{}
	if l.inSQL.Load() {
		l.inSQL.Store(false)
	}
}

func (e *engine) TraceQueryStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	user, l := e.route(conn)
	return l.begin(user.TraceQueryStart(ctx, conn, data), data.SQL)
}

func (e *engine) TraceQueryEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceQueryEndData) {
	user, l := e.route(conn)
	user.TraceQueryEnd(unwatched(ctx), conn, data)
	l.end(ctx, data.CommandTag, data.Err)
}

func (e *engine) TraceBatchStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	user, l := e.route(conn)
	return l.begin(user.TraceBatchStart(ctx, conn, data), "")
}

func (e *engine) TraceBatchQuery(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchQueryData) {
	user, l := e.route(conn)
	user.TraceBatchQuery(unwatched(ctx), conn, data)
	if name := dialect.Setting(data.SQL); name != "" && l != nil && data.Err == nil {
		l.NoteSetting(name)
	}
}

func (e *engine) TraceBatchEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchEndData) {
	if conn == nil { // pgx leaves it out of some failed batches
		return
	}
	user, l := e.route(conn)
	user.TraceBatchEnd(unwatched(ctx), conn, data)
	l.end(ctx, pgconn.CommandTag{}, data.Err)
}

func (e *engine) TraceCopyFromStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceCopyFromStartData) context.Context {
	user, l := e.route(conn)
	ctx = l.begin(user.TraceCopyFromStart(ctx, conn, data), "")
	if l != nil && l.statement.depth == 1 {
		l.statement.isCopy = true
	}
	return ctx
}

func (e *engine) TraceCopyFromEnd(ctx context.Context, conn *pgx.Conn, data pgx.TraceCopyFromEndData) {
	user, l := e.route(conn)
	user.TraceCopyFromEnd(unwatched(ctx), conn, data)
	l.end(ctx, data.CommandTag, data.Err)
}

func (e *engine) TracePrepareStart(ctx context.Context, conn *pgx.Conn, data pgx.TracePrepareStartData) context.Context {
	user, l := e.route(conn)
	return l.begin(user.TracePrepareStart(ctx, conn, data), "")
}

func (e *engine) TracePrepareEnd(ctx context.Context, conn *pgx.Conn, data pgx.TracePrepareEndData) {
	user, l := e.route(conn)
	user.TracePrepareEnd(unwatched(ctx), conn, data)
	l.end(ctx, pgconn.CommandTag{}, data.Err)
	// pgx traces no end of a copy whose table it cannot describe.
	if data.Err != nil && l != nil && l.statement.isCopy && !conn.PgConn().IsBusy() {
		l.end(ctx, pgconn.CommandTag{}, data.Err)
	}
}
