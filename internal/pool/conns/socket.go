package conns

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"time"
)

// innermost looks through TLS and other wrappers.
func innermost(socket net.Conn) net.Conn {
	for {
		wrapper, ok := socket.(interface{ NetConn() net.Conn })
		if !ok {
			return socket
		}
		socket = wrapper.NetConn()
	}
}

func rawConn(socket net.Conn) syscall.RawConn {
	if s, ok := innermost(socket).(syscall.Conn); ok {
		if raw, err := s.SyscallConn(); err == nil {
			return raw
		}
	}
	return nil
}

// tap is a second descriptor of a socket. It outlasts the driver's own, and so
// sees the server's side close, which happens when the backend exits.
type tap struct{ file *os.File }

func (t *tap) open(socket net.Conn) {
	if s, ok := innermost(socket).(interface{ File() (*os.File, error) }); ok && canTap && t.file == nil {
		t.file, _ = s.File() // fails if the driver has closed it: nothing to wait for
	}
}

func (t tap) close() {
	if t.file != nil {
		_ = t.file.Close()
	}
}

// closeWrite tells the server that we have no more to send.
func (t tap) closeWrite() {
	if t.file != nil {
		closeWrite(t.file)
	}
}

// ends reports whether the wait for the server's side is over within the given
// time: it has closed, or ctx has ended, or there is no tap.
func (t tap) ends(ctx context.Context, within time.Duration) bool {
	if t.file == nil {
		return true
	}
	defer context.AfterFunc(ctx, t.close)()
	_ = t.file.SetReadDeadline(time.Now().Add(within)) // the read fails too
	_, err := io.Copy(io.Discard, t.file)
	return !errors.Is(err, os.ErrDeadlineExceeded)
}

// awaitEnd waits until the server closes its side, or ctx ends.
func (t tap) awaitEnd(ctx context.Context) {
	t.closeWrite()
	t.ends(ctx, poolerStopEffort)
}

// awaitPooler is awaitEnd for a client that a pooler may keep queued for long.
func (t tap) awaitPooler(ctx context.Context) {
	if t.file != nil {
		defer t.close()
		giveUpIfUnacknowledged(t.file, stopEffort)
		t.awaitEnd(ctx)
	}
}

// Tap lets the pool follow the backend's end even if the driver closes the socket
// unannounced. It lasts until Put.
func (c *Conn) Tap() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.openTapLocked()
}

func (c *Conn) openTapLocked() {
	if c.Cuttable() && !c.ending {
		c.tap.open(c.traits.Socket)
		c.tapped.Store(true)
	}
}

func (c *Conn) untap() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tap.close()
	c.tap = tap{}
	c.tapped.Store(false)
}

// endTap hands over the tap of a connection that is ending, opened if it still can be.
func (c *Conn) endTap() tap {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.openTapLocked()
	t := c.tap
	c.tap, c.ending = tap{}, true
	return t
}

// SocketFailed is for a source that sees its driver close the socket in use, or
// fail to write to it. The server would wait for the rest of a message, with
// its locks, so it is told that none is coming.
func (c *Conn) SocketFailed() {
	c.Tap()
	if s, ok := innermost(c.traits.Socket).(interface{ CloseWrite() error }); ok && !c.pooled() {
		_ = s.CloseWrite() // it fails only if the socket is already down
	}
}
