//go:build !unix

package conns

import (
	"os"
	"syscall"
	"time"
)

const canTap = false

func readable(syscall.RawConn) bool { return false }

func closeWrite(*os.File) {}

func giveUpIfUnacknowledged(*os.File, time.Duration) {}
