package scenario

import (
	"iter"
	"math"
	"math/rand/v2"
	"time"
)

// Spread is how holds vary around their mean.
type Spread int

// The spreads.
const (
	Uniform     Spread = iota // from half the mean to one and a half times it
	Fixed                     // always the mean
	Exponential               // the 99th percentile is 6.6 times the median
	HeavyTail                 // log-normal; the 99th percentile is 33 times the median
)

// Request is one arrival. Its draws depend on the seed alone, never on how
// the pool behaved, so every pool meets the same work.
type Request struct {
	// Stream is an index into Scenario.Streams.
	Stream int
	// At is the scheduled arrival. A worker's loop sets it.
	At   time.Duration
	Site int
	// Instance says which pool gets the request, from zero.
	Instance int
	Key      int
	// Dice is a random number from which the request's other draws follow.
	Dice uint64
}

// Arrivals yields the requests of an open-loop stream in order, up to End.
func (s Scenario) Arrivals(stream int, seed uint64) iter.Seq[Request] {
	return func(yield func(Request) bool) {
		rng := source(seed, stream, 0)
		steps := s.Streams[stream].Rate
		for i, step := range steps {
			until := s.End()
			if i+1 < len(steps) {
				until = min(until, steps[i+1].From)
			}
			// The process has no memory, so each step may start afresh.
			for t := step.From.Seconds(); step.Value > 0; {
				if t += rng.ExpFloat64() / step.Value; t >= until.Seconds() {
					break
				}
				if !yield(s.draw(stream, time.Duration(t*float64(time.Second)), rng)) {
					return
				}
			}
		}
	}
}

// Worker returns the function that gives one worker of a stream its next
// request, which starts now.
func (s Scenario) Worker(stream, worker int, seed uint64) func(now time.Duration) Request {
	rng := source(seed, stream, worker+1)
	return func(now time.Duration) Request { return s.draw(stream, now, rng) }
}

func (s *Scenario) draw(stream int, at time.Duration, rng *rand.Rand) Request {
	st := &s.Streams[stream]
	r := Request{Stream: stream, At: at, Site: st.Site + rng.IntN(max(st.Sites, 1)), Dice: rng.Uint64()}
	if s.Instances > 1 {
		r.Instance = rng.IntN(s.Instances)
	}
	switch st.Key {
	case AnyKey:
		r.Key = 1 + rng.IntN(Keys)
	case OneKey:
		r.Key = HotKey
	case NoKey:
	}
	return r
}

func source(seed uint64, stream, worker int) *rand.Rand {
	return rand.New(rand.NewPCG(seed, uint64(stream)<<32|uint64(worker)))
}

// HoldOf returns how long the nth statement of a request takes if it is issued
// now. Count n from zero, on through the request's retries.
func (s Stream) HoldOf(r Request, n int, now time.Duration) time.Duration {
	var pcg rand.PCG
	pcg.Seed(r.Dice, uint64(n))
	u := (float64(pcg.Uint64()>>12) + 0.5) / (1 << 52) // strictly between 0 and 1
	factor := 1.0
	switch s.Spread {
	case Uniform:
		factor = 0.5 + u
	case Exponential:
		factor = -math.Log(u)
	case HeavyTail:
		const sigma = 1.5
		factor = math.Exp(sigma*math.Sqrt2*math.Erfinv(2*u-1) - sigma*sigma/2)
	case Fixed:
	}
	return time.Duration(factor * float64(s.Hold.At(now)))
}
