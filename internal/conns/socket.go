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

const (
	// A goodbye that cannot be written in this time never will be.
	goodbyeTimeout = time.Second
	// A pooler drops a cancel request whose client has already gone.
	cancelPatience = 500 * time.Millisecond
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

func (t *tap) close() {
	if t.file != nil {
		_ = t.file.Close()
	}
}

// awaitEnd says that we have no more to send, and waits for the server to close
// its side.
func (t *tap) awaitEnd(ctx context.Context) {
	defer context.AfterFunc(ctx, t.close)()
	closeWrite(t.file)
	_, _ = io.Copy(io.Discard, t.file) // any error is an end too
}

// awaitPooler is awaitEnd for a client that a pooler may keep queued for longer
// than its driver waits. It closes the tap, and does nothing if that is not open.
func (t *tap) awaitPooler(ctx context.Context) {
	if t.file != nil {
		defer t.close()
		giveUpIfUnacknowledged(t.file, overtime)
		_ = t.file.SetReadDeadline(time.Now().Add(poolerOvertime))
		t.awaitEnd(ctx)
	}
}

// CloseWith runs the driver's close, and then waits until the server closes
// its side or ctx ends. The driver of a seized connection still belongs to its
// holder, so only the socket is closed.
func (c *Conn) CloseWith(ctx context.Context, closeDriver func()) {
	if c.socket == nil {
		closeDriver()
		return
	}
	c.mu.Lock()
	c.tap.open(c.socket)
	tap, cancelling, seized := c.tap, c.cancelling && c.dialect.Mark == nil, c.seized
	c.mu.Unlock()
	if seized {
		_ = innermost(c.socket).Close()
	} else {
		if c.Cause() == nil {
			_ = c.socket.SetDeadline(time.Now().Add(goodbyeTimeout))
		} else if c.pooled() {
			// PgBouncer drops a queued statement that a goodbye follows, and runs any other.
			_ = c.socket.SetWriteDeadline(time.Now().Add(goodbyeTimeout))
		}
		closeDriver()
	}
	if tap.file == nil {
		return
	}
	if cancelling {
		defer context.AfterFunc(ctx, tap.close)()
		_ = tap.file.SetReadDeadline(time.Now().Add(cancelPatience))
		if _, err := io.Copy(io.Discard, tap.file); !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
		_ = tap.file.SetReadDeadline(time.Time{})
		c.cancel(ctx)
	}
	tap.awaitEnd(ctx)
}
