package ctl

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

const cancelHelp = `Take back every connection that an operation holds now. Its statements are
stopped and its open transactions roll back. A COMMIT that is under way is left
to finish.

Later calls run as usual. To keep them out, run ctl block first.`

func (c *ctl) cancel() *cobra.Command {
	return c.changing(&cobra.Command{
		Use: "cancel OPERATION", Short: "Stop an operation's statements and roll back its transactions", Long: cancelHelp,
		Args: cobra.ExactArgs(1), ValidArgsFunction: c.complete(operationNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			return c.change(cmd, mainPool, adminclient.Cancel(adminapi.CancelRequest{Operation: args[0], Author: c.by}), func(change adminapi.Change) string {
				return fmt.Sprintf("cancelled %s: stopped %s", args[0], inspect.Count(change.Cancelled, "call"))
			})
		},
	})
}
