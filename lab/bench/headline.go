package main

import (
	"bytes"
	_ "embed"
	"html/template"
	"math"
	"os"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

//go:embed headline.svg.tmpl
var headlineTemplate string

// headlines are the chart's scenarios: four where plain pools fail, one where
// the pool is too large, and one where limiters do harm.
var headlines = []struct{ scenario, title string }{
	{"surge", "Traffic at 3x capacity"},
	{"slow-query", "Web, beside a slow query"},
	{"hot-row", "Web, beside a hot row"},
	{"batch", "Checkout, beside a batch job"},
	{"cpu-bound", "A server out of CPU"},
	{"burst", "Bursts that fit in a queue"},
}

// The chart's measures, in pixels.
const (
	chartColumns           = 3
	chartLeft, chartTop    = 160, 84
	panelWidth, panelTitle = 250, 26
	barLength, barPitch    = 112, 20
	panelGap               = 22
)

type panel struct {
	X, Y  int
	Title string
	// Named is true in the first column, which carries the contenders' names.
	Named bool
	Bars  []bar
}

type bar struct {
	Y                  int
	Length             float64
	Name, Goodput, P99 string
	Gated              bool
}

// writeHeadline draws each contender's goodput and p99 for the first stream of
// the headline scenarios.
func writeHeadline(path string, all results) error {
	panelHeight := panelTitle + barPitch*len(contenders) + panelGap
	var panels []panel
	for i, h := range headlines {
		p := panel{X: chartLeft + i%chartColumns*panelWidth, Y: chartTop + i/chartColumns*panelHeight, Title: h.title, Named: i%chartColumns == 0}
		measured, most := map[string]scenario.StreamFigures{}, 1.0
		for _, e := range all.field(standard.database, standard.scale, h.scenario) {
			if e.learn == 0 {
				measured[e.id] = e.median.Streams[0]
				most = max(most, measured[e.id].Goodput)
			}
		}
		for j, c := range contenders {
			b := bar{Y: panelTitle + j*barPitch, Name: c.Name, Gated: c.group == gatedPools}
			if s, ok := measured[c.id]; !ok {
				b.P99 = "not run"
			} else {
				b.Length, b.Goodput = math.Round(max(barLength*s.Goodput/most, 1)), scenario.Goodput.Format(math.Round(s.Goodput))
				if s.Served > 0 {
					b.P99 = scenario.Duration(s.P99.Round(time.Millisecond))
				}
			}
			p.Bars = append(p.Bars, b)
		}
		panels = append(panels, p)
	}

	t, err := template.New("headline").Parse(headlineTemplate)
	if err != nil {
		return err
	}
	var svg bytes.Buffer
	err = t.Execute(&svg, struct {
		Width, Height int
		Panels        []panel
	}{chartLeft + chartColumns*panelWidth, chartTop + len(headlines)/chartColumns*panelHeight, panels})
	if err != nil {
		return err
	}
	return os.WriteFile(path, svg.Bytes(), 0o644)
}
