package fleet

import (
	"slices"
	"testing"
	"time"
)

// settled returns a world of n instances that want little, of six at most.
// Floors and control connections leave 48 to lend.
func settled(t *testing.T, seed uint64, n int) *world {
	w := newWorld(t, seed, Config{Budget: 60, MaxInstances: 6, Floor: 1})
	w.check = w.keepBudget
	for range n {
		w.start(1, 60, nil)
	}
	w.until(5*time.Second, "an even split", w.sharesAre(slices.Repeat([]int{1 + 48/n}, n)...))
	return w
}

func (w *world) sharesAre(want ...int) func() bool {
	return func() bool { return slices.Equal(w.shares(), want) }
}

// busyFollower returns an instance that does not lead, once it has all there is to lend.
func (w *world) busyFollower() *proc {
	p := w.procs[0]
	if p == w.leader() {
		p = w.procs[1]
	}
	p.want = 60
	w.until(2*time.Second, "the busy instance has it all", func() bool { return p.open == 49 })
	return p
}

func forSeeds(t *testing.T, run func(t *testing.T, seed uint64)) {
	for seed := range uint64(effort(20, 2)) {
		t.Run("", func(t *testing.T) { run(t, seed) })
	}
}

func TestSharesFollowDemand(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		w := settled(t, seed, 6)
		w.procs[0].want = 60
		w.until(2*time.Second, "one has it all", w.sharesAre(49, 1, 1, 1, 1, 1))
		w.procs[1].want, w.procs[2].want = 60, 5
		w.until(2*time.Second, "the modest one is met", w.sharesAre(23, 23, 5, 1, 1, 1))
	})
}

func TestSharesSurvive(t *testing.T) {
	for name, fault := range map[string]func(*world){
		"the leader's death": func(w *world) { w.leader().kill() },
		"a short outage":     func(w *world) { w.down = w.time + w.cfg.Lease/3 },
		"lost writes":        func(w *world) { w.loseWrites(w.cfg.Lease / 3) },
	} {
		t.Run(name, func(t *testing.T) {
			forSeeds(t, func(t *testing.T, seed uint64) {
				w := settled(t, seed, 6)
				busy := w.busyFollower()
				w.run(time.Second + w.upTo(time.Second))
				w.check = func() {
					if w.keepBudget(); busy.share != 49 {
						t.Fatalf("the share fell to %d at %v", busy.share, w.time)
					}
				}
				fault(w)
				w.run(2 * w.cfg.Lease)
			})
		})
	}
}

func TestFrozenInstanceKeepsItsConnectionsCharged(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		w := settled(t, seed, 2)
		frozen, other := w.busyFollower(), w.leader()
		frozen.frozen, other.want = w.time+time.Hour, 60
		w.run(20 * time.Second)
		if other.share != 1 {
			t.Fatalf("a frozen instance's connections were lent again: the other's share is %d", other.share)
		}
		frozen.kill()
		w.until(time.Second, "they are lent once the server shows none", w.sharesAre(49))
	})
}

func TestInstanceCutFromTheStoreFallsToItsFloor(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		w := settled(t, seed, 2)
		cut, other := w.busyFollower(), w.leader()
		cut.cut, other.want = w.time+10*time.Second, 60
		w.until(5*time.Second, "the other has its share", func() bool { return cut.open == 1 && other.share == 49 })
		w.until(10*time.Second, "it is back", w.sharesAre(25, 25))
	})
}

func TestSharesAreBackWithinFiveSecondsOfAFailover(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		w := settled(t, seed, 6)
		busy := w.busyFollower()
		w.loseWrites(2 * time.Second)
		w.down = w.time + 30*time.Second
		w.run(30 * time.Second)
		if busy.open != 1 {
			t.Fatalf("%d connections without a store; want the floor", busy.open)
		}
		w.until(5*time.Second, "the share is back", func() bool { return busy.share == 49 })
	})
}

func TestInstancesBeyondTheMaximumArePaidForFromTheShares(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		w := settled(t, seed, 6)
		w.check = func() {
			if n := w.exposure(); n > 60+4*2 {
				t.Fatalf("four instances too many may hold %d in all; want no more than their floors over", n)
			}
		}
		for range 4 {
			w.start(1, 60, nil)
		}
		w.until(2*time.Second, "room is made", w.sharesAre(slices.Repeat([]int{5}, 10)...))
	})
}

func TestSmallestBudgetApplies(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		w := settled(t, seed, 2)
		strict := w.start(1, 60, func(c *Config) { c.Budget, c.Lease = 24, time.Second })
		w.until(3*time.Second, "all shrink", w.sharesAre(5, 5, 5))
		strict.leaving = true
		w.until(3*time.Second, "the others grow", w.sharesAre(25, 25))
	})
}

func TestLeaderThatCannotCountStepsAside(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		w := settled(t, seed, 3)
		w.leader().blind = time.Hour
		w.busyFollower().kill()
		w.until(15*time.Second, "the dead instance's share is lent again", w.sharesAre(25, 25))
	})
}

func TestThousandInstancesConverge(t *testing.T) {
	n := effort(1000, 100)
	w := newWorld(t, 1, Config{Budget: 5 * n, MaxInstances: n, Floor: 1})
	for range n {
		w.start(50, 50, nil)
	}
	// all is true when the first instances have one share and the rest another.
	all := func(first, share, others int) func() bool {
		want := append(slices.Repeat([]int{share}, first), slices.Repeat([]int{others}, n-first)...)
		return func() bool {
			w.keepBudget()
			return slices.Equal(w.shares(), want)
		}
	}
	cold := w.until(2*w.cfg.Lease, "an even split", all(n, 4, 0))
	for _, p := range w.procs[n/10:] {
		p.want = 1
	}
	shift := w.until(w.cfg.Lease, "the busy tenth has all there is to lend", all(n/10, 31, 1))

	w.run(renewOf(w.cfg.Lease))
	w.load = storeLoad{}
	span := w.cfg.Lease / 2
	w.run(span)
	perSecond := func(count int) float64 { return float64(count) / span.Seconds() }
	t.Logf("%d instances, lease %v: converged in %v from cold and in %v after a shift of load", n, w.cfg.Lease, cold, shift)
	t.Logf("store: %.0f reads/s (%.0f kB/s), %.0f writes/s (%.0f kB/s)",
		perSecond(w.load.reads), perSecond(w.load.bytesRead)/1000, perSecond(w.load.writes), perSecond(w.load.bytesWritten)/1000)
	if perSecond(w.load.reads) > 1100 || perSecond(w.load.writes) > 550 || w.load.bytesRead/w.load.reads > 2000 {
		t.Error("want at most 1,100 reads and 550 writes a second, and 2 kB a read")
	}
}
