package inbound_test

import (
	"context"
	"fmt"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/inbound"
)

// An adapter for a framework whose handlers return an error. The second request
// arrives while the first holds the only place.
func Example() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 20}) // or pool.Gate()
	if err != nil {
		panic(err)
	}
	defer gate.Close()
	guard, err := inbound.New(gate, inbound.Config{MaxInFlight: map[poolgate.Class]int{poolgate.Default: 1}})
	if err != nil {
		panic(err)
	}

	serve := func(ctx context.Context, method string, handler func(context.Context) error) {
		ctx, end, err := guard.Enter(ctx, inbound.Work{}, inbound.Request{Route: method})
		defer end()
		if err == nil {
			err = handler(ctx)
		}
		if err == nil {
			fmt.Println(method, "succeeded")
		} else if advice, refused := inbound.Explain(ctx, err); refused {
			fmt.Println(method, "was refused; safe to send again:", advice.Repeatable)
		} else {
			fmt.Println(method, "failed")
		}
	}

	serve(context.Background(), "Orders.Place", func(context.Context) error {
		serve(context.Background(), "Orders.List", func(context.Context) error { return nil })
		return nil
	})
	// Output:
	// Orders.List was refused; safe to send again: true
	// Orders.Place succeeded
}
