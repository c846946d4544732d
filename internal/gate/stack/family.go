package stack

import (
	"bytes"
	"fmt"
	"runtime"
)

// A dump of all goroutines is cut off at this size.
const longestDump = 32 << 20

// Wait is what a goroutine may be waiting for.
type Wait uint8

// The kinds of wait.
const (
	OtherWait   Wait = iota
	ChannelWait      // a send or a receive, which anything might end
	GroupWait        // sync.WaitGroup.Wait, as in an errgroup
)

// Relative describes one goroutine.
type Relative struct {
	Parent uint64 // the goroutine that started it
	Wait   Wait
}

// Family describes every goroutine, by its id. It stops the program meanwhile,
// for about ten microseconds a goroutine.
func Family() map[uint64]Relative {
	dump := make([]byte, min(longestDump, runtime.NumGoroutine()*8192))
	family := map[uint64]Relative{}
	for trace := range bytes.SplitSeq(dump[:runtime.Stack(dump, true)], []byte("\n\n")) {
		head, _, _ := bytes.Cut(trace, []byte("\n"))
		var id uint64
		var r Relative
		// A trace that is cut off, or has no parent, leaves a zero.
		_, _ = fmt.Sscanf(string(head), "goroutine %d", &id)
		if _, parent, ok := bytes.Cut(trace, []byte(" in goroutine ")); ok {
			_, _ = fmt.Sscanf(string(parent), "%d", &r.Parent)
		}
		if bytes.Contains(head, []byte("[sync.WaitGroup.Wait")) {
			r.Wait = GroupWait
		} else if bytes.Contains(head, []byte("[chan ")) {
			r.Wait = ChannelWait
		}
		family[id] = r
	}
	return family
}
