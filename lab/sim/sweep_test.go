package sim

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

var (
	sweepCases = flag.Int("sweep", 40, "random workloads in each sweep")
	sweepFrom  = flag.Uint64("from", 0, "the first seed of each sweep")
)

// A workload is cut to about this many requests, however large its pool.
const sweepRequests = 10_000

func logUniform(rng *rand.Rand, low, high float64) float64 {
	return low * math.Pow(high/low, rng.Float64())
}

func times(d time.Duration, by float64) time.Duration { return time.Duration(float64(d) * by) }

// workload draws a pool of 2 to 500, and streams that together keep the given
// share of it busy, with holds from 0.1 ms to 10 s over 1 to 1,000 operations.
func workload(rng *rand.Rand, streams int, busy float64) scenario.Scenario {
	s := scenario.Scenario{Pool: int(logUniform(rng, 2, 501))}
	base := logUniform(rng, 0.0001, 10)
	shares, sum := make([]float64, streams), 0.0
	for i := range shares {
		shares[i] = logUniform(rng, 1, 10)
		sum += shares[i]
	}
	for i, share := range shares {
		hold := base
		if i > 0 {
			hold = min(base*logUniform(rng, 1, 100), 10)
		}
		st := scenario.Stream{
			Name: fmt.Sprint("s", i), Site: 1000 * i, Spread: scenario.Spread(rng.IntN(4)),
			Rate: scenario.Steady(busy * float64(s.Pool) * share / sum / hold), Hold: scenario.Steady(times(sec, hold)),
		}
		if rng.IntN(3) == 0 {
			st.Sites = int(logUniform(rng, 1, 1001))
		}
		st.Deadline = max(50*ms, times(sec, hold*logUniform(rng, 5, 200)))
		s.Streams = append(s.Streams, st)
		s.Tail = max(s.Tail, st.Deadline)
	}
	return s
}

func totalRate(s scenario.Scenario) (rate float64) {
	for _, st := range s.Streams {
		rate += st.Rate.At(0)
	}
	return rate
}

func describe(s scenario.Scenario, f scenario.Figures) string {
	var b strings.Builder
	fmt.Fprintf(&b, "pool %d until %v, freeze %v, lock %v", s.Pool, s.End(), s.Freeze.Length(), s.Lock.Length())
	for i, st := range s.Streams {
		fmt.Fprintf(&b, "\n%d failed of site %d, spread %d: %s", f.Streams[i].Failures(), st.Site, st.Spread, st.Describe())
	}
	return b.String()
}

// hurried takes a fifth off every deadline. Any change of order can tip a call
// that a plain queue finishes at the last moment.
func hurried(s scenario.Scenario) scenario.Scenario {
	s.Streams = slices.Clone(s.Streams)
	for i := range s.Streams {
		s.Streams[i].Deadline = times(s.Streams[i].Deadline, 0.8)
	}
	return s
}

// complicate gives some streams the shapes that applications have.
func complicate(rng *rand.Rand, s *scenario.Scenario) {
	for i := range s.Streams {
		switch st := &s.Streams[i]; rng.IntN(10) {
		case 0:
			st.Statements = 2 + rng.IntN(5)
			st.Rate[0].Value /= float64(st.Statements)
			st.Deadline *= time.Duration(st.Statements)
		case 1:
			st.Lookup = st.Hold.At(0) > ms
		case 2:
			st.NoContext = true
		case 3: // it shares the first stream's call sites
			st.Site, st.Sites, st.SQL = 0, s.Streams[0].Sites, i
		}
	}
}

// harmless draws a workload that fits the pool, with one disturbance.
func harmless(rng *rand.Rand) scenario.Scenario {
	s := workload(rng, 1+rng.IntN(3), 0.3+0.65*rng.Float64())
	complicate(rng, &s)
	length := times(sec, sweepRequests/totalRate(s))
	s.Window, s.Tail = scenario.Span{Until: length}, 0
	st := &s.Streams[rng.IntN(len(s.Streams))]
	holds := float64(st.Deadline/st.Hold.At(0)) / float64(max(1, st.Statements))
	pause := scenario.Span{From: length / 2, Until: length/2 + min(times(st.Deadline, rng.Float64()/2), length/10, 20*sec)}
	switch rng.IntN(6) {
	case 0: // workers that queue for up to half their deadline
		st.Workers = min(2000, s.Pool+int(rng.Float64()*float64(s.Pool)*holds/2))
		st.Rate, st.Pause = nil, 5*ms
	case 1: // a burst worth up to half a deadline of the whole pool
		extra := rng.Float64() * float64(s.Pool) * holds / 2
		span := min(st.Deadline/10, length/10)
		st.Rate = st.Rate.Then(length/2, st.Rate.At(0)+min(extra, 5000)/span.Seconds()).Then(length/2+span, st.Rate.At(0))
	case 2:
		s.Freeze = pause
	case 3:
		s.Lock, st.Work = pause, scenario.Locked
	case 4: // one row is locked for up to nine tenths of the time
		st.Work, st.Key = scenario.HotRow, scenario.AnyKey
		hot := *st
		hot.Name, hot.Key = "hot", scenario.OneKey
		hot.Rate = scenario.Steady(min(st.Rate.At(0)/2, 0.9*rng.Float64()/st.Hold.At(0).Seconds()/float64(max(1, st.Statements))))
		st.Rate = scenario.Steady(st.Rate.At(0) - hot.Rate.At(0))
		s.Streams = append(s.Streams, hot)
	}
	return s
}

// harm counts the calls that failed. A caller with no deadline is harmed only by an error.
func harm(s scenario.Scenario, f scenario.Figures) (calls int) {
	for i, st := range f.Streams {
		if s.Streams[i].NoContext {
			calls += st.Errors
		} else {
			calls += st.Failures()
		}
	}
	return calls
}

// sweep runs check on each seed, in parallel, and fails if it passed over most of them.
func sweep(t *testing.T, seeds int, check func(t *testing.T, seed uint64) (judged bool)) {
	var judged atomic.Int32
	t.Run("seed", func(t *testing.T) {
		for i := range uint64(seeds) {
			t.Run(fmt.Sprint(*sweepFrom+i), func(t *testing.T) {
				t.Parallel()
				if check(t, *sweepFrom+i) {
					judged.Add(1)
				}
			})
		}
	})
	if t.Logf("%d of %d workloads were judged", judged.Load(), seeds); int(judged.Load()) < seeds/5 {
		t.Error("too few workloads were judged")
	}
}

// Whatever a plain queue finishes with time to spare, the gate finishes too, but for one call in a thousand.
func TestSweepDoesNoHarm(t *testing.T) {
	sweep(t, *sweepCases, func(t *testing.T, seed uint64) bool {
		rng := rand.New(rand.NewPCG(seed, 1))
		s := harmless(rng)
		if busiest := float64(s.Pool) / s.Streams[0].Hold.At(0).Seconds(); busiest*s.End().Seconds() > 20*sweepRequests {
			return false
		}
		opts := Options{Seed: seed, Pgx: rng.IntN(2) == 0}
		// Beyond the default bounds on the queue, refusals are as promised.
		if f := plain(hurried(s), opts); harm(s, f) > 0 || f.Total.Failures()+f.Total.Unfinished > 5000 || f.Total.P99 > 20*sec || f.Total.P99.Seconds()*totalRate(s) > 5000 {
			return false
		}
		if f := Run(s, opts).Figures; 1000*harm(s, f) > f.Total.Served {
			t.Errorf("%d of %d failed where a plain queue failed none: %s", harm(s, f), f.Total.Served, describe(s, f))
		}
		return true
	})
}

// Under overload the pool stays busy with work that finishes, and callers wait little.
func TestSweepSurvivesOverload(t *testing.T) {
	sweep(t, *sweepCases, func(t *testing.T, seed uint64) bool {
		s := overloading(rand.New(rand.NewPCG(seed, 2)))
		if totalRate(s)*s.End().Seconds() > 15*sweepRequests {
			return false
		}
		st, f := s.Streams[0], Run(s, Options{Seed: seed}).Figures
		if f.Total.UsefulBusy < 0.85 {
			t.Logf("%.0f%% useful work of a possible %.0f%%", 100*f.Total.UsefulBusy, 100*possible(st))
		}
		if f.Total.UsefulBusy < 0.85*possible(st) || st.Spread != scenario.HeavyTail && (!st.Lookup || st.Sites <= 1) && f.Total.P50 > 4*st.Hold.At(0)*time.Duration(max(1, st.Statements)) {
			t.Errorf("%.0f%% useful work, median latency %v: %s", 100*f.Total.UsefulBusy, f.Total.P50, describe(s, f))
		}
		return true
	})
}

// possible returns the share of a stream's connection time that can be useful.
// A heavy tail spends the rest in holds that outlast the deadline.
func possible(st scenario.Stream) float64 {
	var useful, all time.Duration
	for n := range 20_000 {
		hold := st.HoldOf(scenario.Request{}, n, 0)
		if hold < st.Deadline {
			useful += hold
		} else if !st.NoContext {
			hold = st.Deadline + grace
		}
		all += hold
	}
	return float64(useful) / float64(all)
}

// overloading draws one stream that wants 1.5 to 10 times the pool.
func overloading(rng *rand.Rand) scenario.Scenario {
	s := workload(rng, 1, logUniform(rng, 1.5, 10))
	st := &s.Streams[0]
	hold := st.Hold.At(0)
	st.Deadline = max(20*ms, times(hold, logUniform(rng, 10, 50)))
	complicate(rng, &s)
	settle := 4*st.Deadline + max(sec/2, 20*hold)
	s.Window, s.Tail = scenario.Span{From: settle, Until: 2*settle + times(sec, 5000/totalRate(s))}, st.Deadline
	return s
}
