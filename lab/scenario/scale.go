package scenario

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// Scale holds factors by which to change a scenario. Zero means 1.
type Scale struct {
	// Pool multiplies the pool, and with it the workers and the rates, so that
	// the pool is as full as before. Work that is bound by one row's lock or by
	// cores keeps its rate.
	Pool float64 `json:"pool,omitempty"`
	// Time stretches holds, deadlines and the whole timeline, and slows the
	// rates to match.
	Time float64 `json:"time,omitempty"`
	// Rate multiplies rates and workers alone, which makes the pool fuller or
	// emptier. The targets do not follow it.
	Rate float64 `json:"rate,omitempty"`
	// Starved is for a run on a host whose cores are kept busy. The one target
	// then is to serve the healthy stream no worse than the best rival.
	Starved bool `json:"starved,omitempty"`
}

// Scaled returns a changed copy, with its targets' bounds in proportion. A
// small pool queues more at the same fullness, so not every bound stays fair.
func (s Scenario) Scaled(by Scale) Scenario {
	pool := count(s.Pool, cmp.Or(by.Pool, 1))
	wider, slower, busier := float64(pool)/float64(s.Pool), cmp.Or(by.Time, 1), cmp.Or(by.Rate, 1)
	stretch := func(times ...*time.Duration) {
		for _, d := range times {
			*d = time.Duration(float64(*d) * slower)
		}
	}
	s = s.clone()
	s.Pool = pool
	stretch(&s.Freeze.From, &s.Freeze.Until, &s.Lock.From, &s.Lock.Until, &s.Window.From, &s.Window.Until, &s.Tail)
	for i := range s.Streams {
		st := &s.Streams[i]
		stretch(&st.Deadline, &st.Timeout, &st.CancelAfter, &st.Pause)
		st.Workers = count(st.Workers, wider*busier)
		for j := range st.Hold {
			stretch(&st.Hold[j].From, &st.Hold[j].Value)
		}
		for j := range st.Rate {
			stretch(&st.Rate[j].From)
			st.Rate[j].Value *= busier / slower
			if st.Work == Sleep || st.Work == Locked || st.Work == HotRow && st.Key == AnyKey {
				st.Rate[j].Value *= wider
			}
		}
	}
	for i := range s.Targets {
		switch t := &s.Targets[i]; {
		case t.Versus != "":
		case t.Metric == Goodput && t.serial:
			t.Bound /= slower
		case t.Metric == Goodput:
			t.Bound *= wider / slower
		case t.Metric == P99 || t.Metric == RefusalP99:
			t.Bound *= slower
		case t.Metric == Dials:
			t.Bound *= wider
		case t.Metric == PeakBackends:
			*t = withinCap(s)
		}
	}
	if by.Starved {
		s.Targets = []Target{served(s.Targets[0].Stream, 1).times(Best)}
	}
	return s
}

// Later returns a copy whose window starts d later, which gives an adaptive
// limiter that much longer to learn. Schedules stay on their last step.
func (s Scenario) Later(d time.Duration) Scenario {
	s.Window = Span{s.Window.From + d, s.Window.Until + d}
	return s
}

// count scales n, and keeps it from falling to zero.
func count(n int, by float64) int { return max(min(n, 1), int(math.Round(float64(n)*by))) }

func (s Scenario) clone() Scenario {
	s.Streams, s.Targets = slices.Clone(s.Streams), slices.Clone(s.Targets)
	for i := range s.Streams {
		st := &s.Streams[i]
		st.Rate, st.Hold = slices.Clone(st.Rate), slices.Clone(st.Hold)
	}
	return s
}
