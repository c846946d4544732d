package drill

import (
	"flag"
	"os"
	"strings"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
)

var update = flag.Bool("update", false, "rewrite testdata/report.html")

// answeredAfter is a second of 40 requests, of which a pool refuses every nth and answers the rest this late.
func answeredAfter(pool string, late time.Duration, nth int) Side {
	s := scenario.Scenario{
		Pool: 1, Window: scenario.Span{From: 250 * time.Millisecond, Until: time.Second},
		Streams: []scenario.Stream{{Name: "web", Rate: scenario.Steady(40.0), Hold: scenario.Steady(late), Deadline: time.Minute}},
	}
	recorder := scenario.NewRecorder(s)
	for i := range 40 {
		o := scenario.Outcome{At: time.Duration(i) * 25 * time.Millisecond, Result: scenario.Served}
		if o.End = o.At + late; (i+1)%nth == 0 {
			o.Result = scenario.Refused
		}
		recorder.Record(o)
	}
	return newSide(pool, s, load.Result{Figures: recorder.Figures(), Recorder: recorder})
}

func TestChartAddsUpToTheTableHoweverLateTheAnswersCome(t *testing.T) {
	for _, late := range []time.Duration{time.Millisecond, 600 * time.Millisecond, 5 * time.Second} {
		stream := answeredAfter("plain", late, 5).Streams[0]
		var onTime, failed float64
		for _, p := range stream.Series[1:] { // those of the window
			onTime, failed = onTime+p.Goodput*load.Tick.Seconds(), failed+p.Failed*load.Tick.Seconds()
			Equal(t, "sent", p.Offered, 40)
			Equal(t, "p99", *p.P99, *stream.P99)
		}
		Equal(t, "on time", onTime, float64(stream.OnTime))
		Equal(t, "failed", failed, float64(stream.Refused))
	}
}

func TestEveryWindowIsMadeOfWholePoints(t *testing.T) {
	for _, s := range scenario.All() {
		if s.Window.From%load.Tick != 0 || s.Window.Until%load.Tick != 0 {
			t.Errorf("%s: the chart's points do not add up to the window %v", s.Name, s.Window)
		}
	}
}

func TestVerdictFollowsTheFigures(t *testing.T) {
	stream := func(name string, onTime int, p99 float64) Stream {
		return Stream{Name: name, OnTime: onTime, Goodput: float64(onTime), P99: &p99}
	}
	web := func(onTime int, p99 float64) []Stream { return []Stream{stream("web", onTime, p99)} }
	for want, c := range map[string]struct{ plain, gated []Stream }{
		"poolgate did better. poolgate finished 900 requests a second on time, against 10 for pgxpool.":      {web(10, 20), web(900, 400)},
		"pgxpool did better. poolgate finished 800 requests a second on time, against 900 for pgxpool.":      {web(900, 20), web(800, 20)},
		"Neither pool did better. poolgate finished 900 requests a second on time, against 890 for pgxpool.": {web(890, 30), web(900, 10)},
		"Neither pool did better. poolgate finished 0 requests a second on time, against 0 for pgxpool.":     {[]Stream{{}}, []Stream{{}}},
		"poolgate did better. poolgate finished 900 requests a second on time, against 900 for pgxpool. " +
			"poolgate answered web sooner, with a p99 of 40 ms against 480.": {web(900, 480), web(900, 40)},
		"poolgate did better. poolgate finished 903 requests a second on time, against 40 for pgxpool. " +
			"pgxpool finished more of report on time, 30 a second against 3.": {append(web(10, 9), stream("report", 30, 9)), append(web(900, 9), stream("report", 3, 9))},
		"Neither pool did better. poolgate finished 100 requests a second on time, against 100 for pgxpool. " +
			"poolgate finished more of web on time, 70 a second against 30. pgxpool finished more of report on time, 70 a second against 30.": {
			append(web(30, 9), stream("report", 70, 9)), append(web(70, 9), stream("report", 30, 9)),
		},
	} {
		Equal(t, "the verdict", Comparison{Plain: Side{Pool: "pgxpool", Streams: c.plain}, Poolgate: Side{Pool: "poolgate", Streams: c.gated}}.verdict(), want)
	}
}

// The browser tests in e2e/admin tap on the sample.
func TestSampleReportIsCurrent(t *testing.T) {
	const sample = "testdata/report.html"
	var page strings.Builder
	Must(t, Report{Database: load.SQLite, Version: "3", Scenarios: []Comparison{{
		Name: "sample", About: "Made-up figures.", MaxConns: 1, Instances: 1, From: 0.25, Until: 1,
		Plain: answeredAfter("pgxpool", 600*time.Millisecond, 2), Poolgate: answeredAfter("poolgate", 20*time.Millisecond, 10),
	}}}.WriteHTML(&page))
	if *update {
		Must(t, os.WriteFile(sample, []byte(page.String()), 0o644))
	}
	if page.String() != string(Got(os.ReadFile(sample))) {
		t.Errorf("%s is out of date; run this test with -update", sample)
	}
}
