package poolgate_test

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
)

func newGate(tb testing.TB, cfg poolgate.Config) *poolgate.Gate {
	g, err := poolgate.New(cfg)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(g.Close)
	return g
}

func lease(ctx context.Context, b *testing.B, g *poolgate.Gate) *poolgate.Lease {
	l, err := g.Acquire(ctx)
	if err != nil {
		b.Fatal(err)
	}
	return l
}

// deep calls f with as many frames above it as a handler behind an ORM has.
//
//go:noinline
func deep(frames int, f func()) {
	if frames == 0 {
		f()
		return
	}
	deep(frames-1, f)
}

// queue makes n callers wait for as long as the gate stays full and open.
func queue(b *testing.B, g *poolgate.Gate, n int, call func()) {
	var wg sync.WaitGroup
	want := g.Stats().Waiting + n
	for range n {
		wg.Go(call)
	}
	for g.Stats().Waiting < want {
		time.Sleep(ms)
	}
	b.Cleanup(func() { g.Close(); wg.Wait() })
}

func BenchmarkLease(b *testing.B) {
	for _, operations := range []int{1, 1000} {
		b.Run(fmt.Sprint("operations=", operations), func(b *testing.B) {
			g := newGate(b, poolgate.Config{})
			var contexts []context.Context
			for i := range operations {
				ctx, cancel := context.WithTimeout(named(fmt.Sprint("operation ", i)), time.Hour)
				defer cancel()
				contexts = append(contexts, ctx)
			}
			b.ReportAllocs()
			deep(30, func() {
				for i := 0; b.Loop(); i++ {
					lease(contexts[i%operations], b, g).Release()
				}
			})
		})
	}
}

func BenchmarkRefusal(b *testing.B) {
	g := newGate(b, poolgate.Config{MaxConns: 1, MaxQueue: 1})
	held := make(chan *poolgate.Lease)
	go func() { l, _ := g.Acquire(background); held <- l }()
	defer (<-held).Release()
	queue(b, g, 1, func() { _, _ = g.Acquire(background) })
	b.ReportAllocs()
	deep(30, func() {
		for b.Loop() {
			if _, err := g.Acquire(background); err == nil {
				b.Fatal("a full gate granted a lease")
			}
		}
	})
}

// Each lease here is handed to a waiting goroutine. The channel is the least
// that any queue of goroutines can cost.
func BenchmarkHandOff(b *testing.B) {
	for _, waiters := range []int{10, 1000, 10_000} {
		relay := func(b *testing.B, take func() (release func())) {
			var left atomic.Int64
			var started, done sync.WaitGroup
			release := take()
			left.Store(int64(b.N))
			started.Add(waiters)
			for range waiters {
				done.Go(func() {
					for started.Done(); ; {
						release := take()
						n := left.Add(-1)
						if n == 0 {
							b.StopTimer()
						}
						if release(); n <= 0 {
							return
						}
					}
				})
			}
			started.Wait()
			b.ResetTimer()
			release()
			done.Wait()
		}
		b.Run(fmt.Sprint("gate/waiters=", waiters), func(b *testing.B) {
			g := newGate(b, poolgate.Config{MaxConns: 1})
			relay(b, func() func() { return lease(background, b, g).Release })
		})
		b.Run(fmt.Sprint("channel/waiters=", waiters), func(b *testing.B) {
			slot := make(chan struct{}, 1)
			relay(b, func() func() { slot <- struct{}{}; return func() { <-slot } })
		})
	}
}

func BenchmarkWaiterSize(b *testing.B) {
	const waiters = 10_000
	for b.Loop() {
		g := newGate(b, poolgate.Config{MaxConns: 1})
		held := lease(background, b, g)
		var goroutines sync.WaitGroup
		begin := make(chan struct{})
		for range waiters {
			goroutines.Go(func() { <-begin; _, _ = g.Acquire(b.Context()) })
		}
		time.Sleep(100 * ms)
		before := heapInUse()
		for close(begin); g.Stats().Waiting < waiters; {
			runtime.Gosched()
		}
		b.ReportMetric((heapInUse()-before)/waiters, "B/waiter")
		g.Close()
		held.Release()
		goroutines.Wait()
	}
}

func BenchmarkStateAfterAMillionLabels(b *testing.B) {
	for b.Loop() {
		b.ReportMetric(stateAfter(b, 1_000_000)/1e6, "MB")
	}
}
