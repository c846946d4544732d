// Package watch is the subcommand that observes connections with eBPF.
package watch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/watch"
)

const (
	resolveTimeout   = 10 * time.Second
	shortestInterval = 100 * time.Millisecond
	// An interval's latencies are all kept until its report.
	longestInterval = 5 * time.Minute
)

type options struct {
	to                     []string
	dsn, cgroup            string
	interval, total, short time.Duration
	byName, json           bool
	maxOpen                int
	maxRate                float64
}

// Command returns the subcommand.
func Command() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "watch",
		Short: "Watch any process's connections from the kernel, and hold back a storm",
		Long: `Show outgoing TCP connections by process and destination: open ones, connects,
their latency, failures, resets, blocked sends and short-lived connections.
It needs Linux and root, and no change to the processes.

--max-open or --max-rate sets a fuse, which refuses new connects above the limit.
A fuse needs --cgroup, a destination and --for. It leaves established
connections alone, and is gone when the command ends or dies.`,
		Example: `  sudo poolgate watch --to 5432
  sudo poolgate watch --dsn "$DATABASE_URL" --for 1m --json
  sudo poolgate watch --cgroup system.slice/api.service --to db:5432 --max-open 50 --for 10m`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return errors.New("it takes only flags; give a destination with --to or --dsn")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			config, err := o.config(cmd.Context(), cmd.Flags())
			if err != nil {
				return err
			}
			w, err := watch.Start(config)
			if err != nil {
				return err
			}
			fmt.Fprintln(cmd.ErrOrStderr(), describe(config))
			err = errors.Join(o.run(cmd.Context(), w, cmd.OutOrStdout()), w.Close())
			if config.Fuse != nil {
				fmt.Fprintln(cmd.ErrOrStderr(), "The fuse is removed.")
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringSliceVar(&o.to, "to", nil, "watch only this `HOST:PORT`, or PORT on any host; may be repeated")
	flags.StringVar(&o.dsn, "dsn", "", "watch only the hosts of this PostgreSQL or MySQL connection string")
	flags.StringVar(&o.cgroup, "cgroup", "", "watch only the cgroup at this `path`, and those below it")
	flags.DurationVar(&o.interval, "interval", 2*time.Second, "time between reports")
	flags.DurationVar(&o.total, "for", 0, "end after this time; a fuse expires then")
	flags.DurationVar(&o.short, "short", time.Second, "a connection that ends sooner is short-lived")
	flags.BoolVar(&o.byName, "by-name", false, "add up the processes that have the same name")
	flags.IntVar(&o.maxOpen, "max-open", 0, "fuse: refuse connects while this many connections are open")
	flags.Float64Var(&o.maxRate, "max-rate", 0, "fuse: refuse connects above this many a second")
	flags.BoolVar(&o.json, "json", false, "print each report as one line of JSON")
	return cmd
}

func (o options) check(flags *pflag.FlagSet) error {
	// An unset shell variable must not widen the watch to the whole host.
	for name, value := range map[string]string{"to": strings.Join(o.to, ""), "dsn": o.dsn, "cgroup": o.cgroup} {
		if flags.Changed(name) && strings.TrimSpace(value) == "" {
			return fmt.Errorf("--%s is empty", name)
		}
	}
	switch {
	case o.interval < shortestInterval || o.interval > longestInterval:
		return fmt.Errorf("--interval is %v; want %v to %v", o.interval, shortestInterval, longestInterval)
	case flags.Changed("for") && o.total <= 0:
		return fmt.Errorf("--for is %v; want more than zero", o.total)
	case o.short <= 0:
		return fmt.Errorf("--short is %v; want more than zero", o.short)
	}
	return nil
}

func (o options) config(ctx context.Context, flags *pflag.FlagSet) (watch.Config, error) {
	c := watch.Config{Cgroup: strings.TrimSpace(o.cgroup), Short: o.short, ByName: o.byName}
	if err := o.check(flags); err != nil {
		return c, err
	}
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	for _, text := range o.to {
		to, err := watch.Resolve(ctx, text)
		if err != nil {
			return c, fmt.Errorf("--to: %w", err)
		}
		c.To = append(c.To, to...)
	}
	if o.dsn != "" {
		to, err := watch.ResolveDSN(ctx, o.dsn)
		if err != nil {
			return c, fmt.Errorf("--dsn: %w", err)
		}
		c.To = append(c.To, to...)
	}
	fuse := &watch.Fuse{For: o.total}
	if flags.Changed("max-open") {
		c.Fuse, fuse.MaxOpen = fuse, &o.maxOpen
	}
	if flags.Changed("max-rate") {
		c.Fuse, fuse.MaxRate = fuse, &o.maxRate
	}
	return c, nil
}

// run reports until the time is up or ctx ends. The last report covers the
// rest of its interval, so the reports add up to the whole.
func (o options) run(ctx context.Context, w *watch.Watcher, out io.Writer) error {
	end := time.Now().Add(o.total)
	for last := false; !last; {
		wait := o.interval
		// A remainder too short to give a fair rate joins the interval before it.
		if left := time.Until(end); o.total > 0 && left < wait+shortestInterval {
			wait, last = left, true
		}
		interval, cancel := context.WithTimeout(ctx, wait)
		report, err := w.Next(interval)
		cancel()
		last = last || ctx.Err() != nil
		if err != nil {
			return err
		}
		if o.json {
			err = inspect.WriteJSON(out, report, "")
		} else {
			_, err = io.WriteString(out, render(report))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
