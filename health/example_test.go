package health_test

import (
	"context"
	"fmt"
	"log"
	"net/http"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/health"
)

func Example() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 1}) // in a service, pool.Gate()
	if err != nil {
		log.Fatal(err)
	}
	defer gate.Close()
	checks, err := health.New(gate, health.Config{}) // in a service, add Probe: pool.DB().PingContext
	if err != nil {
		log.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /livez", checks.Liveness())
	mux.Handle("GET /readyz", checks.Readiness())
	mux.Handle("GET /healthz", checks.Dependency())

	ctx := context.Background()
	lease, err := gate.Acquire(ctx) // the pool is now full
	if err != nil {
		log.Fatal(err)
	}
	defer lease.Release()
	fmt.Println(checks.Check(ctx).Status, checks.Ready())
	// Output: busy <nil>
}
