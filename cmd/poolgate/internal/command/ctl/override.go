package ctl

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// duration is a flag that reads as a duration in the config file does.
type duration time.Duration

func (d *duration) Type() string { return "duration" }

func (d *duration) String() string {
	if *d == 0 {
		return "0" // the help then shows no default
	}
	return time.Duration(*d).String()
}

func (d *duration) Set(text string) error {
	parsed, err := strictyaml.ParseDuration(text)
	if err != nil {
		return fmt.Errorf("it %w", err)
	}
	if parsed <= 0 || parsed > config.MaxDuration {
		return fmt.Errorf("want more than zero and at most %v", config.MaxDuration)
	}
	*d = duration(parsed)
	return nil
}

func (c *ctl) overrideCommands() []*cobra.Command {
	return []*cobra.Command{
		c.override(config.PauseClass, "pause CLASS", "Make a class's work wait", c.complete(classNames)),
		c.override(config.CapClass, "cap CLASS CONNS", "Cap a class's connections", c.complete(classNames)),
		c.override(config.BlockOperation, "block OPERATION", "Refuse an operation", c.complete(operationNames)),
		c.override(config.CapOperation, "cap-operation OPERATION CONNS", "Cap an operation's connections", c.complete(operationNames)),
		c.override(config.LimitWait, "limit-wait OPERATION TIME", "Limit an operation's wait for a connection", c.complete(operationNames)),
		c.override(config.LimitStatement, "limit-statement OPERATION TIME", "Limit each statement of an operation", c.complete(operationNames)),
		c.override(config.Resize, "resize CONNS", "Set the pool's size", cobra.NoFileCompletions),
		c.override(config.FreezeRetries, "freeze-retries", "Refuse repeated requests and stop retries", cobra.NoFileCompletions),
		c.override(config.ForceBreaker, "breaker open|closed", "Force the circuit breaker", choices("open", "closed")),
		c.override(config.Drain, "drain", "Refuse new work, except the admin class's", cobra.NoFileCompletions),
		c.override(config.SetMode, "mode enforce|observe|off", "Switch the gate's mode", choices("enforce", "observe", "off")),
	}
}

// override reads its arguments as the words of use name them.
func (c *ctl) override(kind config.Kind, use, short string, complete cobra.CompletionFunc) *cobra.Command {
	names := strings.Fields(use)[1:]
	lasts, publish := duration(15*time.Minute), false
	cmd := c.changing(&cobra.Command{Use: use, Short: short, Args: cobra.ExactArgs(len(names)), ValidArgsFunction: complete})
	cmd.Flags().Var(&lasts, "for", "time after which it reverts")
	cmd.Flags().BoolVar(&publish, "publish", false, "send it through the fleet's store to every member, even ones that start later")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		o := config.Override{ID: config.NewID(), Kind: kind, Author: c.by, Expires: time.Now()}
		for i, arg := range args {
			if err := setArgument(&o, names[i], arg); err != nil {
				return err
			}
		}
		if err := o.Validate(); err != nil {
			return exitf(exitUsage, "%v", err)
		}
		request := adminapi.OverrideRequest{
			ID: o.ID, Kind: kind, Target: o.Target, Conns: o.Conns, Limit: adminapi.Seconds(o.LimitSeconds),
			For: adminapi.SecondsOf(time.Duration(lasts)), Publish: publish, Author: c.by,
		}
		return c.change(cmd, mainPool, adminclient.Override(request), func(adminapi.Change) string {
			return fmt.Sprintf("%v for %v (to end it sooner: ctl clear %s)", o, &lasts, o.ID)
		})
	}
	return cmd
}

func setArgument(o *config.Override, name, arg string) (err error) {
	switch name {
	case "CONNS":
		if o.Conns, err = strconv.Atoi(arg); err != nil {
			return exitf(exitUsage, "CONNS is %.40q; want a whole number from 1 to a million", arg)
		}
	case "TIME":
		limit, err := strictyaml.ParseDuration(arg)
		if err != nil {
			return exitf(exitUsage, "TIME %v", err)
		}
		o.LimitSeconds = limit.Seconds()
	default:
		o.Target = arg
	}
	return nil
}

func (c *ctl) clear() *cobra.Command {
	return c.changing(&cobra.Command{
		Use: "clear ID", Short: "End an override now", Args: cobra.ExactArgs(1), ValidArgsFunction: c.complete(overrideIDs),
		RunE: func(cmd *cobra.Command, args []string) error {
			var found atomic.Bool // if no instance had it, the ID is wrong
			err := c.change(cmd, everyPool, func(client *adminclient.Client, ctx context.Context) (adminapi.Change, error) {
				change, err := adminclient.Clear(adminapi.ClearRequest{ID: args[0], Author: c.by})(client, ctx)
				found.CompareAndSwap(false, change.ID != "")
				return change, err
			}, func(change adminapi.Change) string {
				if change.ID == "" {
					return "has no such override"
				}
				return "cleared " + change.ID
			})
			if err == nil && !found.Load() {
				return exitf(exitFailed, "no instance has the override %q; see ctl overrides", args[0])
			}
			return err
		},
	})
}

func (c *ctl) phase() *cobra.Command {
	var lasts duration
	cmd := c.changing(&cobra.Command{
		Use: "phase NAME", Short: `Enter a phase, or "normal" to end one`, Args: cobra.ExactArgs(1), ValidArgsFunction: c.complete(phaseNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			return c.change(cmd, mainPool, adminclient.EnterPhase(adminapi.PhaseRequest{Phase: args[0], For: adminapi.SecondsOf(time.Duration(lasts)), Author: c.by}), func(adminapi.Change) string { return "phase " + args[0] })
		},
	})
	cmd.Flags().Var(&lasts, "for", "time after which it ends (default: as the config says)")
	return cmd
}

func choices(words ...string) cobra.CompletionFunc {
	return cobra.FixedCompletions(words, cobra.ShellCompDirectiveNoFileComp)
}

const completeWithin = time.Second

// complete offers, as the first argument, names that the first instance has.
func (c *ctl) complete(names func(*adminapi.Status) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completeWithin)
		defer cancel()
		clients, err := c.clients(ctx)
		if err != nil || len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		status, _ := clients[0].Status(ctx) // with no answer there is nothing to offer
		// Bash's completion expands the words that it is given.
		return slices.DeleteFunc(names(&status), func(name string) bool {
			return adminclient.Printable(name) != name || strings.ContainsAny(name, "$`<>")
		}), cobra.ShellCompDirectiveNoFileComp
	}
}

func namesOf[T any](items []T, name func(T) string) []string {
	names := make([]string, len(items))
	for i, item := range items {
		names[i] = name(item)
	}
	return names
}

func classNames(s *adminapi.Status) []string {
	return namesOf(s.Classes, func(c adminapi.Class) string { return string(c.Name) })
}

func operationNames(s *adminapi.Status) []string {
	return namesOf(s.Operations, func(op adminapi.Operation) string { return op.Name })
}

func overrideIDs(s *adminapi.Status) []string {
	return namesOf(s.Config.Overrides, func(a config.ActiveOverride) string { return a.ID })
}

func phaseNames(s *adminapi.Status) []string {
	return append(namesOf(s.Config.Phases, func(p config.Phase) string { return p.Name }), config.Normal)
}

func versionIDs(s *adminapi.Status) []string {
	return namesOf(s.Config.Versions, func(v config.Version) string { return v.ID })
}
