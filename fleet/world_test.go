package fleet

import (
	"container/heap"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// world runs real nodes as coroutines in simulated time, so that a seed fixes
// the whole run.
type world struct {
	t      testing.TB
	rand   *rand.Rand
	cfg    Config
	time   time.Duration
	events events
	serial int
	procs  []*proc
	// check runs after every event.
	check func()
	// adapt changes the config of each instance that starts.
	adapt func(*Config)

	data    map[string]string
	history []undo
	down    time.Duration // the store is away until then
	// flaky is the chance that a call fails, stalls, or takes effect late.
	flaky float64
	load  storeLoad
}

type undo struct {
	at       time.Duration
	key, old string
}

type storeLoad struct{ reads, writes, bytesRead, bytesWritten int }

type event struct {
	at     time.Duration
	serial int
	run    func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].serial < e[j].serial
}
func (e *events) Push(x any) { *e = append(*e, x.(event)) }
func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

func newWorld(t testing.TB, seed uint64, cfg Config) *world {
	cfg.Instance = "simulated"
	w := &world{t: t, rand: rand.New(rand.NewPCG(seed, 0)), cfg: cfg.withDefaults(), data: map[string]string{}, check: func() {}, adapt: func(*Config) {}}
	Must(t, w.cfg.Validate())
	t.Cleanup(func() {
		for _, p := range w.procs {
			p.kill()
		}
	})
	return w
}

func (w *world) after(d time.Duration, run func()) {
	w.serial++
	heap.Push(&w.events, event{w.time + d, w.serial, run})
}

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.rand.Int64N(int64(d))) }
func (w *world) chance(p float64) bool              { return w.rand.Float64() < p }

func (w *world) run(d time.Duration) {
	end := w.time + d
	for len(w.events) > 0 && w.events[0].at <= end {
		e := heap.Pop(&w.events).(event)
		w.time = e.at
		e.run()
		w.check()
	}
	w.time = end
}

// until runs until cond holds, and returns how long that took.
func (w *world) until(limit time.Duration, what string, cond func() bool) time.Duration {
	w.t.Helper()
	start := w.time
	for !cond() {
		if w.time-start > limit {
			w.t.Fatalf("%s: not within %v; shares are %v", what, limit, w.shares())
		}
		w.run(tickOf(w.cfg.Lease) / 4)
	}
	return w.time - start
}

func (w *world) running() []*proc {
	return slices.DeleteFunc(slices.Clone(w.procs), func(p *proc) bool { return p.dead || p.leaving })
}

func (w *world) shares() []int {
	var shares []int
	for _, p := range w.running() {
		shares = append(shares, p.share)
	}
	return shares
}

func (w *world) leader() *proc {
	h, _ := decode[head](w.data[keysOf(w.cfg.Name).head()])
	for _, p := range w.running() {
		if p.node.id == h.Leader {
			return p
		}
	}
	return nil
}

// exposure is the most connections that could exist if, right now, every
// instance used all that it believes it may and every empty seat were taken.
func (w *world) exposure() int {
	total, seats := 0, 0
	for _, p := range w.procs {
		if p.seated() {
			total += max(p.allowed(), p.open) + controlConns
			seats++
		}
	}
	return total + max(0, w.cfg.MaxInstances-seats)*(w.cfg.firstFloor()+controlConns)
}

func (w *world) keepBudget() {
	if n := w.exposure(); n > w.cfg.Budget {
		w.t.Fatalf("at %v the fleet may hold %d connections of a budget of %d; shares are %v", w.time, n, w.cfg.Budget, w.shares())
	}
}

func (w *world) write(key, value string) {
	w.history = append(w.history, undo{w.time, key, w.data[key]})
	w.set(key, value)
}

func (w *world) set(key, value string) {
	if w.data[key] = value; value == "" {
		delete(w.data, key)
	}
}

// loseWrites takes back the writes of the last d.
func (w *world) loseWrites(d time.Duration) {
	for i := len(w.history) - 1; i >= 0 && w.history[i].at >= w.time-d; i-- {
		w.set(w.history[i].key, w.history[i].old)
		w.history = w.history[:i]
	}
}

// proc is one process: a node's host, and its way to the store.
type proc struct {
	w     *world
	node  *node
	born  time.Duration
	speed float64 // of its clock

	share, open, want, most int
	// Each is the time at which that fault ends. A stuck pool closes nothing.
	frozen, cut, stuck, blind time.Duration
	dead, leaving             bool

	yield func(time.Duration) bool
	stop  func()
}

var errFault = errors.New("simulated fault")

func (w *world) start(want, most int, change func(*Config)) *proc {
	p := &proc{w: w, born: w.time, speed: 0.95 + w.rand.Float64()/10, want: want, most: most}
	cfg := w.cfg
	if cfg.Store = p; change != nil {
		change(&cfg)
	}
	w.adapt(&cfg)
	p.node = newNode(cfg, fmt.Sprintf("%012x", w.rand.Uint64()>>16), p)
	w.procs = append(w.procs, p)

	var next func() (time.Duration, bool)
	next, p.stop = iter.Pull(func(yield func(time.Duration) bool) {
		p.yield = yield
		for !p.dead && !p.leaving {
			began := p.now()
			_ = p.node.round(context.Background()) // the next round tries again
			p.sleep(p.real(max(0, began+p.node.tick()-p.now())))
		}
		if !p.dead {
			_ = p.node.leave(context.Background())
			w.after(w.upTo(w.cfg.Lease), p.kill)
		}
	})
	var resume func()
	resume = func() {
		if d, more := next(); more {
			p.after(d, resume)
		}
	}
	p.after(w.upTo(tickOf(cfg.Lease)), resume)
	p.tend()
	return p
}

// after runs something in the process, once it is not frozen.
func (p *proc) after(d time.Duration, run func()) {
	p.w.after(d, func() {
		switch {
		case p.dead:
		case p.w.time < p.frozen:
			p.after(p.frozen-p.w.time, run)
		default:
			run()
		}
	})
}

// tend opens and closes connections, some time after the share allows or asks it.
func (p *proc) tend() {
	allowed := p.allowed()
	switch {
	case p.open <= allowed:
		p.open = min(p.want, allowed)
	case p.w.time >= p.stuck:
		p.open = allowed
	}
	p.after(p.w.upTo(renewOf(p.w.cfg.Lease)), p.tend)
}

// kill ends the process. Its backends may take a while to notice.
func (p *proc) kill() {
	if !p.dead {
		p.dead = true
		p.stop()
		p.w.after(max(0, p.stuck-p.w.time), func() { p.open = 0 })
	}
}

func (p *proc) seated() bool { return !p.dead || p.open > 0 }

// allowed is the share, taking it that a thawed process fires its timer first.
func (p *proc) allowed() int {
	if p.dead {
		return p.node.holder.firstFloor
	}
	if p.w.time < p.frozen && p.now() >= p.node.holder.until {
		return p.node.holder.floor
	}
	if p.w.time == p.frozen {
		p.node.holder.lapse()
	}
	return p.share
}

func (p *proc) sleep(d time.Duration) {
	if !p.dead {
		p.yield(d)
	}
}

func (p *proc) real(d time.Duration) time.Duration { return time.Duration(float64(d)/p.speed) + 2 }
func (p *proc) now() time.Duration                 { return time.Duration(float64(p.w.time-p.born) * p.speed) }
func (p *proc) setShare(share int)                 { p.share = share }
func (p *proc) lapseIn(d time.Duration)            { p.after(p.real(d), p.node.holder.lapse) }

func (p *proc) follow(context.Context, string) error { return nil }

func (p *proc) usage() usage {
	return usage{Open: p.open, Want: p.want, Max: p.most, Demand: float64(p.want)}
}

func (p *proc) census(context.Context, []string) (map[string]int, error) {
	p.travel()
	if p.dead || p.w.time < p.blind {
		return nil, errFault
	}
	shown := map[string]int{}
	for _, q := range p.w.procs {
		if q.open > 0 {
			shown[q.node.id] = q.open
		}
	}
	p.travel()
	return shown, nil
}

func (p *proc) travel() {
	if p.w.chance(p.w.flaky) {
		p.sleep(p.w.upTo(2 * p.w.cfg.Lease))
	}
	p.sleep(p.w.upTo(2 * time.Millisecond))
}

func (p *proc) call(effect func()) error {
	w := p.w
	p.travel()
	if p.dead || w.time < p.cut || w.time < w.down {
		return errFault
	}
	if w.chance(w.flaky) {
		w.after(w.upTo(3*w.cfg.Lease)*time.Duration(w.rand.IntN(2)), effect)
		return errFault
	}
	effect()
	if p.travel(); p.dead {
		return errFault
	}
	return nil
}

func (p *proc) read(keys func() []string) ([]Record, error) {
	var found []Record
	err := p.call(func() {
		p.w.load.reads++
		for _, key := range keys() {
			if value := p.w.data[key]; value != "" {
				found = append(found, Record{Key: key, Value: value})
				p.w.load.bytesRead += len(key) + len(value)
			}
		}
	})
	return found, err
}

func (p *proc) Get(_ context.Context, keys ...string) ([]Record, error) {
	return p.read(func() []string { return keys })
}

func (p *proc) List(_ context.Context, prefix string) ([]Record, error) {
	return p.read(func() []string {
		return slices.DeleteFunc(slices.Collect(maps.Keys(p.w.data)), func(key string) bool { return !strings.HasPrefix(key, prefix) })
	})
}

func (p *proc) Put(_ context.Context, records ...Record) error {
	return p.call(func() {
		p.w.load.writes++
		for _, r := range records {
			p.w.write(r.Key, r.Value)
			p.w.load.bytesWritten += len(r.Key) + len(r.Value)
		}
	})
}

func (p *proc) Swap(_ context.Context, key, old, value string) (bool, error) {
	won := false
	err := p.call(func() {
		p.w.load.writes++
		if won = p.w.data[key] == old; won {
			p.w.write(key, value)
			p.w.load.bytesWritten += len(key) + len(value)
		}
	})
	return won, err
}

func (p *proc) Delete(_ context.Context, keys ...string) error {
	return p.call(func() {
		p.w.load.writes++
		for _, key := range keys {
			p.w.write(key, "")
		}
	})
}
