// Package scenario describes overload workloads as plain data, and judges what
// a pool made of them. The simulator and the real load generator share it, so
// that both replay the same arrivals against the same targets.
//
// Every time in it is an offset from the start of a run.
package scenario

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Scenario is a workload, the window in which it is measured, and its targets.
type Scenario struct {
	Name string
	// About tells the story in a sentence.
	About string
	// NoHarm marks a workload that a plain pool handles well or fairly, and
	// that a careless limiter makes worse.
	NoHarm bool
	// Incident marks trouble in the shape that applications give it.
	Incident bool
	// SimulatorOnly marks one that takes too long in real time.
	SimulatorOnly bool

	// Pool is the number of connections. They are open before the run starts.
	Pool int
	// Instances is how many separate pools of that size share the server. Zero
	// means one. HandLimit is the size that an expert would give each instead,
	// and zero if there is no better one.
	Instances, HandLimit int
	// RoundTrip is added to the network's, and Reads sends poolgate's side through
	// pgxgate's handle of that name. The simulator knows neither.
	RoundTrip time.Duration
	Reads     bool

	Streams []Stream
	// Freeze is a time in which no statement makes progress.
	Freeze Span
	// Lock is a time in which the table that [Locked] work reads is locked.
	Lock Span

	// Window is the time that the figures cover.
	Window Span
	// Tail is how long the load goes on after the window, so that the window's
	// last arrivals end under the same pressure as the rest. Requests still
	// open then are [Unfinished].
	Tail time.Duration

	Targets []Target
}

// End returns the time at which the load stops.
func (s Scenario) End() time.Duration { return s.Window.Until + s.Tail }

// Conns returns the number of connections in all instances together.
func (s Scenario) Conns() int { return s.Pool * max(s.Instances, 1) }

// Span is the time from From up to Until.
type Span struct{ From, Until time.Duration }

// Contains reports whether t is in the span.
func (s Span) Contains(t time.Duration) bool { return s.From <= t && t < s.Until }

// Length returns how long the span lasts.
func (s Span) Length() time.Duration { return s.Until - s.From }

// Stream is one kind of request. It is open-loop if it has a Rate, and a
// closed loop if it has Workers.
type Stream struct {
	Name string
	// Site numbers the call site; streams with the same number share one. If
	// Sites is above 1, requests spread evenly over that many, from Site up.
	Site, Sites int
	// Class and Tenant are the caller's labels, and empty for none.
	Class, Tenant string

	// Rate is the mean of Poisson arrivals per second.
	Rate Schedule[float64]
	// Workers each send a request as soon as their last one ends, or Pause
	// after it if it failed.
	Workers int
	Pause   time.Duration

	Work Work
	// SQL numbers the statement's text. Streams with the same Work and SQL send
	// the same text, whatever their call site.
	SQL int
	// Key says how a request's key is drawn. It is the statement's argument, or
	// with Inline is written into the SQL.
	Key    Key
	Inline bool
	// InTx runs the statement inside BEGIN and COMMIT.
	InTx bool
	// Lookup starts each request with "select 1", from a call site that all
	// streams share, with its own acquire and the same context.
	Lookup bool
	// Hold is the mean time that a statement takes, by when it is issued.
	Hold   Schedule[time.Duration]
	Spread Spread
	// Statements is how many run in a row, each with its own acquire and all
	// with the same context. Zero means one.
	Statements int

	// Deadline is that of each attempt's context, and zero for none. The first
	// attempt starts at the scheduled arrival.
	Deadline time.Duration
	// NoContext makes the calls with context.Background(), and Timeout with a
	// context that lasts that long. With either, Deadline only judges them.
	NoContext bool
	Timeout   time.Duration
	// AcquireOnly applies Deadline to the acquire and not to the statement.
	AcquireOnly bool
	// CancelAfter is when the caller cancels, without having said so ahead.
	CancelAfter time.Duration
	// Retries is how often a failed attempt is repeated, at once and with a
	// new context.
	Retries int
}

// ContextTimeout returns how long an attempt's context lasts, or zero if it has
// no deadline.
func (s Stream) ContextTimeout() time.Duration {
	if s.NoContext {
		return 0
	}
	return cmp.Or(s.Timeout, s.Deadline)
}

// Patience returns how long an attempt may take and still count as served, or
// zero if there is no limit.
func (s Stream) Patience() time.Duration {
	switch {
	case s.Deadline == 0 || s.AcquireOnly:
		return s.CancelAfter
	case s.CancelAfter == 0:
		return s.Deadline
	}
	return min(s.Deadline, s.CancelAfter)
}

// Work is what a statement does on the server.
type Work int

// The kinds of work. For CPU and PointRead, Hold is only a model for the
// simulator: a real server takes as long as it takes.
const (
	Sleep     Work = iota // holds the connection for Hold
	HotRow                // waits for the lock on its key's row, then keeps it for Hold
	CPU                   // hashes 10,000 rows, on cores shared with every other statement
	PointRead             // reads one of 100,000 rows by its primary key
	Locked                // waits until Scenario.Lock is over, then is like Sleep
)

// Key is how a stream's requests choose their key.
type Key int

// The ways to choose a key.
const (
	NoKey  Key = iota // always zero, and not sent
	AnyKey            // at random, from 1 to Keys
	OneKey            // always HotKey
)

// Keys is how many values AnyKey draws from, and HotKey is none of them.
const (
	Keys   = 100_000
	HotKey = Keys + 1
)

// Schedule is a value that changes in steps, in order of time. It is zero
// before the first.
type Schedule[V float64 | time.Duration] []Step[V]

// Step sets a schedule's value from a time on.
type Step[V float64 | time.Duration] struct {
	From  time.Duration
	Value V
}

// Steady returns a schedule that is v from the start.
func Steady[V float64 | time.Duration](v V) Schedule[V] { return Schedule[V]{{0, v}} }

// Then returns the schedule with one more step.
func (s Schedule[V]) Then(from time.Duration, v V) Schedule[V] {
	return append(s[:len(s):len(s)], Step[V]{from, v})
}

// At returns the value at time t.
func (s Schedule[V]) At(t time.Duration) V {
	var v V
	for _, step := range s {
		if step.From > t {
			break
		}
		v = step.Value
	}
	return v
}

// Find returns the scenario with this name. Case does not matter, and "_" may
// stand for "-".
func Find(name string) (Scenario, error) {
	want := strings.ReplaceAll(strings.ToLower(strings.TrimSpace(name)), "_", "-")
	var names []string
	for _, s := range append(All(), Tenants(), ReadSurge()) {
		if s.Name == want {
			return s, nil
		}
		names = append(names, s.Name)
	}
	return Scenario{}, fmt.Errorf("no scenario is named %q; there are %s", name, strings.Join(names, ", "))
}

// Real returns the named scenarios, each once, for a run in real time. With no
// name, or with "all", it returns every one that suits such a run. The name
// "incidents" stands for all of those.
func Real(names ...string) ([]Scenario, error) {
	if len(names) == 0 || slices.Contains(names, "all") {
		return slices.DeleteFunc(append(All(), Tenants()), func(s Scenario) bool { return s.SimulatorOnly }), nil
	}
	var picked []Scenario
	for _, name := range expand(names) {
		s, err := Find(name)
		if err != nil {
			return nil, err
		}
		if s.SimulatorOnly {
			return nil, fmt.Errorf("scenario %s takes %v, and runs only in the simulator", s.Name, s.End())
		}
		if !slices.ContainsFunc(picked, func(p Scenario) bool { return p.Name == s.Name }) {
			picked = append(picked, s)
		}
	}
	return picked, nil
}

func expand(names []string) []string {
	var all []string
	for _, name := range names {
		if name != "incidents" {
			all = append(all, name)
			continue
		}
		for _, s := range incidents() {
			all = append(all, s.Name)
		}
	}
	return all
}
