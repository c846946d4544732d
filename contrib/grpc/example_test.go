package grpcgate_test

import (
	"context"
	"log"
	"time"

	"google.golang.org/grpc"

	"github.com/poolgate/poolgate"
	grpcgate "github.com/poolgate/poolgate/contrib/grpc"
)

func Example() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 20}) // in a service, pool.Gate()
	if err != nil {
		log.Fatal(err)
	}
	defer gate.Close()

	guard, err := grpcgate.New(gate, grpcgate.Config{
		Timeout: 2 * time.Second,
		Classify: func(_ context.Context, method string) grpcgate.Work {
			if method == "/shop.Orders/Place" {
				return grpcgate.Work{Class: poolgate.Critical}
			}
			return grpcgate.Work{}
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(guard.Unary), grpc.ChainStreamInterceptor(guard.Stream))
	defer server.Stop()
	// Output:
}
