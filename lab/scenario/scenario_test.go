package scenario

import (
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

func find(t *testing.T, name string) Scenario {
	t.Helper()
	s, err := Find(name)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func near(got, want, tolerance float64) bool { return math.Abs(got-want) <= tolerance*want }

func TestTargetsNameStreamsThatExist(t *testing.T) {
	for _, s := range append(All(), Tenants()) {
		for _, target := range s.Targets {
			if target.Stream != "" && !slices.ContainsFunc(s.Streams, func(st Stream) bool { return st.Name == target.Stream }) {
				t.Errorf("%s: %v names no stream", s.Name, target)
			}
		}
	}
}

func TestPoolThatServesNothingMissesEveryTargetButTheCap(t *testing.T) {
	for _, s := range All() {
		for _, v := range s.Judge(NewRecorder(s).Figures(), Rivals{}) {
			if v.Met != (v.Target.Metric == PeakBackends) {
				t.Errorf("%s: %v", s.Name, v)
			}
		}
	}
}

func TestFindForgivesSpellingAndListsTheNames(t *testing.T) {
	if s := find(t, " Slow_Query"); s.Name != "slow-query" {
		t.Errorf("found %q", s.Name)
	}
	if _, err := Find("flod"); err == nil || !strings.Contains(err.Error(), "flood") {
		t.Errorf("got %v, want the list of names", err)
	}
}

func TestArrivalsFollowTheRateAndTheSeed(t *testing.T) {
	s := find(t, "surge")
	all := slices.Collect(s.Arrivals(0, 1))
	before := slices.IndexFunc(all, func(r Request) bool { return r.At >= change })
	if after := float64(len(all)-before) / (s.End() - change).Seconds(); !near(float64(before), 500, 0.15) || !near(after, 2800, 0.03) {
		t.Errorf("%d/s, then %.0f/s; want 500, then 2,800", before, after)
	}
	if !slices.IsSortedFunc(all, func(a, b Request) int { return int(a.At - b.At) }) {
		t.Error("arrivals are out of order")
	}
	if !slices.Equal(all, slices.Collect(s.Arrivals(0, 1))) || slices.Equal(all, slices.Collect(s.Arrivals(0, 2))) {
		t.Error("the seed does not decide the arrivals")
	}
}

func TestEverySpreadKeepsTheMean(t *testing.T) {
	s := find(t, "workers")
	for _, spread := range []Spread{Uniform, Fixed, Exponential, HeavyTail} {
		st, next := s.Streams[0], s.Worker(0, 0, 1)
		st.Spread = spread
		const n = 100_000
		var sum time.Duration
		for i := range n {
			sum += st.HoldOf(next(0), i%6, 0)
		}
		if !near(float64(sum/n), float64(10*ms), 0.04) {
			t.Errorf("spread %d: mean %v, want 10ms", spread, sum/n)
		}
	}
}

func TestFiguresCoverTheWindow(t *testing.T) {
	r := NewRecorder(Scenario{Pool: 2, Window: Span{sec, 3 * sec}, Streams: []Stream{{Name: "a"}, {Name: "b"}}})
	for _, o := range []Outcome{
		{At: 0, End: 500 * ms, Result: Refused},
		{At: 500 * ms, End: 1500 * ms, Busy: sec},
		{At: sec, End: 1100 * ms, Busy: 100 * ms},
		{At: 2900 * ms, End: 3200 * ms, Busy: 300 * ms},
		{At: 2 * sec, End: 2002 * ms, Result: Refused, Started: true},
		{At: 2 * sec, End: 2500 * ms, Result: TimedOut},
		{At: 2 * sec, End: 4 * sec, Result: Unfinished},
		{Stream: 1, At: sec, End: 2 * sec, Result: Errored},
	} {
		r.Record(o)
	}
	want := StreamFigures{
		Name: "a", Served: 2, Refused: 1, TimedOut: 1, Unfinished: 1, Errors: 1, Started: 3, HalfDone: 1,
		Goodput: 1, UsefulBusy: 0.175, P50: 100 * ms, P99: 300 * ms, RefusalP50: 2 * ms, RefusalP99: 500 * ms,
	}
	if f := r.Figures(); f.Stream("a") != want || f.Total.Failures() != 3 {
		t.Errorf("got %+v\nwant %+v and 3 failures in all", f, want)
	}
	series := []Point{{0, 2, 0, 1, 0}, {sec, 1, 2, 0, sec}, {2 * sec, 4, 0, 2, 0}}
	if got := r.Series("a", sec); !slices.Equal(got, series) {
		t.Errorf("got %v, want %v", got, series)
	}
}

func TestRivalThatServesLittleSetsNoLatencyBound(t *testing.T) {
	figures := func(goodput float64, p99 time.Duration) Figures {
		return Figures{Streams: []StreamFigures{{Name: "web", Served: 1, Goodput: goodput, P99: p99}}}
	}
	rivals := Rivals{All: []Figures{figures(1, ms), figures(1000, 500*ms), figures(900, 40*ms)}}
	s := Scenario{Targets: []Target{
		atLeast("web", Goodput, 0.97).times(Best), atMost("web", P99, 1).times(Best),
		atMost("web", P99, 0.5).times(MostGoodput), served("web", 1).times(PlainPgx),
	}}
	var got []string
	for _, v := range s.Judge(figures(980, 41*ms), rivals) {
		got = append(got, v.String())
	}
	want := []string{
		"met web: goodput at least 0.97x the best rival's: got 980/s (bound 970/s)",
		"MISSED web: p99 at most the best rival's: got 41 ms (bound 40 ms)",
		"met web: p99 at most 0.5x that of the rival with the most goodput: got 41 ms (bound 250 ms)",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}

func TestScalingKeepsThePoolAsFull(t *testing.T) {
	s := find(t, "chain")
	big := s.Scaled(Scale{Pool: 5, Time: 10})
	fullness := func(s Scenario) float64 {
		return s.Streams[0].Rate.At(0) * s.Streams[0].Hold.At(0).Seconds() / float64(s.Pool)
	}
	if big.Pool != 100 || big.End() != 10*s.End() || !near(fullness(big), fullness(s), 1e-9) {
		t.Errorf("got %+v", big)
	}
	if goodput, backends := big.Targets[0].Bound, big.Targets[2].Bound; goodput != 150 || backends != 101 {
		t.Errorf("bounds are %v/s and %v backends, want 150 and 101", goodput, backends)
	}
	if !reflect.DeepEqual(s, find(t, "chain")) {
		t.Error("scaling changed the original")
	}
}
