package idempotent_test

import (
	"context"
	"fmt"
	"io/fs"
	"log"
	"os"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/idempotent"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/retry"
	"github.com/poolgate/poolgate/retry/pgxretry"
)

func Example() {
	ctx := context.Background()
	pool, err := pgxgate.Open(ctx, os.Getenv("DATABASE_URL"), poolgate.Config{MaxConns: 20})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	db, err := pgxretry.New(pool.Pgx(), retry.Config{})
	if err != nil {
		log.Fatal(err)
	}
	keys, err := idempotent.New(db, idempotent.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer keys.Close()
	if err := keys.Migrate(ctx); err != nil {
		log.Fatal(err)
	}

	type Receipt struct{ Balance int64 }
	req := idempotent.Request{Key: "8e03978e", Scope: "customer-7", Payload: []byte(`{"cents":500}`)}
	for range 2 { // charges once
		receipt, replayed, err := idempotent.Do(ctx, keys, req, func(ctx context.Context, tx pgx.Tx) (r Receipt, err error) {
			err = tx.QueryRow(ctx, "UPDATE accounts SET cents = cents - 500 WHERE id = 7 RETURNING cents").Scan(&r.Balance)
			return r, err
		})
		fmt.Println(receipt, replayed, err)
	}
}

func ExampleMigrations() {
	names, _ := fs.Glob(idempotent.Migrations(), "*/*")
	fmt.Println(strings.Join(names, "\n"))
	// Output:
	// mysql/0001_poolgate_idempotency.up.sql
	// postgres/0001_poolgate_idempotency.up.sql
}
