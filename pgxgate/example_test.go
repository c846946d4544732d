package pgxgate_test

import (
	"context"
	"errors"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/pgxgate"
)

func ExampleOpen() {
	ctx := context.Background()
	pool, err := pgxgate.Open(ctx, os.Getenv("DATABASE_URL"), poolgate.Config{MaxConns: 20})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	var now time.Time
	err = pool.Pgx().QueryRow(ctx, "select now()").Scan(&now)
	if errors.Is(err, poolgate.ErrOverloaded) {
		log.Print("nothing was sent: ", err)
	}
}

func ExampleNew() {
	ctx := context.Background()
	config, err := pgxpool.ParseConfig(os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, "set search_path to shop")
		return err
	}
	pool, err := pgxgate.New(ctx, config, poolgate.Config{})
	if err != nil {
		log.Fatal(err)
	}

	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if err := pool.Shutdown(ctx); err != nil {
		log.Print(err) // names the code that still held a connection
	}
}

func ExamplePool_Reads() {
	ctx := context.Background()
	pool, err := pgxgate.Open(ctx, os.Getenv("DATABASE_URL"), poolgate.Config{MaxConns: 8})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	// If all 8 connections are busy, this is sent together with the other reads that wait.
	var name string
	if err := pool.Reads().QueryRow(ctx, "select name from users where id = $1", 42).Scan(&name); err != nil {
		log.Print(err)
	}
}
