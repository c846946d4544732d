package canary

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

// tally is what a group of instances did in some time.
type tally struct {
	calls, refused    uint64
	finished, aborted uint64
	// waits is cumulative, as adminapi.Status.WaitBuckets is.
	waits   [len(adminapi.WaitBounds) + 1]uint64
	classes map[poolgate.Class]share
}

// share is a class's calls, and the refused among them.
type share struct{ calls, refused uint64 }

func (t *tally) addClass(name poolgate.Class, calls, refused uint64) {
	if calls == 0 {
		return
	}
	if t.classes == nil {
		t.classes = map[poolgate.Class]share{}
	}
	t.classes[name] = share{t.classes[name].calls + calls, t.classes[name].refused + refused}
}

// addSince adds what one instance did between two of its statuses.
func (t *tally) addSince(now, then *adminapi.Status) {
	since := func(now, then uint64) uint64 { return now - min(then, now) }
	a, b := now.Total, then.Total
	refused, finished := since(a.Refused.Sum(), b.Refused.Sum()), since(a.Finished, b.Finished)
	t.refused += refused
	t.finished += finished
	t.calls += refused + finished
	// A lease can be both.
	t.aborted += min(finished, since(a.Abandoned+a.RolledBack, b.Abandoned+b.RolledBack))
	for i := range min(len(t.waits), len(now.WaitBuckets), len(then.WaitBuckets)) {
		t.waits[i] += since(now.WaitBuckets[i], then.WaitBuckets[i])
	}
	for _, c := range now.Classes {
		var before adminapi.Total
		if i := slices.IndexFunc(then.Classes, func(o adminapi.Class) bool { return o.Name == c.Name }); i >= 0 {
			before = then.Classes[i].Total
		}
		refused := since(c.Total.Refused.Sum(), before.Refused.Sum())
		t.addClass(c.Name, refused+since(c.Total.Finished, before.Finished), refused)
	}
}

func (t *tally) add(other *tally) {
	t.calls += other.calls
	t.refused += other.refused
	t.finished += other.finished
	t.aborted += other.aborted
	for i, n := range other.waits {
		t.waits[i] += n
	}
	for name, c := range other.classes {
		t.addClass(name, c.calls, c.refused)
	}
}

// step is one interval, as the canaries and the rest saw it.
type step struct{ canaries, rest tally }

// measure is one thing that must not get worse.
type measure struct {
	name string
	// of is NaN where there was nothing to measure.
	of func(*tally) float64
	// gap is how much worse a is than b, in units of the least that matters.
	gap    func(a, b float64) float64
	format func(float64) string
}

// What matters is half as much again on the p99, with waits of a few
// milliseconds counting for little, and one call in a hundred.
const (
	waitFactor, waitFloor = 1.5, 0.010
	shareMargin           = 0.01
)

var measures = []measure{
	{
		name: "acquire p99", of: waitP99,
		gap:    func(a, b float64) float64 { return math.Log((a+waitFloor)/(b+waitFloor)) / math.Log(waitFactor) },
		format: func(v float64) string { return adminapi.Seconds(v).String() },
	},
	shareOf("refusals", func(t *tally) float64 { return float64(t.refused) / float64(t.calls) }),
	shareOf("aborted transactions", func(t *tally) float64 { return float64(t.aborted) / float64(t.finished) }),
}

// measuresOf adds each class's refusals, or a config that stops a small class,
// such as payments among reads, would be lost in the total.
func measuresOf(total *step) []measure {
	all := slices.Clip(measures)
	if len(total.canaries.classes) > 1 {
		for _, name := range slices.Sorted(maps.Keys(total.canaries.classes)) {
			all = append(all, shareOf("refusals of "+string(name), func(t *tally) float64 {
				return float64(t.classes[name].refused) / float64(t.classes[name].calls)
			}))
		}
	}
	return all
}

func shareOf(name string, of func(*tally) float64) measure {
	return measure{
		name: name, of: of,
		gap:    func(a, b float64) float64 { return (a - b) / shareMargin },
		format: func(v float64) string { return fmt.Sprintf("%.1f%%", 100*v) },
	}
}

func waitP99(t *tally) float64 {
	all := t.waits[len(t.waits)-1]
	if all == 0 {
		return math.NaN()
	}
	i := slices.IndexFunc(t.waits[:], func(n uint64) bool { return n*100 >= all*99 })
	return adminapi.WaitBounds[min(i, len(adminapi.WaitBounds)-1)].Seconds()
}

// Comparison is one measure over the trial so far.
type Comparison struct {
	Measure  string `json:"measure"`
	Canaries string `json:"canaries"`
	Rest     string `json:"rest"`
	Worse    bool   `json:"worse"`
}

// A gap must be this many standard errors from none. The judge looks after
// every step, so an early verdict needs far more.
const (
	sureEarly, sureAtEnd = 5.0, 2.5
	clearHandicap        = 1.0
	fewestSteps          = 5
)

// judge compares the groups step by step, so that what happens to all of them
// at once cancels out, as does a gap that was there before the trial. The spread
// between steps is the measure of noise: refusals come in clumps, and a test
// that took calls as independent would cry wolf.
func judge(baseline, trial []step, final bool) []Comparison {
	sure := sureEarly
	if final {
		sure = sureAtEnd
	}
	total := totalOf(trial)
	var all []Comparison
	for _, m := range measuresOf(&total) {
		during, before := gapsOf(m, trial), gapsOf(m, baseline)
		// Only a clear handicap excuses the canaries. Ones that merely lose an
		// advantage are not worse than the rest.
		if before.mean <= clearHandicap*math.Sqrt(before.squaredError) {
			before = gaps{}
		}
		excess := during.mean - before.mean
		text := func(t *tally) string {
			if v := m.of(t); !math.IsNaN(v) {
				return m.format(v)
			}
			return "none"
		}
		all = append(all, Comparison{
			Measure: m.name, Canaries: text(&total.canaries), Rest: text(&total.rest),
			Worse: during.n >= fewestSteps && excess >= 1 && excess >= sure*math.Sqrt(during.squaredError+before.squaredError),
		})
	}
	return all
}

func totalOf(steps []step) (total step) {
	for i := range steps {
		total.canaries.add(&steps[i].canaries)
		total.rest.add(&steps[i].rest)
	}
	return total
}

type gaps struct {
	n                  int
	mean, squaredError float64
}

func gapsOf(m measure, steps []step) gaps {
	var n, sum, squares float64
	for i := range steps {
		if gap := m.gap(m.of(&steps[i].canaries), m.of(&steps[i].rest)); !math.IsNaN(gap) {
			n, sum, squares = n+1, sum+gap, squares+gap*gap
		}
	}
	if n < 2 {
		return gaps{}
	}
	return gaps{n: int(n), mean: sum / n, squaredError: max(squares-sum*sum/n, 0) / (n - 1) / n}
}
