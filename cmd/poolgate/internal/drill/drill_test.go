package drill

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestDrillNeedsNoSetUp(t *testing.T) {
	testdb.Postgres(t) // skips where there is none to start
	// These are meant for the user's own server.
	t.Setenv("PGCHANNELBINDING", "require")
	t.Setenv("PGTARGETSESSIONATTRS", "standby")
	const ms = time.Millisecond
	s := scenario.Scenario{
		Name: "calm", Pool: 2, Window: scenario.Span{Until: 500 * ms}, Tail: time.Minute,
		Streams: []scenario.Stream{{Name: "web", Rate: scenario.Steady(40.0), Hold: scenario.Steady(5 * ms), Deadline: time.Minute}},
	}
	for kind, open := range map[load.Kind]func() (*Target, error){
		load.PostgreSQL: func() (*Target, error) { return Local(t.Context(), 2) },
		load.SQLite:     func() (*Target, error) { return Embedded(t.Context()) },
	} {
		target, err := open()
		if err != nil {
			t.Fatal(err)
		}
		var text strings.Builder
		report, err := Drill{Target: target, Handle: SQL, Scenarios: []scenario.Scenario{s}}.Run(t.Context(), &text, io.Discard)
		if closeErr := target.Close(); err != nil || closeErr != nil {
			t.Fatal(err, closeErr)
		}
		plain, gated := report.Scenarios[0].Plain.Streams[0], report.Scenarios[0].Poolgate.Streams[0]
		if report.Database != kind || !report.Throwaway || plain.OnTime == 0 || plain.OnTime != gated.OnTime {
			t.Errorf("%v: got %+v; want the same requests served on both sides", target, report)
		}
		for _, want := range []string{"database/sql", "poolgate", "did better", "finished on time", "p50 / p99", "time to refusal", "dials", "peak backends"} {
			if !strings.Contains(text.String(), want) {
				t.Errorf("%v: the table lacks %q:\n%s", target, want, &text)
			}
		}
	}
}

func TestServersTextStaysText(t *testing.T) {
	side := Side{FirstError: "<script>\x1b[2J"}
	c := Comparison{Until: 1, Plain: side, Poolgate: side}
	var page, text strings.Builder
	if err := (Report{Version: "<script>", Scenarios: []Comparison{c}}).WriteHTML(&page); err != nil {
		t.Fatal(err)
	}
	if strings.Contains(page.String(), "<script>") || !strings.Contains(page.String(), "&lt;script&gt;") {
		t.Errorf("the page does not escape the error:\n%s", &page)
	}
	if err := c.writeText(&text); err != nil || strings.Contains(text.String(), "\x1b") {
		t.Errorf("got %q, %v", &text, err)
	}
}

func TestRareOutcomeIsNotShownAsNone(t *testing.T) {
	s := Stream{OnTime: 100_000, Refused: 1}
	if some, none := s.share(s.Refused), s.share(s.TimedOut); some != "<0.01%" || none != "0%" {
		t.Errorf("got %s and %s, want <0.01%% and 0%%", some, none)
	}
}

func TestChartHasAGapWhereNothingWasServed(t *testing.T) {
	points := []Point{{At: 0.25, P99: new(50.0)}, {At: 0.5, P99: new(100.0)}, {At: 0.75}, {At: 1, P99: new(25.0)}}
	ch := Comparison{Until: 1}.chart("", curve{"plain", "", points, func(p Point) *float64 { return p.P99 }})
	if got, want := ch.Lines[0].Path, "M50 75h0L150 0M350 112.5h0"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
