package config_test

import (
	"fmt"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
)

func Example() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 20}) // or pool.Gate()
	if err != nil {
		panic(err)
	}
	manager, err := config.Manage(gate, config.Options{File: "testdata/poolgate.yml"})
	if err != nil {
		panic(err)
	}
	defer manager.Close()
	fmt.Println("from the file:", gate.Stats().MaxConns)

	if err := manager.EnterPhase("peak", 0, config.Author{Owner: "on-call", Reason: "the sale starts"}); err != nil {
		panic(err)
	}
	fmt.Println("at the peak:", gate.Stats().MaxConns)

	_, err = manager.Override(config.Override{
		Kind: config.Resize, Conns: 45, Expires: time.Now().Add(10 * time.Minute),
		Author: config.Author{Owner: "on-call", Reason: "the database is short of memory"},
	})
	fmt.Println("overridden:", gate.Stats().MaxConns, err)
	// Output:
	// from the file: 30
	// at the peak: 60
	// overridden: 45 <nil>
}

func ExampleCheck() {
	_, err := config.Check("poolgate.yml", []byte("max_con: 20\nmax_wait: 500\n"))
	fmt.Println(err)
	// Output:
	// poolgate.yml:1: max_con: unknown key; did you mean "max_conns"?
	// poolgate.yml:2: max_wait: is 500, with no unit; write 500ms or 500s
}
