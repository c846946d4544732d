package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

func figures(web scenario.StreamFigures) scenario.Figures {
	web.Name = "web"
	return scenario.Figures{Total: web, Streams: []scenario.StreamFigures{web}, PeakBackends: 20}
}

func TestMedianHidesNeitherFailuresNorABrokenCap(t *testing.T) {
	runs := []scenario.Figures{
		figures(scenario.StreamFigures{Served: 9, Refused: 1, Goodput: 1}),
		figures(scenario.StreamFigures{Served: 9, TimedOut: 1, Goodput: 9}),
		figures(scenario.StreamFigures{Served: 9, Errored: 1, Goodput: 2}),
	}
	runs[1].PeakBackends = 22
	if m := medianFigures(runs); m.Total.Failures() != 1 || m.Stream("web").Goodput != 2 || m.PeakBackends != 22 {
		t.Errorf("got %+v", m)
	}
}

func TestCostRatioSurvivesNoise(t *testing.T) {
	c := costRecord{Plain: []float64{100, 10, 1000, 100, 100}, Gated: []float64{90, 9, 900, 10, 200}}
	if mid, low, high := c.ratio(); mid != 0.9 || low != 0.1 || high != 2 {
		t.Errorf("got %v, from %v to %v", mid, low, high)
	}
}

func TestReportPublishesLosses(t *testing.T) {
	dir := t.TempDir()
	in, page, chart := filepath.Join(dir, "results.jsonl"), filepath.Join(dir, "page.md"), filepath.Join(dir, "chart.svg")
	run := func(contender string, goodput float64) record {
		web := scenario.StreamFigures{Served: 1, Goodput: goodput, P99: 30 * time.Millisecond}
		return record{Run: &runRecord{runKey: runKey{Database: postgres, Scenario: "surge", Contender: contender}, Figures: figures(web)}}
	}
	for _, r := range []record{
		run("sem10", 1000), run("poolgate-pgx", 990), run("poolgate-db", 900),
		{Cost: &costRecord{costKey{postgres, "poolgate-db", 64, 0}, []float64{100}, []float64{90}, 0}},
		{Shared: &sharedRecord{Load: "workers", Gated: [][]float64{{20, 60}}, Plain: [][]float64{{80, 40}}}},
	} {
		if err := r.appendTo(in); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.WriteFile(page, []byte("prose\n"+marker+"stale\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := bench(t, "report", "--in", in, "--page", page, "--chart", chart); err != nil {
		t.Fatal(err)
	}

	text, err := os.ReadFile(page)
	if err != nil || strings.Contains(string(text), "stale") {
		t.Fatalf("got %v:\n%s", err, text)
	}
	for _, want := range []string{
		"prose\n", "meets 9 of the 13 targets", "| web goodput | 990/s | 900/s | 1,000/s (semaphore, 10 ms) |", "Got 900/s (bound 970/s).",
		"**0.900x, missed**", "| **40%, missed** | 20% to 60% | **50%, missed** |", "poolgate was not run in impatient, ",
	} {
		if !strings.Contains(string(text), want) {
			t.Errorf("the page lacks %q:\n%s", want, text)
		}
	}
	svg, err := os.ReadFile(chart)
	if err != nil || xml.Unmarshal(svg, new(struct{})) != nil || !strings.Contains(string(svg), "990/s") {
		t.Errorf("got %v:\n%s", err, svg)
	}
}
