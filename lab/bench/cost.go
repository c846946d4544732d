package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
)

// costTarget is the least share of a plain pool's point reads.
const costTarget = 0.95

// costKey identifies a comparison of point reads.
type costKey struct {
	Database  database      `json:"database"`
	Contender string        `json:"contender"`
	Callers   int           `json:"callers"`
	Deadline  time.Duration `json:"deadline_ns,omitempty"`
}

// costRecord holds reads per second in slices. Those with the same index ran
// next to each other, and so met much the same noise.
type costRecord struct {
	costKey
	Plain    []float64 `json:"plain"`
	Gated    []float64 `json:"gated"`
	Failures int       `json:"failures"`
}

// ratio returns the median of gated over plain, and its 95% confidence interval.
func (c costRecord) ratio() (mid, low, high float64) {
	ratios := make([]float64, len(c.Plain))
	for i := range ratios {
		ratios[i] = c.Gated[i] / max(c.Plain[i], 1)
	}
	slices.Sort(ratios)
	// The number of ratios below the true median is binomial.
	n := float64(len(ratios))
	outside := max(int(n/2-0.98*math.Sqrt(n))-1, 0)
	return median(ratios, itself), ratios[outside], ratios[len(ratios)-1-outside]
}

func itself(v float64) float64 { return v }

func costCommand() *cobra.Command {
	var (
		on              = postgres
		names           []string
		callers         []int
		pairs           int
		slice, deadline time.Duration
		out             string
	)
	cmd := &cobra.Command{
		Use:   "cost",
		Short: "Compare point reads through a plain and a gated pool, in alternating slices",
		Args:  cobra.NoArgs,
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		picked, err := pickContenders(names, on)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(picked, func(c contender) bool { return !c.gated() }) {
			return errors.New("--contender must be poolgate-pgx, poolgate-db or poolgate")
		}
		if pairs < 1 || slice < 10*time.Millisecond || slices.ContainsFunc(callers, func(n int) bool { return n < 1 }) {
			return errors.New("--pairs and --callers must be 1 or more, and --slice 10ms or more")
		}
		return on.with(cmd.Context(), func(db *load.Database) error {
			for _, gated := range picked {
				for _, n := range callers {
					c := costRecord{costKey: costKey{on, gated.id, n, deadline}}
					if err := c.measure(cmd.Context(), db, gated, pairs, slice); err != nil {
						return err
					}
					mid, low, high := c.ratio()
					fmt.Fprintf(cmd.OutOrStdout(), "%s, %d callers: %.0f/s against %.0f/s, %.3fx (%.3f to %.3f), %d failures\n",
						gated.Name, n, median(c.Gated, itself), median(c.Plain, itself), mid, low, high, c.Failures)
					if err := (record{Setting: setting(db), Cost: &c}).appendTo(out); err != nil {
						return err
					}
				}
			}
			return nil
		})
	}
	flags := cmd.Flags()
	flags.Var(&on, "database", "postgres or mariadb")
	flags.StringSliceVarP(&names, "contender", "c", []string{string(gatedPools)}, "poolgate-pgx, poolgate-db, or poolgate for both")
	flags.IntSliceVar(&callers, "callers", []int{1, 64}, "numbers of callers")
	flags.IntVar(&pairs, "pairs", 100, "pairs of slices")
	flags.DurationVar(&slice, "slice", 50*time.Millisecond, "length of a slice")
	flags.DurationVar(&deadline, "deadline", 2*time.Second, "give each read a context with this deadline, or 0 for none")
	flags.StringVar(&out, "out", "", "append the results to this file")
	return cmd
}

func (c *costRecord) measure(ctx context.Context, db *load.Database, gated contender, pairs int, slice time.Duration) error {
	s, err := scenario.Find("point-read")
	if err != nil {
		return err
	}
	// The first tenth of a slice gets the callers going.
	s.Window, s.Tail = scenario.Span{From: slice / 10, Until: slice}, 0
	s.Streams[0].Workers, s.Streams[0].Deadline = c.Callers, c.Deadline

	sides, err := pickContenders([]string{gated.plain, gated.id}, c.Database)
	if err != nil {
		return err
	}
	var pools [2]load.Pool
	for i, side := range sides {
		if pools[i], err = load.Warm(ctx, db, side.Contender, s); err != nil {
			return err
		}
		defer pools[i].Close()
	}
	const warmUp = 4
	rates := [2]*[]float64{&c.Plain, &c.Gated}
	for pair := range warmUp + pairs {
		for turn := range 2 {
			side := (pair + turn) % 2 // each goes first as often as the other
			result, err := load.Send(ctx, db, pools[side], s, load.Options{Seed: uint64(pair)})
			if err != nil {
				return err
			}
			c.Failures += result.Figures.Total.Failures()
			if pair >= warmUp {
				*rates[side] = append(*rates[side], math.Round(result.Figures.Total.Goodput))
			}
		}
	}
	return nil
}
