package metrics

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestOperationSeriesAreBoundedAndNeverStepBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, err := poolgate.New(poolgate.Config{})
		Must(t, err)
		defer gate.Close()
		call := func(name string, hold time.Duration) {
			lease, err := gate.Acquire(poolgate.WithOperation(t.Context(), name))
			Must(t, err)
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
			Equal(t, "the sum of the series", sum, calls)
			time.Sleep(2 * time.Minute)
		}
		if len(seen) > 11 || seen["late and slow"] != 4 {
			t.Errorf("series: %v", seen)
		}
	})
}
