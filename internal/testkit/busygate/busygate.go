// Package busygate stages a managed gate for the benchmarks of what looks at one.
package busygate

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
)

// By is the author of a benchmark's changes.
var By = config.Author{Owner: "on-call", Reason: "benchmark"}

// Sizes runs a benchmark at the usual scale, 1, and at 10.
func Sizes(b *testing.B, run func(b *testing.B, scale int)) {
	b.Run("usual", func(b *testing.B) { run(b, 1) })
	b.Run("10x", func(b *testing.B) { run(b, 10) })
}

// File has, for each unit of scale, 5 classes, 10 limited operations and 3 phases.
func File(scale, maxConns int) []byte {
	var f strings.Builder
	section := func(name string, n int, entry string) {
		f.WriteString(name + ":\n")
		for i := range n * scale {
			fmt.Fprintf(&f, entry, i)
		}
	}
	fmt.Fprintln(&f, "max_conns:", maxConns)
	section("classes", 5, "  class-%d:\n    priority: 250\n    max_wait: 2s\n")
	section("operations", 10, "  operation-%d:\n    max_conns: 20\n")
	section("phases", 3, "  phase-%d:\n    lasts: 2h\n    schedule: 0 9 29 2 *\n    time_zone: UTC\n    settings:\n      max_wait: 1s\n")
	return []byte(f.String())
}

// New returns a gate under [File] that has, for each unit of scale, seen 100
// operations, and has 30 holders and 3 overrides.
func New(b *testing.B, scale int) *config.Manager {
	must := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	gate, err := poolgate.New(poolgate.Config{LeakAfter: time.Hour, Logger: slog.New(slog.DiscardHandler)})
	must(err)
	b.Cleanup(gate.Close)
	m, err := config.Manage(gate, config.Options{})
	must(err)
	b.Cleanup(m.Close)
	must(m.Apply(File(scale, 1000), By))
	for i := range 100 * scale {
		ctx := poolgate.WithOperation(b.Context(), fmt.Sprint("operation-", i))
		lease, err := gate.Acquire(poolgate.WithClass(ctx, poolgate.Class(fmt.Sprint("class-", i%(5*scale)))))
		if must(err); i >= 30*scale {
			lease.Release()
		}
	}
	for i := range 3 * scale {
		_, err := m.Override(config.Override{
			Kind: config.CapOperation, Target: fmt.Sprint("operation-", i), Conns: 5, Author: By, Expires: time.Now().Add(time.Hour),
		})
		must(err)
	}
	return m
}
