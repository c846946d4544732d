package retry_test

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/retry"
	"github.com/poolgate/poolgate/sqlgate"
)

func Example() {
	pool, err := sqlgate.Open("mysql", os.Getenv("DATABASE_URL"), poolgate.Config{MaxConns: 20})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	db, err := retry.New(pool.DB(), retry.Config{})
	if err != nil {
		log.Fatal(err)
	}

	err = db.Tx(context.Background(), func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "UPDATE accounts SET cents = cents - ? WHERE id = ?", 500, 7)
		return err
	})
	switch {
	case errors.Is(err, retry.ErrOutcomeUnknown):
		fmt.Println("it may have committed")
	case err != nil:
		fmt.Println("it did not commit:", err)
	}
}

// A lost answer to COMMIT becomes a success if the order is there.
func ExampleOptions_confirm() {
	var (
		pool    *sql.DB
		db      *retry.DB[*sql.Tx] // from retry.New(pool, ...)
		orderID = rand.Text()
	)
	confirming := db.With(retry.Options{Confirm: func(ctx context.Context) (found bool, err error) {
		err = pool.QueryRowContext(ctx, "SELECT count(*) > 0 FROM orders WHERE id = ?", orderID).Scan(&found)
		return found, err
	}})
	err := confirming.Tx(context.Background(), func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "INSERT INTO orders (id) VALUES (?)", orderID)
		return err
	})
	fmt.Println(err)
}

// Two layers of reads that each allow three attempts make three, not nine.
func ExampleDB_Do() {
	db, err := retry.New(new(sql.DB), retry.Config{MaxAttempts: 3})
	if err != nil {
		log.Fatal(err)
	}
	db = db.With(retry.Options{ReadOnly: true})
	attempts := 0
	err = db.Do(context.Background(), func(ctx context.Context) error {
		return db.Do(ctx, func(context.Context) error {
			attempts++
			return &pgconn.PgError{Severity: "ERROR", Code: "40P01", Message: "deadlock detected"}
		})
	})
	fmt.Println(attempts, err)
	// Output: 3 ERROR: deadlock detected (SQLSTATE 40P01)
}
