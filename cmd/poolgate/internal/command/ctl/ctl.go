// Package ctl is poolgate ctl, which looks at and changes running instances
// through their admin handlers.
package ctl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

const (
	exitFailed       = 1
	exitUsage        = 2
	exitPartial      = 3
	exitWorse        = 4
	exitInconclusive = 5
)

const help = `Look at and change running instances through their admin handlers.

Name the instances with --admin or $POOLGATE_ADMIN, and put the token in
$POOLGATE_TOKEN or a --token-file.

An instance may have several pools. Without --pool, a look covers them all and
an override or a cancel is for the main one. A config or a phase is always for all.

Exit codes:
  0  every instance answered, or took the change
  1  none did
  2  the command was mistyped
  3  only some did; the others are named
  4  the canary was worse, and was rolled back
  5  the canary could not be judged, and was rolled back`

// ctl holds the flags that the subcommands share.
type ctl struct {
	targets adminclient.Targets
	json    bool
	by      config.Author
}

// Command returns poolgate ctl.
func Command() *cobra.Command {
	c := &ctl{}
	root := parent(&cobra.Command{
		Use: "ctl", Short: "Look at and change running instances", Long: help,
		Example: `  poolgate ctl status -a http://localhost:9090/poolgate
  poolgate ctl pause batch --for 10m -m "checkout is slow" -a wallet.internal:9090/poolgate --every-address`,
	})
	c.targets.AddFlags(root.PersistentFlags())
	root.PersistentFlags().BoolVar(&c.json, "json", false, "print JSON")
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title})
		for _, command := range commands {
			command.GroupID = title
			root.AddCommand(command)
		}
	}
	group("Look:", c.status(), c.holders(), c.overrides(), c.log(), c.fleet(), c.report())
	group("Override for a while:", append(c.overrideCommands(), c.clear())...)
	group("Stop running work:", c.cancel())
	group("Phases and config:", c.phase(), c.config(), c.rollback(), c.canary())
	return root
}

// parent makes a mistyped subcommand an error. Cobra would print the help and succeed.
func parent(cmd *cobra.Command) *cobra.Command {
	cmd.SuggestionsMinimumDistance = 2
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return nil
		}
		if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
			return fmt.Errorf("unknown command %q; did you mean %q?", args[0], near[0])
		}
		return fmt.Errorf("unknown command %q", args[0])
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	return cmd
}

type exitError struct {
	error
	code int
}

func (e exitError) ExitCode() int { return e.code }

func exitf(code int, format string, args ...any) error {
	return exitError{errors.New(printableLines(fmt.Sprintf(format, args...))), code}
}

func printableLines(text string) string {
	lines := strings.Split(strings.ReplaceAll(text, "\r\n", "\n"), "\n")
	for i, line := range lines {
		lines[i] = adminclient.Printable(line)
	}
	return strings.Join(lines, "\n")
}

func (c *ctl) clients(ctx context.Context) ([]*adminclient.Client, error) {
	clients, err := c.targets.Clients(ctx)
	if err == nil && len(clients) == 0 {
		return nil, exitf(exitUsage, "name an instance with --admin URL or $POOLGATE_ADMIN")
	}
	return clients, err
}

// changing gives cmd the flags that say who makes a change and why.
func (c *ctl) changing(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().StringVarP(&c.by.Reason, "reason", "m", "", "why, for the log (required)")
	cmd.Flags().StringVar(&c.by.Owner, "owner", "", "who is to be asked about it (default $POOLGATE_OWNER, or your user name)")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if c.by.Owner = adminclient.Owner(c.by.Owner); c.by.Owner == "" {
			return exitf(exitUsage, "give your name with --owner")
		}
		if strings.TrimSpace(c.by.Reason) == "" {
			return exitf(exitUsage, `say why, with -m "the reason"`)
		}
		return nil
	}
	return cmd
}

// answer is one instance in the output of --json.
type answer[T any] struct {
	Address string `json:"address"`
	OK      bool   `json:"ok"`
	Error   string `json:"error,omitempty"`
	Result  *T     `json:"result,omitempty"`
}

func answersOf[T any](results []adminclient.Result[T]) []answer[T] {
	answers := make([]answer[T], len(results))
	for i, r := range results {
		if answers[i] = (answer[T]{Address: r.Client.Name, OK: r.Err == nil}); r.Err == nil {
			answers[i].Result = &r.Value
		} else {
			answers[i].Error = r.Err.Error()
		}
	}
	return answers
}

// reach says whom a call goes to on an instance with several pools, unless --pool names one.
type reach bool

const mainPool, everyPool reach = false, true

// ask calls every instance, and prints the answers as JSON or with show. The
// error names each instance that failed.
func ask[T any](c *ctl, cmd *cobra.Command, to reach, failed string, call func(*adminclient.Client, context.Context) (T, error), show func(*page, []adminclient.Result[T])) error {
	clients, err := c.clients(cmd.Context())
	if err != nil {
		return err
	}
	each := adminclient.Each[T]
	if to == everyPool {
		each = adminclient.EachPool[T]
	}
	results := each(cmd.Context(), clients, call)
	if c.json {
		err = inspect.WriteJSON(cmd.OutOrStdout(), answersOf(results), "  ")
	} else if good := succeeded(results); len(good) > 0 {
		p := newPage(cmd.OutOrStdout())
		show(p, good)
		err = p.w.Flush()
	}
	return cmp.Or(failures(failed, results), err)
}

func succeeded[T any](results []adminclient.Result[T]) (good []adminclient.Result[T]) {
	for _, r := range results {
		if r.Err == nil {
			good = append(good, r)
		}
	}
	return good
}

const (
	noAnswer = "gave no answer"
	notTaken = "did not take the change"
)

func failures[T any](failed string, results []adminclient.Result[T]) error {
	var lines []string
	for _, r := range results {
		if r.Err == nil {
			continue
		}
		line := "  " + r.Client.Name + ": " + strings.ReplaceAll(r.Err.Error(), "\n", "\n    ")
		if failed == notTaken && errors.Is(r.Err, context.DeadlineExceeded) {
			line += " (it may yet take it)"
		}
		lines = append(lines, line)
	}
	code := exitPartial
	switch len(lines) {
	case 0:
		return nil
	case len(results):
		code = exitFailed
	}
	return exitf(code, "%d of %d instances %s:\n%s", len(lines), len(results), failed, strings.Join(lines, "\n"))
}

// change makes one change everywhere, and says what each instance did.
func (c *ctl) change(cmd *cobra.Command, to reach, call adminclient.Call, done func(adminapi.Change) string) error {
	return ask(c, cmd, to, notTaken, call, func(p *page, results []adminclient.Result[adminapi.Change]) {
		for _, r := range results {
			if p.row(r.Client.Name, done(r.Value)); r.Value.Warning != "" {
				p.row(r.Client.Name, "warning: "+r.Value.Warning)
			}
		}
	})
}

// page lines up columns, and keeps an instance's text from acting on the terminal.
type page struct{ w *tabwriter.Writer }

func newPage(w io.Writer) *page { return &page{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (p *page) row(cells ...string) {
	printable := make([]string, len(cells))
	for i, cell := range cells {
		printable[i] = adminclient.Printable(cell)
	}
	fmt.Fprintln(p.w, strings.Join(printable, "\t"))
}

func (p *page) line(format string, args ...any) { p.row(fmt.Sprintf(format, args...)) }
