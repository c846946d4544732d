// Command driversuites runs the drivers' own tests on bare and on gated pools,
// and fails where the gate changes a result. It works on temporary copies from
// the module cache. Run it through scripts/driver-suites.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"syscall"
	"time"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintf(os.Stderr, "\nFAIL\n%v\n", err)
		os.Exit(1)
	}
}

type options struct {
	suites  []suite
	pattern *regexp.Regexp
	timeout time.Duration
}

// parse takes flags before and after the suites' names.
func parse(args []string) (options, error) {
	var names []string
	for _, s := range suites {
		names = append(names, s.name)
	}
	o := options{pattern: regexp.MustCompile("")}
	flags := flag.NewFlagSet(fmt.Sprintf("scripts/driver-suites %v", names), flag.ContinueOnError)
	flags.TextVar(o.pattern, "run", o.pattern, "run only the top-level tests that match this `pattern`")
	flags.DurationVar(&o.timeout, "timeout", time.Minute, "the time limit of each test")
	for ; ; args = flags.Args()[1:] {
		if err := flags.Parse(args); err != nil {
			return o, err
		}
		if flags.NArg() == 0 {
			break
		}
		i := slices.Index(names, flags.Arg(0))
		if i < 0 {
			return o, fmt.Errorf("no suite is called %q; want one of %v", flags.Arg(0), names)
		}
		o.suites = append(o.suites, suites[i])
	}
	if o.timeout <= 0 {
		return o, fmt.Errorf("-timeout is %v; want more than zero", o.timeout)
	}
	if o.suites == nil {
		o.suites = suites
	}
	return o, nil
}

func run(ctx context.Context, args []string, w io.Writer) error {
	o, err := parse(args)
	if err != nil {
		return err
	}
	checkout, err := os.Getwd()
	if err != nil {
		return err
	}
	var errs []error
	for _, s := range o.suites {
		start := time.Now()
		fmt.Fprintf(w, "== %s, of %s %s\n", s.name, s.module, s.reviewed)
		if err := s.check(ctx, w, checkout, o); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", s.name, err))
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		fmt.Fprintf(w, "%s took %v.\n\n", s.name, time.Since(start).Round(time.Second))
	}
	return errors.Join(errs...)
}

// check runs the suite bare and gated at once, each on a server of its own.
func (s suite) check(ctx context.Context, w io.Writer, checkout string, o options) error {
	source, err := s.source(ctx, checkout)
	if err != nil {
		return err
	}
	temp, err := os.MkdirTemp("", "poolgate-suite-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(temp)

	var bare, gated runner
	for _, r := range []*runner{&bare, &gated} {
		dir, err := os.MkdirTemp(temp, "")
		if err != nil {
			return err
		}
		binary, err := s.build(ctx, checkout, source, dir, r == &gated)
		if err != nil {
			return err
		}
		b, err := s.serve(ctx, dir)
		if err != nil {
			return err
		}
		defer b.Close()
		*r = runner{binary, filepath.Join(dir, s.dir), append(b.env, "HOME="+dir, "TMPDIR="+dir), o.timeout}
	}
	names, err := bare.list(ctx, o.pattern, s.leftOut)
	if err != nil {
		return err
	}
	if len(names) == 0 {
		return fmt.Errorf("no test matches %q, apart from any that are left out", o.pattern)
	}

	var bareOutcomes, gatedOutcomes map[string]outcome
	var wg sync.WaitGroup
	wg.Go(func() { bareOutcomes = bare.run(ctx, names) })
	wg.Go(func() { gatedOutcomes = gated.run(ctx, names) })
	wg.Wait()
	if err := ctx.Err(); err != nil {
		return err
	}
	return compare(w, bareOutcomes, gatedOutcomes, s.mayDiffer, o.pattern)
}
