package fallback_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/fallback"
	"github.com/poolgate/poolgate/pgxgate"
)

func ExampleReads() {
	ctx := context.Background()
	open := func(variable string, size int) *pgxpool.Pool {
		pool, err := pgxgate.Open(ctx, os.Getenv(variable), poolgate.Config{MaxConns: size})
		if err != nil {
			log.Fatal(err)
		}
		return pool.Pgx()
	}
	primary, replica, offline := open("DATABASE_URL", 20), open("REPLICA_URL", 4), open("OFFLINE_URL", 2)
	defer primary.Close()
	defer replica.Close()
	defer offline.Close()

	reads, err := fallback.NewPgx(primary, fallback.Config[*pgxpool.Pool]{
		Replicas: []fallback.Replica[*pgxpool.Pool]{
			{DB: replica},
			{DB: offline, Classes: []poolgate.Class{poolgate.Batch}},
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer reads.Close()

	var orders int
	err = reads.Read(ctx, 2*time.Second, func(ctx context.Context, db *pgxpool.Pool) error {
		return db.QueryRow(ctx, "SELECT count(*) FROM orders").Scan(&orders)
	})
	fmt.Println(orders, err)
}

func ExampleCache() {
	ctx := context.Background()
	reads, err := fallback.New(new(sql.DB), fallback.Config[*sql.DB]{})
	if err != nil {
		log.Fatal(err)
	}
	defer reads.Close()

	var overload error
	prices, err := fallback.NewCache(reads, fallback.CacheConfig{}, func(_ context.Context, _ *sql.DB, _ string) (int, error) {
		return 499, overload // query the pool here
	})
	if err != nil {
		log.Fatal(err)
	}
	item, err := prices.Get(ctx, "tea", fallback.Freshness{})
	fmt.Println(item.Value, item.Stale, err)

	overload = &poolgate.Refusal{Reason: poolgate.ReasonShedding}
	item, err = prices.Get(ctx, "tea", fallback.Freshness{MaxStale: time.Minute})
	fmt.Println(item.Value, item.Stale, err)
	_, err = prices.Get(ctx, "tea", fallback.Freshness{})
	fmt.Println(errors.Is(err, poolgate.ErrOverloaded))
	// Output:
	// 499 false <nil>
	// 499 true <nil>
	// true
}
