package sqlgate_test

import (
	"context"
	"database/sql/driver"
	"fmt"
	"log"

	_ "modernc.org/sqlite"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/sqlgate"
)

func ExampleOpen() {
	pool, err := sqlgate.Open("sqlite", ":memory:", poolgate.Config{MaxConns: 1})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	var answer int
	err = pool.DB().QueryRow("select 6 * ?", 7).Scan(&answer)
	fmt.Println(answer, err, pool.Gate().Stats().Admitted)
	// Output: 42 <nil> 1
}

func ExampleOpenOn() {
	orders, err := sqlgate.Open("sqlite", "file:orders?mode=memory&cache=shared", poolgate.Config{MaxConns: 4})
	if err != nil {
		log.Fatal(err)
	}
	defer orders.Close()
	audit, err := sqlgate.OpenOn(orders.Gate(), "sqlite", "file:audit?mode=memory&cache=shared")
	if err != nil {
		log.Fatal(err)
	}
	defer audit.Close()

	fmt.Println(orders.DB().Ping(), audit.DB().Ping())
	stats := orders.Gate().Stats()
	fmt.Println(stats.Conns.Open, "of", stats.MaxConns)
	// Output:
	// <nil> <nil>
	// 2 of 4
}

func ExampleRaw() {
	ctx := context.Background()
	pool, err := sqlgate.Open("sqlite", ":memory:", poolgate.Config{MaxConns: 1})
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
		fmt.Printf("%T\n", c)
		return nil
	}))
	// Output:
	// *sqlite.conn
	// <nil>
}
