package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
)

// lasting names the scenarios in which more time could teach a limiter more.
var lasting = []string{"surge", "slow-query", "hot-row", "batch", "cpu-bound"}

type runFlags struct {
	scenarios, contenders []string
	database              database
	scale                 scenario.Scale
	seed                  uint64
	runs                  int
	learn, budget         time.Duration
	out, rivals           string
	trace, replace        bool
}

func runCommand() *cobra.Command {
	f := runFlags{database: postgres}
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Send scenarios through contenders",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context(), cmd.OutOrStdout()) },
	}
	flags := cmd.Flags()
	flags.StringSliceVarP(&f.scenarios, "scenario", "s", nil, `scenarios to run, or "incidents" (default all)`)
	flags.StringSliceVarP(&f.contenders, "contender", "c", nil, contenderHelp+" (default all)")
	flags.Var(&f.database, "database", "postgres or mariadb")
	flags.Float64Var(&f.scale.Pool, "pool", 0, "multiply the pool, and the load with it")
	flags.Float64Var(&f.scale.Time, "time", 0, "stretch holds, deadlines and the timeline, and slow the rates to match")
	flags.Float64Var(&f.scale.Rate, "rate", 0, "multiply rates and workers alone")
	flags.BoolVar(&f.scale.Starved, "starve", false, "keep every core busy with other processes, and judge against the best rival")
	flags.Uint64Var(&f.seed, "seed", 1, "seed of the first run")
	flags.IntVar(&f.runs, "runs", 1, "runs of each, with seeds counting up")
	flags.DurationVar(&f.learn, "learn", 0, "measure this much later; by default for the adaptive rivals, in the scenarios of lasting overload")
	flags.DurationVar(&f.budget, "budget", 0, "start no run that could end later than this, and exit with 3 if some are left")
	flags.StringVar(&f.out, "out", "", "append each run to this file, and skip those that it has")
	flags.BoolVar(&f.replace, "replace", false, "first drop from --out all runs of these scenarios by these contenders, on this database and scale")
	flags.StringVar(&f.rivals, "rivals", defaultResults, "without --out, judge poolgate against the rivals in this file too")
	flags.BoolVar(&f.trace, "trace", false, "print the course of each run, with the gate's limit")
	return cmd
}

// job is a run that has yet to be made.
type job struct {
	key       runKey
	scenario  scenario.Scenario
	contender contender
}

// plan lists the runs so that a measurement cut short has whole rounds.
func (f *runFlags) plan() ([]job, error) {
	for _, factor := range []*float64{&f.scale.Pool, &f.scale.Time, &f.scale.Rate} {
		if *factor != 0 && !(*factor >= 0.01 && *factor <= 100) {
			return nil, fmt.Errorf("a scale factor is %v; want 0.01 to 100", *factor)
		} else if *factor == 1 {
			*factor = 0 // one spelling, so that the runs group together
		}
	}
	if f.runs < 1 || f.learn < 0 {
		return nil, errors.New("--runs must be 1 or more, and --learn zero or more")
	}
	if f.replace && f.out == "" {
		return nil, errors.New("--replace needs --out")
	}
	names, who := f.scenarios, f.contenders
	if len(names) == 0 && f.learn > 0 {
		names = lasting
	}
	if len(who) == 0 {
		if who = []string{"all"}; f.learn > 0 {
			who = []string{string(adaptiveLimits)}
		}
	}
	scenarios, err := scenario.Real(names...)
	if err != nil {
		return nil, err
	}
	picked, err := pickContenders(who, f.database)
	if err != nil {
		return nil, err
	}
	var jobs []job
	for round := range uint64(f.runs) {
		for _, s := range scenarios {
			for _, c := range picked {
				if c.enters(s) {
					key := runKey{f.database, f.scale, s.Name, c.id, f.learn, f.seed + round}
					jobs = append(jobs, job{key, s.Scaled(f.scale).Later(f.learn), c})
				}
			}
		}
	}
	if len(jobs) == 0 {
		return nil, errors.New("none of these scenarios has a limit set by hand")
	}
	return jobs, nil
}

func (f *runFlags) run(ctx context.Context, w io.Writer) error {
	start := time.Now()
	jobs, err := f.plan()
	if err != nil {
		return err
	}
	known, err := readResults(cmp.Or(f.out, f.rivals))
	if err != nil {
		return err
	}
	if f.replace {
		known = slices.DeleteFunc(known, func(r record) bool {
			return r.Run != nil && slices.ContainsFunc(jobs, func(j job) bool {
				j.key.Seed = r.Run.Seed
				return j.key == r.Run.runKey
			})
		})
		if err := known.writeTo(f.out); err != nil {
			return err
		}
	}
	if f.out != "" {
		jobs = slices.DeleteFunc(jobs, func(j job) bool { return known.has(j.key) })
	}
	if len(jobs) == 0 {
		fmt.Fprintln(w, f.out, "has all of these runs")
		return nil
	}
	return f.database.with(ctx, func(db *load.Database) error {
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		if f.scale.Starved {
			if err := starve(ctx); err != nil {
				return err
			}
		}
		for i, j := range jobs {
			if f.budget > 0 && i > 0 && time.Since(start)+j.scenario.End()+time.Second > f.budget {
				return fmt.Errorf("%d runs are left: %w", len(jobs)-i, errMore)
			}
			opts := load.Options{Seed: j.key.Seed}
			if f.trace {
				opts.Watch = func(p load.Progress) { trace(w, j.scenario, p) }
			}
			result, err := load.Run(ctx, db, j.contender.Contender, j.scenario, opts)
			if err != nil {
				return fmt.Errorf("%s: %w", j.key.Scenario, err)
			}
			run := &runRecord{runKey: j.key, Figures: result.Figures, Lag: result.Lag}
			if result.Err != nil {
				run.Error = result.Err.Error()
			}
			r := record{Setting: setting(db), Run: run}
			if err := r.appendTo(f.out); err != nil {
				return err
			}
			known = append(known, r)
			printRun(w, j, run, known)
		}
		return nil
	})
}

func printRun(w io.Writer, j job, run *runRecord, known results) {
	f := run.Figures
	fmt.Fprintf(w, "%s, %s, seed %d: %d dials, %d backends, %.1f%% useful, generator lag %s\n",
		run.Scenario, j.contender.Name, run.Seed, f.Dials, f.PeakBackends, 100*f.Total.UsefulBusy, scenario.Duration(run.Lag))
	for _, s := range f.Streams {
		fmt.Fprintf(w, "  %-9s %8.1f/s %6.2f%%  p50 %s  p99 %s", s.Name, s.Goodput, 100*s.ServedShare(), scenario.Duration(s.P50), scenario.Duration(s.P99))
		if s.Failures() > 0 {
			fmt.Fprintf(w, "  refused %d, timed out %d, errors %d; after p50 %s, p99 %s",
				s.Refused, s.TimedOut, s.Errored, scenario.Duration(s.RefusalP50), scenario.Duration(s.RefusalP99))
		}
		fmt.Fprintln(w)
	}
	if run.Error != "" {
		fmt.Fprintln(w, "  first error:", run.Error)
	}
	if j.contender.gated() {
		rivals := known.field(run.Database, run.Scale, run.Scenario).rivalsOf(j.contender, j.scenario, run.Scale.Starved)
		for _, t := range j.scenario.Targets {
			if v, ok := t.Judge(f, rivals); ok {
				fmt.Fprintln(w, "   ", v)
			} else {
				fmt.Fprintf(w, "    not judged, since its rival has no run: %v\n", t)
			}
		}
	}
}

func trace(w io.Writer, s scenario.Scenario, p load.Progress) {
	fmt.Fprintf(w, "%6.2fs", p.Elapsed.Seconds())
	if gate := p.Pool.Gate(); gate != nil {
		stats := gate.Stats()
		fmt.Fprintf(w, "  limit %3d running %3d waiting %4d", stats.Limit, stats.Running, stats.Waiting)
	}
	for _, st := range s.Streams {
		last := p.Recorder.Over(st.Name, scenario.Span{From: p.Elapsed - load.Tick, Until: p.Elapsed})
		fmt.Fprintf(w, " | %s %5.0f/s, p99 %4d ms, %4d refused", st.Name, last.Goodput, last.P99.Milliseconds(), last.Refused)
	}
	fmt.Fprintln(w)
}
