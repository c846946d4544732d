// Command poolgate demonstrates, sizes, inspects and controls gated pools.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/poolgate/poolgate/cmd/poolgate/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	// The first signal lets the command clean up, and a second one ends it.
	context.AfterFunc(ctx, stop)
	os.Exit(cli.Run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
