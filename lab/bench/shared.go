package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
	"github.com/poolgate/poolgate/lab/server"
)

const (
	sharedProcesses = 10
	sharedBackends  = 20
	// settling is the time before the figures of the shared run start.
	settling = 2 * time.Second

	// An exactly even split measures a little above or below one half.
	shareTarget = 0.49
	swingTarget = 0.25
)

// sharedLoads are what a gated process may send. Each wants three times its even
// share or more. The plain processes always run workers, which keep their pools
// full. Under a surge they would collapse, and with their reconnects take
// PgBouncer down for all.
var sharedLoads = map[string]scenario.Stream{
	"workers": {Name: "web", Workers: 30, Pause: 5 * time.Millisecond, Hold: scenario.Steady(20 * time.Millisecond), Deadline: 2 * time.Second},
	"surge":   {Name: "web", Rate: scenario.Steady(300.0), Hold: scenario.Steady(20 * time.Millisecond), Deadline: 500 * time.Millisecond},
}

func sharedScenario(name string, length time.Duration) scenario.Scenario {
	return scenario.Scenario{Name: name, Pool: 10, Streams: []scenario.Stream{sharedLoads[name]}, Window: scenario.Span{From: settling, Until: length}}
}

// sharedRecord holds each process's goodput in each second after settling.
type sharedRecord struct {
	Load  string      `json:"load"`
	Seed  uint64      `json:"seed"`
	Gated [][]float64 `json:"gated"`
	Plain [][]float64 `json:"plain"`
}

// sharedFigures sums up a shared run.
type sharedFigures struct {
	// gated and plain are the goodput of each half, and share is the gated one's.
	gated, plain, share float64
	// lowest and highest bound the share in single seconds.
	lowest, highest float64
	// swing is the furthest that a gated process strayed in any second, as a
	// part of the mean of the gated processes.
	swing float64
}

func (r sharedRecord) figures() sharedFigures {
	sum := func(processes [][]float64, second int) (total float64) {
		for _, p := range processes {
			total += p[second]
		}
		return total
	}
	f, seconds := sharedFigures{lowest: 1}, len(r.Gated[0])
	for second := range seconds {
		gated, plain := sum(r.Gated, second), sum(r.Plain, second)
		share := gated / max(gated+plain, 1)
		f.lowest, f.highest = min(f.lowest, share), max(f.highest, share)
		f.gated += gated / float64(seconds)
		f.plain += plain / float64(seconds)
	}
	f.share = f.gated / max(f.gated+f.plain, 1)
	for _, goodput := range slices.Concat(r.Gated...) {
		f.swing = max(f.swing, math.Abs(goodput/max(f.gated/float64(len(r.Gated)), 1)-1))
	}
	return f
}

func sharedCommand() *cobra.Command {
	var (
		loads  []string
		length time.Duration
		seed   uint64
		out    string
	)
	cmd := &cobra.Command{
		Use:   "shared",
		Short: "Run ten processes, half of them gated, behind one smaller PgBouncer",
		Args:  cobra.NoArgs,
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if length < settling+time.Second {
			return fmt.Errorf("--length is %v; want %v or more", length, settling+time.Second)
		}
		for _, name := range loads {
			if _, ok := sharedLoads[name]; !ok {
				return fmt.Errorf("--load is %q; want workers or surge", name)
			}
		}
		for _, name := range loads {
			r, err := runShared(cmd.Context(), order{Load: name, Length: length, Seed: seed})
			if err != nil {
				return err
			}
			printShared(cmd.OutOrStdout(), r.Shared)
			if err := r.appendTo(out); err != nil {
				return err
			}
		}
		return nil
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&loads, "load", []string{"workers", "surge"}, "what each gated process sends")
	flags.DurationVar(&length, "length", 22*time.Second, "length of each run")
	flags.Uint64Var(&seed, "seed", 1, "seed of the run")
	flags.StringVar(&out, "out", "", "append the results to this file")
	return cmd
}

func printShared(w io.Writer, r *sharedRecord) {
	f := r.figures()
	fmt.Fprintf(w, "%s: gated %.0f/s, plain %.0f/s; share %.1f%%, by the second %.1f%% to %.1f%%; swing %.0f%%\n",
		r.Load, f.gated, f.plain, 100*f.share, 100*f.lowest, 100*f.highest, 100*f.swing)
	for _, p := range r.Gated {
		fmt.Fprintf(w, "  gated %3.0f\n", p)
	}
	for _, p := range r.Plain {
		fmt.Fprintf(w, "  plain %3.0f\n", p)
	}
}

// order is the first line that a process reads. It answers with its setting
// when its pool is warm, starts when its input closes, and ends by writing its
// goodput in each second.
type order struct {
	DSN    string
	Load   string
	Length time.Duration
	Seed   uint64
	Gated  bool
}

type process struct {
	start   io.Closer
	answers *json.Decoder
}

func runShared(ctx context.Context, o order) (record, error) {
	pg, err := server.StartPostgres(ctx, nil)
	if err != nil {
		return record{}, err
	}
	defer pg.Close()
	bouncer, err := server.StartPgBouncer(ctx, pg.Endpoint, server.PgBouncerOptions{
		Mode: "transaction", PoolSize: sharedBackends, Settings: server.Settings{"max_client_conn": "1000"},
	})
	if err != nil {
		return record{}, err
	}
	defer bouncer.Close()
	self, err := os.Executable()
	if err != nil {
		return record{}, err
	}

	r := record{Shared: &sharedRecord{Load: o.Load, Seed: o.Seed}}
	// Named prepared statements do not survive transaction mode.
	o.DSN = bouncer.DSN() + "&default_query_exec_mode=exec"
	var processes []process
	for i := range sharedProcesses {
		cmd := exec.CommandContext(ctx, self, "process")
		cmd.Stderr = os.Stderr
		stdin, inErr := cmd.StdinPipe()
		stdout, outErr := cmd.StdoutPipe()
		if err := errors.Join(inErr, outErr); err != nil {
			return record{}, err
		}
		if err := cmd.Start(); err != nil {
			return record{}, err
		}
		defer func() {
			// It has answered, or the run has failed: the exit status adds nothing.
			_, _ = cmd.Process.Kill(), cmd.Wait()
		}()
		o.Gated, o.Seed = i%2 == 0, r.Shared.Seed*sharedProcesses+uint64(i)
		p := process{stdin, json.NewDecoder(stdout)}
		if err := errors.Join(json.NewEncoder(stdin).Encode(o), p.answers.Decode(&r.Setting)); err != nil {
			return record{}, fmt.Errorf("process %d did not get ready: %w", i, err)
		}
		processes = append(processes, p)
	}
	for _, p := range processes {
		if err := p.start.Close(); err != nil {
			return record{}, err
		}
	}
	for i, p := range processes {
		var goodput []float64
		if err := p.answers.Decode(&goodput); err != nil {
			return record{}, fmt.Errorf("process %d gave no figures: %w", i, err)
		}
		if i%2 == 0 {
			r.Shared.Gated = append(r.Shared.Gated, goodput)
		} else {
			r.Shared.Plain = append(r.Shared.Plain, goodput)
		}
	}
	return r, nil
}

func processCommand() *cobra.Command {
	return &cobra.Command{Use: "process", Hidden: true, RunE: func(cmd *cobra.Command, _ []string) error {
		return runProcess(cmd.Context(), cmd.InOrStdin(), json.NewEncoder(cmd.OutOrStdout()))
	}}
}

func runProcess(ctx context.Context, in io.Reader, answers *json.Encoder) error {
	var o order
	if err := json.NewDecoder(in).Decode(&o); err != nil {
		return err
	}
	db, err := openPostgres(ctx, o.DSN)
	if err != nil {
		return err
	}
	defer db.Close()
	s, c := sharedScenario("workers", o.Length), load.PlainPgx
	if o.Gated {
		s, c = sharedScenario(o.Load, o.Length), load.GatedPgx
	}
	pool, err := load.Warm(ctx, db, c, s)
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := answers.Encode(setting(db)); err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, in); err != nil {
		return err
	}
	result, err := load.Send(ctx, db, pool, s, load.Options{Seed: o.Seed})
	if err != nil {
		return err
	}
	if result.Err != nil {
		fmt.Fprintf(os.Stderr, "%s: first error: %v\n", c.Name, result.Err)
	}
	var goodput []float64
	for _, p := range result.Recorder.Series("", time.Second)[settling/time.Second:] {
		goodput = append(goodput, p.Goodput)
	}
	return answers.Encode(goodput)
}
