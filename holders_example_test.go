package poolgate_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"

	"github.com/poolgate/poolgate"
)

func ExampleGate_Holders() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 4})
	if err != nil {
		log.Fatal(err)
	}
	defer gate.Close()

	ctx := poolgate.WithOperation(context.Background(), "checkout")
	ctx = poolgate.WithLabels(ctx, slog.Int("order", 4711))
	lease, err := gate.Acquire(ctx) // a pool does this for each query or transaction
	if err != nil {
		log.Fatal(err)
	}
	defer lease.Release()

	for _, h := range gate.Holders() {
		fmt.Println(h.Operation, h.Class, h.Labels, h.State)
	}
	// Output: checkout default [order=4711] held
}
