package watch

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/watch"
)

// The text shows this much; JSON has everything.
const (
	mostRows    = 20
	mostDetails = 5
)

// describe says what is being watched, with names resolved.
func describe(c watch.Config) string {
	who, where := "all processes", "any destination"
	if c.Cgroup != "" {
		who = "cgroup " + adminclient.Printable(c.Cgroup)
	}
	var to []string
	for _, d := range c.To {
		if d.Addr().IsValid() {
			to = append(to, d.String())
		} else {
			to = append(to, fmt.Sprintf("port %d", d.Port()))
		}
	}
	if len(to) > 0 {
		where = strings.Join(to, ", ")
	}
	text := fmt.Sprintf("Watching connections from %s to %s.", who, where)
	if c.Fuse == nil {
		return text
	}
	var limits []string
	if n := c.Fuse.MaxOpen; n != nil {
		limits = append(limits, fmt.Sprintf("%d open", *n))
	}
	if r := c.Fuse.MaxRate; r != nil {
		limits = append(limits, fmt.Sprintf("%v a second", *r))
	}
	return fmt.Sprintf("%s\nFor %v, the fuse refuses connects above %s.", text, c.Fuse.For, strings.Join(limits, " or "))
}

func render(r watch.Report) string {
	var b strings.Builder
	fmt.Fprintf(&b, "\n%s, last %.1f s\n", r.Time.Format(time.TimeOnly), r.Seconds)
	writeRows(&b, r.Rows)
	for _, p := range r.Ports[:min(len(r.Ports), mostDetails)] {
		fmt.Fprintf(&b, "Local ports from %v to %v: %d of %d (%d in TIME_WAIT)\n", p.Source, p.Destination, p.Used, p.Range, p.TimeWait)
	}
	for _, l := range r.Listeners[:min(len(r.Listeners), mostDetails)] {
		fmt.Fprintf(&b, "Listener %v: %d queued, backlog %d, %d dropped\n", l.Address, l.Queued, l.Backlog, l.Drops)
	}
	fmt.Fprintf(&b, "Listen overflows, all ports: %d\n", r.ListenOverflows)
	if f := r.Fuse; f != nil {
		fmt.Fprintf(&b, "Fuse: %d open, %d refused, %v left\n", f.Open, f.Refused, max(0, f.Expires.Sub(r.Time)).Round(time.Second))
	}
	for _, note := range r.Unseen {
		fmt.Fprintf(&b, "Not seen: %s\n", note)
	}
	return b.String()
}

func writeRows(w io.Writer, rows []watch.Row) {
	if len(rows) == 0 {
		fmt.Fprintln(w, "No connections.")
		return
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "PID\tPROCESS\tDESTINATION\tOPEN\tCONN/S\tP50 MS\tP99 MS\tFAILED\tRESETS\tBLOCKED\tSHORT")
	shown := rows[:min(len(rows), mostRows)]
	for _, r := range shown {
		pid, latency := "-", "-\t-"
		if r.PID != 0 {
			pid = strconv.Itoa(int(r.PID))
		}
		if r.Latency != nil {
			latency = fmt.Sprintf("%.2f\t%.2f", r.Latency.P50, r.Latency.P99)
		}
		fmt.Fprintf(table, "%s\t%s\t%v\t%d\t%.1f\t%s\t%d\t%d\t%d\t%d%s\n", pid, adminclient.Printable(r.Process), r.Destination,
			r.Open, r.ConnectsPerSecond, latency, r.Failures.Total(), r.ResetsReceived+r.ResetsSent, r.BlockedSends, r.ShortLived, remarks(r))
	}
	table.Flush()
	if more := len(rows) - len(shown); more > 0 {
		fmt.Fprintf(w, "%d more rows: see --by-name, --to and --json.\n", more)
	}
}

// remarks names what is usually zero, and so has no column.
func remarks(r watch.Row) string {
	var parts []string
	for _, c := range []struct {
		n    int
		what string
	}{
		{r.FuseRefused, "refused by the fuse"},
		{r.Failures.Refused, "refused by the peer"},
		{r.Failures.TimedOut, "unanswered"},
		{r.Failures.Abandoned, "abandoned"},
		{r.Failures.NoLocalPort, "found no local port"},
		{r.Failures.Unreachable, "unreachable"},
		{r.Connecting, "connecting"},
		{r.ClosedByPeer, "closed by the peer but held"},
		{r.TimedOut, "timed out while open"},
	} {
		if c.n > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", c.n, c.what))
		}
	}
	if len(parts) == 0 {
		return ""
	}
	return "  (" + strings.Join(parts, ", ") + ")"
}
