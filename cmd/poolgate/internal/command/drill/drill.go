// Package drill is the "poolgate drill" subcommand.
package drill

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/drill"
	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
)

// mostConns keeps the load within what one process can send on time.
const mostConns = 200

var defaults = []string{"surge", "slow-query", "burst", scenario.ReadSurge().Name}

type flags struct {
	dsn, handle, html       string
	scenarios               []string
	maxConns                int
	seed                    uint64
	yes, json, sqlite, list bool
	serve                   bool
	listen                  string
}

// Command returns the subcommand.
func Command() *cobra.Command {
	var f flags
	cmd := &cobra.Command{
		Use:   "drill",
		Short: "Overload a plain pool and a gated one, and compare them",
		Long: `Send the same overload through a plain pool and through poolgate, and compare
what the callers and the database saw.

It needs no set-up. It starts a throwaway PostgreSQL if the server's programs
are installed, and otherwise uses embedded SQLite.`,
		Example: `  poolgate drill
  poolgate drill --scenario hot-row,batch --html report.html
  poolgate drill --serve
  poolgate drill --dsn "$STAGING_DATABASE_URL"`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return errors.New("takes no arguments; use --scenario or --dsn")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	set := cmd.Flags()
	set.SortFlags = false
	set.StringSliceVarP(&f.scenarios, "scenario", "s", defaults, "scenarios to run, \"incidents\" or \"all\"")
	set.BoolVar(&f.list, "list", false, "list the scenarios")
	set.StringVar(&f.dsn, "dsn", "", "run on your PostgreSQL or MySQL, in a scratch schema, after asking")
	set.BoolVarP(&f.yes, "yes", "y", false, "with --dsn, do not ask")
	set.BoolVar(&f.sqlite, "sqlite", false, "use embedded SQLite even if PostgreSQL is installed")
	set.StringVar(&f.handle, "handle", "", "pgx for pgxpool or sql for database/sql (default pgx on PostgreSQL)")
	set.IntVar(&f.maxConns, "max-conns", 0, "pool size, with the load in proportion (default: the scenario's)")
	set.Uint64Var(&f.seed, "seed", 1, "seed of the arrivals and the holds")
	set.BoolVar(&f.json, "json", false, "print JSON in place of the tables")
	set.StringVar(&f.html, "html", "", "also write a report with charts to this `file`")
	cmd.MarkFlagsMutuallyExclusive("list", "json")
	f.addServe(cmd)
	return cmd
}

func (f *flags) run(cmd *cobra.Command) error {
	ctx, out, log := cmd.Context(), cmd.OutOrStdout(), cmd.ErrOrStderr()
	if f.list {
		return list(out)
	}
	d, err := f.plan(cmd)
	if err != nil {
		return err
	}
	// Without this, "poolgate drill | head" would end the process at a write,
	// with the scratch schema still there.
	brokenPipe := make(chan os.Signal, 1)
	signal.Notify(brokenPipe, syscall.SIGPIPE)
	defer signal.Stop(brokenPipe)
	if f.serve || cmd.Flags().Changed("listen") {
		return f.runServe(cmd, d)
	}

	if d.Target, err = f.target(ctx, d); err != nil {
		return err
	}
	report, err := f.drill(cmd, d)
	if ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	return errors.Join(err, d.Target.Close(), f.publish(report, out, log))
}

// plan checks all that can be checked before a database is touched.
func (f *flags) plan(cmd *cobra.Command) (drill.Drill, error) {
	d := drill.Drill{Handle: drill.Handle(f.handle), Seed: f.seed}
	given := cmd.Flags().Changed
	f.dsn = strings.TrimSpace(f.dsn)
	switch {
	case given("dsn") && f.dsn == "":
		return d, errors.New("--dsn is empty; leave it out to use a throwaway database")
	case given("dsn") && f.sqlite:
		return d, errors.New("--dsn and --sqlite each choose the database; give one")
	case d.Handle != "" && d.Handle != drill.Pgx && d.Handle != drill.SQL:
		return d, fmt.Errorf("--handle is %q; want pgx or sql", f.handle)
	case given("max-conns") && (f.maxConns < 1 || f.maxConns > mostConns):
		return d, fmt.Errorf("--max-conns is %d; want 1 to %d", f.maxConns, mostConns)
	case len(f.scenarios) == 0:
		return d, errors.New("--scenario is empty; --list shows the names")
	case given("html"):
		if err := checkWritable(f.html); err != nil {
			return d, fmt.Errorf("--html: %w", err)
		}
	}
	var err error
	if d.Scenarios, err = scenario.Real(f.scenarios...); err != nil {
		return d, fmt.Errorf("--scenario: %w", err)
	}
	if slices.Contains(f.scenarios, "all") {
		d.Scenarios = append(d.Scenarios, scenario.ReadSurge())
	}
	for i, s := range d.Scenarios {
		d.Scenarios[i] = s.Scaled(scenario.Scale{Pool: float64(f.maxConns) / float64(s.Conns())})
	}
	return d, nil
}

// checkWritable leaves the file as it was, or absent.
func checkWritable(path string) error {
	if strings.HasPrefix(path, "-") {
		return fmt.Errorf("wants a file name, not %q", path)
	}
	_, statErr := os.Lstat(path)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	if err := file.Close(); err != nil || !errors.Is(statErr, fs.ErrNotExist) {
		return err
	}
	return os.Remove(path)
}

func (f *flags) target(ctx context.Context, d drill.Drill) (*drill.Target, error) {
	switch {
	case f.dsn != "":
		return drill.Connect(ctx, f.dsn)
	case f.sqlite:
		return drill.Embedded(ctx)
	}
	largest := 0
	for _, s := range d.Scenarios {
		largest = max(largest, s.Conns())
	}
	return drill.Local(ctx, largest)
}

// drill returns an empty report if it fails.
func (f *flags) drill(cmd *cobra.Command, d drill.Drill) (drill.Report, error) {
	tables, log := cmd.OutOrStdout(), cmd.ErrOrStderr()
	intro := tables
	if f.json {
		tables, intro = io.Discard, log
	}
	switch postgres := d.Target.Kind() == load.PostgreSQL; {
	case !postgres && d.Handle == drill.Pgx:
		return drill.Report{}, fmt.Errorf("--handle pgx needs PostgreSQL, and this is %v", d.Target)
	case !postgres:
		d.Handle = drill.SQL
	case d.Handle == "":
		d.Handle = drill.Pgx
	}

	fmt.Fprintf(intro, "Database: %v\n", d.Target)
	if err := f.keepRunnable(&d, log); err != nil {
		return drill.Report{}, err
	}
	if !d.Target.Throwaway() {
		d.WritePlan(log)
		if !f.yes {
			fmt.Fprintf(log, "\nSend this load to %v? [y/N] ", d.Target)
			if err := confirm(cmd.Context(), cmd.InOrStdin()); err != nil {
				fmt.Fprintln(log)
				return drill.Report{}, err
			}
		}
		fmt.Fprintln(log)
	}
	fmt.Fprintf(intro, "The same requests go through a plain pool, then through poolgate with no tuning.\n"+
		"A hold is the time that a request keeps its connection. This takes about %v.\n", d.Length())
	return d.Run(cmd.Context(), tables, log)
}

// keepRunnable leaves out of a group the scenarios that the database cannot
// run. If one was asked for by name, that is an error.
func (f *flags) keepRunnable(d *drill.Drill, log io.Writer) error {
	group := slices.Equal(f.scenarios, defaults) || slices.Contains(f.scenarios, "all") || slices.Contains(f.scenarios, "incidents")
	var runnable []scenario.Scenario
	for _, s := range d.Scenarios {
		switch err := d.Check(s); {
		case err == nil:
			runnable = append(runnable, s)
		case group:
			fmt.Fprintf(log, "Left out: %v.\n", err)
		default:
			return err
		}
	}
	d.Scenarios = runnable
	return nil
}

func confirm(ctx context.Context, in io.Reader) error {
	answers := make(chan string, 1)
	// A read cannot be interrupted; after Ctrl-C this ends with the process.
	go func() {
		lines := bufio.NewScanner(in)
		if lines.Scan() {
			answers <- strings.ToLower(strings.TrimSpace(lines.Text()))
		}
		close(answers)
	}()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case answer, ok := <-answers:
		if !ok {
			return errors.New("got no answer, so no load was sent; --yes skips the question")
		}
		if answer != "y" && answer != "yes" {
			return errors.New("declined; no load was sent")
		}
		return nil
	}
}

// publish writes a finished report in the forms that were asked for.
func (f *flags) publish(report drill.Report, out, log io.Writer) error {
	if len(report.Scenarios) == 0 {
		return nil
	}
	var err error
	if f.json {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		err = encoder.Encode(report)
	} else {
		fmt.Fprintln(out, "Time to refusal is how long a failed caller waited, timeouts included.")
	}
	if f.html == "" {
		if !f.json {
			fmt.Fprintln(log, "Next: --html report.html draws charts, and --list shows more scenarios.")
		}
		return err
	}
	var page bytes.Buffer
	if err := report.WriteHTML(&page); err != nil {
		return err
	}
	if err := os.WriteFile(f.html, page.Bytes(), 0o666); err != nil {
		return fmt.Errorf("--html: %w", err)
	}
	fmt.Fprintf(log, "Wrote %s\n", f.html)
	return err
}

func list(w io.Writer) error {
	scenarios, err := scenario.Real()
	for _, s := range append(scenarios, scenario.ReadSurge()) {
		fmt.Fprintf(w, "%-22s %s\n", s.Name, s.About)
	}
	return err
}
