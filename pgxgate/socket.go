package pgxgate

import (
	"context"
	"crypto/tls"
	"net"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/internal/hook"
)

// socket shows what no tracer does: whether a statement waits for the server or
// for its reader, and when a hijacked connection closes.
type socket struct {
	net.Conn
	link *link
}

// wrapSocket leaves alone what is not a pool's dial, such as a cancel request,
// and TLS, which pgx must recognise for channel binding.
func wrapSocket(ctx context.Context, conn net.Conn) net.Conn {
	l, ok := ctx.Value(linkKey{}).(*link)
	if _, isTLS := conn.(*tls.Conn); !ok || isTLS && l.engine.user.New2Options == nil {
		return conn
	}
	l.socketGone.Store(false) // an earlier address may have failed
	return &socket{conn, l}
}

func (s *socket) NetConn() net.Conn { return s.Conn }

func (s *socket) Read(b []byte) (int, error) {
	l := s.link
	if !l.inSQL.Load() {
		n, err := s.Conn.Read(b)
		if l.untraced() {
			l.SetState(hook.InSQL) // so that the rest counts from now
			l.rest()
		}
		return n, s.explain(err)
	}
	l.SetState(hook.InSQL)
	n, err := s.Conn.Read(b)
	if l.inSQL.Load() {
		l.SetState(hook.RowsUnread)
	}
	return n, s.explain(err)
}

func (s *socket) Write(b []byte) (int, error) {
	if s.link.untraced() {
		s.link.SetState(hook.InSQL)
	}
	n, err := s.Conn.Write(b)
	return n, s.explain(err)
}

// untraced reports whether traffic is that of a holder's call on PgConn(),
// such as a long COPY, which would otherwise look like a leak.
func (l *link) untraced() bool { return !l.inSQL.Load() && l.lent.Load() > 0 }

// explain tells a holder why its connection was taken.
func (s *socket) explain(err error) error {
	if err != nil && s.link.Seized() {
		return s.link.Cause()
	}
	return err
}

func (s *socket) Close() error {
	s.link.socketGone.Store(true)
	return s.Conn.Close()
}

// respectHandler leaves a reaction to an ended context that the user chose to
// do its work. Any but a deadline may send a cancel request.
func (l *link) respectHandler(conn *pgconn.PgConn) {
	if l.buildHandler == nil {
		return
	}
	if handler, ok := l.buildHandler(conn).(*pgconn.DeadlineContextWatcherHandler); !ok || handler.DeadlineDelay != 0 {
		l.LeaveContexts(!ok)
	}
}
