package canary

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

// traffic is how a group behaves, before noise.
type traffic struct {
	wait             time.Duration
	refused, aborted float64
}

// draw is one step of a group. One step in twenty-five is a hiccup of its own,
// with ten times the wait and the failures.
func (tr traffic) draw(rng *rand.Rand, calls int, weather float64) (t tally) {
	noise := weather * math.Exp(0.25*rng.NormFloat64())
	if rng.IntN(25) == 0 {
		noise *= 10
	}
	binomial := func(p float64) uint64 {
		mean := float64(calls) * min(p*noise, 1)
		return uint64(min(max(math.Round(mean+math.Sqrt(mean)*rng.NormFloat64()), 0), float64(calls)))
	}
	t.calls, t.refused = uint64(calls), binomial(tr.refused)
	t.finished = t.calls - t.refused
	t.aborted = min(binomial(tr.aborted), t.finished)
	for i, bound := range adminapi.WaitBounds {
		t.waits[i] = uint64(math.Round(float64(t.finished) * (1 - math.Exp(-float64(bound)/(float64(tr.wait)*noise)))))
	}
	t.waits[len(t.waits)-1] = t.finished
	return t
}

func TestHarmIsFoundAndNoiseIsNot(t *testing.T) {
	usual := traffic{5 * time.Millisecond, 0.003, 0.003}
	sickly := traffic{20 * time.Millisecond, 0.03, 0.003}
	const runs = 100
	for name, c := range map[string]struct {
		before, during traffic
		storm          float64 // multiplies everyone's troubles once the trial starts
		least, most    int     // rollbacks
	}{
		"harmless":                  {usual, usual, 1, 0, runs / 50},
		"harmless in a storm":       {usual, usual, 5, 0, runs / 20},
		"harmless on a weaker host": {sickly, sickly, 1, 0, runs / 20},
		"three times the wait":      {usual, traffic{15 * time.Millisecond, 0.003, 0.003}, 1, runs * 9 / 10, runs},
		"refuses 5%":                {usual, traffic{5 * time.Millisecond, 0.05, 0.003}, 1, runs * 9 / 10, runs},
		"aborts 5%":                 {usual, traffic{5 * time.Millisecond, 0.003, 0.05}, 1, runs * 9 / 10, runs},
		"refuses everything":        {usual, traffic{5 * time.Millisecond, 100, 0}, 1, runs, runs},
	} {
		rollbacks := 0
		for seed := range uint64(runs) {
			rng := rand.New(rand.NewPCG(seed, 1))
			next := func(canaries traffic, storm float64) step {
				weather := storm * math.Exp(0.5*rng.NormFloat64())
				return step{canaries.draw(rng, 500, weather), usual.draw(rng, 4500, weather)}
			}
			var baseline, trial []step
			for range baselineSteps {
				baseline = append(baseline, next(c.before, 1))
			}
			for len(trial) < trialSteps {
				trial = append(trial, next(c.during, c.storm))
				if slices.ContainsFunc(judge(baseline, trial, len(trial) == trialSteps), func(c Comparison) bool { return c.Worse }) {
					rollbacks++
					break
				}
			}
		}
		if t.Logf("%s: rolled back in %d of %d runs", name, rollbacks, runs); rollbacks < c.least || rollbacks > c.most {
			t.Errorf("%s: want from %d to %d", name, c.least, c.most)
		}
	}
}

func TestHarmToASmallClassIsFound(t *testing.T) {
	// One call in a thousand is a payment.
	group := func(paymentsRefused uint64) (t tally) {
		class := func(name poolgate.Class, finished, refused uint64) adminapi.Class {
			return adminapi.Class{Name: name, Usage: adminapi.Usage{Total: adminapi.Total{
				Finished: finished, Refused: adminapi.Counts[uint64]{poolgate.ReasonPaused: refused},
			}}}
		}
		t.addSince(&adminapi.Status{
			Usage:   class("", 2000-paymentsRefused, paymentsRefused).Usage,
			Classes: []adminapi.Class{class(poolgate.Default, 1998, 0), class(poolgate.Critical, 2-paymentsRefused, paymentsRefused)},
		}, &adminapi.Status{})
		return t
	}
	baseline := slices.Repeat([]step{{group(0), group(0)}}, baselineSteps)
	for refused, want := range map[uint64][]string{0: nil, 2: {"refusals of critical"}} {
		var worse []string
		for _, c := range judge(baseline, slices.Repeat([]step{{group(refused), group(0)}}, trialSteps), true) {
			if c.Worse {
				worse = append(worse, c.Measure)
			}
		}
		if !slices.Equal(worse, want) {
			t.Errorf("with %d payments refused a step, worse are %q; want %q", refused, worse, want)
		}
	}
}
