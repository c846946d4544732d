// Package sim replays a scenario against the real scheduler in fake time. The
// same seed always gives the same run.
package sim

import (
	"iter"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/lab/scenario"
)

// Options describes the world around a scenario.
type Options struct {
	Seed uint64
	// Plain serves in arrival order and refuses nobody. It is a better pool
	// than a real plain one, since a lost connection is replaced for free.
	Plain bool
	// Without switches rules of the scheduler off.
	Without sched.Rules
	// Pgx models a pgxpool, where a statement that has its lease cannot go back to wait.
	Pgx bool
	// Joins has every statement name the table that plain work reads, beside its own.
	Joins bool
	// Cores is how many CPU statements run at full speed. Empty means two.
	Cores scenario.Schedule[float64]
	// Neighbours is how many statements of clients with no gate share those cores.
	Neighbours scenario.Schedule[float64]
	// RoundTrip is added to every statement.
	RoundTrip scenario.Schedule[time.Duration]
	// Clump delays arrivals to the next multiple of it, as real timers do.
	Clump time.Duration
}

// Result is the record of a run.
type Result struct {
	*scenario.Recorder
	Figures scenario.Figures
	// Limits is the first instance's limit at each multiple of LimitEvery.
	Limits []int
}

// LimitEvery is the interval of Result.Limits.
const LimitEvery = 50 * time.Millisecond

type run struct {
	clock
	scenario scenario.Scenario
	opts     Options
	db       database
	result   Result

	instances []*instance
	// tickEvery is stretched for slow workloads, which span hours.
	tickEvery time.Duration
	open      map[*request]bool
	dials     int
	peak      int
}

// instance is one process's scheduler.
type instance struct {
	sched.Scheduler
	group   sched.Group
	classes map[string]*sched.Class
	ops     map[int]*sched.Op
	ticking bool
}

func newInstance(pool int, opts Options) *instance {
	in := &instance{ops: map[int]*sched.Op{}, classes: map[string]*sched.Class{}}
	policy := sched.Policy{Limit: pool, MaxQueue: 10_000, Passive: opts.Plain, Without: opts.Without, Classes: map[*sched.Class]sched.ClassPolicy{}}
	for priority, name := range []string{"batch", "default", "critical"} {
		in.classes[name] = &sched.Class{Name: name}
		policy.Classes[in.classes[name]] = sched.ClassPolicy{Priority: priority}
	}
	in.SetPolicy(0, policy)
	return in
}

// Run replays s.
func Run(s scenario.Scenario, opts Options) Result {
	if len(opts.Cores) == 0 {
		opts.Cores = scenario.Steady(2.0)
	}
	r := &run{scenario: s, opts: opts, open: map[*request]bool{}}
	r.db = database{clock: &r.clock, opts: opts, freeze: s.Freeze, lock: s.Lock, rows: map[int][]*statement{}}
	r.tickEvery = sched.Never
	for _, stream := range s.Streams {
		r.tickEvery = min(r.tickEvery, max(sched.TickEvery, stream.Hold.At(0)/4))
	}
	r.result.Recorder = scenario.NewRecorder(s)
	for range max(1, s.Instances) {
		r.instances = append(r.instances, newInstance(s.Pool, opts))
	}

	for i, stream := range s.Streams {
		next, stop := iter.Pull(s.Arrivals(i, opts.Seed))
		defer stop()
		r.arrive(next)
		for w := range stream.Workers {
			r.work(s.Worker(i, w, opts.Seed), stream.Pause)
		}
	}
	r.sampleLimit()
	r.runUntil(s.End())
	for req := range r.open {
		r.result.Record(scenario.Outcome{Stream: req.Stream, At: req.At, End: s.End(), Result: scenario.Unfinished})
	}
	r.result.Figures = r.result.Recorder.Figures()
	r.result.Figures.Dials, r.result.Figures.PeakBackends = r.dials, r.peak
	return r.result
}

func (r *run) sampleLimit() {
	r.result.Limits = append(r.result.Limits, r.instances[0].Limit())
	r.after(LimitEvery, r.sampleLimit)
}

func (r *run) arrive(next func() (scenario.Request, bool)) {
	req, ok := next()
	if !ok {
		return
	}
	clump := max(r.opts.Clump, 1)
	r.at((req.At + clump - 1).Truncate(clump), func() {
		r.begin(req, func(scenario.Result) {})
		r.arrive(next)
	})
}

func (r *run) work(next func(time.Duration) scenario.Request, pause time.Duration) {
	r.begin(next(r.now), func(result scenario.Result) {
		rest := pause
		if result == scenario.Served {
			rest = 0
		}
		r.after(rest, func() { r.work(next, pause) })
	})
}

func (r *run) tick(in *instance) {
	if in.ticking || in.Waiting() == 0 {
		return
	}
	in.ticking = true
	r.after(r.tickEvery, func() {
		in.ticking = false
		in.Tick(r.now)
		r.tick(in)
	})
}
