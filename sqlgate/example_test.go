package sqlgate_test

import (
	"context"
	"database/sql/driver"
	"fmt"
	"log"
	"os"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/sqlgate"
)

func ExampleOpen() {
	pool, err := sqlgate.Open("pgx", os.Getenv("DATABASE_URL"), poolgate.Config{MaxConns: 20})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	var answer int
	err = pool.DB().QueryRow("select 6 * $1", 7).Scan(&answer)
	fmt.Println(answer, err, pool.Gate().Stats().Admitted) // 42 <nil> 1
}

func ExampleOpenOn() {
	orders, err := sqlgate.Open("pgx", os.Getenv("ORDERS_URL"), poolgate.Config{MaxConns: 4})
	if err != nil {
		log.Fatal(err)
	}
	defer orders.Close()
	audit, err := sqlgate.OpenOn(orders.Gate(), "pgx", os.Getenv("AUDIT_URL"))
	if err != nil {
		log.Fatal(err)
	}
	defer audit.Close()

	fmt.Println(orders.DB().Ping(), audit.DB().Ping())
	stats := orders.Gate().Stats()
	fmt.Println(stats.Conns.Open, "of", stats.MaxConns) // 2 of 4
}

func ExampleRaw() {
	ctx := context.Background()
	pool, err := sqlgate.Open("pgx", os.Getenv("DATABASE_URL"), poolgate.Config{MaxConns: 20})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	conn, err := pool.DB().Conn(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	fmt.Println(sqlgate.Raw(ctx, conn, func(c driver.Conn) error {
		fmt.Printf("%T\n", c) // *stdlib.Conn
		return nil
	}))
}
