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
	GroupWait        // for a sync.WaitGroup, or for an errgroup or its limit
)

// Relative describes one goroutine.
type Relative struct {
	Parent uint64 // the goroutine that started it
	Wait   Wait
	// Helper is set for one that the standard library or a driver started, to watch a context.
	Helper bool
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
		_, creator, _ := bytes.Cut(trace, []byte("\ncreated by "))
		r.Helper = bytes.HasPrefix(creator, []byte("database/sql.")) || bytes.HasPrefix(creator, []byte("context.")) ||
			bytes.HasPrefix(creator, []byte("github.com/lib/pq.")) || bytes.HasPrefix(creator, []byte("github.com/go-sql-driver/"))
		if bytes.Contains(head, []byte("[sync.WaitGroup.Wait")) || bytes.Contains(trace, []byte("errgroup.(*Group).Go(")) {
			r.Wait = GroupWait
		} else if bytes.Contains(head, []byte("[chan ")) {
			r.Wait = ChannelWait
		}
		family[id] = r
	}
	return family
}
