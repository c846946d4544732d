package ctl

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/canary"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

func (c *ctl) config() *cobra.Command {
	cmd := parent(&cobra.Command{Use: "config", Short: "Check, show, apply, reload or roll back the config"})
	cmd.AddCommand(c.check(), c.show(), c.versions(), c.apply(), c.reload(), c.rollback())
	return cmd
}

// readConfig finds what faults it can without an instance.
func readConfig(cmd *cobra.Command, path string) (string, []config.Setting, error) {
	read := strictyaml.ReadFile
	if path == "-" {
		path, read = "stdin", func(name string) ([]byte, error) { return strictyaml.Read(name, cmd.InOrStdin()) }
	}
	text, err := read(path)
	var settings []config.Setting
	if err == nil {
		settings, err = config.Check(path, text)
	}
	if err != nil {
		return "", nil, exitf(exitFailed, "%v", err)
	}
	return string(text), settings, nil
}

func (c *ctl) check() *cobra.Command {
	return &cobra.Command{
		Use: "check FILE", Short: "Check a file, with no instance, and print what it sets", Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			_, settings, err := readConfig(cmd, args[0])
			if err != nil {
				return err
			}
			if c.json {
				return inspect.WriteJSON(cmd.OutOrStdout(), settings, "  ")
			}
			p := newPage(cmd.OutOrStdout())
			for _, s := range settings {
				p.row(s.Name, s.Value)
			}
			return p.w.Flush()
		},
	}
}

func (c *ctl) show() *cobra.Command {
	return &cobra.Command{
		Use: "show [VERSION]", Short: "Print the settings in force and where each comes from, or a version's text",
		Args: cobra.MaximumNArgs(1), ValidArgsFunction: c.complete(versionIDs),
		RunE: func(cmd *cobra.Command, args []string) error {
			return ask(c, cmd, everyPool, noAnswer, func(client *adminclient.Client, ctx context.Context) (adminapi.Config, error) {
				return client.Config(ctx, strings.Join(args, ""))
			}, func(p *page, results []adminclient.Result[adminapi.Config]) {
				if len(args) > 0 {
					for line := range strings.Lines(results[0].Value.Text) {
						p.row(strings.TrimRight(line, "\r\n"))
					}
					return
				}
				p.row("INSTANCE", "SETTING", "VALUE", "FROM")
				for _, r := range results {
					for _, s := range r.Value.Settings {
						p.row(r.Client.Name, s.Name, s.Value, s.Layer)
					}
				}
			})
		},
	}
}

func (c *ctl) versions() *cobra.Command {
	return listing(c, "versions", "List the versions that are kept", []string{"VERSION", "APPLIED", "STATE", "BY"},
		func(s *adminapi.Status) []config.Version { return s.Config.Versions },
		func(s *adminapi.Status, v config.Version) []string {
			state := map[string]string{s.Config.Version.ID: "in force", s.Config.Version.Previous: "previous"}[v.ID]
			return []string{v.ID, ago(s, v.Applied), cmp.Or(state, "-"), cmp.Or(author(v.Author), "the file")}
		})
}

func inForce(change adminapi.Change) string { return "version " + change.ID + " is in force" }

func (c *ctl) apply() *cobra.Command {
	return c.changing(&cobra.Command{
		Use: "apply FILE", Short: "Put a config in force until the instance's own file changes or it restarts", Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			text, _, err := readConfig(cmd, args[0])
			if err != nil {
				return err
			}
			return c.change(cmd, mainPool, adminclient.Apply(adminapi.ConfigRequest{Text: text, Author: c.by}), inForce)
		},
	})
}

func (c *ctl) reload() *cobra.Command {
	return c.changing(&cobra.Command{
		Use: "reload", Short: "Return to the instance's own file", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return c.change(cmd, mainPool, adminclient.Reload(c.by), inForce)
		},
	})
}

func (c *ctl) rollback() *cobra.Command {
	return c.changing(&cobra.Command{
		Use: "rollback [VERSION]", Short: "Return to the version before, or to the one named",
		Args: cobra.MaximumNArgs(1), ValidArgsFunction: c.complete(versionIDs),
		RunE: func(cmd *cobra.Command, args []string) error {
			version := strings.Join(args, "")
			if version == "" {
				var err error
				if version, err = c.versionBefore(cmd.Context()); err != nil {
					return err
				}
			}
			return c.change(cmd, mainPool, adminclient.Rollback(adminapi.RollbackRequest{Version: version, Author: c.by}), inForce)
		},
	})
}

// versionBefore finds one version for all to return to. Were each to step back
// on its own, those that never took the bad version would leave the good one.
func (c *ctl) versionBefore(ctx context.Context) (string, error) {
	clients, err := c.clients(ctx)
	if err != nil {
		return "", err
	}
	results := adminclient.Each(ctx, clients, (*adminclient.Client).Status)
	good := succeeded(results)
	if len(good) == 0 {
		return "", failures(noAnswer, results)
	}
	first, onTrial := good[0].Value.Config.Version, false
	for _, r := range good {
		onTrial = onTrial || r.Value.Config.Trial != nil
		if v := r.Value.Config.Version; v.ID != first.ID || v.Previous != first.Previous && v.Previous != "" && first.Previous != "" {
			return "", exitf(exitFailed, "%s and %s differ in their versions; name one from ctl config versions", good[0].Client.Name, r.Client.Name)
		} else if first.Previous == "" {
			first = v
		}
	}
	switch {
	case onTrial:
		return first.ID, nil
	case first.Previous == "":
		return "", exitf(exitFailed, "there is no version before %s; to return to an older file, use ctl config apply", first.ID)
	}
	return first.Previous, nil
}

func (c *ctl) canary() *cobra.Command {
	lasts, share := duration(3*time.Minute), ""
	cmd := c.changing(&cobra.Command{
		Use: "canary FILE", Short: "Try a config on some instances, then adopt it or roll it back", Args: cobra.ExactArgs(1),
		Long: `Give a config to a stable share of the instances, and compare their acquire p99,
refusals and aborted transactions with those of the rest. If they are no worse,
every instance gets it; otherwise it is rolled back. If this command is killed,
the instances roll back by themselves. Every pool of an instance gets the config,
so where there are several, name the one to compare with --pool.`,
	})
	cmd.Flags().Var(&lasts, "for", "length of the trial; a third as long is measured before it")
	cmd.Flags().StringVar(&share, "share", "10%", "`percent` of the instances that try it, and at least one")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		number, isPercent := strings.CutSuffix(share, "%")
		percent, err := strconv.ParseFloat(number, 64)
		if inRange := percent > 0 && percent < 100; err != nil || !isPercent || !inRange {
			return exitf(exitUsage, "--share is %q; want a percentage below 100, such as 10%%", share)
		}
		text, _, err := readConfig(cmd, args[0])
		if err != nil {
			return err
		}
		clients, err := c.clients(cmd.Context())
		if err != nil {
			return err
		}
		// A config that harms one pool would pass on the figures of another.
		for _, r := range succeeded(adminclient.Each(cmd.Context(), clients, (*adminclient.Client).Status)) {
			if c.targets.Pool == "" && len(r.Value.Pools) > 1 {
				return exitf(exitUsage, "%s has the pools %s; name the one that the config changes with --pool", r.Client.Name, strings.Join(r.Value.Pools, ", "))
			}
		}
		outcome, err := canary.Run(cmd.Context(), clients, canary.Plan{
			Text: text, Share: percent / 100, For: time.Duration(lasts), By: c.by,
			Progress: func(line string) { fmt.Fprintln(cmd.ErrOrStderr(), adminclient.Printable(line)) },
		})
		if err != nil {
			return exitf(exitFailed, "%v; nothing was changed", err)
		}
		return cmp.Or(c.printOutcome(cmd, outcome), verdictError(outcome))
	}
	return cmd
}

func (c *ctl) printOutcome(cmd *cobra.Command, outcome canary.Outcome) error {
	if c.json {
		return inspect.WriteJSON(cmd.OutOrStdout(), struct {
			canary.Outcome
			Instances []answer[adminapi.Change] `json:"instances"`
		}{outcome, answersOf(outcome.Last)}, "  ")
	}
	p := newPage(cmd.OutOrStdout())
	for i, line := range outcome.Comparisons {
		if i == 0 {
			p.row("MEASURE", "CANARIES", "REST", "VERDICT")
		}
		p.row(line.Measure, line.Canaries, line.Rest, map[bool]string{false: "no worse", true: "worse"}[line.Worse])
	}
	if outcome.Verdict == canary.Adopted {
		p.line("Version %s is in force on %d instances. Put it in their file, or a restart will undo it.", outcome.Version, len(succeeded(outcome.Last)))
	}
	return p.w.Flush()
}

func verdictError(outcome canary.Outcome) error {
	failed := failures(notTaken, outcome.Last)
	if outcome.Verdict == canary.Adopted {
		return failed
	}
	code := exitInconclusive
	if outcome.Verdict == canary.Worse {
		code = exitWorse
	}
	if failed != nil {
		return exitf(code, "rolled back: %s\n%v\nThey roll back by themselves when the trial is not renewed.", outcome.Why, failed)
	}
	return exitf(code, "rolled back: %s", outcome.Why)
}
