//go:build unix

package conns

import (
	"errors"
	"os"
	"syscall"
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
