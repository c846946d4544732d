package metrics

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
)

func TestOperationSeriesAreBoundedAndNeverStepBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, err := poolgate.New(poolgate.Config{})
		if err != nil {
			t.Fatal(err)
		}
		defer gate.Close()
		call := func(name string, hold time.Duration) {
			lease, err := gate.Acquire(poolgate.WithOperation(t.Context(), name))
			if err != nil {
				t.Fatal(err)
			}
			time.Sleep(hold)
			lease.Release()
		}
		reader, seen, calls := NewReader(gate, Config{MaxOperations: 10}), map[string]float64{}, 0.0
		// Names never repeat, and in time the gate retires the old ones.
		for round := range 6 {
			for i := range 600 {
				call(fmt.Sprint("order ", round, " ", i), time.Millisecond)
			}
			if calls += 600; round >= 2 {
				call("late and slow", time.Second)
				calls++
			}
			sum := 0.0
			for _, s := range reader.Read().Samples {
				if s.Family != opAdmitted {
					continue
				}
				if s.Value < seen[s.Labels[0]] {
					t.Errorf("%v fell to %v", s.Labels, s.Value)
				}
				seen[s.Labels[0]], sum = s.Value, sum+s.Value
			}
			if sum != calls {
				t.Errorf("the series add up to %v of %v calls", sum, calls)
			}
			time.Sleep(2 * time.Minute)
		}
		if len(seen) > 11 || seen["late and slow"] != 4 {
			t.Errorf("series: %v", seen)
		}
	})
}
