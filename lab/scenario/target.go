package scenario

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// Metric names a figure that a target bounds. Times are in milliseconds, and
// shares from 0 to 1.
type Metric string

// The metrics.
const (
	Goodput      Metric = "goodput"
	ServedShare  Metric = "served"
	Failures     Metric = "failures"
	Errors       Metric = "calls that failed"
	P99          Metric = "p99"
	RefusalP99   Metric = "p99 time to refusal"
	HalfDone     Metric = "started requests left half done"
	UsefulBusy   Metric = "pool time in useful work"
	Dials        Metric = "dials"
	PeakBackends Metric = "peak backends"
)

// Of returns the metric for a stream, or for all streams for "".
func (m Metric) Of(f Figures, stream string) float64 {
	s := f.Stream(stream)
	switch m {
	case Goodput:
		return s.Goodput
	case ServedShare:
		return s.ServedShare()
	case Failures:
		return float64(s.Failures())
	case Errors:
		return float64(s.Errors)
	case P99:
		return float64(s.P99) / float64(time.Millisecond)
	case RefusalP99:
		return float64(s.RefusalP99) / float64(time.Millisecond)
	case HalfDone:
		return share(s.HalfDone, s.Started)
	case UsefulBusy:
		return s.UsefulBusy
	case Dials:
		return float64(f.Dials)
	case PeakBackends:
		return float64(f.PeakBackends)
	}
	return math.NaN()
}

// Format returns a value of the metric with its unit.
func (m Metric) Format(v float64) string {
	switch m {
	case Goodput:
		return Number(v) + "/s"
	case ServedShare, HalfDone, UsefulBusy:
		return decimals(100*v, 2) + "%"
	case P99, RefusalP99:
		return Number(v) + " ms"
	default:
		return Number(v)
	}
}

// Number formats a figure that is not negative to three digits or more, with
// commas between the thousands.
func Number(v float64) string {
	switch {
	case v < 10:
		return decimals(v, 2)
	case v < 100:
		return decimals(v, 1)
	}
	s := decimals(v, 0)
	for i := len(s) - 3; i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

func decimals(v float64, n int) string {
	return strconv.FormatFloat(math.Round(v*math.Pow10(n))/math.Pow10(n), 'f', -1, 64)
}

// Relation is how a figure must compare with its bound.
type Relation string

// The relations.
const (
	AtLeast Relation = "at least"
	AtMost  Relation = "at most"
	Under   Relation = "under"
)

// Versus names the rival whose figure a bound is a multiple of.
type Versus string

// The rivals to compare with.
const (
	// Best has the best value of the metric. For a latency only rivals with at
	// least half the best goodput count: serving nothing is no way to be quick.
	Best        Versus = "the best rival's"
	MostGoodput Versus = "that of the rival with the most goodput"
	SameKind    Versus = "the same kind of plain pool's"
	BetterPlain Versus = "the better plain pool's"
	PlainPgx    Versus = "pgxpool's"
	ByHand      Versus = "that of the limit set by hand"
)

// Target is a bound on one figure.
type Target struct {
	// Stream is empty for the whole scenario.
	Stream   string
	Metric   Metric
	Relation Relation
	Bound    float64
	// Versus is empty if the target needs no rival.
	Versus Versus
	// Mandatory marks failures, served shares and the cap.
	Mandatory bool

	// serial marks a rate that a larger pool does not raise.
	serial bool
}

func atLeast(stream string, m Metric, bound float64) Target {
	return Target{Stream: stream, Metric: m, Relation: AtLeast, Bound: bound}
}

func atMost(stream string, m Metric, bound float64) Target {
	return Target{Stream: stream, Metric: m, Relation: AtMost, Bound: bound}
}

func under(stream string, m Metric, bound float64) Target {
	return Target{Stream: stream, Metric: m, Relation: Under, Bound: bound}
}

func served(stream string, share float64) Target {
	return atLeast(stream, ServedShare, share).mandatory()
}

func noFailure(stream string) Target { return atMost(stream, Failures, 0).mandatory() }

// withinCap allows for each instance's control connection.
func withinCap(s Scenario) Target {
	return atMost("", PeakBackends, float64(s.Conns()+max(s.Instances, 1))).mandatory()
}

func (t Target) times(v Versus) Target { t.Versus = v; return t }
func (t Target) mandatory() Target     { t.Mandatory = true; return t }
func (t Target) perStream() Target     { t.serial = true; return t }

func (t Target) String() string {
	bound := t.Metric.Format(t.Bound)
	switch {
	case t.Metric == Failures && t.Bound == 0:
		return strings.TrimPrefix(t.Stream+": no failure", ": ")
	case t.Metric == Errors && t.Bound == 0:
		return strings.TrimPrefix(t.Stream+": no call fails", ": ")
	case t.Versus != "" && t.Bound == 1:
		bound = string(t.Versus)
	case t.Versus != "":
		bound = fmt.Sprintf("%gx %s", t.Bound, t.Versus)
	}
	return strings.TrimPrefix(fmt.Sprintf("%s: %s %s %s", t.Stream, t.Metric, t.Relation, bound), ": ")
}

// Rivals holds other pools' figures for the same scenario. Any may be missing.
type Rivals struct {
	// All has every rival, the plain pools included.
	All []Figures
	// Pgx and SQL are the plain pools, and Same is the one of them with the
	// same kind of handle as the pool being judged.
	Pgx, SQL, Same *Figures
	// ByHand is a plain pool limited to Scenario.HandLimit.
	ByHand *Figures
}

// Verdict is a target and the figure that it was judged on.
type Verdict struct {
	Target Target
	// Got is the figure, and Want the bound in the same unit.
	Got, Want float64
	Met       bool
	// Idle is true if the figure means nothing because nothing was served. The
	// target is then missed.
	Idle bool
}

func (v Verdict) String() string {
	word := "MISSED"
	if v.Met {
		word = "met"
	}
	return fmt.Sprintf("%s %s: got %s", word, v.Target, v.Figure())
}

// Figure returns the figure with its unit, and the bound if a rival set it.
func (v Verdict) Figure() string {
	s := v.Target.Metric.Format(v.Got)
	if v.Target.Versus != "" {
		s += " (bound " + v.Target.Metric.Format(v.Want) + ")"
	}
	if v.Idle {
		s += ", with nothing served"
	}
	return s
}

// Judge returns a verdict on each target, leaving out those whose rival is
// missing. With the zero Rivals it judges the targets that need none.
func (s Scenario) Judge(f Figures, rivals Rivals) []Verdict {
	var verdicts []Verdict
	for _, t := range s.Targets {
		if v, ok := t.Judge(f, rivals); ok {
			verdicts = append(verdicts, v)
		}
	}
	return verdicts
}

// Judge returns a verdict on the target, or false if its rival is missing.
func (t Target) Judge(f Figures, rivals Rivals) (Verdict, bool) {
	base, ok := t.base(rivals)
	v := Verdict{Target: t, Got: t.Metric.Of(f, t.Stream), Want: t.Bound * base}
	switch t.Relation {
	case AtLeast:
		v.Met = v.Got >= v.Want
	case AtMost:
		v.Met = v.Got <= v.Want
	case Under:
		v.Met = v.Got < v.Want
	}
	if t.Relation != AtLeast && t.Metric != PeakBackends && f.Stream(t.Stream).Served == 0 {
		v.Met, v.Idle = false, true
	}
	return v, ok
}

// base returns the figure that the bound multiplies.
func (t Target) base(r Rivals) (float64, bool) {
	var field []*Figures
	switch t.Versus {
	case "":
		return 1, true
	case SameKind:
		field = append(field, r.Same)
	case PlainPgx:
		field = append(field, r.Pgx)
	case ByHand:
		field = append(field, r.ByHand)
	case BetterPlain:
		field = append(field, r.Pgx, r.SQL)
	case Best, MostGoodput:
		field = t.leaders(r.All)
	}
	best, found := 0.0, false
	for _, f := range field {
		if f == nil {
			continue
		}
		if v := t.Metric.Of(*f, t.Stream); !found || (v > best) == (t.Relation == AtLeast) {
			best, found = v, true
		}
	}
	return best, found
}

// leaders returns the rivals with enough goodput to be compared with.
func (t Target) leaders(all []Figures) []*Figures {
	var floor float64
	for _, f := range all {
		floor = max(floor, f.Stream(t.Stream).Goodput)
	}
	if t.Versus == Best {
		floor /= 2
	}
	var leaders []*Figures
	for i, f := range all {
		if f.Stream(t.Stream).Goodput >= floor {
			leaders = append(leaders, &all[i])
		}
	}
	return leaders
}
