package cli

import (
	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/internal/cli/ctl"
	"github.com/poolgate/poolgate/internal/cli/doctor"
	"github.com/poolgate/poolgate/internal/cli/drill"
	"github.com/poolgate/poolgate/internal/cli/incident"
	"github.com/poolgate/poolgate/internal/cli/plan"
	"github.com/poolgate/poolgate/internal/cli/top"
	"github.com/poolgate/poolgate/internal/cli/vetcmd"
	"github.com/poolgate/poolgate/internal/cli/watch"
)

// commands returns the subcommands in the order of the help.
func commands() []*cobra.Command {
	return []*cobra.Command{
		drill.Command(),
		plan.Command(),
		doctor.Command(),
		top.Command(),
		ctl.Command(),
		incident.Command(),
		watch.Command(),
		vetcmd.Command(),
	}
}
