package plan

import (
	"cmp"
	"fmt"
	"math"
	"time"
)

// Sizing is what follows from a service's timings. Each part is left out if the
// plan lacks what it needs.
type Sizing struct {
	Capacity        *Capacity        `json:"capacity,omitempty"`
	Needed          *Needed          `json:"needed,omitempty"`
	Deadline        *Split           `json:"deadline,omitempty"`
	Retries         *Retries         `json:"retries,omitempty"`
	ExpectedRetries *ExpectedRetries `json:"expected_retries,omitempty"`
	// HealthChecks is how often a second, at peak, a check takes a connection.
	HealthChecks float64 `json:"health_checks_per_second,omitempty"`
}

// Capacity is the calls a second that full pools complete.
type Capacity struct {
	// Pool is the proposed one, if there is one.
	Pool        int     `json:"pool"`
	Hold        Millis  `json:"hold_ms"`
	PerInstance float64 `json:"per_instance"`
	Instances   int     `json:"instances"`
	Total       float64 `json:"total"`
}

// Needed is the pool at which 99 in 100 calls wait no longer than Wait.
type Needed struct {
	// Rate includes the expected retries.
	Rate      float64 `json:"rate"`
	Instances int     `json:"instances"`
	Wait      Millis  `json:"wait_ms"`
	Pool      int     `json:"pool"`
}

// Split divides a deadline into a class's MaxWait, MaxStatement and Margin.
type Split struct {
	Wait      Millis `json:"wait_ms"`
	Statement Millis `json:"statement_ms"`
	Margin    Millis `json:"margin_ms"`
}

// Retries is the worst case, in which every layer uses all its attempts.
type Retries struct {
	Factor int64   `json:"factor"`
	Rate   float64 `json:"rate,omitempty"`
}

// ExpectedRetries is the usual case. Rate includes the first attempts.
type ExpectedRetries struct {
	Percent float64 `json:"percent"`
	Rate    float64 `json:"rate,omitempty"`
}

// Millis is a duration in milliseconds.
type Millis float64

func millisOf(d time.Duration) Millis { return Millis(d) / Millis(time.Millisecond) }

func (m Millis) String() string {
	return time.Duration(math.Round(float64(m) * float64(time.Millisecond))).String()
}

// maxLoad bounds the steps of poolFor.
const maxLoad = 100_000

// expectedRate is the calls a second with their expected retries.
func (s Service) expectedRate() float64 { return s.Rate + s.Rate*float64(s.RetryShare)/100 }

// load is how many connections that rate keeps busy in each instance.
func (s Service) load() float64 { return s.expectedRate() / float64(s.scaled()) * s.Hold.Seconds() }

func (s Service) worstAttempts() int64 {
	factor := int64(1)
	for _, n := range s.Attempts {
		factor *= int64(n)
	}
	return factor
}

func size(s Service) Sizing {
	var z Sizing
	wait := cmp.Or(s.Wait, s.Hold)
	if s.Deadline > 0 {
		// 650 ms gives 100 for the wait, 400 for the SQL and 150 for commit and reply.
		grain := time.Millisecond
		if s.Deadline < 20*time.Millisecond {
			grain = time.Nanosecond
		}
		wait = cmp.Or(s.Wait, (s.Deadline * 2 / 13).Round(grain))
		margin := ((s.Deadline - wait) * 3 / 11).Round(grain)
		z.Deadline = &Split{millisOf(wait), millisOf(s.Deadline - wait - margin), millisOf(margin)}
	}
	if s.Hold > 0 {
		each := float64(s.Pool) * float64(time.Second) / float64(s.Hold)
		z.Capacity = &Capacity{s.Pool, millisOf(s.Hold), each, s.scaled(), each * float64(s.scaled())}
		if s.Rate > 0 {
			z.Needed = &Needed{s.expectedRate(), s.scaled(), millisOf(wait), poolFor(s.load(), s.Hold, wait)}
		}
	}
	if len(s.Attempts) > 0 {
		z.Retries = &Retries{s.worstAttempts(), s.Rate * float64(s.worstAttempts())}
	}
	if s.RetryShare > 0 {
		z.ExpectedRetries = &ExpectedRetries{float64(s.RetryShare), s.expectedRate()}
	}
	if s.HealthEvery > 0 {
		z.HealthChecks = float64(s.peak()*max(1, s.HealthProbers)) / s.HealthEvery.Seconds()
	}
	return z
}

// poolFor returns the smallest pool in which 99 of 100 calls wait no longer than
// wait, when they keep load connections busy on average. It takes arrivals to be
// Poisson and holds exponential (Erlang's C formula), which errs on the large
// side for holds that vary less.
func poolFor(load float64, hold, wait time.Duration) int {
	blocked := 1.0 // Erlang's B formula, which has a stable recurrence
	for n := 1.0; ; n++ {
		blocked = load * blocked / (n + load*blocked)
		if n <= load {
			continue
		}
		queued := n * blocked / (n - load*(1-blocked))
		if queued*math.Exp(-(n-load)*float64(wait)/float64(hold)) <= 0.01 {
			return int(n)
		}
	}
}

func (z Sizing) warnings(s Service) []string {
	var all []string
	warn := func(format string, args ...any) { all = append(all, s.name()+": "+fmt.Sprintf(format, args...)) }
	if z.Needed != nil && z.Needed.Pool > s.Pool {
		warn("a pool of %d is below the %d that its rate and wait need", s.Pool, z.Needed.Pool)
	}
	if z.Deadline != nil && z.Deadline.Statement < millisOf(s.Hold) {
		warn("the deadline leaves %v for SQL, less than the hold of %v", z.Deadline.Statement, s.Hold)
	}
	if z.Retries != nil && z.Capacity != nil && z.Retries.Factor > 1 && z.Retries.Rate > z.Capacity.Total {
		warn("retries can ask for %.1f times its capacity; retry at one layer, under a budget", z.Retries.Rate/z.Capacity.Total)
	}
	if s.Hold == 0 && (s.Rate > 0 || s.Wait > 0 && s.Deadline == 0) {
		warn("give a hold time to get the pool size that a rate and wait need")
	}
	return all
}
