// Package stack tells the gate who is calling: which code, and on which
// goroutine. Both are asked on every lease, so on amd64 and arm64 they are read
// from the frame pointers and the goroutine's descriptor, at a fraction of the
// cost of the runtime's functions. The purego build tag turns that off.
package stack

import (
	"fmt"
	"runtime"
)

// depth reaches the user's frames from under an ORM and its plug-ins.
const depth = 48

// Fingerprint returns a number that stands for the caller's call stack.
func Fingerprint() uint64 {
	var pcs [depth]uintptr
	hash := uint64(0)
	for _, pc := range pcs[:walk(&pcs)] {
		hash = (hash ^ uint64(pc)) * 0x9e3779b97f4a7c15
		hash ^= hash >> 32
	}
	return hash
}

func slowGoroutine() uint64 {
	var buf [40]byte
	var id uint64
	// With no id, all callers would look like one goroutine; zero stands for none.
	_, _ = fmt.Sscanf(string(buf[:runtime.Stack(buf[:], false)]), "goroutine %d", &id)
	return id
}
