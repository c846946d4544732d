// Command bench measures poolgate against other pools and limiters on
// throwaway servers, and writes the benchmark page from the results.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

// errMore has its own exit code, so that a shell loop can tell it from failure.
var errMore = errors.New("the time budget is spent; run the same command again for the rest")

const exitMore = 3

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := command().ExecuteContext(ctx)
	stop()
	if err == nil {
		return
	}
	fmt.Fprintln(os.Stderr, "bench:", err)
	if errors.Is(err, errMore) {
		os.Exit(exitMore)
	}
	os.Exit(1)
}

func command() *cobra.Command {
	root := &cobra.Command{
		Use:               "bench",
		Short:             "Measure poolgate against other pools and limiters",
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(runCommand(), costCommand(), sharedCommand(), processCommand(), spinCommand(), reportCommand())
	return root
}
