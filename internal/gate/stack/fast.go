//go:build (amd64 || arm64) && gc && !purego

package stack

// walk fills pcs with return addresses. It reads only inside the goroutine's
// stack, so a frame without a frame pointer ends the walk and no more.
//
//go:noescape
func walk(pcs *[depth]uintptr) int

// descriptorWord returns the ith word of the running goroutine's descriptor.
func descriptorWord(i int) uint64

// The descriptor is about twice this many words long.
const wordsSearched = 28

// idWord is where the descriptor keeps the goroutine's id. It moves between Go
// releases, so it is found by comparing with the runtime's own answer.
var idWord = findIDWord()

func findIDWord() int {
	const goroutines = 3
	var matches [wordsSearched]int
	for range goroutines {
		done := make(chan struct{})
		go func() {
			defer close(done)
			id := slowGoroutine()
			for i := range matches {
				if descriptorWord(i) == id {
					matches[i]++
				}
			}
		}()
		<-done
	}
	for i, n := range matches {
		if n == goroutines {
			return i
		}
	}
	return -1
}

// Goroutine returns the id of the calling goroutine.
func Goroutine() uint64 {
	if idWord < 0 {
		return slowGoroutine()
	}
	return descriptorWord(idWord)
}
