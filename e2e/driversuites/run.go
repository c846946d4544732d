package main

import (
	"context"
	"fmt"
	"maps"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate/e2e/driversuites/shim"
)

// A runner runs the tests of one binary.
type runner struct {
	binary  string
	dir     string
	env     []string // all of it: the user's variables could name other servers
	timeout time.Duration
}

// An outcome is what became of one top-level test.
type outcome struct {
	passed []string // the test, its subtests and cleanExit, as far as they passed
	pools  int      // gated ones
	output string
}

// cleanExit counts as a subtest. A process can fail after its test has passed:
// lib/pq's then looks for sessions that were left open.
const cleanExit = "(clean exit)"

var (
	testName = regexp.MustCompile(`(?m)^(?:Test|Example|Fuzz)\w*$`)
	passLine = regexp.MustCompile(`--- PASS: (\S+)`)
)

func (r runner) exec(ctx context.Context, args ...string) (string, error) {
	// The binary's own timeout comes first, since it prints the stacks.
	ctx, cancel := context.WithTimeout(ctx, 2*r.timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, r.binary, append(args, "-test.timeout="+r.timeout.String())...)
	cmd.Dir, cmd.Env = r.dir, r.env
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// list returns the tests that match pattern and are not left out.
func (r runner) list(ctx context.Context, pattern *regexp.Regexp, leftOut map[string]string) ([]string, error) {
	out, err := r.exec(ctx, "-test.list=.")
	if err != nil {
		return nil, fmt.Errorf("listing the tests: %w\n%s", err, out)
	}
	names := testName.FindAllString(out, -1)
	for _, name := range slices.Sorted(maps.Keys(leftOut)) {
		if !slices.Contains(names, name) {
			return nil, fmt.Errorf("%s is to be left out, but there is no such test", name)
		}
	}
	return slices.DeleteFunc(names, func(name string) bool {
		_, out := leftOut[name]
		return out || !pattern.MatchString(name)
	}), nil
}

// run gives each test a process, so that a hang or a panic ends only that test.
func (r runner) run(ctx context.Context, names []string) map[string]outcome {
	outcomes := make(map[string]outcome)
	for _, name := range names {
		out, err := r.exec(ctx, "-test.v", "-test.run=^"+name+"$")
		o := outcome{pools: strings.Count(out, shim.Opened), output: strings.ReplaceAll(out, shim.Opened, "")}
		for _, match := range passLine.FindAllStringSubmatch(o.output, -1) {
			o.passed = append(o.passed, match[1])
		}
		if err == nil {
			o.passed = append(o.passed, cleanExit)
		} else {
			o.output += err.Error() + "\n"
		}
		outcomes[name] = o
	}
	return outcomes
}
