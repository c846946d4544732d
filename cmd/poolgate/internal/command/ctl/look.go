package ctl

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

const operationsShown = 10

func (c *ctl) status() *cobra.Command {
	return &cobra.Command{
		Use: "status", Short: "Say what the bottleneck is, with the figures of the last five seconds", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return ask(c, cmd, everyPool, noAnswer, (*adminclient.Client).Status, func(p *page, results []adminclient.Result[adminapi.Status]) {
				if ofOneInstance(results) {
					for i := range results {
						if i > 0 {
							p.row()
						}
						showOne(p, &results[i].Value)
					}
					return
				}
				p.row(usageHeadings("INSTANCE", "LIMIT", "STATE")...)
				for _, r := range results {
					p.row(usageRow(r.Client.Name, r.Value.Usage, strconv.Itoa(r.Value.Limit), state(&r.Value))...)
				}
				p.row()
				for _, r := range results {
					p.row(r.Client.Name, r.Value.Bottleneck.Sentence)
				}
			})
		},
	}
}

func ofOneInstance(results []adminclient.Result[adminapi.Status]) bool {
	return len(results) == 1 || slices.EqualFunc(results, results[0].Value.Pools,
		func(r adminclient.Result[adminapi.Status], pool string) bool { return r.Value.Pool == pool })
}

func showOne(p *page, s *adminapi.Status) {
	p.line("%s%s: %s", s.Instance, when(len(s.Pools) > 1, ", pool "+s.Pool), state(s))
	if p.row(s.Bottleneck.Sentence); s.Bottleneck.Next != "" {
		p.row(s.Bottleneck.Next)
	}
	for line := range strings.Lines(s.Config.FileError) {
		p.row(strings.TrimSpace(line))
	}
	for _, rule := range s.Unmatched {
		p.line("The rule %q in %s has matched no call.", rule.Name, rule.Section)
	}
	p.row()
	p.row(usageHeadings("CLASS", "NOTE")...)
	for _, class := range s.Classes {
		if class.Paused || class.Waiting > 0 || class.Total.Admitted+class.Total.Refused.Sum() > 0 {
			p.row(usageRow(string(class.Name), class.Usage, notes(when(class.Paused, "paused"), when(class.Shedding, "shedding"), capOf(class.MaxConns)))...)
		}
	}
	p.row(usageRow("all", s.Usage, fmt.Sprintf("limit %d of %d", s.Limit, s.MaxConns))...)
	p.row()
	p.row(usageHeadings("OPERATION", "NOTE")...)
	for _, op := range s.Operations[:min(len(s.Operations), operationsShown)] {
		p.row(usageRow(op.Name, op.Usage, notes(string(op.Class), when(op.Blocked, "blocked"), capOf(op.MaxConns),
			when(op.MaxWait > 0, "wait "+op.MaxWait.String()), when(op.MaxStatement > 0, "statement "+op.MaxStatement.String())))...)
	}
	for i, a := range s.Config.Overrides {
		if i == 0 {
			p.row()
			p.row(overrideHeadings...)
		}
		p.row(overrideRow(s, a)...)
	}
}

func usageHeadings(first string, last ...string) []string {
	return append([]string{first, "IN USE", "WAITING", "DONE/S", "REFUSED/S", "MEAN WAIT", "MEAN HOLD"}, last...)
}

func usageRow(first string, u adminapi.Usage, last ...string) []string {
	refused := "0"
	if n := u.Recent.Refused.Sum(); n > 0 {
		refused = fmt.Sprintf("%s %s", rate(n), u.Recent.Refused.Top())
	}
	return append([]string{
		first, strconv.Itoa(u.Running), strconv.Itoa(u.Waiting), rate(u.Recent.Goodput), refused, u.Recent.Wait.Mean.String(), u.Recent.Hold.Mean.String(),
	}, last...)
}

func rate(n float64) string {
	if n > 0 && n < 10 {
		return fmt.Sprintf("%.1f", n)
	}
	return fmt.Sprintf("%.0f", n)
}

func when(cond bool, note string) string {
	if cond {
		return note
	}
	return ""
}

func capOf(conns int) string { return when(conns > 0, fmt.Sprintf("cap %d", conns)) }

func notes(all ...string) string {
	return cmp.Or(strings.Join(slices.DeleteFunc(all, func(note string) bool { return note == "" }), ", "), "-")
}

func state(s *adminapi.Status) string {
	all := []string{
		string(s.Mode), "version " + s.Config.Version.ID, when(s.Config.FileError != "", "config file refused"),
		when(s.Conns.Breaker != poolgate.BreakerClosed, "breaker "+string(s.Conns.Breaker)),
		when(s.Draining, "draining"), when(s.Leaks > 0, fmt.Sprintf("leaks: %d", s.Leaks)),
		when(s.Fleet != nil && s.Fleet.Error != "", "no answer from the fleet's store"),
		when(len(s.Config.Overrides) > 0, fmt.Sprintf("overrides: %d", len(s.Config.Overrides))),
		when(len(s.Unmatched) > 0, fmt.Sprintf("unmatched rules: %d", len(s.Unmatched))),
	}
	if phase := s.Config.Phase; phase != nil {
		all = append(all, fmt.Sprintf("phase %s for %s", phase.Name, left(s, phase.Until)))
	}
	if trial := s.Config.Trial; trial != nil {
		all = append(all, "trying "+trial.ID)
	}
	return notes(all...)
}

func left(s *adminapi.Status, t time.Time) string { return t.Sub(s.Now).Round(time.Second).String() }

func ago(s *adminapi.Status, t time.Time) string {
	return s.Now.Sub(t).Round(time.Second).String() + " ago"
}

func author(by config.Author) string { return when(by.Owner != "", by.Owner+": "+by.Reason) }

// listing makes a command that prints one list out of each instance's status.
func listing[T any](c *ctl, use, short string, headings []string, items func(*adminapi.Status) []T, row func(*adminapi.Status, T) []string) *cobra.Command {
	type list struct {
		Now   time.Time `json:"now"`
		Items []T       `json:"items"`

		status *adminapi.Status
	}
	return &cobra.Command{
		Use: use, Short: short, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return ask(c, cmd, everyPool, noAnswer, func(client *adminclient.Client, ctx context.Context) (list, error) {
				s, err := client.Status(ctx)
				return list{s.Now, items(&s), &s}, err
			}, func(p *page, results []adminclient.Result[list]) {
				p.row(append([]string{"INSTANCE"}, headings...)...)
				for _, r := range results {
					for _, item := range r.Value.Items {
						p.row(append([]string{r.Client.Name}, row(r.Value.status, item)...)...)
					}
				}
			})
		},
	}
}

var overrideHeadings = []string{"ID", "OVERRIDE", "LEFT", "BY"}

func overrideRow(s *adminapi.Status, o config.ActiveOverride) []string {
	what := o.String() + when(o.Published, " (whole fleet)") + when(o.Dormant != "", " (not in force: "+o.Dormant+")")
	return []string{o.ID, what, left(s, o.Expires), author(o.Author)}
}

func (c *ctl) overrides() *cobra.Command {
	return listing(c, "overrides", "List the overrides", overrideHeadings,
		func(s *adminapi.Status) []config.ActiveOverride { return s.Config.Overrides }, overrideRow)
}

func (c *ctl) holders() *cobra.Command {
	return listing(c, "holders", "List the code that holds connections, leaks first", []string{"HELD", "STATE", "CLASS", "TAKEN BY", "LABELS"},
		func(s *adminapi.Status) []adminapi.Holder { return s.Holders },
		func(_ *adminapi.Status, h adminapi.Holder) []string {
			labels := []string{when(h.Tenant != "", "tenant="+h.Tenant)}
			for _, key := range slices.Sorted(maps.Keys(h.Labels)) {
				labels = append(labels, key+"="+h.Labels[key])
			}
			return []string{h.Age.String(), notes(when(h.Leaked, "LEAKED"), string(h.State)), string(h.Class), h.Site, notes(labels...)}
		})
}

func (c *ctl) log() *cobra.Command {
	return listing(c, "log", "List recent changes, newest first", []string{"WHEN", "WHAT", "BY"},
		func(s *adminapi.Status) []config.Event { return s.Config.Events },
		func(s *adminapi.Status, e config.Event) []string {
			return []string{ago(s, e.Time), e.What + ": " + e.Detail, notes(author(e.Author))}
		})
}

func (c *ctl) fleet() *cobra.Command {
	return &cobra.Command{
		Use: "fleet", Short: "List a fleet's members with their shares and demand", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return ask(c, cmd, mainPool, noAnswer, func(client *adminclient.Client, ctx context.Context) (*config.FleetStatus, error) {
				s, err := client.Status(ctx)
				if err == nil && s.Fleet == nil {
					return nil, fmt.Errorf("%s is in no fleet%s", s.Instance, when(len(s.Pools) > 1, " with its pool "+s.Pool+"; name another with --pool"))
				}
				return s.Fleet, err
			}, showFleets)
		},
	}
}

func showFleets(p *page, results []adminclient.Result[*config.FleetStatus]) {
	// Every member sees the same store, so one that can reach it speaks for its fleet.
	fleets := map[string]*config.FleetStatus{}
	for _, r := range results {
		if r.Value.Error != "" {
			p.line("%s cannot reach the store: %s", r.Client.Name, r.Value.Error)
		}
		if fleets[r.Value.Name] == nil || r.Value.Error == "" {
			fleets[r.Value.Name] = r.Value
		}
	}
	for _, name := range slices.Sorted(maps.Keys(fleets)) {
		shared := 0
		for _, m := range fleets[name].Members {
			shared += m.Share
		}
		p.line("Fleet %s: %d of %d connections shared out", name, shared, fleets[name].Budget)
		p.row("MEMBER", "SERVICE", "SHARE", "DEMAND", "OPEN", "STATE")
		for _, m := range fleets[name].Members {
			p.row(m.Instance, notes(m.Service), strconv.Itoa(m.Share), rate(m.Demand), strconv.Itoa(m.Open), notes(m.State))
		}
	}
}

func (c *ctl) report() *cobra.Command {
	return &cobra.Command{
		Use: "report", Short: "Say what observe mode would have refused", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return ask(c, cmd, everyPool, noAnswer, (*adminclient.Client).Report, showReports)
		},
	}
}

func showReports(p *page, results []adminclient.Result[adminapi.Report]) {
	percent := func(part, whole uint64) string {
		return fmt.Sprintf("%d (%.1f%%)", part, 100*float64(part)/float64(max(whole, 1)))
	}
	for _, r := range results {
		report := r.Value
		if report.Mode != poolgate.Observe && len(report.Operations) == 0 {
			p.line("%s: the mode is %s; only observe mode counts what it would refuse.", r.Client.Name, report.Mode)
			continue
		}
		p.line("%s: of %d calls, enforce mode would have refused %s.", r.Client.Name, report.Admitted, percent(report.WouldRefuse.Sum(), report.Admitted))
		for i, op := range report.Operations {
			if i == 0 {
				p.row("OPERATION", "CLASS", "CALLS", "WOULD REFUSE", "FAILED ANYWAY", "REASONS")
			}
			var reasons []string
			for _, reason := range slices.Sorted(maps.Keys(op.WouldRefuse)) {
				reasons = append(reasons, fmt.Sprintf("%s %d", reason, op.WouldRefuse[reason]))
			}
			p.row(op.Name, string(op.Class), strconv.FormatUint(op.Admitted, 10), percent(op.WouldRefuse.Sum(), op.Admitted),
				strconv.FormatUint(op.Failed, 10), notes(reasons...))
		}
	}
}
