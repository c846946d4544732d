package relay

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

// stream is one client connection and its connection to the target.
type stream struct {
	relay  *Relay
	index  int // in relay.accepted
	client net.Conn
	done   chan struct{} // closed when the stream is cut

	// Guarded by relay.mu.
	server  net.Conn
	frozen  bool
	greeted bool  // the client has sent something
	armed   *trap // springs on the next reply
	isCut   bool
}

func (s *stream) run(target string) {
	r := s.relay
	defer r.locked(func() { delete(r.streams, s) })
	defer s.client.Close()
	if !s.pass(0) {
		return
	}
	server, err := net.DialTimeout("tcp", target, 10*time.Second)
	if err != nil {
		r.locked(s.cutLocked)
		return
	}
	defer server.Close()
	r.locked(func() { s.server = server })
	if !s.pass(0) {
		return
	}
	var wg sync.WaitGroup
	wg.Go(func() { s.pump(server, s.client, s.requestLocked) })
	s.pump(s.client, server, s.replyLocked)
	wg.Wait()
}

// pump copies one direction. inspect sees each piece and returns its delay.
func (s *stream) pump(dst, src net.Conn, inspect func([]byte) time.Duration) {
	buf := make([]byte, 32<<10)
	for {
		n, err := src.Read(buf)
		var delay time.Duration
		if n > 0 {
			s.relay.locked(func() { delay = inspect(buf[:n]) })
		}
		if !s.pass(delay) {
			return
		}
		if n > 0 {
			// If dst is gone, the other pump finds out, after it has delivered
			// dst's last words.
			_, _ = dst.Write(buf[:n])
		}
		if err == nil {
			continue
		}
		if tcp, ok := dst.(*net.TCPConn); !ok || !errors.Is(err, io.EOF) || tcp.CloseWrite() != nil {
			s.relay.locked(s.cutLocked)
		}
		return
	}
}

// pass waits out the delay and any freeze, and reports whether the stream lives.
func (s *stream) pass(delay time.Duration) bool {
	if delay > 0 {
		select {
		case <-time.After(delay):
		case <-s.done:
		}
	}
	s.relay.mu.Lock()
	defer s.relay.mu.Unlock()
	for s.frozen && !s.isCut {
		s.relay.changed.Wait()
	}
	return !s.isCut
}

func (s *stream) requestLocked(data []byte) time.Duration {
	r := s.relay
	if !s.greeted {
		s.greeted = true
		if isCancelRequest(data) {
			r.accepted[s.index].Cancel = true
			return r.delay + r.cancelDelay
		}
		return r.delay + r.handshakeDelay
	}
	if s.armed == nil {
		if t := r.takeTrapLocked(data); t != nil && t.onReply {
			s.armed = t
		} else if t != nil {
			t.springLocked(s)
		}
	}
	return r.delay + r.requestDelay
}

func (s *stream) replyLocked([]byte) time.Duration {
	if s.armed != nil {
		s.armed.springLocked(s)
		s.armed = nil
	}
	return s.relay.delay
}

func (s *stream) cutLocked() {
	if s.isCut {
		return
	}
	s.isCut = true
	close(s.done)
	reset(s.client)
	reset(s.server)
	s.relay.changed.Broadcast()
}

// reset closes c with a TCP reset. c may be nil or already closed.
func reset(c net.Conn) {
	if tcp, ok := c.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
		_ = tcp.Close()
	}
}

// isCancelRequest recognizes PostgreSQL's CancelRequest by the code that
// follows its length.
func isCancelRequest(first []byte) bool {
	const code = 1234<<16 | 5678
	return len(first) >= 8 && binary.BigEndian.Uint32(first[4:]) == code
}
