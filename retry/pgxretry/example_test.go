package pgxretry_test

import (
	"context"
	"database/sql"
	"log"
	"os"

	"github.com/jackc/pgx/v5"

	"github.com/poolgate/poolgate"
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

	serializable := db.With(retry.Options{Isolation: sql.LevelSerializable})
	err = serializable.Tx(ctx, func(ctx context.Context, tx pgx.Tx) error {
		_, err := tx.Exec(ctx, "UPDATE accounts SET cents = cents - $1 WHERE id = $2", 500, 7)
		return err
	})
	if err != nil {
		log.Print(err)
	}
}
