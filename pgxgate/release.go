package pgxgate

import (
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/internal/gate"
)

// leave shelves a connection that pgxpool is about to store by itself.
func leave() {}

// TraceRelease runs just before pgxpool stores or destroys the connection.
func (b *bridge) TraceRelease(pool *pgxpool.Pool, data pgxpool.TraceReleaseData) {
	l := b.linkOf(data.Conn)
	if l == nil {
		b.tracers.TraceRelease(pool, data)
		return
	}
	if l.skipHook = l.storing; l.storing {
		l.storing = false
		return
	}
	if l.fresh { // stdlib has given it up, after a failed ping
		l.fresh = false
		l.Drop()
		l.closeConn()
	}
	defer l.released() // even if the user's tracer panics
	b.tracers.TraceRelease(pool, data)
}

func (l *link) released() {
	var lease *gate.Lease
	l.endStatements()
	if a := l.holder.Swap(nil); a != nil {
		lease = a.ticket.Lease
	}
	l.bridge.hijacks.unpin(l)
	if l.inTx.Load() {
		l.inTx.Store(false)
	}
	switch pg := l.conn.PgConn(); {
	case pg.IsClosed(), pg.IsBusy():
		l.Drop() // BeforeClose is next
	case pg.TxStatus() != 'I':
		l.Discard()
	default:
		l.tidy(lease)
		if l.bridge.user.AfterRelease == nil {
			l.Put(leave)
		} else if l.Spent() {
			l.Put(nil)
		}
	}
}

// afterReleaseHook is nil unless the user has one, since pgxpool runs it on a new goroutine.
func (b *bridge) afterReleaseHook() func(*pgx.Conn) bool {
	if b.user.AfterRelease == nil {
		return nil
	}
	return func(conn *pgx.Conn) bool {
		l := b.linkOf(conn)
		return l != nil && l.skipHook || b.user.AfterRelease(conn) && (l == nil || l.Put(leave))
	}
}

// beforeClose runs, on a goroutine of its own, for each connection that pgxpool destroys.
func (b *bridge) beforeClose(conn *pgx.Conn) {
	if l := b.linkOf(conn); l != nil {
		l.Dismiss()
	} else if b.user.BeforeClose != nil {
		b.user.BeforeClose(conn)
	}
}
