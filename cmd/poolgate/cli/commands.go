package cli

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/ctl"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/doctor"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/drill"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/incident"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/plan"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/top"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/vetcmd"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/watch"
)

// The help lists commands in the order in which they are added.
func init() { cobra.EnableCommandSorting = false }

// Command returns the root of the command tree.
func Command() *cobra.Command {
	root := &cobra.Command{
		Use:           "poolgate",
		Short:         "Keep a service useful when its database pool is full",
		Example:       "  poolgate drill    see a plain pool and a gated one under overload",
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("poolgate {{.Version}}\n")
	root.AddCommand(
		drill.Command(),
		plan.Command(),
		doctor.Command(),
		top.Command(),
		ctl.Command(),
		incident.Command(),
		watch.Command(),
		vetcmd.Command(),
		&cobra.Command{
			Use:   "version",
			Short: "Print the version",
			Args:  cobra.NoArgs,
			Run:   func(cmd *cobra.Command, _ []string) { fmt.Fprintln(cmd.OutOrStdout(), "poolgate", root.Version) },
		},
	)
	return root
}

// version names the tag or commit that Go stamped, and what it was built with.
func version() string {
	stamp := "(devel)"
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		stamp = info.Main.Version
	}
	return fmt.Sprintf("%s %s %s/%s", stamp, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}
