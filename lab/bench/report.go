package main

import (
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate/lab/scenario"
)

// marker divides the benchmark page. The report replaces all that follows it.
const marker = "<!-- The rest of this page is written by `bench report`. -->\n"

func reportCommand() *cobra.Command {
	var in, page, chart string
	cmd := &cobra.Command{
		Use:   "report",
		Short: "Take medians, judge every target, and write the benchmark page and the headline chart",
		Args:  cobra.NoArgs,
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		all, err := readResults(in)
		if err != nil {
			return err
		}
		if len(all) == 0 {
			return fmt.Errorf("%s has no results; make them with 'run --out %[1]s'", in)
		}
		old, err := os.ReadFile(page)
		if err != nil {
			return err
		}
		prose, _, ok := strings.Cut(strings.ReplaceAll(string(old), "\r\n", "\n"), marker)
		if !ok {
			return fmt.Errorf("%s lacks the line %s", page, marker)
		}
		r, err := newReport(all)
		if err != nil {
			return err
		}
		if err := os.WriteFile(page, []byte(prose+marker+r.String()), 0o644); err != nil {
			return err
		}
		fmt.Fprint(cmd.OutOrStdout(), r.summary())
		return writeHeadline(chart, all)
	}
	flags := cmd.Flags()
	flags.StringVar(&in, "in", defaultResults, "the results")
	flags.StringVar(&page, "page", "../../docs/benchmarks.md", "the page whose tables to replace")
	flags.StringVar(&chart, "chart", "../../docs/headline.svg", "the chart to write")
	return cmd
}

// report is the generated part of the benchmark page.
type report struct {
	body     strings.Builder
	settings []string
	met      int
	// missed and unjudged hold a line for each such target.
	missed, unjudged []string
}

// series is the runs on one database at one scale.
type series struct {
	database database
	scale    scenario.Scale
}

var standard = series{database: postgres}

func (s series) String() string {
	name := map[database]string{postgres: "PostgreSQL", mariadb: "MariaDB"}[s.database]
	for i, factor := range []float64{s.scale.Pool, s.scale.Time, s.scale.Rate} {
		if factor != 0 {
			name += fmt.Sprintf(", %s %gx", [...]string{"pool", "time", "rate"}[i], factor)
		}
	}
	return name
}

func newReport(all results) (*report, error) {
	scenarios, err := scenario.Real()
	if err != nil {
		return nil, err
	}
	r, every := new(report), []series{standard}
	for _, rec := range all {
		if !slices.Contains(r.settings, rec.Setting) {
			r.settings = append(r.settings, rec.Setting)
		}
		if run := rec.Run; run != nil && !slices.Contains(every, series{run.Database, run.Scale}) {
			every = append(every, series{run.Database, run.Scale})
		}
	}
	fmt.Fprintf(&r.body, "\n## Scenarios\n\nEach scenario's main figure, on %v at the stated size.\n", standard)
	header(&r.body, "Scenario", "Figure", "`Pgx()`", "`DB()`", "Best rival")
	var notRun []string
	for _, s := range scenarios {
		f := all.field(standard.database, standard.scale, s.Name)
		r.scenario(s, f)
		if !slices.ContainsFunc(f, entry.gated) {
			notRun = append(notRun, s.Name)
		}
	}
	if len(notRun) > 0 {
		r.unjudged = append(r.unjudged, "poolgate was not run in "+strings.Join(notRun, ", "))
	}
	header(&r.body, "Setting", "Scenarios run", "Targets met")
	for _, on := range every {
		ran, met, missed := 0, r.met, len(r.missed)
		for _, s := range scenarios {
			if f := all.field(on.database, on.scale, s.Name); slices.ContainsFunc(f, entry.gated) {
				ran++
				r.targets(on, s.Scaled(on.scale), f)
			}
		}
		row(&r.body, on.String(), fmt.Sprint(ran), fmt.Sprintf("%d of %d", r.met-met, r.met-met+len(r.missed)-missed))
	}
	r.cost(all)
	r.shared(all)
	return r, nil
}

func (r *report) String() string {
	return "\n## Results\n\n" + r.summary() + "\nMeasured with:\n\n" + list(r.settings) + r.body.String()
}

func (r *report) summary() string {
	s := fmt.Sprintf("poolgate meets %d of the %d targets judged, counting each handle apart.\n", r.met, r.met+len(r.missed))
	if len(r.missed) > 0 {
		s += "\nMissed:\n\n" + list(r.missed)
	}
	if len(r.unjudged) > 0 {
		s += "\nNot judged:\n\n" + list(r.unjudged)
	}
	return s
}

func list(items []string) string { return "- " + strings.Join(items, "\n- ") + "\n" }

// judge counts a verdict, and returns its cell.
func (r *report) judge(met bool, target, figure string) string {
	if met {
		r.met++
		return figure
	}
	r.missed = append(r.missed, target+". Got "+figure+".")
	return "**" + figure + ", missed**"
}

func row(w io.Writer, cells ...string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }

func header(w io.Writer, cells ...string) {
	fmt.Fprintln(w)
	row(w, cells...)
	fmt.Fprintf(w, "|---|%s\n", strings.Repeat("--:|", len(cells)-1))
}

// scenario writes the row of a scenario. Its figure is that of the first target.
func (r *report) scenario(s scenario.Scenario, f field) {
	t := s.Targets[0]
	if t.Metric == scenario.Failures {
		t.Metric, t.Relation = scenario.ServedShare, scenario.AtLeast
	}
	figure := func(e entry) float64 { return t.Metric.Of(e.median, t.Stream) }
	cells := []string{"**" + s.Name + "**: " + s.About, strings.TrimSpace(t.Stream + " " + string(t.Metric)), "-", "-", "-"}
	var best *entry
	for _, e := range f {
		switch {
		case !e.gated():
			if best == nil || figure(e) != figure(*best) && (figure(e) > figure(*best)) == (t.Relation == scenario.AtLeast) {
				best = &e
				cells[4] = t.Metric.Format(figure(e)) + " (" + e.label() + ")"
			}
		case e.learn > 0:
		case e.needsPgx:
			cells[2] = t.Metric.Format(figure(e))
		default:
			cells[3] = t.Metric.Format(figure(e))
		}
	}
	row(&r.body, cells...)
}

func (r *report) targets(on series, s scenario.Scenario, f field) {
	name := s.Name
	if on != standard {
		name += fmt.Sprintf(" on %v", on)
	}
	judged := true
	for _, e := range f {
		if !e.gated() {
			continue
		}
		verdicts := s.Judge(e.median, f.rivalsOf(e.contender))
		for _, v := range verdicts {
			r.judge(v.Met, fmt.Sprintf("%s, %s, %v", name, e.label(), v.Target), v.Figure())
		}
		judged = judged && len(verdicts) == len(s.Targets)
	}
	if !judged {
		r.unjudged = append(r.unjudged, name+": a rival that sets a bound was not run")
	}
}

func (r *report) cost(all results) {
	var merged []costRecord
	for _, rec := range all {
		if rec.Cost == nil {
			continue
		}
		i := slices.IndexFunc(merged, func(c costRecord) bool { return c.costKey == rec.Cost.costKey })
		if i < 0 {
			i, merged = len(merged), append(merged, costRecord{costKey: rec.Cost.costKey})
		}
		c := &merged[i]
		c.Plain, c.Gated, c.Failures = append(c.Plain, rec.Cost.Plain...), append(c.Gated, rec.Cost.Gated...), c.Failures+rec.Cost.Failures
	}
	if len(merged) == 0 {
		r.unjudged = append(r.unjudged, "cost of a point read: not run")
		return
	}
	w := &r.body
	fmt.Fprintf(w, "\n## Cost of a point read\n\nA plain pool and a gated one with the same handle take turns in short slices. "+
		"The ratio is the median over neighbouring slices, and its target is %gx with no failure.\n", costTarget)
	header(w, "Pool", "Callers", "Deadline", "Pairs", "Plain", "Gated", "Ratio", "95% interval")
	for _, c := range merged {
		name := c.Contender
		if i := slices.IndexFunc(contenders, func(known contender) bool { return known.id == name }); i >= 0 {
			name = contenders[i].Name
		}
		name += fmt.Sprintf(" on %v", series{database: c.Database})
		mid, low, high := c.ratio()
		figure := fmt.Sprintf("%.3fx", mid)
		if c.Failures > 0 {
			figure += fmt.Sprintf(" and %d failures", c.Failures)
		}
		deadline := "none"
		if c.Deadline > 0 {
			deadline = scenario.Duration(c.Deadline)
		}
		target := fmt.Sprintf("cost of a point read, %s, callers %d, deadline %s: at least %gx the plain pool", name, c.Callers, deadline, costTarget)
		row(w, name, fmt.Sprint(c.Callers), deadline, fmt.Sprint(len(c.Plain)),
			scenario.Goodput.Format(median(c.Plain, itself)), scenario.Goodput.Format(median(c.Gated, itself)),
			r.judge(mid >= costTarget && c.Failures == 0, target, figure), fmt.Sprintf("%.3f to %.3f", low, high))
	}
}

func (r *report) shared(all results) {
	runs := map[string][]sharedFigures{}
	for _, rec := range all {
		if rec.Shared != nil {
			runs[rec.Shared.Load] = append(runs[rec.Shared.Load], rec.Shared.figures())
		}
	}
	if len(runs) == 0 {
		r.unjudged = append(r.unjudged, "ten processes behind PgBouncer: not run")
		return
	}
	w, percent := &r.body, scenario.ServedShare.Format
	fmt.Fprintf(w, "\n## Ten processes behind PgBouncer\n\nTen processes with pools of 10 share a PgBouncer that has %d backends, in transaction mode. "+
		"Five use poolgate. Five use pgxpool, with the workers' load, which keeps their pools full. The gated half should keep its even share, which allowing for noise is %s. "+
		"Swing is the furthest that one gated process's goodput strayed from their mean in any second, and should stay within %s.\n",
		sharedBackends, percent(shareTarget), percent(swingTarget))
	header(w, "Load of a gated process", "Runs", "Gated half", "Plain half", "Gated share", "Share by the second", "Swing")
	for _, name := range slices.Sorted(maps.Keys(runs)) {
		mid := func(figure func(sharedFigures) float64) float64 { return median(runs[name], figure) }
		share, swing := mid(func(f sharedFigures) float64 { return f.share }), mid(func(f sharedFigures) float64 { return f.swing })
		what := "behind PgBouncer, " + name
		row(w, sharedLoads[name].Describe(), fmt.Sprint(len(runs[name])),
			scenario.Goodput.Format(mid(func(f sharedFigures) float64 { return f.gated })),
			scenario.Goodput.Format(mid(func(f sharedFigures) float64 { return f.plain })),
			r.judge(share >= shareTarget, what+": a share of at least "+percent(shareTarget), percent(share)),
			percent(mid(func(f sharedFigures) float64 { return f.lowest }))+" to "+percent(mid(func(f sharedFigures) float64 { return f.highest })),
			r.judge(swing <= swingTarget, what+": a swing of at most "+percent(swingTarget), percent(swing)))
	}
}
