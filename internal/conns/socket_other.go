//go:build !unix

package conns

import (
	"os"
	"syscall"
)

const canTap = false

func readable(syscall.RawConn) bool { return false }

func closeWrite(*os.File) {}
