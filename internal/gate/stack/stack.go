// Package stack tells the gate who is calling: which code, and on which
// goroutine. Both are asked on every lease, so on amd64 and arm64 they are read
// from the frame pointers and the goroutine's descriptor, at a fraction of the
// cost of the runtime's functions. The purego build tag turns that off.
package stack

import (
	"fmt"
	"math/rand/v2"
	"runtime"
)

// depth reaches the user's frames from under an ORM and its plug-ins.
const depth = 48

// With a random weight for each frame, two stacks have one sum only by chance, and
// the processor can do the multiplications side by side.
var weights = func() (w [depth]uint64) {
	for i := range w {
		w[i] = rand.Uint64() | 1
	}
	return w
}()

// Fingerprint returns a number that stands for the caller's call stack.
func Fingerprint() uint64 {
	var pcs [depth]uintptr
	hash := helpers.marks.Load()
	for i, pc := range pcs[:walk(&pcs)] {
		hash += uint64(pc) * weights[i]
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
