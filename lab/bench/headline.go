package main

import (
	"bytes"
	_ "embed"
	"html/template"
	"math"
	"os"
	"slices"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

//go:embed headline.svg.tmpl
var headlineTemplate string

// headlines are the chart's incidents.
var headlines = []struct{ scenario, title string }{
	{"table-lock", "Web, beside a locked table"},
	{"no-context-lock", "A lock, and no deadlines"},
	{"one-site", "Slow SQL on the same call stack"},
	{"hot-key", "Other rows, beside a hot row"},
	{"whale", "Others, beside a huge customer"},
	{"no-context-surge", "2x capacity, and no deadlines"},
}

// The chart's measures, in pixels.
const (
	chartColumns           = 3
	chartLeft, chartTop    = 180, 84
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
// the headline scenarios. It leaves the file alone until one of them has a run.
func writeHeadline(path string, all results) error {
	shown := slices.DeleteFunc(slices.Clone(contenders), func(c contender) bool { return c.id == idByHand })
	anyRun := false
	panelHeight := panelTitle + barPitch*len(shown) + panelGap
	var panels []panel
	for i, h := range headlines {
		p := panel{X: chartLeft + i%chartColumns*panelWidth, Y: chartTop + i/chartColumns*panelHeight, Title: h.title, Named: i%chartColumns == 0}
		measured, most := map[string]scenario.StreamFigures{}, 1.0
		for _, e := range all.field(standard.database, standard.scale, h.scenario) {
			if e.learn == 0 {
				measured[e.id], anyRun = e.median.Streams[0], true
				most = max(most, measured[e.id].Goodput)
			}
		}
		for j, c := range shown {
			b := bar{Y: panelTitle + j*barPitch, Name: c.Name, Gated: c.gated()}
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
	if !anyRun {
		return nil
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
