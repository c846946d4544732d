package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// progressLine matches what -test.v prints of tests that start or pass.
var progressLine = regexp.MustCompile(`(?m)^(=== (RUN|PAUSE|CONT)|\s*--- PASS:) .*\n`)

// compare prints how the gated outcomes differ from the bare ones, and returns
// an error unless they differ in just the tests of mayDiffer that match pattern.
func compare(w io.Writer, bare, gated map[string]outcome, mayDiffer map[string]string, pattern *regexp.Regexp) error {
	var passed, pools int
	var failedBare, allowed, faults []string
	for _, name := range slices.Sorted(maps.Keys(bare)) {
		b, g := bare[name], gated[name]
		pools += g.pools
		if slices.Contains(b.passed, name) {
			passed++
		} else if !slices.Contains(b.passed, cleanExit) {
			failedBare = append(failedBare, name)
		}
		lost := slices.DeleteFunc(slices.Clone(b.passed), func(part string) bool { return slices.Contains(g.passed, part) })
		if len(lost) == 0 {
			continue
		}
		if reason, ok := mayDiffer[name]; ok {
			allowed = append(allowed, name)
			fmt.Fprintf(w, "\nALLOWED %s: %s\n", name, reason)
		} else {
			faults = append(faults, name)
			fmt.Fprintf(w, "\nDIFFERS %s\n", name)
		}
		fmt.Fprintf(w, "    passed only bare: %s\n", strings.Join(lost, " "))
		for line := range strings.Lines(progressLine.ReplaceAllString(g.output, "")) {
			fmt.Fprint(w, "    | ", line)
		}
	}
	fmt.Fprintf(w, "\n%d tests, %d gated pools. Bare, %d pass, %d skip and %d fail %v. Gated, %d differ, of which %d may.\n",
		len(bare), pools, passed, len(bare)-passed-len(failedBare), len(failedBare), failedBare, len(faults)+len(allowed), len(allowed))

	var errs []error
	if len(faults) > 0 {
		errs = append(errs, fmt.Errorf("these pass bare but not gated: %s", strings.Join(faults, " ")))
	}
	for _, name := range slices.Sorted(maps.Keys(mayDiffer)) {
		if pattern.MatchString(name) && !slices.Contains(allowed, name) {
			errs = append(errs, fmt.Errorf("%s is listed in mayDiffer, but does not differ", name))
		}
	}
	if pools == 0 {
		errs = append(errs, errors.New("no test opened a gated pool"))
	}
	return errors.Join(errs...)
}
