package scenario

import (
	"math"
	"slices"
	"sync"
	"time"
)

// Result is how a request ended, after any retries.
type Result uint8

// The results.
const (
	Served     Result = iota // finished in time
	Refused                  // turned away by a gate or limiter
	TimedOut                 // its caller's patience ran out, even if an answer came later
	Errored                  // any other error
	Unfinished               // still open when the run stopped
)

// Outcome is the record of one request.
type Outcome struct {
	Stream int
	// At is the scheduled arrival, and End is when the caller had its answer.
	At, End time.Duration
	// Busy is how long its last attempt kept connections working.
	Busy   time.Duration
	Result Result
	// Started is true if a statement of its last attempt completed.
	Started bool
	// Failed is true if the call returned an error, however late. Refused and
	// Errored imply it.
	Failed bool
}

// Figures is what a pool made of a scenario.
type Figures struct {
	// Total covers all streams together.
	Total   StreamFigures   `json:"total"`
	Streams []StreamFigures `json:"streams"`
	// Dials counts connections opened in the whole run, after the warm-up, and
	// PeakBackends is the most that were open at once. The recorder sees
	// neither: its caller fills them in.
	Dials        int `json:"dials"`
	PeakBackends int `json:"peak_backends"`
}

// Stream returns the figures of the named stream, or the total for "".
func (f Figures) Stream(name string) StreamFigures {
	if name == "" {
		return f.Total
	}
	for _, s := range f.Streams {
		if s.Name == name {
			return s
		}
	}
	return StreamFigures{Name: name}
}

// StreamFigures describes the requests that arrived in the window. Goodput and
// UsefulBusy instead go by when the work was done.
type StreamFigures struct {
	Name       string `json:"name,omitempty"`
	Served     int    `json:"served"`
	Refused    int    `json:"refused"`
	TimedOut   int    `json:"timed_out"`
	Errored    int    `json:"errored"`
	Unfinished int    `json:"unfinished"`
	// Errors counts the calls that returned an error or a refusal.
	Errors int `json:"errors"`
	// Started requests completed a statement; HalfDone ones then failed.
	Started  int `json:"started"`
	HalfDone int `json:"half_done"`

	// Goodput is requests served per second.
	Goodput float64 `json:"goodput"`
	// UsefulBusy is the share of the pool's time spent on served requests.
	UsefulBusy float64 `json:"useful_busy"`
	// P50 and P99 run from the scheduled arrival to the end of served requests.
	P50 time.Duration `json:"p50_ns"`
	P99 time.Duration `json:"p99_ns"`
	// RefusalP50 and RefusalP99 do the same for failed ones, timeouts included:
	// they are how long a caller waits to hear no.
	RefusalP50 time.Duration `json:"refusal_p50_ns"`
	RefusalP99 time.Duration `json:"refusal_p99_ns"`
}

// Failures counts the requests that ended and were not served.
func (f StreamFigures) Failures() int { return f.Refused + f.TimedOut + f.Errored }

// ServedShare is the share, from 0 to 1, of ended requests that were served.
func (f StreamFigures) ServedShare() float64 { return share(f.Served, f.Served+f.Failures()) }

func share(part, whole int) float64 { return float64(part) / float64(max(whole, 1)) }

// Point describes one interval of a run. Rates are per second.
type Point struct {
	At      time.Duration `json:"at_ns"`
	Offered float64       `json:"offered"`
	Goodput float64       `json:"goodput"`
	Failed  float64       `json:"failed"`
	// P99 is zero if nothing was served.
	P99 time.Duration `json:"p99_ns"`
}

// Recorder collects a run's outcomes. It is safe for concurrent use.
type Recorder struct {
	scenario Scenario

	mu sync.Mutex
	// Chunks, because copying one growing slice would stall the callers whose
	// latency is being measured.
	chunks [][]Outcome
}

// NewRecorder returns an empty recorder.
func NewRecorder(s Scenario) *Recorder { return &Recorder{scenario: s} }

// Record adds an outcome. Give it every request, in the window or not. Where the
// deadline only judges, a request that is past it timed out, answered or not.
func (r *Recorder) Record(o Outcome) {
	const chunk = 4096
	o.Failed = o.Failed || o.Result == Refused || o.Result == Errored
	if st := &r.scenario.Streams[o.Stream]; (st.NoContext || st.Timeout > 0) && st.Deadline > 0 && o.End-o.At >= st.Deadline {
		o.Result = TimedOut
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.chunks) == 0 || len(r.chunks[len(r.chunks)-1]) == chunk {
		r.chunks = append(r.chunks, make([]Outcome, 0, chunk))
	}
	last := &r.chunks[len(r.chunks)-1]
	*last = append(*last, o)
}

// each visits the outcomes of the named stream, or all of them for "".
func (r *Recorder) each(stream string, visit func(*Outcome)) {
	r.mu.Lock()
	chunks := slices.Clone(r.chunks)
	r.mu.Unlock()
	for _, chunk := range chunks {
		for i := range chunk {
			if stream == "" || r.scenario.Streams[chunk[i].Stream].Name == stream {
				visit(&chunk[i])
			}
		}
	}
}

// Figures returns the figures over the scenario's window.
func (r *Recorder) Figures() Figures {
	f := Figures{Total: r.Over("", r.scenario.Window)}
	for _, s := range r.scenario.Streams {
		f.Streams = append(f.Streams, r.Over(s.Name, r.scenario.Window))
	}
	return f
}

// Over returns the figures of a stream, or of all for "", over any window.
func (r *Recorder) Over(stream string, window Span) StreamFigures {
	f := StreamFigures{Name: stream}
	var latencies, refusals []time.Duration
	var completed int
	var busy time.Duration
	counts := [...]*int{Served: &f.Served, Refused: &f.Refused, TimedOut: &f.TimedOut, Errored: &f.Errored, Unfinished: &f.Unfinished}
	r.each(stream, func(o *Outcome) {
		if o.Result == Served {
			busy += max(0, min(o.End, window.Until)-max(o.End-o.Busy, window.From))
			if window.Contains(o.End) {
				completed++
			}
		}
		if !window.Contains(o.At) {
			return
		}
		*counts[o.Result]++
		if o.Failed {
			f.Errors++
		}
		switch o.Result {
		case Unfinished:
		case Served:
			f.Started++
			latencies = append(latencies, o.End-o.At)
		default:
			refusals = append(refusals, o.End-o.At)
			if o.Started {
				f.Started++
				f.HalfDone++
			}
		}
	})
	seconds := window.Length().Seconds()
	f.Goodput = float64(completed) / seconds
	f.UsefulBusy = busy.Seconds() / seconds / float64(r.scenario.Conns())
	f.P50, f.P99 = percentiles(latencies)
	f.RefusalP50, f.RefusalP99 = percentiles(refusals)
	return f
}

// Series returns a stream's course, or that of all for "", in whole intervals
// from the start of the run to the end of the window.
func (r *Recorder) Series(stream string, interval time.Duration) []Point {
	points := make([]Point, r.scenario.Window.Until/interval)
	latencies := make([][]time.Duration, len(points))
	one := 1 / interval.Seconds()
	r.each(stream, func(o *Outcome) {
		if i := int(o.At / interval); i < len(points) {
			points[i].Offered += one
		}
		switch i := int(o.End / interval); {
		case i >= len(points) || o.Result == Unfinished:
		case o.Result == Served:
			points[i].Goodput += one
			latencies[i] = append(latencies[i], o.End-o.At)
		default:
			points[i].Failed += one
		}
	})
	for i := range points {
		points[i].At = time.Duration(i) * interval
		_, points[i].P99 = percentiles(latencies[i])
	}
	return points
}

func percentiles(d []time.Duration) (p50, p99 time.Duration) {
	if len(d) == 0 {
		return 0, 0
	}
	slices.Sort(d)
	at := func(percent int) time.Duration { return d[int(math.Ceil(float64(percent*len(d))/100))-1] }
	return at(50), at(99)
}
