// Package sim replays a scenario against the real scheduler in fake time. The
// same seed always gives the same run.
package sim

import (
	"cmp"
	"iter"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/lab/scenario"
)

// A statement may finish for this long after its caller has left. Then it is
// stopped, which costs its connection.
const grace = 5 * time.Millisecond

// Options describes the world around a scenario.
type Options struct {
	Seed uint64
	// Plain serves in arrival order and refuses nobody. It is a better pool
	// than a real plain one, since a lost connection is replaced for free.
	Plain bool
	// Cores is how many CPU statements run at full speed. Empty means two.
	Cores scenario.Schedule[float64]
	// RoundTrip is added to every statement.
	RoundTrip scenario.Schedule[time.Duration]
	// Clump delays arrivals to the next multiple of it, as real timers do.
	Clump time.Duration
}

// Result is the record of a run.
type Result struct {
	*scenario.Recorder
	Figures scenario.Figures
	// Limits is the scheduler's limit at each multiple of LimitEvery.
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

	sched   sched.Scheduler
	group   sched.Group
	classes map[string]*sched.Class
	ops     map[int]*sched.Op
	ticking bool
	// tickEvery is stretched for slow workloads, which span hours.
	tickEvery time.Duration
	open      map[*request]bool
	dials     int
	peak      int
}

// Run replays s.
func Run(s scenario.Scenario, opts Options) Result {
	if len(opts.Cores) == 0 {
		opts.Cores = scenario.Steady(2.0)
	}
	r := &run{scenario: s, opts: opts, ops: map[int]*sched.Op{}, classes: map[string]*sched.Class{}, open: map[*request]bool{}}
	r.db = database{clock: &r.clock, opts: opts, freeze: s.Freeze}
	r.tickEvery = sched.Never
	for _, stream := range s.Streams {
		r.tickEvery = min(r.tickEvery, max(sched.TickEvery, stream.Hold.At(0)/4))
	}
	r.result.Recorder = scenario.NewRecorder(s)
	policy := sched.Policy{Limit: s.Pool, MaxQueue: 10_000, Passive: opts.Plain, Classes: map[*sched.Class]sched.ClassPolicy{}}
	for priority, name := range []string{"batch", "default", "critical"} {
		r.classes[name] = &sched.Class{Name: name}
		policy.Classes[r.classes[name]] = sched.ClassPolicy{Priority: priority}
	}
	r.sched.SetPolicy(0, policy)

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
	r.result.Limits = append(r.result.Limits, r.sched.Limit())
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

func (r *run) tick() {
	if r.ticking || r.sched.Waiting() == 0 {
		return
	}
	r.ticking = true
	r.after(r.tickEvery, func() {
		r.ticking = false
		r.sched.Tick(r.now)
		r.tick()
	})
}

// request is a scenario's request through all its attempts.
type request struct {
	scenario.Request
	run        *run
	stream     *scenario.Stream
	statements int // issued so far
	retries    int
	ended      func(scenario.Result)
}

// attempt is one try at a request, under one context.
type attempt struct {
	*request
	start     time.Duration
	ticket    *sched.Ticket
	statement *statement
	finished  int
	busy      time.Duration
	left      bool // its context has ended
	over      bool
}

func (r *run) begin(drawn scenario.Request, ended func(scenario.Result)) {
	req := &request{Request: drawn, run: r, stream: &r.scenario.Streams[drawn.Stream], ended: ended}
	r.open[req] = true
	req.try(drawn.At)
}

func (req *request) try(start time.Duration) {
	a := &attempt{request: req, start: start}
	for _, limit := range []time.Duration{req.stream.Deadline, req.stream.CancelAfter} {
		if limit > 0 {
			req.run.at(start+limit, a.leave)
		}
	}
	a.acquire()
}

func (a *attempt) acquire() {
	r := a.run
	if r.ops[a.Site] == nil {
		r.ops[a.Site] = new(sched.Op)
	}
	var progress sched.Request
	if a.finished > 0 {
		progress = a.ticket.Progress()
	}
	a.ticket = &sched.Ticket{
		Owner: a, Op: r.ops[a.Site], Class: r.classes[cmp.Or(a.stream.Class, "default")], Group: &r.group,
		Tenant: a.stream.Tenant, Deadline: sched.Never, Cancellable: a.stream.CancelAfter > 0,
		Started: a.finished > 0, Unsheddable: a.finished > 0, Request: progress,
	}
	if a.stream.Deadline > 0 {
		a.ticket.Deadline = a.start + a.stream.Deadline
	}
	r.sched.Arrive(r.now, a.ticket)
	r.tick()
}

// Decided implements sched.Owner.
func (a *attempt) Decided(t *sched.Ticket) {
	r := a.run
	switch {
	case t.State == sched.Running:
		r.peak = max(r.peak, r.sched.Running())
		a.statement = r.db.start(a.stream.Work, a.stream.HoldOf(a.Request, a.statements, r.now), a.completed)
		a.statements++
	case a.left:
		r.after(0, func() { a.end(scenario.TimedOut) })
	default:
		r.after(0, func() { a.end(scenario.Refused) })
	}
}

func (a *attempt) completed() {
	r := a.run
	a.busy += r.now - a.ticket.Granted
	a.finished++
	outcome := sched.Finished
	if a.stream.AcquireOnly {
		outcome = sched.Outlived
	}
	r.sched.Release(r.now, a.ticket, outcome)
	switch {
	case a.left:
		a.end(scenario.TimedOut)
	case a.finished >= a.stream.Statements:
		a.end(scenario.Served)
	default:
		a.acquire()
	}
}

func (a *attempt) leave() {
	r := a.run
	switch {
	case a.over || a.left:
	case a.ticket.State == sched.Waiting:
		a.left = true
		r.sched.Leave(r.now, a.ticket, sched.Expired)
	case a.ticket.State == sched.Running && !a.stream.AcquireOnly:
		a.left = true
		r.after(grace, func() {
			if a.ticket.State == sched.Running {
				r.dials++
				r.db.stop(a.statement)
				r.sched.Release(r.now, a.ticket, sched.Cut)
				a.end(scenario.TimedOut)
			}
		})
	}
}

func (a *attempt) end(result scenario.Result) {
	r := a.run
	a.over = true
	if result != scenario.Served && a.retries < a.stream.Retries {
		a.retries++
		a.try(r.now)
		return
	}
	delete(r.open, a.request)
	r.result.Record(scenario.Outcome{Stream: a.Stream, At: a.At, End: r.now, Busy: a.busy, Result: result, Started: a.finished > 0})
	a.ended(result)
}
