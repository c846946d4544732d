package drill

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"math"
	"strings"

	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
)

//go:embed report.html.tmpl
var reportTemplate string

// The plot's size, in the units of the template's view box.
const plotWidth, plotHeight = 400.0, 150.0

type chart struct {
	Title string
	// The figures cover the time from WindowX on.
	WindowX, WindowWidth float64
	XTicks, YTicks       []tick
	Lines                []line
	Readings             []reading
}

// reading is a strip of the plot, which shows its figures when it is pointed at or tapped.
type reading struct {
	X, Width float64
	When     string
	Figures  []figure
}

type figure struct{ Class, Text string }

type tick struct {
	At    float64
	Label string
}

type line struct{ Class, Path string }

// curve is a figure over time. It has a gap where value returns nil.
type curve struct {
	class, name string
	points      []Point
	value       func(Point) *float64
}

// WriteHTML writes the report as one page that loads nothing else.
func (r Report) WriteHTML(w io.Writer) error {
	t, err := template.New("report").Funcs(template.FuncMap{
		"sections": Comparison.sections, "charts": Comparison.charts, "notes": Comparison.notes, "verdict": Comparison.verdict,
	}).Parse(reportTemplate)
	if err != nil {
		return err
	}
	return t.Execute(w, r)
}

func (c Comparison) charts() []chart {
	offered := func(p Point) *float64 { return &p.Offered }
	goodput := func(p Point) *float64 { return &p.Goodput }
	p99 := func(p Point) *float64 { return p.P99 }
	var charts []chart
	for i, plain := range c.Plain.Streams {
		gated := c.Poolgate.Streams[i]
		charts = append(charts,
			c.chart(plain.Name+": finished on time, per second",
				curve{"offered", "sent", gated.Series, offered},
				curve{"plain", c.Plain.Pool, plain.Series, goodput}, curve{"gated", c.Poolgate.Pool, gated.Series, goodput}),
			c.chart(plain.Name+": p99 latency of those, in ms",
				curve{"plain", c.Plain.Pool, plain.Series, p99}, curve{"gated", c.Poolgate.Pool, gated.Series, p99}))
	}
	return charts
}

func (c Comparison) chart(title string, curves ...curve) chart {
	top := 1.0
	for _, cv := range curves {
		for _, p := range cv.points {
			if v := cv.value(p); v != nil {
				top = max(top, *v)
			}
		}
	}
	yStep := roundStep(top / 5)
	top = math.Ceil(top/yStep) * yStep
	x := func(seconds float64) float64 { return math.Round(10*plotWidth*seconds/c.Until) / 10 }
	y := func(v float64) float64 { return math.Round(10*plotHeight*(1-v/top)) / 10 }

	ch := chart{Title: title, WindowX: x(c.From), WindowWidth: x(c.Until - c.From)}
	for v := 0.0; v < top+yStep/2; v += yStep {
		ch.YTicks = append(ch.YTicks, tick{y(v), scenario.Number(v)})
	}
	for s := 0.0; s <= c.Until; s += roundStep(c.Until / 10) {
		ch.XTicks = append(ch.XTicks, tick{x(s), scenario.Number(s) + " s"})
	}
	interval := load.Tick.Seconds()
	for _, cv := range curves {
		var path strings.Builder
		joined := false
		for _, p := range cv.points {
			v := cv.value(p)
			switch {
			case v == nil:
			case joined:
				fmt.Fprintf(&path, "L%g %g", x(p.At-interval/2), y(*v))
			default:
				// A stroke of no length shows a lone point as a dot.
				fmt.Fprintf(&path, "M%g %gh0", x(p.At-interval/2), y(*v))
			}
			joined = v != nil
		}
		ch.Lines = append(ch.Lines, line{cv.class, path.String()})
	}
	for i, p := range curves[0].points {
		r := reading{X: x(p.At - interval), Width: x(interval), When: fmt.Sprintf("%g–%g s", p.At-interval, p.At)}
		for _, cv := range curves {
			text := "none"
			if v := cv.value(cv.points[i]); v != nil {
				text = scenario.Number(*v)
			}
			r.Figures = append(r.Figures, figure{cv.class, cv.name + " " + text})
		}
		ch.Readings = append(ch.Readings, r)
	}
	return ch
}

// roundStep returns the least of 1, 2, 5, 10, 20 and so on that is not below v.
func roundStep(v float64) float64 {
	unit := math.Pow10(int(math.Floor(math.Log10(v))))
	for _, factor := range []float64{1, 2, 5} {
		if factor*unit >= v {
			return factor * unit
		}
	}
	return 10 * unit
}
