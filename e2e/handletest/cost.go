package handletest

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Call is one piece of work to be timed.
type Call func(context.Context) error

// ReportCost gives a plain and a gated pool short turns in alternation, so that
// the machine's drift hits both alike. Each iteration is a pair of turns, and
// the figures are medians.
func ReportCost(b *testing.B, callers int, plain, gated Call) {
	b.Helper()
	for range 2 {
		rate(b, plain, callers)
		rate(b, gated, callers)
	}
	var plains, ratios []float64
	for b.Loop() {
		p := rate(b, plain, callers)
		plains, ratios = append(plains, p), append(ratios, rate(b, gated, callers)/p)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(plains), "plain-calls/s")
	b.ReportMetric(median(ratios), "gated/plain")
}

// rate returns the calls per second of one turn.
func rate(b *testing.B, call Call, callers int) float64 {
	const turn = 50 * time.Millisecond
	var calls atomic.Int64
	var wg sync.WaitGroup
	start := time.Now()
	for range callers {
		wg.Go(func() {
			for time.Since(start) < turn {
				ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
				if err := call(ctx); err != nil {
					b.Error(err)
				}
				cancel()
				calls.Add(1)
			}
		})
	}
	wg.Wait()
	return float64(calls.Load()) / time.Since(start).Seconds()
}

func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}
