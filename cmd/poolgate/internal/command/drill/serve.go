package drill

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/drill"
	"github.com/poolgate/poolgate/lab/scenario"
)

func (f *flags) addServe(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&f.serve, "serve", false, "show the admin page of a gated pool under load, until Ctrl-C")
	cmd.Flags().StringVar(&f.listen, "listen", "127.0.0.1:0", "with --serve, the `address` of the page; port 0 picks a free one")
	// Load with no end goes only to a throwaway database.
	for _, other := range []string{"dsn", "json", "html"} {
		cmd.MarkFlagsMutuallyExclusive("serve", other)
	}
}

func (f *flags) runServe(cmd *cobra.Command, d drill.Drill) error {
	if !f.serve {
		return errors.New("--listen needs --serve")
	}
	if tour := drill.Tour(); !cmd.Flags().Changed("scenario") {
		d.Scenarios = []scenario.Scenario{tour.Scaled(scenario.Scale{Pool: float64(f.maxConns) / float64(tour.Pool)})}
	}
	// One pool serves them all, and its distance from the server cannot change.
	if d.Scenarios = slices.DeleteFunc(d.Scenarios, func(s scenario.Scenario) bool { return s.RoundTrip > 0 }); len(d.Scenarios) == 0 {
		return errors.New("--serve cannot add the round trip that this scenario needs; run it without --serve")
	}
	listener, err := net.Listen("tcp", f.listen)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	defer listener.Close()
	if d.Target, err = f.target(cmd.Context(), d); err != nil {
		return err
	}
	fmt.Fprintf(cmd.OutOrStdout(), "Database: %v\n", d.Target)
	if err = f.keepRunnable(&d, cmd.ErrOrStderr()); err == nil {
		err = d.Serve(cmd.Context(), listener, cmd.OutOrStdout())
	}
	return errors.Join(err, d.Target.Close())
}
