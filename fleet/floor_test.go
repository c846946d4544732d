package fleet

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// eachHistory runs a test in worlds of two to five seats with the default floor.
func eachHistory(t *testing.T, test func(t *testing.T, w *world)) {
	for seed := range uint64(*seeds) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			w := newWorld(t, seed, Config{Budget: 40 + int(seed%23), MaxInstances: 2 + int(seed%4)})
			w.check = w.keepBudget
			test(t, w)
		})
	}
}

func (w *world) hasHalfASplit(p *proc) bool { return 2*p.share*w.cfg.MaxInstances >= w.cfg.Budget }

// hideOne makes an instance look dead for a while: idle, and cut from the store.
func (w *world) hideOne() {
	if running := w.running(); len(running) > 0 {
		p := running[w.rand.IntN(len(running))]
		p.want, p.cut = 0, w.time+4*w.cfg.Lease
		w.run(2 * w.cfg.Lease)
	}
}

// outlastTheStore checks that all get half of an even split, and keep it without a store.
func (w *world) outlastTheStore() {
	w.t.Helper()
	short := func(p *proc) bool { return !w.hasHalfASplit(p) }
	w.calm()
	w.run(4 * w.cfg.Lease)
	w.down = w.time + 20*time.Second
	w.run(20 * time.Second)
	if slices.ContainsFunc(w.running(), short) {
		w.t.Fatalf("without a store the shares are %v; want half of %d/%d each", w.shares(), w.cfg.Budget, w.cfg.MaxInstances)
	}
}

func TestNoInstanceFallsBelowHalfOfAnEvenSplit(t *testing.T) {
	eachHistory(t, func(t *testing.T, w *world) {
		had := map[*proc]bool{}
		w.check = func() {
			w.keepBudget()
			for _, p := range w.procs {
				if has := w.hasHalfASplit(p); has {
					had[p] = true
				} else if had[p] && !p.leaving {
					t.Fatalf("at %v a share fell to %d", w.time, p.share)
				}
			}
		}
		w.startSome()
		for range 4 {
			w.suffer(3)
			w.hideOne()
		}
		w.outlastTheStore()
	})
}

// formatOne is a store as the first release sees it, which neither writes nor
// reads the fields that were added since.
type formatOne struct{ Store }

var addedFields = regexp.MustCompile(`,"floor_rule":"\w+"|("share":\d+),"floor":\d+`)

func withoutAddedFields(records []Record) []Record {
	records = slices.Clone(records)
	for i := range records {
		records[i].Value = addedFields.ReplaceAllString(records[i].Value, "$1")
	}
	return records
}

func (s formatOne) Get(ctx context.Context, keys ...string) ([]Record, error) {
	records, err := s.Store.Get(ctx, keys...)
	return withoutAddedFields(records), err
}

func (s formatOne) List(ctx context.Context, prefix string) ([]Record, error) {
	records, err := s.Store.List(ctx, prefix)
	return withoutAddedFields(records), err
}

func (s formatOne) Put(ctx context.Context, records ...Record) error {
	return s.Store.Put(ctx, withoutAddedFields(records)...)
}

// released makes an instance run the rules of the first release, with its default floor.
func released(c *Config) { c.Floor, c.Store = 1, formatOne{c.Store} }

func (p *proc) released() bool {
	_, is := p.node.store.(formatOne)
	return is
}

// The digests are of every write, with its time, that the code of commit 954aeb2
// makes in these histories. A change to the simulation needs them taken again.
func TestReleasedInstancesWriteWhatTheReleaseWrote(t *testing.T) {
	for seed, want := range []uint64{0x87a3ee3e7a182331, 0x346ce0c4df0b5834, 0x7260b256098dcd9d, 0xa2c3abb23c8fe69d} {
		w := newWorld(t, uint64(seed), Config{Budget: 60, MaxInstances: 4})
		w.adapt = released
		for range 3 {
			w.start(w.rand.IntN(60), 60, nil)
		}
		for range 60 {
			w.run(w.upTo(w.cfg.Lease))
			w.misbehave()
		}
		if got := hash(fmt.Sprint(w.history)); got != want {
			t.Errorf("seed %d: the digest of %d writes is %#x; want %#x", seed, len(w.history), got, want)
		}
	}
}

// Instances of either release start at any time, and either may lead. The budget
// must hold but for one case, which no rule of ours can reach: a floor was raised
// while a released instance was unknown, and that one leads before the floor's
// holder hears of it. Only that floor may then be over.
func TestBudgetHoldsDuringAnUpgrade(t *testing.T) {
	eachHistory(t, func(t *testing.T, w *world) {
		w.adapt = released
		w.startSome()
		w.run(2 * w.cfg.Lease)
		w.adapt = func(c *Config) {
			if w.chance(0.3) {
				released(c)
			}
		}
		w.check = w.keepBudgetAcrossReleases()
		for range 5 {
			w.suffer(3)
			w.hideOne()
		}

		w.adapt = func(*Config) {}
		for _, p := range w.running() {
			p.leaving = p.released()
		}
		w.outlastTheStore()
	})
}

func (w *world) keepBudgetAcrossReleases() func() {
	// A grant that was made while one was unknown can arrive until then.
	var unknownUntil time.Duration
	unwary, overlooked := map[*proc]bool{}, map[*proc]int{}
	return func() {
		releasedLeads, over := false, 0
		for _, p := range w.procs {
			if !p.dead && p.released() {
				releasedLeads = releasedLeads || p.node.reign != nil
				if w.unknown(p) {
					unknownUntil = w.time + outlast(w.cfg.Lease)
				}
			}
		}
		for _, p := range w.procs {
			h := p.node.holder
			unwary[p] = !p.dead && h.floor > h.firstFloor && (unwary[p] || w.time < unknownUntil)
			if unwary[p] && releasedLeads && p.now() >= h.until {
				overlooked[p] = h.floor - h.firstFloor
			}
			over += overlooked[p]
		}
		if n := w.exposure(); n > w.cfg.Budget+over {
			w.t.Fatalf("at %v the fleet may hold %d connections; want at most %d and %d overlooked", w.time, n, w.cfg.Budget, over)
		}
	}
}

// unknown reports whether p has no report in the store, or in the
// ledger of a leader that is ready to lend.
func (w *world) unknown(p *proc) bool {
	return w.data[p.node.keys.members()+p.node.id] == "" || slices.ContainsFunc(w.procs, func(leader *proc) bool {
		r := leader.node.reign
		return !leader.dead && r != nil && r.complete() && (r.accounts[p.node.id] == nil || r.accounts[p.node.id].Beat == 0)
	})
}

// An instance that is cut off and has no connection open looks dead. A released
// leader then lends all of its share but 1, so it must not keep more.
func TestFloorsStayAtOneWhileAReleasedInstanceRuns(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		w := newWorld(t, seed, Config{Budget: 40, MaxInstances: 2})
		w.check = w.keepBudget
		upgraded := w.start(0, 60, nil)
		w.until(5*time.Second, "a share", w.sharesAre(28))
		w.start(60, 60, released)
		w.until(5*time.Second, "room for the released instance", w.sharesAre(10, 28))
		upgraded.cut = w.time + time.Hour
		w.until(15*time.Second, "the released leader lends it all", w.sharesAre(1, 37))
	})
}

func TestDefaultFloorLeavesRoomForEverySeat(t *testing.T) {
	for _, c := range []struct{ budget, seats, listeners, want int }{
		{280, 12, 0, 12}, {20, 2, 0, 5}, {5, 2, 0, 1}, {30, 10, 0, 2}, {30, 10, 10, 1},
	} {
		cfg := Config{Budget: c.budget, MaxInstances: c.seats}
		a := &account{report: report{Beat: 1, Budget: c.budget, MaxInstances: c.seats, FloorRule: halfSplit, usage: usage{Outside: c.listeners}}}
		Equal(t, fmt.Sprintf("the floor of %+v", c), seatingOf(cfg, map[string]*account{"a": a}).grantedFloor(a), c.want)
	}
}

func TestDefaultFloorFollowsTheStrictestConfig(t *testing.T) {
	forSeeds(t, func(t *testing.T, seed uint64) {
		w := newWorld(t, seed, Config{Budget: 120, MaxInstances: 3})
		first := w.start(60, 200, nil)
		w.until(5*time.Second, "a floor of 20", func() bool { return first.node.holder.floor == 20 })
		w.start(60, 200, func(c *Config) { c.MaxInstances = 12 })
		w.until(5*time.Second, "an even split of what ten empty seats leave", w.sharesAre(29, 29))
		w.down = time.Hour
		w.until(5*time.Second, "floors of 5", w.sharesAre(5, 5))
	})
}

func TestSilentInstanceIsChargedAFloorThatItHasYetToReport(t *testing.T) {
	l, cfg := sweptLedger(), Config{Budget: 12, MaxInstances: 2}
	silent, busy := says(1, "now", 1, 20), says(1, "now", 1, 20)
	silent.FloorRule, busy.FloorRule = halfSplit, halfSplit
	l.hear("silent", silent, 0)
	l.hear("busy", busy, time.Minute)
	l.count(map[string]int{"silent": 1}, time.Minute)
	if got := l.answer(cfg, time.Minute, true)["busy"].Share; got != 7 {
		t.Errorf("the busy instance gets %d; want 7, which leaves a floor of 3 and two control connections", got)
	}
}
