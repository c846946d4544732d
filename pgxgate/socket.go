package pgxgate

import (
	"context"
	"crypto/tls"
	"net"
	"os"
	"sync/atomic"

	"github.com/poolgate/poolgate/internal/gate"
)

// socket shows what no tracer does: whether a statement waits for the server or
// for its reader, and when a connection fails or closes.
type socket struct {
	net.Conn
	link    *link
	writing atomic.Bool
}

// wrapSocket leaves alone what is not a pool's dial, such as a cancel request,
// and TLS, which pgx must recognise for channel binding.
func (b *bridge) wrapSocket(ctx context.Context, conn net.Conn) net.Conn {
	l := b.linkIn(ctx)
	if _, isTLS := conn.(*tls.Conn); l == nil || isTLS && b.user.New2Options == nil {
		return conn
	}
	l.socketGone.Store(false) // an earlier address may have failed
	return &socket{Conn: conn, link: l}
}

func (s *socket) NetConn() net.Conn { return s.Conn }

func (s *socket) Read(b []byte) (int, error) {
	l := s.link
	// During a slow write pgx reads ahead. Nobody waits for that read, which may end under a later holder.
	if holder := l.holder.Load(); holder != nil && l.statement.Load() != nil && !s.writing.Load() {
		holder.ticket.Lease.SetState(gate.InSQL)
	}
	n, err := s.Conn.Read(b)
	switch holder := l.holder.Load(); {
	case holder == nil:
	case l.statement.Load() != nil:
		holder.ticket.Lease.SetState(gate.RowsUnread)
	default: // a call on PgConn(), which would otherwise look like a leak
		holder.ticket.Lease.SetState(gate.InSQL)
		l.rest(holder.ticket.Lease)
	}
	return n, s.explain(err)
}

func (s *socket) Write(b []byte) (n int, err error) {
	if holder := s.link.holder.Load(); holder != nil {
		holder.ticket.Lease.SetState(gate.InSQL)
	}
	// A source of rows may stop because its context has ended. pgx, which learns
	// of that a moment later, would commit the rows so far.
	if s.copyEnded() {
		err = os.ErrDeadlineExceeded
	} else {
		s.writing.Store(true)
		n, err = s.Conn.Write(b)
		s.writing.Store(false)
	}
	if err != nil {
		s.link.SocketFailed()
	}
	return n, s.explain(err)
}

func (s *socket) copyEnded() bool {
	running := s.link.statement.Load()
	return running != nil && running.kind == copying && running.Err() != nil
}

// explain tells a holder why its connection failed.
func (s *socket) explain(err error) error {
	switch {
	case err == nil:
	case s.link.Cause() != nil:
		return s.link.Cause()
	case s.copyEnded():
		return os.ErrDeadlineExceeded // which pgx turns into the context's error
	}
	return err
}

func (s *socket) Close() error {
	if s.link.statement.Load() != nil {
		s.link.SocketFailed()
	}
	s.link.socketGone.Store(true)
	return s.Conn.Close()
}

// Cause returns why the connection was taken from its holder, or nil. pgx gives
// that once, and afterwards says only that the connection is closed.
func (s *socket) Cause() error { return s.link.Cause() }
