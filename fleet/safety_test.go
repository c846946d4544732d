package fleet

import (
	"flag"
	"fmt"
	"runtime/debug"
	"slices"
	"testing"
	"time"
)

var seeds = flag.Int("seeds", effort(200, 8), "how many random histories to try")

// effort picks the lesser size under the race detector, which makes a
// simulation ten times slower. Simulations also do not run in parallel, or they
// would starve the tests that keep real time.
func effort(full, raced int) int {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return raced
	}
	return full
}

// The budget must hold after every single event, whatever goes wrong, and be
// in full use again once nothing does.
func TestBudgetHoldsThroughRandomFaults(t *testing.T) {
	for seed := range uint64(*seeds) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			seats := 2 + int(seed%4)
			w := newWorld(t, seed, Config{Budget: 60, MaxInstances: seats, Floor: 1 + int(seed%3)})
			w.check = w.keepBudget
			w.startSome()
			w.suffer(20)
			w.calm()
			w.until(4*w.cfg.Lease, "the whole budget is lent again", func() bool { return w.exposure() == w.cfg.Budget })
		})
	}
}

// startSome fills every seat, or all but one.
func (w *world) startSome() {
	for range w.cfg.MaxInstances - w.rand.IntN(2) {
		w.start(w.rand.IntN(60), 60, nil)
	}
}

func (w *world) suffer(bouts int) {
	w.flaky = []float64{0, 0.001, 0.01}[w.rand.IntN(3)]
	for range bouts {
		w.run(w.upTo(3 * w.cfg.Lease))
		// Faults that come together are the ones that find gaps.
		for range 1 + w.rand.IntN(5) {
			w.misbehave()
			w.run(w.upTo(w.cfg.Lease / 2))
		}
	}
}

// calm waits out the faults, and makes every instance busy.
func (w *world) calm() {
	w.flaky = 0
	w.run(6 * w.cfg.Lease)
	if len(w.running()) == 0 {
		w.start(0, 60, nil)
	}
	for _, p := range w.running() {
		p.want = 60
	}
}

func (w *world) misbehave() {
	lease, running := w.cfg.Lease, w.running()
	seated := len(slices.DeleteFunc(slices.Clone(w.procs), func(p *proc) bool { return !p.seated() }))
	if seated < w.cfg.MaxInstances && w.chance(0.5) {
		w.start(w.rand.IntN(60), 60, func(c *Config) { c.Service, c.Weight = "other", 3 })
	}
	if len(running) == 0 {
		return
	}
	p, q := running[w.rand.IntN(len(running))], running[w.rand.IntN(len(running))]
	if leader := w.leader(); leader != nil && w.chance(0.4) {
		p = leader
	}
	end := w.time + w.upTo(4*lease)/time.Duration(1+w.rand.IntN(3))
	switch w.rand.IntN(12) {
	case 0:
		p.kill()
	case 1:
		p.leaving = true
	case 2:
		p.frozen = max(p.frozen, end)
	case 3:
		p.cut = end
	case 4:
		p.stuck = end
	case 5:
		p.blind = end
	case 6:
		w.down = end
	case 7:
		w.loseWrites(w.upTo(lease << w.rand.IntN(6)))
	case 8:
		// A failover loses all that happened while p was away, and q misses what follows.
		away := w.upTo(lease)
		p.cut = w.time + away
		w.run(away)
		w.loseWrites(away)
		q.cut = end
	default:
		for _, other := range running {
			other.want = w.rand.IntN(3)
		}
		p.want = 60
	}
}
