package sim

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

var sweepCases = flag.Int("sweep", 40, "random workloads in each sweep")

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

func describe(s scenario.Scenario) string {
	var b strings.Builder
	fmt.Fprintf(&b, "pool %d over %v", s.Pool, s.Window)
	for _, st := range s.Streams {
		fmt.Fprintf(&b, "; %.3g/s or %d workers, hold %v (spread %d), deadline %v, %d sites",
			st.Rate.At(0), st.Workers, st.Hold.At(0), st.Spread, st.Deadline, st.Sites)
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

// Whatever a plain queue finishes with time to spare, the gate finishes too.
func TestSweepDoesNoHarm(t *testing.T) {
	t.Parallel()
	compared := 0
	for seed := range uint64(*sweepCases) {
		rng := rand.New(rand.NewPCG(seed, 1))
		s := workload(rng, 1+rng.IntN(3), 0.3+0.65*rng.Float64())
		length := times(sec, sweepRequests/totalRate(s))
		s.Window, s.Tail = scenario.Span{Until: length}, 0
		switch st := &s.Streams[rng.IntN(len(s.Streams))]; rng.IntN(4) {
		case 0: // workers that queue for up to half their deadline
			st.Workers = min(2000, s.Pool+int(rng.Float64()*float64(s.Pool)*float64(st.Deadline/st.Hold.At(0))/2))
			st.Rate, st.Pause = nil, 5*ms
		case 1: // a burst worth up to half a deadline of the whole pool
			extra := rng.Float64() * float64(s.Pool) * float64(st.Deadline/st.Hold.At(0)) / 2
			span := min(st.Deadline/10, length/10)
			st.Rate = st.Rate.Then(length/2, st.Rate.At(0)+min(extra, 5000)/span.Seconds()).Then(length/2+span, st.Rate.At(0))
		case 2:
			freeze := min(times(st.Deadline, rng.Float64()/2), length/10, 20*sec)
			s.Freeze = scenario.Span{From: length / 2, Until: length/2 + freeze}
		}
		if busiest := float64(s.Pool) / s.Streams[0].Hold.At(0).Seconds(); busiest*length.Seconds() > 20*sweepRequests {
			continue
		}
		opts := Options{Seed: seed}
		// Beyond the default bounds on the queue, refusals are as promised.
		if f := plain(hurried(s), opts).Total; f.Failures() > 0 || f.P99 > 20*sec || f.P99.Seconds()*totalRate(s) > 5000 {
			continue
		}
		compared++
		if f := Run(s, opts).Figures; f.Total.Failures() > 0 {
			var failures []int
			for _, st := range f.Streams {
				failures = append(failures, st.Failures())
			}
			t.Errorf("seed %d: %v of %d failed where a plain queue failed none: %s", seed, failures, f.Total.Served, describe(s))
		}
	}
	t.Logf("%d of %d workloads were fully served by a plain queue", compared, *sweepCases)
	if compared < *sweepCases/5 {
		t.Errorf("only %d workloads were compared", compared)
	}
}

// Under overload the pool stays busy with work that finishes, and callers wait little.
func TestSweepSurvivesOverload(t *testing.T) {
	t.Parallel()
	for seed := range uint64(*sweepCases / 2) {
		rng := rand.New(rand.NewPCG(seed, 2))
		s := workload(rng, 1, logUniform(rng, 1.5, 10))
		st := &s.Streams[0]
		hold := st.Hold.At(0)
		st.Deadline = max(20*ms, times(hold, logUniform(rng, 10, 50)))
		settle := 4*st.Deadline + max(sec/2, 20*hold)
		s.Window, s.Tail = scenario.Span{From: settle, Until: 2*settle + times(sec, 5000/totalRate(s))}, st.Deadline
		if totalRate(s)*s.End().Seconds() > 15*sweepRequests {
			continue
		}
		f := Run(s, Options{Seed: seed}).Figures.Total
		want := 0.9
		if st.Spread == scenario.HeavyTail { // a fifth of its time is in holds past any deadline
			want = 0.7
		}
		if f.UsefulBusy < want || f.P50 > 4*hold {
			t.Errorf("seed %d: %.0f%% useful work, median latency %v: %s", seed, 100*f.UsefulBusy, f.P50, describe(s))
		}
	}
}
