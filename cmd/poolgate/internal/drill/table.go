package drill

import (
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/poolgate/poolgate/lab/scenario"
)

// section is a part of a comparison's table: one stream, or the connections.
type section struct {
	Title, Load string
	Rows        []row
}

type row struct{ Label, Plain, Poolgate string }

func both[T Stream | Side](label string, plain, gated T, cell func(T) string) row {
	return row{label, cell(plain), cell(gated)}
}

// sections returns the table that the terminal and the HTML report share.
func (c Comparison) sections() []section {
	var sections []section
	for i, plain := range c.Plain.Streams {
		gated := c.Poolgate.Streams[i]
		rows := []row{
			both("finished on time", plain, gated, func(s Stream) string { return scenario.Goodput.Format(s.Goodput) }),
			both("latency p50 / p99", plain, gated, func(s Stream) string { return times(s.P50, s.P99) }),
			both("timed out", plain, gated, func(s Stream) string { return s.share(s.TimedOut) }),
			both("refused", plain, gated, func(s Stream) string { return s.share(s.Refused) }),
		}
		if plain.Errors+gated.Errors > 0 {
			rows = append(rows, both("other errors", plain, gated, func(s Stream) string { return s.share(s.Errors) }))
		}
		if plain.Unfinished+gated.Unfinished > 0 {
			rows = append(rows, both("still open at the end", plain, gated, func(s Stream) string { return s.share(s.Unfinished) }))
		}
		rows = append(rows, both("time to refusal p50 / p99", plain, gated, func(s Stream) string { return times(s.RefusalP50, s.RefusalP99) }))
		sections = append(sections, section{plain.Name, plain.Load, rows})
	}
	pools := scenario.Scenario{Pool: c.MaxConns, Instances: c.Instances}.DescribePool()
	return append(sections, section{"connections", pools + ", warm", []row{
		both("dials", c.Plain, c.Poolgate, func(s Side) string { return scenario.Number(float64(s.Dials)) }),
		both("peak backends", c.Plain, c.Poolgate, func(s Side) string { return scenario.Number(float64(s.PeakBackends)) }),
	}})
}

// share formats n as a part of the stream's requests.
func (s Stream) share(n int) string {
	percent := 100 * float64(n) / float64(max(s.OnTime+s.Refused+s.TimedOut+s.Errors+s.Unfinished, 1))
	if n > 0 && percent < 0.01 {
		return "<0.01%"
	}
	return scenario.Number(percent) + "%"
}

func times(p50, p99 *float64) string {
	if p50 == nil || p99 == nil {
		return "-"
	}
	return scenario.Number(*p50) + " / " + scenario.Number(*p99) + " ms"
}

// notes returns what a reader must know before trusting the figures.
func (c Comparison) notes() []string {
	// Reconnecting takes processor time, so the plain side's lag is often of
	// its own making, and small beside its latencies.
	const lagWorthNoting = 50 // ms
	var notes []string
	if c.Poolgate.Lag > lagWorthNoting {
		notes = append(notes, fmt.Sprintf("This machine was busy: requests left up to %.0f ms late, which the latencies include.", c.Poolgate.Lag))
	}
	for _, side := range []Side{c.Plain, c.Poolgate} {
		if side.FirstError != "" {
			notes = append(notes, fmt.Sprintf("First other error through %s: %s", side.Pool, side.FirstError))
		}
	}
	return notes
}

func (c Comparison) writeText(w io.Writer) error {
	const columns = "    %-27s %19s %19s\n"
	var b strings.Builder
	fmt.Fprintf(&b, "\n%s: %s\n%s\n\n"+columns, c.Name, c.About, c.verdict(), "", c.Plain.Pool, c.Poolgate.Pool)
	for _, s := range c.sections() {
		fmt.Fprintf(&b, "  %s (%s)\n", s.Title, s.Load)
		for _, r := range s.Rows {
			fmt.Fprintf(&b, columns, r.Label, r.Plain, r.Poolgate)
		}
	}
	for _, note := range c.notes() {
		fmt.Fprintf(&b, "  %s\n", printable(note))
	}
	_, err := fmt.Fprintln(w, b.String())
	return err
}

// printable keeps a server's text from acting on the terminal.
func printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, s)
}
