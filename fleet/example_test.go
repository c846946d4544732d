package fleet_test

import (
	"context"
	"log"
	"os"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/fleet"
	"github.com/poolgate/poolgate/pgxgate"
)

func ExampleJoin() {
	ctx := context.Background()
	pool, err := pgxgate.Open(ctx, os.Getenv("DATABASE_URL"), poolgate.Config{MaxConns: 200})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	member, err := fleet.Join(ctx, pool.Gate(), fleet.Config{Budget: 280, MaxInstances: 12})
	if err != nil {
		log.Fatal(err)
	}
	defer member.Close()

	// Serve as usual, through pool.Pgx() or pool.DB().
}

// With a manager, an override that is published on any instance binds them all.
func ExampleConfig_overrides() {
	ctx := context.Background()
	pool, err := pgxgate.Open(ctx, os.Getenv("DATABASE_URL"), poolgate.Config{MaxConns: 200})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	manager, err := config.Manage(pool.Gate(), config.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer manager.Close()

	member, err := fleet.Join(ctx, pool.Gate(), fleet.Config{Budget: 280, MaxInstances: 12, Manager: manager})
	if err != nil {
		log.Fatal(err)
	}
	defer member.Close()
}
