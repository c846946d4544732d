package plan

import (
	"fmt"
	"math"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

// String lays the report out for a terminal.
func (r Report) String() string {
	var b strings.Builder
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	line := func(format string, args ...any) { fmt.Fprintf(w, format+"\n", args...) }

	line("SERVICE\tPEAK INSTANCES\tPOOL\tCONTROL\tLISTENERS\tCONNECTIONS")
	for _, s := range r.Services {
		line("%s\t%d\t%d\t%d\t%d\t%d", s.Name, s.PeakInstances, s.Pool, s.Control, s.Listeners, s.Connections)
	}
	if r.Allowances > 0 {
		line("(allowances)\t\t\t\t\t%d", r.Allowances)
	}
	line("\nLIMIT\tNEEDED\tHEADROOM\tAVAILABLE\tRESULT")
	for _, l := range r.Limits {
		result := fmt.Sprintf("%d spare", l.slack())
		if l.slack() < 0 {
			result = fmt.Sprintf("%d too many", -l.slack())
		}
		line("%s\t%d\t%d\t%d\t%s (%s)", l.Name, l.Needed, l.Headroom, l.Available, result, l.Why)
	}
	for _, s := range r.Services {
		if s.Sizing != (Sizing{}) {
			title := s.Name
			if s.Capacity != nil && s.Capacity.Pool != s.Pool {
				title += fmt.Sprint(", with the proposed pool of ", s.Capacity.Pool)
			}
			line("\n%s", title)
			s.write(line)
		}
	}
	if len(r.Warnings) > 0 {
		line("\nWarning: %s.", strings.Join(r.Warnings, ".\nWarning: "))
	}
	switch {
	case r.Fits:
		line("\nThe plan fits.")
	case r.Proposal == nil:
		line("\nThe plan does not fit, even with pools of 1. Run fewer instances, add or enlarge a pooler, or raise the limit.")
	default:
		line("\nThe plan does not fit. These sizes do:")
		r.Proposal.write(line, r.Limits[0].Name == "fleet")
	}
	_ = w.Flush() // a strings.Builder takes everything
	return b.String()
}

func (z Sizing) write(line func(string, ...any)) {
	if c := z.Capacity; c != nil {
		line("  capacity\t%s an instance at a hold of %v; %s on %d", perSecond(c.PerInstance), c.Hold, perSecond(c.Total), c.Instances)
	}
	if n := z.Needed; n != nil {
		line("  pool needed\t%d, for %s on %d with 99%% waiting under %v", n.Pool, perSecond(n.Rate), n.Instances, n.Wait)
	}
	if d := z.Deadline; d != nil {
		line("  deadline\tMaxWait %v, MaxStatement %v, Margin %v", d.Wait, d.Statement, d.Margin)
	}
	or := func(rate float64) string {
		if rate == 0 {
			return ""
		}
		return ", or " + perSecond(rate)
	}
	if r := z.ExpectedRetries; r != nil {
		line("  retries\tas expected %v%% more calls%s", r.Percent, or(r.Rate))
	}
	if r := z.Retries; r != nil {
		line("  retries\tat worst %d attempts a call%s", r.Factor, or(r.Rate))
	}
	if z.HealthChecks > 0 {
		line("  health checks\t%s at peak, each of which borrows or opens a connection", perSecond(z.HealthChecks))
	}
}

func (p *Proposal) write(line func(string, ...any), hasFleet bool) {
	for _, pool := range p.Pools {
		without := ""
		if pool.WithoutControl > 0 {
			without = fmt.Sprintf(" (%d without a control connection)", pool.WithoutControl)
		}
		line("  %s: a pool of %d each%s", pool.Service, pool.Pool, without)
	}
	if p.PoolerServerConns > 0 {
		line("  pooler: %d server connections each", p.PoolerServerConns)
	}
	switch f := p.Fleet; {
	case f == nil:
	case hasFleet:
		line("  fleet: a budget of %d, with MaxInstances %d", f.Budget, f.MaxInstances)
	default:
		line("Or let the instances share a budget: fleet.Config{Budget: %d, MaxInstances: %d}", f.Budget, f.MaxInstances)
	}
}

func perSecond(rate float64) string {
	if rate < 100 {
		return fmt.Sprintf("%.3g/s", rate)
	}
	return humanize.Commaf(math.Round(rate)) + "/s"
}
