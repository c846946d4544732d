//go:build unix

package conns

import (
	"errors"
	"os"
	"runtime"
	"syscall"
	"time"
)

const canTap = true

// readable reports whether an idle socket has something to say, which is
// mostly goodbye. It consumes nothing, and Go's sockets do not block.
func readable(raw syscall.RawConn) bool {
	if raw == nil {
		return false
	}
	var peekErr error
	err := raw.Control(func(fd uintptr) {
		var b [1]byte
		_, _, peekErr = syscall.Recvfrom(int(fd), b[:], syscall.MSG_PEEK)
	})
	return err != nil || !errors.Is(peekErr, syscall.EAGAIN)
}

func closeWrite(socket *os.File) {
	if raw, err := socket.SyscallConn(); err == nil {
		// It fails only if the socket is already down.
		_ = raw.Control(func(fd uintptr) { _ = syscall.Shutdown(int(fd), syscall.SHUT_WR) })
	}
}

// giveUpIfUnacknowledged has Linux fail a socket whose peer's kernel has not
// acknowledged what was sent, which tells a dead network from a busy peer.
func giveUpIfUnacknowledged(socket *os.File, after time.Duration) {
	const tcpUserTimeout = 0x12
	if raw, err := socket.SyscallConn(); err == nil && runtime.GOOS == "linux" {
		// It fails on a Unix socket, which has no network to lose.
		_ = raw.Control(func(fd uintptr) {
			_ = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, tcpUserTimeout, int(after.Milliseconds()))
		})
	}
}
