package pgxgate

import (
	"context"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// statement is the context under which pgx runs one statement of a holder that
// came through Pgx(); a *sql.DB keeps track of its own. pgx hands it back with
// the statement's end, so an end that comes late, or never, touches no other.
type statement struct {
	context.Context
	caller context.Context
	link   *link
	lease  *gate.Lease // nil if only the use of the user's context handler is followed
	grace  *conns.Grace
	outer  *statement // the one that was open when it began
	sql    string
	kind   kind
	// commits means that a cancel spares it.
	commits bool
	// tooLate means that its connection had closed before it began.
	tooLate bool
}

type kind uint8

const (
	plain kind = iota
	// quiet shows its context to none of the user's code, and its end is always traced.
	quiet
	copying
)

// AfterFunc passes on the method of a conns.Grace.
func (s *statement) AfterFunc(f func()) (stop func() bool) {
	if w, ok := s.Context.(*conns.Grace); ok {
		return w.AfterFunc(f)
	}
	return context.AfterFunc(s.Context, f)
}

// callerOf returns the context that the user's tracer is to see.
func (b *bridge) callerOf(ctx context.Context) (context.Context, *statement) {
	if s, ok := ctx.(*statement); ok && s.link.bridge == b {
		return s.caller, s
	}
	if q, ok := ctx.(*conns.Quiet); ok {
		return (*conns.Grace)(q), nil
	}
	return ctx, nil
}

// begin returns the context under which pgx runs a statement. l may be nil.
// outer is the statement of which this one is a step, or nil.
func (l *link) begin(ctx context.Context, sql string, k kind, outer *statement) context.Context {
	if l == nil {
		return ctx
	}
	holder := l.holder.Load()
	if holder == nil && !l.cancels {
		if k == quiet {
			return conns.Quietly(ctx) // that of a *sql.DB
		}
		return ctx
	}
	if outer == nil && !l.conn.PgConn().IsBusy() {
		l.endStatements()
	}
	s := &statement{Context: ctx, caller: ctx, link: l, outer: l.statement.Load(), sql: sql, kind: k}
	if holder != nil {
		s.lease, s.tooLate = holder.ticket.Lease, l.conn.PgConn().IsClosed()
		if outer == nil {
			l.Sending(s.lease, sql)
		}
		s.lease.SetState(gate.InSQL)
		s.limit()
	}
	l.statement.Store(s)
	return s
}

func (s *statement) limit() {
	l, ctx := s.link, s.caller
	by := s.lease.StatementBy(ctx, s.sql == "commit" || s.sql == "rollback")
	left, late := ctx.Err() != nil, !by.IsZero() && time.Until(by) <= 0
	// pgx closes a connection whose BEGIN or ROLLBACK it could not send.
	if l.Pool().Enforcing() && (s.sql == "rollback" && (left || late) || s.sql == "begin" && late && !left) {
		s.lease.Abandon()
		ctx, by = context.WithoutCancel(ctx), time.Now().Add(conns.RollbackTimeout)
		left, late = false, false
	}
	var seized error
	if s.commits = dialect.Pgx.Commits(s.sql); s.commits {
		seized = l.BeginCommit(s.lease)
	}
	switch {
	case seized != nil:
		s.Context = &failed{ctx, seized}
	case s.lease.Refused() != nil && !isRollback(s.sql):
		s.Context = &failed{ctx, s.lease.Refused()}
	case late && l.Cause() != nil:
		s.Context = &failed{ctx, l.Cause()} // which says more than a deadline
	case left, late, s.kind == copying:
		s.Context, s.grace = conns.Limit(ctx, by)
	default:
		if s.Context, s.grace = l.WithGrace(ctx, by); s.kind == quiet {
			s.Context = conns.Quietly(s.Context)
		}
	}
}

// kindOf returns the kind of a query with these arguments.
func kindOf(args []any) kind {
	for _, arg := range args[:min(len(args), optionsFirst)] {
		if _, rewrites := arg.(pgx.QueryRewriter); rewrites {
			return plain
		}
	}
	return quiet
}

// pgx takes at most this many kinds of option before the arguments proper.
const optionsFirst = 4

// end accepts nil.
func (s *statement) end(tag pgconn.CommandTag, err error) {
	if s == nil {
		return
	}
	l, ended := s.link, s.Err() != nil
	if s.grace.End(); !l.statement.CompareAndSwap(s, s.outer) {
		return
	}
	// A statement that ended by itself may have left a cancel request on its way.
	if l.cancels && ended && dialect.KindOf(err) != dialect.Cancelled && !pgconn.SafeToRetry(err) {
		l.Discard()
	}
	if s.lease == nil {
		return
	}
	if s.commits {
		l.EndCommit(s.lease)
	}
	pg := l.conn.PgConn()
	if err != nil {
		l.Observe(err, l.inTx.Load() && strings.Contains(l.began, string(pgx.ReadOnly)))
		if ended {
			s.lease.Abandon()
		}
		if s.tooLate {
			l.Drop() // its error says nothing of the other connections
		} else if pg.IsClosed() {
			l.DropAfter(err, ended)
		}
	}
	if s.sql == "rollback" || s.sql == "commit" && (err != nil || tag.String() == "ROLLBACK") {
		s.lease.RolledBack()
	}
	if s.outer != nil {
		return
	}
	if inTx := pg.TxStatus() != 'I'; inTx != l.inTx.Load() {
		l.inTx.Store(inTx)
		l.began = s.sql
	}
	if !s.lease.Entry().Lone() {
		l.rest(s.lease)
	}
}

func (l *link) rest(lease *gate.Lease) {
	if l.inTx.Load() {
		lease.SetState(gate.IdleInTx)
	} else {
		lease.SetState(gate.Held)
	}
}

// endStatements gives up the statements whose end has not been traced.
func (l *link) endStatements() {
	if l.statement.Load() != nil {
		for s := l.statement.Swap(nil); s != nil; s = s.outer {
			s.grace.End()
		}
	}
}

// before prepares for what a statement does to its session. l may be nil.
func (l *link) before(ctx context.Context, sql string, args []any, inBatch bool) {
	if l == nil {
		return
	}
	holder := l.holder.Load()
	if holder == nil {
		return
	}
	if text, ok := l.named[sql]; ok {
		sql = text
	}
	if l.MayAffect(sql) && ctx.Err() == nil {
		l.Before(ctx, sql, args, holder.ticket.Lease.Entry().Lone() && !inBatch && !l.inTx.Load())
	}
}

// name remembers the text of a statement that is prepared under a name, if that has effects.
func (l *link) name(name, sql string) {
	if l == nil || name == sql || strings.HasPrefix(name, "stmtcache_") { // pgx's cache runs its statements by their text
		return
	}
	if delete(l.named, name); dialect.Pgx.MayAffect(sql) {
		if l.named == nil {
			l.named = map[string]string{}
		}
		l.named[name] = sql
	}
}
