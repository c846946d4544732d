package sim

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

const sec = time.Second

// hashing offers CPU work at the given multiple of what the cores can do.
func hashing(pool int, cores, overload float64, until time.Duration) scenario.Scenario {
	const work = 6 * ms
	capacity := cores / work.Seconds()
	return scenario.Scenario{
		Pool: pool, Window: scenario.Span{From: 4 * sec, Until: until}, Tail: 250 * ms,
		Streams: []scenario.Stream{{
			Name: "hash", Work: scenario.CPU, Hold: scenario.Steady(work), Deadline: 250 * ms,
			Rate: scenario.Steady(capacity/3).Then(sec, overload*capacity),
		}},
	}
}

func (r Result) limitsIn(from, until time.Duration) []int {
	return slices.Sorted(slices.Values(r.Limits[from/LimitEvery : until/LimitEvery]))
}

func (r Result) medianLimit(from, until time.Duration) int {
	limits := r.limitsIn(from, until)
	return limits[len(limits)/2]
}

func TestLimitFindsTheCoresWithinThreeSeconds(t *testing.T) {
	for _, c := range []struct{ pool, cores int }{{20, 2}, {80, 2}, {500, 2}, {100, 8}, {200, 16}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			t.Parallel()
			opts := loopback(1)
			opts.Cores = scenario.Steady(float64(c.cores))
			r := Run(hashing(c.pool, float64(c.cores), 3, 6*sec), opts)
			if limit := r.medianLimit(4*sec, 5*sec); limit < c.cores || limit > 3*c.cores+2 {
				t.Errorf("limit 3 s into the overload is %d; want it near %d cores\n%v", limit, c.cores, r.Limits)
			}
			if got, capacity := r.Figures.Total.Goodput, float64(c.cores)/0.006; got < 0.93*capacity {
				t.Errorf("goodput is %.0f/s of a possible %.0f/s\n%v", got, capacity, r.Limits)
			}
		})
	}
}

func TestLimitHoldsOnAServerWhoseSpeedWavers(t *testing.T) {
	t.Parallel()
	var tails []time.Duration
	for seed := range uint64(7) {
		rng, opts := rand.New(rand.NewPCG(seed, 3)), loopback(seed)
		for at := time.Duration(0); at < 12*sec; at += 70 * ms {
			opts.Cores = opts.Cores.Then(at, 1.2+1.6*rng.Float64())
		}
		r := Run(hashing(80, 2, 4, 12*sec), opts)
		f := r.Figures.Total
		if tails = append(tails, f.P99); f.Goodput < 0.93*2/0.006 || f.P99 > 150*ms {
			t.Errorf("seed %d: goodput %.0f/s, p99 %v\n%v", seed, f.Goodput, f.P99, r.Limits)
		}
	}
	// Noise misleads a trial in about one run in ten.
	if slices.Sort(tails); tails[len(tails)-2] > 80*ms {
		t.Errorf("more than one p99 is above 80 ms: %v", tails)
	}
}

func TestLimitReturnsWithinThreeSeconds(t *testing.T) {
	t.Run("the load falls", func(t *testing.T) {
		s := hashing(80, 2, 4, 10*sec)
		s.Streams[0].Rate = s.Streams[0].Rate.Then(6*sec, 100)
		r := Run(s, loopback(1))
		if during, after := r.medianLimit(5*sec, 6*sec), r.limitsIn(9*sec, 10*sec)[0]; during > 10 || after != 80 {
			t.Errorf("limit is %d in the overload and %d after it; want a few, then 80", during, after)
		}
	})
	t.Run("the server gets its cores back", func(t *testing.T) {
		opts := loopback(1)
		opts.Cores = scenario.Steady(2.0).Then(6*sec, 100)
		r := Run(hashing(80, 2, 25, 10*sec), opts)
		if served := r.Over("", scenario.Span{From: 9 * sec, Until: 10 * sec}).ServedShare(); served < 1 {
			t.Errorf("%.1f%% served 3 s after the cores came back\n%v", 100*served, r.Limits)
		}
	})
}

func TestLimitDoesNotDriftInALongIncident(t *testing.T) {
	t.Parallel()
	const length = 5 * time.Minute
	r := Run(hashing(80, 2, 2, length), loopback(1))
	for from := 10 * sec; from+10*sec <= length; from += 10 * sec {
		f := r.Over("", scenario.Span{From: from, Until: from + 10*sec})
		if limit := r.medianLimit(from, from+10*sec); limit > 8 || f.Goodput < 0.95*2/0.006 {
			t.Fatalf("at %v the limit is %d and goodput %.0f/s", from, limit, f.Goodput)
		}
	}
}

func TestLimitStaysWhenOnlyHoldsChange(t *testing.T) {
	network := loopback(1)
	network.RoundTrip = network.RoundTrip.Then(4*sec, 30*ms)
	mix := find(t, "surge").Later(5 * sec)
	mix.Streams = append(mix.Streams, scenario.Stream{
		Name: "heavier", Site: 1, Rate: scenario.Steady(0.0).Then(4*sec, 2000), Hold: scenario.Steady(50 * ms), Deadline: 500 * ms,
	})
	for name, r := range map[string]Result{
		"network": Run(find(t, "surge").Later(5*sec), network),
		"mix":     Run(mix, loopback(1)),
	} {
		// A brief trial of a lower limit is how it knows.
		limits := r.limitsIn(4*sec, 12*sec)
		if limits[len(limits)/8] != 20 || r.Figures.Total.UsefulBusy < 0.95 {
			t.Errorf("%s: the pool is %.0f%% busy with useful work\n%v", name, 100*r.Figures.Total.UsefulBusy, r.Limits)
		}
	}
}

// slowSpell has every statement take most of its deadline, from the first second.
func slowSpell(t *testing.T, hold time.Duration) scenario.Scenario {
	s := find(t, "retry-storm")
	s.Streams[0].Hold = scenario.Steady(20*ms).Then(sec, hold)
	return s
}

func TestLimitLetsGoWhenTheTroubleEndsInMidSearch(t *testing.T) {
	t.Parallel()
	for seed := range uint64(12) {
		s := slowSpell(t, 400*ms)
		s.Streams[0].Hold = s.Streams[0].Hold.Then(2500*ms, 20*ms)
		if r := Run(s, loopback(seed)); r.Figures.Total.ServedShare() < 0.99 {
			t.Errorf("seed %d: %.0f%% served from a second after it ended\n%v", seed, 100*r.Figures.Total.ServedShare(), r.Limits)
		}
	}
}

func TestLimitStaysWhileHalfOfTheWorkIsLateWhateverItIs(t *testing.T) {
	t.Parallel()
	const seeds = 24
	useful := 0.0
	for seed := range uint64(seeds) {
		s := slowSpell(t, 260*ms)
		s.Window = scenario.Span{From: 2 * sec, Until: 8 * sec}
		useful += Run(s, loopback(seed)).Figures.Total.UsefulBusy / seeds
	}
	if useful < 0.42 {
		t.Errorf("the pool does useful work %.0f%% of the time; about 55%% is possible", 100*useful)
	}
}

func TestLimitKeepsItsShareBesideClientsThatHaveNoGate(t *testing.T) {
	t.Parallel()
	opts := loopback(1)
	opts.Neighbours = scenario.Steady(0.0).Then(5*sec, 45)
	s := hashing(20, 2, 3, 20*sec)
	s.Window.From, s.Streams[0].Deadline = 12*sec, 400*ms
	// Twenty statements among 65 get this much of the two cores.
	if r, share := Run(s, opts), 20.0/65*2/0.006; r.Figures.Total.Goodput < 0.75*share {
		t.Errorf("goodput is %.0f/s; its whole pool would get %.0f/s\n%v", r.Figures.Total.Goodput, share, r.Limits)
	}
}
