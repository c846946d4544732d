// Package top is poolgate top, a live view of the queues in the application,
// PgBouncer and the database.
package top

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
)

// PostgreSQL's counters move about once a second, so rates cover a few refreshes.
const snapshotsKept = 4

type options struct {
	sources          inspect.Sources
	interval         time.Duration
	once, json, idle bool
}

// Command returns poolgate top.
func Command() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Watch the queues in the application, PgBouncer and the database",
		Long: `Show what is admitted, running, waiting and refused at each layer, the lock tree
down to its root blockers, and the instance and call site that hold each backend.
Any one source is enough. It changes nothing, and shows no value of any statement.

Keys: q quits, space freezes the view, i shows idle backends, arrows scroll.

A single view exits with 1 if a source gave no answer.`,
		Example: `  poolgate top --dsn "$DATABASE_URL"
  poolgate top --dsn "$DATABASE_URL" --pgbouncer postgres://stats@pooler:6432 -a http://wallet:9090/poolgate --once`,
		Args: inspect.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return o.run(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	o.sources.AddFlags(flags)
	flags.DurationVar(&o.interval, "interval", time.Second, "time between refreshes")
	flags.BoolVar(&o.once, "once", false, "print one view as plain text, as without a terminal")
	flags.BoolVar(&o.json, "json", false, "print a line of JSON for each refresh")
	flags.BoolVar(&o.idle, "idle", false, "list idle backends too")
	return cmd
}

func (o options) run(ctx context.Context, in io.Reader, out io.Writer) error {
	if o.interval < 200*time.Millisecond {
		return fmt.Errorf("--interval is %v; want 200ms or more", o.interval)
	}
	sampler, err := o.sources.Open(ctx, "top")
	if err != nil {
		return err
	}
	defer sampler.Close()
	f := &feed{sampler: sampler, interval: o.interval}
	v := f.refresh(ctx)
	if err := f.window.Last().Err(); err != nil {
		return err
	}
	keyboard, _ := in.(*os.File)
	screen, _ := out.(*os.File)
	if isTerminal(keyboard) && isTerminal(screen) && os.Getenv("TERM") != "dumb" && !o.once && !o.json {
		return live(ctx, keyboard, screen, f, v, o.idle)
	}
	// Rates need a second sample.
	for v = f.next(ctx); v != nil; v = f.next(ctx) {
		if o.json {
			err = inspect.WriteJSON(out, v, "")
		} else {
			err = v.print(out, o.idle)
		}
		if err != nil || o.once || !o.json {
			return cmp.Or(err, f.window.Last().Unanswered())
		}
	}
	return ctx.Err()
}

func isTerminal(f *os.File) bool { return f != nil && term.IsTerminal(int(f.Fd())) }

// feed turns samples into views.
type feed struct {
	sampler  *inspect.Sampler
	interval time.Duration
	window   inspect.Window
}

func (f *feed) refresh(ctx context.Context) *view {
	start := time.Now()
	f.window = append(f.window[max(0, len(f.window)+1-snapshotsKept):], f.sampler.Sample(ctx))
	v := newView(f.window)
	v.Time, v.Took = start, inspect.Seconds(time.Since(start).Seconds())
	return v
}

// next waits for the interval, however long the last refresh took, so that a
// struggling server gets its rest. It returns nil once ctx ends.
func (f *feed) next(ctx context.Context) *view {
	select {
	case <-ctx.Done():
	case <-time.After(f.interval):
		if v := f.refresh(ctx); ctx.Err() == nil {
			return v
		}
	}
	return nil
}
