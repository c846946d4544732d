package sim

import (
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

const ms = time.Millisecond

// loopback adds the round trip and the timer grain of a real machine.
func loopback(seed uint64) Options {
	return Options{Seed: seed, RoundTrip: scenario.Steady(400 * time.Microsecond), Clump: ms}
}

func plain(s scenario.Scenario, opts Options) scenario.Figures {
	opts.Plain = true
	return Run(s, opts).Figures
}

func find(t *testing.T, name string) scenario.Scenario {
	t.Helper()
	s, err := scenario.Find(name)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestScenariosMeetTheirTargets(t *testing.T) {
	for _, s := range append(scenario.All(), scenario.Tenants()) {
		if s.Name == "point-read" { // it measures cost, which fake time hides
			continue
		}
		sizes := []float64{1, 2}
		if s.Incident {
			sizes = []float64{1, 0.5, 4, 1}
		}
		for seed, pool := range sizes {
			if pool == 4 && strings.HasSuffix(s.Name, "surge") { // its backlog passes MaxQueue
				pool = 1.5
			}
			s := s.Scaled(scenario.Scale{Pool: pool})
			t.Run(fmt.Sprintf("%s/pool=%d", s.Name, s.Pool), func(t *testing.T) {
				t.Parallel()
				opts := loopback(uint64(seed))
				opts.Pgx = seed >= 2
				var rivals scenario.Rivals
				if s.NoHarm {
					figures := plain(s, opts)
					rivals.Pgx, rivals.SQL = &figures, &figures
				}
				for _, verdict := range s.Judge(Run(s, opts).Figures, rivals) {
					if !verdict.Met {
						t.Error(verdict)
					}
				}
			})
		}
	}
}

func TestAPlainQueueCollapsesInTheSameModel(t *testing.T) {
	for _, name := range []string{"surge", "impatient", "slow-query", "batch", "cpu-bound"} {
		s := find(t, name)
		if served := plain(s, loopback(1)).Streams[0].ServedShare(); served > 0.05 {
			t.Errorf("%s: a plain queue served %.0f%%, so the scenario proves nothing", name, 100*served)
		}
	}
}

func TestRunsRepeatExactly(t *testing.T) {
	s := find(t, "many-slow")
	a, b := Run(s, loopback(7)), Run(s, loopback(7))
	if !reflect.DeepEqual(a.Figures, b.Figures) || !reflect.DeepEqual(a.Limits, b.Limits) {
		t.Errorf("two runs with one seed differ:\n%+v\n%+v", a.Figures, b.Figures)
	}
}

func TestAHiccupDoesNotShedQuickWork(t *testing.T) {
	for _, length := range []time.Duration{30 * ms, 60 * ms, 90 * ms} {
		s := find(t, "hot-row")
		s.Freeze = scenario.Span{From: 5 * time.Second, Until: 5*time.Second + length}
		if failures := Run(s, loopback(1)).Figures.Stream("web").Failures(); failures > 0 {
			t.Errorf("%d web requests failed over a pause of %v", failures, length)
		}
	}
}

func TestModestWorkClearsItsBacklogBesideAFlood(t *testing.T) {
	s := find(t, "flood")
	s.Streams[0].Deadline = 150 * ms // too short for a plain queue to be an option
	s.Streams[1].Rate = s.Streams[1].Rate.Then(3*time.Second, 400).Then(3100*ms, 50)
	if f := Run(s, loopback(1)).Figures.Stream("checkout"); f.Failures() > 0 || f.P99 > 600*ms {
		t.Errorf("over a burst of its own, checkout has %d failures and a p99 of %v", f.Failures(), f.P99)
	}
}

func TestAStatementIsNotRefusedOnceItFitsAgain(t *testing.T) {
	s, opts := parse(t, `pool -pgx -from 8s -until 14s
		quick -rate 600 -hold 5ms -site 0
		slow -rate 20,1s:300,4s:70 -hold 200ms -site 0 -sql 1 -deadline 2s
		want slow failures <= 0`)
	if misses := missed(s, opts); len(misses) > 0 {
		t.Error(misses)
	}
}

func TestAHiccupLetsNoStuckWorkIntoTheRoom(t *testing.T) {
	for _, length := range []time.Duration{20 * ms, 60 * ms, 200 * ms} {
		s := find(t, "table-lock-no-context")
		s.Freeze = scenario.Span{From: 3 * time.Second, Until: 3*time.Second + length}
		if served := Run(s, loopback(1)).Figures.Stream("web").ServedShare(); served < 0.99 {
			t.Errorf("%.0f%% of web was served with a pause of %v", 100*served, length)
		}
	}
}

// Widely varying holds make healthy work look stuck, and stuck work look healthy for longer.
func TestStuckWorkLeavesRoomWhenHoldsVaryWidely(t *testing.T) {
	const seeds, quiet = 40, 3 * time.Second
	for _, name := range []string{"table-lock-no-context", "rare-sites"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := find(t, name).Later(quiet)
			s.Lock.From, s.Window.Until = s.Window.From, s.Window.From+2*time.Second
			for i := range s.Streams {
				s.Streams[i].Spread = scenario.HeavyTail
			}
			for seed := range uint64(seeds) {
				if served := Run(s, loopback(seed)).Figures.Stream("web").ServedShare(); served < 0.8 {
					t.Errorf("seed %d: %.0f%% of web was served", seed, 100*served)
				}
			}
		})
	}
}

func TestFalseAlarmsLeaveAnOverloadedPoolBusy(t *testing.T) {
	s := scenario.Scenario{Pool: 4, Window: scenario.Span{From: 15 * time.Second, Until: 50 * time.Second}, Tail: 3 * time.Second, Streams: []scenario.Stream{{
		Name: "web", Sites: 400, Spread: scenario.HeavyTail, Rate: scenario.Steady(200.0), Hold: scenario.Steady(120 * ms), Deadline: 3 * time.Second,
	}}}
	const seeds = 8
	useful := 0.0
	for seed := range uint64(seeds) {
		useful += Run(s, Options{Seed: seed}).Figures.Total.UsefulBusy / seeds
	}
	if useful < 0.88 {
		t.Errorf("%.0f%% useful work", 100*useful)
	}
}

func TestWorkersRecoverWhateverTheirPause(t *testing.T) {
	const surgeEnds = 3 * time.Second
	for pause, within := range map[time.Duration]time.Duration{ms: 3 * time.Second, 20 * ms: 9 * time.Second, 100 * ms: 3 * time.Second} {
		s := find(t, "latch")
		s = s.Later(surgeEnds + within - s.Window.From)
		s.Streams[0].Pause = pause
		s.Streams[1].Rate = scenario.Steady(2000.0).Then(surgeEnds, 0)
		if failures := Run(s, loopback(1)).Figures.Total.Failures(); failures > 0 {
			t.Errorf("pause %v: %d failures %v after the surge", pause, failures, within)
		}
	}
}

// Each healthy call site is too rare to have finished since the lock began, and the one try is soon stuck.
// With Joins, the stuck statements also name the healthy ones' table.
func TestManyHealthyCallSitesAreServedBesideALock(t *testing.T) {
	s, _ := parse(t, `pool -size 8
		web -rate 300 -hold 5ms -sites 100 -no-context
		locked -rate 30 -hold 5ms -sites 40 -work locked -no-context`)
	for seed := range uint64(12) {
		opts := loopback(seed)
		opts.Pgx, opts.Joins = seed%2 == 0, seed%4 >= 2
		if served := Run(s, opts).Figures.Stream("web").ServedShare(); served < 0.9 {
			t.Errorf("seed %d: %.0f%% of web was served", seed, 100*served)
		}
	}
}

// On a pgxpool both wait in one queue, whose oldest caller is the more patient.
func TestAQueueIsNotReversedAtTheCostOfItsLeastPatient(t *testing.T) {
	s, opts := parse(t, `pool -pgx -size 280 -from 0s -until 40s
		web -rate 170 -hold 600ms -site 0 -deadline 30s
		workers -workers 2000 -hold 660ms -site 0 -sql 1 -deadline 80s
		want web calls that failed <= 0
		want workers calls that failed <= 0`)
	s.Streams[0].Spread, s.Streams[1].Spread = scenario.Exponential, scenario.HeavyTail
	if misses := missed(s, opts); len(misses) > 0 {
		t.Error(misses)
	}
}

func TestTheHoldsOfAStallCondemnNobodyAfterIt(t *testing.T) {
	s, _ := parse(t, `pool -size 300 -from 0s -until 10s
		web -rate 530 -hold 60ms -deadline 2300ms
		jobs -rate 580 -hold 160ms -deadline 100s`)
	s.Freeze = scenario.Span{From: 5 * time.Second, Until: 6500 * ms}
	s.Streams[1].Spread = scenario.Exponential
	for seed := range uint64(8) {
		if failures := Run(s, Options{Seed: seed}).Figures.Stream("web").Failures(); failures > 0 {
			t.Errorf("seed %d: %d calls failed", seed, failures)
		}
	}
}
