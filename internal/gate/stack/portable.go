//go:build !(amd64 || arm64) || !gc || purego

package stack

import "runtime"

func walk(pcs *[depth]uintptr) int { return runtime.Callers(3, pcs[:]) }

// Goroutine returns the id of the calling goroutine.
func Goroutine() uint64 { return slowGoroutine() }
