package metrics_test

import (
	"fmt"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/metrics"
)

// An exporter that writes the gauges of each class as StatsD lines.
func Example() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 20}) // or pool.Gate()
	if err != nil {
		panic(err)
	}
	defer gate.Close()
	reader := metrics.NewReader(gate, metrics.Config{})

	for _, s := range reader.Read().Samples {
		if s.Kind == metrics.Gauge && len(s.Labels) == 1 && s.Family.Labels[0] == "class" {
			fmt.Printf("poolgate.%s.%s:%g|g\n", s.Labels[0], s.Name, s.Value)
		}
	}
	// Unordered output:
	// poolgate.default.running:0|g
	// poolgate.default.waiting:0|g
	// poolgate.default.paused:0|g
	// poolgate.default.shedding:0|g
}
