// Package versus benchmarks a helper beside the same work done without it.
package versus

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"
)

// Call does one piece of work, for a caller numbered from zero.
type Call func(ctx context.Context, caller int) error

// Run has the callers do the two in short turns, so that drift in the machine's
// speed cancels out. It reports medians over the pairs of turns: the time that
// passes for each call, and how much the helper adds.
func Run(b *testing.B, callers int, without, with Call) {
	ctx, cancel := context.WithTimeout(b.Context(), time.Hour)
	defer cancel()
	var micros [2][]float64
	var added []float64
	for b.Loop() {
		// A fixed rhythm would fall into step with the garbage collector.
		calls := 2 + (3+rand.N(20))/callers
		var took [2]float64
		for _, i := range rand.Perm(2) {
			start := time.Now()
			if err := turn(ctx, callers, calls, []Call{without, with}[i]); err != nil {
				b.Fatal(err)
			}
			took[i] = float64(time.Since(start)) / float64(time.Microsecond) / float64(calls*callers)
			micros[i] = append(micros[i], took[i])
		}
		added = append(added, 100*(took[1]/took[0]-1))
	}
	b.ReportMetric(0, "ns/op")
	for unit, values := range map[string][]float64{"µs-without": micros[0], "µs-with": micros[1], "%added": added} {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
	}
}

func turn(ctx context.Context, callers, calls int, call Call) error {
	repeat := func(caller int) (err error) {
		for n := 0; n < calls && err == nil; n++ {
			err = call(ctx, caller)
		}
		return err
	}
	if callers == 1 {
		return repeat(0)
	}
	var wg sync.WaitGroup
	errs := make([]error, callers)
	for caller := range callers {
		wg.Go(func() { errs[caller] = repeat(caller) })
	}
	wg.Wait()
	return errors.Join(errs...)
}
