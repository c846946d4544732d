package outbox_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"os"
	"os/signal"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/outbox"
	"github.com/poolgate/poolgate/retry"
	"github.com/poolgate/poolgate/sqlgate"
)

func Example() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	pool, err := sqlgate.Open("mysql", os.Getenv("DATABASE_URL"), poolgate.Config{MaxConns: 20})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	db, err := retry.New(pool.DB(), retry.Config{})
	if err != nil {
		log.Fatal(err)
	}
	box, err := outbox.New(db, outbox.Config{})
	if err != nil {
		log.Fatal(err)
	}
	if err := box.Migrate(ctx); err != nil {
		log.Fatal(err)
	}

	err = db.Tx(ctx, func(ctx context.Context, tx *sql.Tx) error {
		if _, err := tx.ExecContext(ctx, "UPDATE orders SET paid = true WHERE id = ?", 42); err != nil {
			return err
		}
		return box.Add(ctx, tx, outbox.Message{Topic: "order.paid", Key: "order-42", Payload: []byte(`{"id":42}`)})
	})
	if err != nil {
		log.Fatal(err)
	}

	err = box.Relay(ctx, func(_ context.Context, d outbox.Delivery) error {
		_, err := fmt.Printf("%s %s %s\n", d.ID, d.Topic, d.Payload) // publish it here
		return err
	})
	if err != nil {
		log.Print(err)
	}
}
