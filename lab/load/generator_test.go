package load

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/lab/scenario"
)

const ms = time.Millisecond

// fakePool answers each statement with a function.
type fakePool struct {
	Pool
	answer func(context.Context, Statement) error
}

func (p fakePool) Query(ctx context.Context, st Statement) (float64, error) {
	return 0, p.answer(ctx, st)
}

func takes(d time.Duration) func(context.Context, Statement) error {
	return func(ctx context.Context, _ Statement) error {
		sleep(ctx, d)
		return ctx.Err()
	}
}

func oneSecondOf(st scenario.Stream) scenario.Scenario {
	st.Name = "web"
	return scenario.Scenario{Pool: 1, Streams: []scenario.Stream{st}, Window: scenario.Span{Until: time.Second}, Tail: time.Second}
}

// replay sends s in fake time, and returns how long that took.
func replay(t *testing.T, s scenario.Scenario, answer func(context.Context, Statement) error) (result Result, took time.Duration) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		var err error
		if result, err = Send(t.Context(), new(Database), fakePool{answer: answer}, s, Options{Seed: 1}); err != nil {
			t.Fatal(err)
		}
		took = time.Since(start)
	})
	return result, took
}

func arrivals(s scenario.Scenario) int {
	return slices.IndexFunc(slices.Collect(s.Arrivals(0, 1)), func(r scenario.Request) bool { return r.At >= s.Window.Until })
}

func TestArrivalsDoNotWaitForAnswers(t *testing.T) {
	s := oneSecondOf(scenario.Stream{Rate: scenario.Steady(500.0), Deadline: time.Second})
	r, took := replay(t, s, takes(300*ms))
	if f := r.Figures.Total; f.Served != arrivals(s) || f.Failures()+f.Unfinished != 0 || f.P99 != 300*ms {
		t.Errorf("got %+v; want all %d served in 300ms", f, arrivals(s))
	}
	if took > 1310*ms {
		t.Errorf("the run took %v; want it to end with the window's last request", took)
	}
}

func TestRunDoesNotWaitOutLongDeadlines(t *testing.T) {
	r, took := replay(t, oneSecondOf(scenario.Stream{Workers: 3, Deadline: 30 * time.Second}), takes(time.Hour))
	if f := r.Figures.Total; f.Unfinished != 3 || f.Failures() != 0 || took != time.Second {
		t.Errorf("got %+v after %v; want 3 unfinished after 1s", f, took)
	}
}

func TestAnswerAfterTheDeadlineIsNotServed(t *testing.T) {
	s := oneSecondOf(scenario.Stream{Rate: scenario.Steady(50.0), Deadline: 100 * ms})
	r, _ := replay(t, s, func(context.Context, Statement) error { time.Sleep(101 * ms); return nil })
	if f := r.Figures.Total; f.TimedOut != arrivals(s) || f.Goodput != 0 {
		t.Errorf("got %+v; want every request timed out", f)
	}
}

func TestDeadlineThatOnlyJudgesEndsNoCall(t *testing.T) {
	for _, st := range []scenario.Stream{{NoContext: true}, {Timeout: time.Minute}} {
		st.Rate, st.Deadline = scenario.Steady(50.0), 100*ms
		s := oneSecondOf(st)
		// The last of these answers come after the run's end.
		r, _ := replay(t, s, func(ctx context.Context, sent Statement) error {
			if st.NoContext && ctx != context.Background() {
				t.Errorf("the context is %v", ctx)
			}
			return takes(1500*ms)(ctx, sent)
		})
		if f := r.Figures.Total; f.TimedOut != arrivals(s) || f.Errors != 0 || f.RefusalP99 != 1500*ms {
			t.Errorf("got %+v; want every request late after 1.5s, and no error", f)
		}
		r, _ = replay(t, s, func(context.Context, Statement) error { time.Sleep(200 * ms); return poolgate.ErrOverloaded })
		if f := r.Figures.Total; f.Errors != arrivals(s) {
			t.Errorf("got %+v; want every late refusal to count as an error", f)
		}
	}
}

func TestOnlyTheKeyOrTheTextTellsStreamsApart(t *testing.T) {
	db := &Database{queries: queries{sleep: "sleep({hold}) {alias}", hotRow: "update {alias} {hold} where {key}", param: "?"}}
	for name, want := range map[string]string{
		"whale":          "sleep(case when ? > 100000 then 0.700000 else 0.008000 end) q [7]; sleep(case when ? > 100000 then 0.700000 else 0.008000 end) q [7]; ",
		"hot-key":        "update q 0.008000 where ? [7]; update q 0.008000 where ? [7]; ",
		"hot-key-inline": "update q 0.008000 where 7 []; update q 0.008000 where 7 []; ",
		"one-site":       "sleep(?) q [1]; sleep(?) qx [1]; ",
	} {
		s, got := must(scenario.Find(name))(t), ""
		for _, st := range s.Streams {
			sent := statement(&st, db.text(s, &st), scenario.Request{Key: 7}, time.Second)
			got += fmt.Sprintf("%s %v; ", sent.sql, sent.args)
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

func TestEndOfARunCutsOffNoPointRead(t *testing.T) {
	s := oneSecondOf(scenario.Stream{Work: scenario.PointRead, Workers: 2, Deadline: time.Minute})
	replay(t, s, func(ctx context.Context, _ Statement) error {
		if !sleep(ctx, 300*ms) {
			t.Error("a read was cancelled")
		}
		return nil
	})
}

func TestEachRetryHasItsOwnDeadline(t *testing.T) {
	s := oneSecondOf(scenario.Stream{Rate: scenario.Steady(50.0), Deadline: 100 * ms, Retries: 2})
	r, _ := replay(t, s, takes(time.Hour))
	if f := r.Figures.Total; f.TimedOut != arrivals(s) || f.RefusalP50 != 300*ms {
		t.Errorf("got %+v; want every request timed out after 300ms", f)
	}
}

func TestCallerWhoCancelsShowsNoDeadline(t *testing.T) {
	s := oneSecondOf(scenario.Stream{Rate: scenario.Steady(50.0), CancelAfter: 100 * ms})
	r, _ := replay(t, s, func(ctx context.Context, st Statement) error {
		if _, ok := ctx.Deadline(); ok {
			t.Error("the context has a deadline")
		}
		return takes(time.Hour)(ctx, st)
	})
	if f := r.Figures.Total; f.TimedOut != arrivals(s) || f.RefusalP99 != 100*ms {
		t.Errorf("got %+v; want every caller gone after 100ms", f)
	}
}

func TestRequestRefusedAtItsSecondStatementIsHalfDone(t *testing.T) {
	s := oneSecondOf(scenario.Stream{Rate: scenario.Steady(50.0), Deadline: time.Second, Statements: 6})
	var started sync.Map
	r, _ := replay(t, s, func(ctx context.Context, _ Statement) error {
		if _, again := started.LoadOrStore(ctx.Done(), true); again {
			return &poolgate.Refusal{}
		}
		return nil
	})
	if f := r.Figures.Total; f.Refused != arrivals(s) || f.HalfDone != f.Refused {
		t.Errorf("got %+v; want every request refused half done", f)
	}
}

func TestWorkerPausesAfterAnErrorThatIsReported(t *testing.T) {
	broken := errors.New("broken")
	var calls atomic.Int64
	r, _ := replay(t, oneSecondOf(scenario.Stream{Workers: 1, Pause: 100 * ms}), func(context.Context, Statement) error {
		calls.Add(1)
		return broken
	})
	if r.Figures.Total.Errored != 10 || calls.Load() > 11 || !errors.Is(r.Err, broken) {
		t.Errorf("got %+v and %v from %d calls; want 10 errors", r.Figures.Total, r.Err, calls.Load())
	}
}

func TestEveryScenarioHasItsCallSites(t *testing.T) {
	for _, s := range scenario.All() {
		if err := new(Database).Check(s); err != nil {
			t.Errorf("%s: %v", s.Name, err)
		}
	}
	if new(Database).Check(oneSecondOf(scenario.Stream{Sites: 1000})) == nil {
		t.Error("1,000 call sites were accepted")
	}
}

// pathPool notes how the gate would tell its callers apart.
type pathPool struct {
	Pool
	paths *sync.Map
}

func (p pathPool) Query(context.Context, Statement) (float64, error) {
	p.paths.Store(stack.Resolve().Path, true)
	return 0, poolgate.ErrOverloaded
}

func TestGateSeesOneCallerForEachCallSite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rate := scenario.Steady(50.0)
		s := oneSecondOf(scenario.Stream{Workers: 2, Pause: 100 * ms})
		s.Streams = append(s.Streams, scenario.Stream{Rate: rate, Retries: 1}, scenario.Stream{Rate: rate, Site: 1, Sites: 3}, scenario.Stream{Rate: scenario.Steady(1000.0), Site: 4, Sites: 40}, scenario.Stream{Rate: rate, Lookup: true})
		pool := pathPool{paths: new(sync.Map)}
		if _, err := Send(t.Context(), new(Database), pool, s, Options{}); err != nil {
			t.Fatal(err)
		}
		paths := 0
		for range pool.paths.Range {
			paths++
		}
		if paths != 45 {
			t.Errorf("got %d callers; want 44 sites and the lookup, with workers, arrivals and retries alike at site 0", paths)
		}
	})
}
