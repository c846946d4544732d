package scenario

import (
	"slices"
	"time"
)

const (
	ms  = time.Millisecond
	sec = time.Second

	// change is when a scenario's trouble starts.
	change = sec
	// pause is a worker's rest after a failure.
	pause = 5 * ms
)

// The usual windows. Figures start two seconds after the trouble does, except
// where no request may fail at all.
var (
	afterChange = Span{change + 2*sec, change + 6*sec}
	afterStart  = Span{2 * sec, 6 * sec}
	fromStart   = Span{0, 5 * sec}
)

// All returns the incidents, the other overload scenarios, then the no-harm
// ones. The caller may change what it gets.
func All() []Scenario {
	all := slices.Concat(incidents(), overload(), noHarm())
	for i := range all {
		all[i].Targets = append(all[i].Targets, withinCap(all[i]))
	}
	return all
}

func open(name string, site int, rate float64, hold, deadline time.Duration) Stream {
	return Stream{Name: name, Site: site, Rate: Steady(rate), Hold: Steady(hold), Deadline: deadline}
}

func workers(name string, site, n int, hold, deadline time.Duration) Stream {
	return Stream{Name: name, Site: site, Workers: n, Pause: pause, Hold: Steady(hold), Deadline: deadline}
}

func web() Stream { return open("web", 0, 1000, 10*ms, 500*ms) }

func overload() []Scenario {
	surge := Steady(500.0).Then(change, 2800)
	bursts := Steady(300.0)
	for t := change; t < 8*sec; t += 2 * sec {
		bursts = bursts.Then(t, 5000).Then(t+100*ms, 300)
	}
	return []Scenario{{
		Name: "surge", About: "Traffic jumps to three times what the database can serve.",
		Pool: 20, Window: afterChange, Tail: 500 * ms,
		Streams: []Stream{{Name: "web", Rate: surge, Hold: Steady(20 * ms), Deadline: 500 * ms}},
		Targets: []Target{
			atLeast("web", Goodput, 0.97).times(Best), under("web", P99, 45), atMost("web", P99, 1).times(Best),
			atMost("web", RefusalP99, 5),
		},
	}, {
		Name: "impatient", About: "The same surge, from callers who set no deadline and hang up after 500 ms.",
		Pool: 20, Window: afterChange, Tail: 500 * ms,
		Streams: []Stream{{Name: "web", Rate: surge, Hold: Steady(20 * ms), CancelAfter: 500 * ms}},
		Targets: []Target{atLeast("web", Goodput, 0.97).times(Best), atMost("web", P99, 1.1).times(Best)},
	}, {
		Name: "slow-query", About: "A report goes from 10 ms to 2 s, beside quick web requests.",
		Pool: 20, Window: afterChange, Tail: 500 * ms,
		Streams: []Stream{web(), {Name: "report", Site: 1, Rate: Steady(100.0), Hold: Steady(10*ms).Then(change, 2*sec), Deadline: 3 * sec}},
		Targets: []Target{
			served("web", 0.99), atLeast("web", Goodput, 5).times(Best), under("web", P99, 35),
			atLeast("report", Goodput, 0.5).perStream(),
		},
	}, {
		Name: "hot-row", About: "Updates pile up on one row's lock, beside quick web requests.",
		Pool: 20, Window: afterChange, Tail: 500 * ms,
		Streams: []Stream{web(), {Name: "jackpot", Site: 1, Work: HotRow, Rate: Steady(10.0).Then(change, 200), Hold: Steady(20 * ms), Deadline: 500 * ms}},
		Targets: []Target{
			served("web", 0.99), atLeast("web", Goodput, 2).times(Best), under("web", P99, 35),
			atLeast("jackpot", Goodput, 45).perStream(),
		},
	}, {
		Name: "batch", About: "An export with 60 workers shares the pool with checkout.",
		Pool: 20, Window: afterStart, Tail: 250 * ms,
		Streams: []Stream{
			{Name: "checkout", Class: "critical", Rate: Steady(600.0), Hold: Steady(10 * ms), Deadline: 250 * ms},
			{Name: "export", Site: 1, Class: "batch", Workers: 60, Pause: pause, Hold: Steady(400 * ms), Deadline: 30 * sec},
		},
		Targets: []Target{
			served("checkout", 0.999), under("checkout", P99, 25),
			atLeast("export", Goodput, 15),
		},
	}, {
		Name: "retry-storm", About: "The database is slow for 1.5 s, and every caller retries twice at once.",
		Pool: 20, Window: Span{3500 * ms, 7500 * ms}, Tail: 900 * ms,
		Streams: []Stream{{Name: "web", Rate: Steady(750.0), Hold: Steady(20*ms).Then(change, 200*ms).Then(2500*ms, 20*ms), Deadline: 300 * ms, Retries: 2}},
		Targets: []Target{served("web", 0.99), under("web", P99, 50), atMost("", Dials, 60)},
	}, {
		Name: "cpu-bound", About: "The pool is far larger than the server's cores, and traffic jumps.",
		Pool: 80, Window: Span{6 * sec, 10 * sec}, Tail: 250 * ms,
		Streams: []Stream{{Name: "hash", Work: CPU, Rate: Steady(100.0).Then(2*sec, 1500), Hold: Steady(6 * ms), Spread: Fixed, Deadline: 250 * ms}},
		Targets: []Target{atLeast("hash", Goodput, 0.95).times(Best), atMost("hash", P99, 0.5).times(MostGoodput)},
	}, {
		Name: "aborts", About: "A fifth of the callers hang up after 1 ms, in mid-statement.",
		Pool: 20, Window: afterStart, Tail: 500 * ms,
		Streams: []Stream{
			open("web", 0, 1600, 2*ms, 500*ms),
			{Name: "hang-up", Rate: Steady(400.0), Hold: Steady(2 * ms), Deadline: 500 * ms, CancelAfter: ms},
		},
		Targets: []Target{atMost("", Dials, 20), atMost("web", P99, 0.25).times(Best)},
	}, {
		Name: "burst", About: "Short bursts that a queue can absorb.",
		Pool: 20, Window: Span{change, 7 * sec}, Tail: sec,
		Streams: []Stream{{Name: "web", Rate: bursts, Hold: Steady(20 * ms), Deadline: sec}},
		Targets: []Target{noFailure("")},
	}, {
		Name: "workers", About: "200 workers take turns on 10 connections.",
		Pool: 10, Window: fromStart, Tail: 2 * sec,
		Streams: []Stream{workers("workers", 0, 200, 10*ms, 2*sec)},
		Targets: []Target{noFailure("")},
	}, {
		Name: "point-read", About: "64 workers read by primary key as fast as they can.",
		Pool: 8, Window: Span{500 * ms, 4500 * ms}, Tail: 100 * ms,
		Streams: []Stream{{Name: "reads", Work: PointRead, Workers: 64, Pause: pause, Hold: Steady(120 * time.Microsecond), Deadline: 2 * sec}},
		Targets: []Target{atLeast("reads", Goodput, 0.95).times(SameKind), noFailure("")},
	}}
}

func noHarm() []Scenario {
	checkout := func() Stream { return open("checkout", 1, 50, 100*ms, sec) }
	all := []Scenario{{
		Name: "room", About: "Quick reads and a slower checkout both fit.",
		Pool: 20, Window: fromStart, Tail: sec,
		Streams: []Stream{open("reads", 0, 1000, 10*ms, 500*ms), checkout()},
		Targets: []Target{noFailure("")},
	}, {
		Name: "flood", About: "Cheap reads flood the pool, beside a modest, slower checkout.",
		Pool: 20, Window: afterStart, Tail: sec,
		Streams: []Stream{open("reads", 0, 2500, 10*ms, 500*ms), checkout()},
		Targets: []Target{served("checkout", 0.99), atLeast("", UsefulBusy, 0.95)},
	}, {
		Name: "stall", About: "The database freezes for a second, well within the deadline.",
		Pool: 20, Window: fromStart, Tail: 2 * sec, Freeze: Span{change, change + sec},
		Streams: []Stream{open("web", 0, 600, 10*ms, 2*sec)},
		Targets: []Target{noFailure("")},
	}, {
		Name: "chain", About: "Too many requests, each of six statements in a row.",
		Pool: 20, Window: afterStart, Tail: sec,
		Streams: []Stream{{Name: "web", Rate: Steady(450.0), Hold: Steady(10 * ms), Statements: 6, Deadline: sec}},
		Targets: []Target{atLeast("web", Goodput, 300), under("web", HalfDone, 0.01)},
	}, {
		Name: "mixed-sql", About: "One call site runs both quick and slow SQL.",
		Pool: 20, Window: afterStart, Tail: 300 * ms,
		Streams: []Stream{open("quick", 0, 500, 3*ms, 300*ms), {Name: "slow", SQL: 1, Rate: Steady(30.0), Hold: Steady(500 * ms), Deadline: 3 * sec}},
		Targets: []Target{served("quick", 1).times(BetterPlain)},
	}, {
		Name: "mixed-deadlines", About: "Patient workers share a call site with callers in a hurry.",
		Pool: 10, Window: fromStart, Tail: 2 * sec,
		Streams: []Stream{workers("workers", 0, 100, 10*ms, 2*sec), open("hurried", 0, 30, 10*ms, 50*ms)},
		Targets: []Target{noFailure("workers")},
	}, {
		Name: "latch", About: "A surge ends, and the workers at its call site should recover.",
		Pool: 10, Window: Span{5 * sec, 9 * sec}, Tail: 500 * ms,
		Streams: []Stream{
			workers("workers", 0, 100, 10*ms, 500*ms),
			{Name: "surge", Rate: Steady(2000.0).Then(1500*ms, 0), Hold: Steady(10 * ms), Deadline: 500 * ms},
		},
		Targets: []Target{noFailure("")},
	}, {
		Name: "rare", About: "A rare call was slow once, and is quick again.",
		Pool: 10, Window: afterChange, Tail: 500 * ms,
		Streams: []Stream{
			workers("workers", 0, 30, 10*ms, 2*sec),
			{Name: "rare", Site: 1, Rate: Steady(4.0), Hold: Steady(sec).Then(change, 10*ms), Deadline: 500 * ms},
		},
		Targets: []Target{noFailure("")},
	}, {
		Name: "acquire-only", About: "The deadline covers the acquire alone, and the work outlives it.",
		Pool: 20, Window: afterStart, Tail: sec,
		Streams: []Stream{{Name: "jobs", Rate: Steady(56.0), Hold: Steady(300 * ms), Deadline: 400 * ms, AcquireOnly: true}},
		Targets: []Target{served("jobs", 1).times(PlainPgx)},
	}, {
		Name: "many-slow", About: "Sixteen call sites turn slow together, beside quick web requests.",
		Pool: 20, Window: afterChange, Tail: 500 * ms,
		Streams: []Stream{web(), {Name: "reports", Site: 1, Sites: 16, Rate: Steady(60.0), Hold: Steady(10*ms).Then(change, sec), Deadline: 3 * sec}},
		Targets: []Target{served("web", 0.99)},
	}, {
		Name: "shared-runner", About: "One call stack runs a slow query in a loop, and later a quick one under a shorter deadline.",
		Pool: 10, Window: Span{5 * sec, 9 * sec}, Tail: 2 * sec,
		Streams: []Stream{
			{Name: "quick", Rate: Steady(0.0).Then(5*sec, 5), Hold: Steady(ms), Deadline: 1400 * ms},
			{Name: "loop", SQL: 1, Workers: 1, Pause: pause, Hold: Steady(1500 * ms), Spread: Fixed, Deadline: 2 * sec},
		},
		Targets: []Target{noFailure("")},
	}, {
		Name: "lock-is-no-knee", About: "A table is locked for 10 s, and the server is as quick as ever for the rest.",
		Pool: 8, Lock: Span{change, change + 10*sec}, Window: Span{change, change + 10*sec}, Tail: 2 * sec,
		Streams: []Stream{open("reads", 0, 20, 2*ms, 2*sec), locked("locked", 1, 1, 10)},
		Targets: []Target{served("reads", 0.99)},
	}, {
		Name: "patient", About: "Workers with no deadline wait minutes for their turn.",
		SimulatorOnly: true, Pool: 10, Window: Span{0, 400 * sec}, Tail: 200 * sec,
		Streams: []Stream{workers("workers", 0, 200, 5*sec, 0)},
		Targets: []Target{noFailure("")},
	}}
	for i := range all {
		all[i].NoHarm = true
	}
	return all
}

// Tenants returns the test of fairness by connection time. All three tenants
// use one call site. Two each want more than the whole pool, one in many short
// holds and one in few long ones, and the third wants a tenth of it.
func Tenants() Scenario {
	s := Scenario{
		Name: "tenants", About: "Two greedy tenants share a call site with a modest one.",
		Pool: 20, Window: afterStart, Tail: 500 * ms,
		Streams: []Stream{open("modest", 0, 200, 10*ms, 500*ms), open("many", 0, 2500, 10*ms, 500*ms), open("long", 0, 1000, 40*ms, 500*ms)},
		Targets: []Target{served("modest", 0.99), atLeast("many", UsefulBusy, 0.35), atLeast("long", UsefulBusy, 0.35)},
	}
	s.Targets = append(s.Targets, withinCap(s))
	for i := range s.Streams {
		s.Streams[i].Tenant = s.Streams[i].Name
	}
	return s
}
