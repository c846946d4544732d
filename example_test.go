package poolgate_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/poolgate/poolgate"
)

// A refusal says why, and that nothing was sent.
func ExampleRefusal() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 1, MaxWait: 10 * time.Millisecond})
	if err != nil {
		log.Fatal(err)
	}
	defer gate.Close()
	lease, err := gate.Acquire(poolgate.WithOperation(context.Background(), "export"))
	if err != nil {
		log.Fatal(err)
	}
	defer lease.Release()

	_, err = gate.Acquire(context.Background())
	if refusal, ok := errors.AsType[*poolgate.Refusal](err); ok {
		fmt.Println(refusal.Reason, refusal.Running, "in use by", refusal.Holders[0].Operation)
	}
	// Output: max_wait 1 in use by export
}

// A reserve lets payments through a pool that other work has filled.
func ExampleWithClass() {
	gate, err := poolgate.New(poolgate.Config{
		MaxConns: 2,
		Classes: map[poolgate.Class]poolgate.ClassConfig{
			poolgate.Critical: {Reserve: 1, MaxWait: 100 * time.Millisecond, MaxStatement: 400 * time.Millisecond, Margin: 150 * time.Millisecond},
			poolgate.Batch:    {MaxWait: time.Millisecond},
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer gate.Close()
	for _, class := range []poolgate.Class{poolgate.Batch, poolgate.Batch, poolgate.Critical} {
		lease, err := gate.Acquire(poolgate.WithClass(context.Background(), class))
		fmt.Println(class, "admitted:", err == nil)
		if err == nil {
			defer lease.Release()
		}
	}
	// Output:
	// batch admitted: true
	// batch admitted: false
	// critical admitted: true
}

func ExampleGate_Update() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 20})
	if err != nil {
		log.Fatal(err)
	}
	defer gate.Close()
	err = gate.Update(func(c *poolgate.Config) {
		c.MaxConns = 2
		c.Classes[poolgate.Critical] = poolgate.ClassConfig{Reserve: 3}
	})
	fmt.Println(err)
	fmt.Println(gate.Config().MaxConns)
	// Output:
	// poolgate: Config.Classes: Reserve adds up to 3; want at most MaxConns, which is 2
	// 20
}
