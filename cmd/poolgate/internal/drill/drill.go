// Package drill sends the same overload through a plain pool and through
// poolgate, and shows the two side by side.
package drill

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
)

// Handle is the kind of pool on both sides of a drill.
type Handle string

// The handles.
const (
	Pgx Handle = "pgx" // *pgxpool.Pool
	SQL Handle = "sql" // *sql.DB
)

// Drill is a comparison that is ready to run.
type Drill struct {
	Target    *Target
	Handle    Handle
	Scenarios []scenario.Scenario
	Seed      uint64
}

// Report is the outcome of a drill. Its JSON form is documented.
type Report struct {
	Database  load.Kind    `json:"database"`
	Version   string       `json:"version"`
	Throwaway bool         `json:"throwaway"`
	Handle    Handle       `json:"handle"`
	Seed      uint64       `json:"seed"`
	Scenarios []Comparison `json:"scenarios"`
}

// Comparison is one scenario through both pools.
type Comparison struct {
	Name      string `json:"name"`
	About     string `json:"about"`
	MaxConns  int    `json:"max_conns"`
	Instances int    `json:"instances"`
	// From and Until bound the time that the figures cover, in seconds.
	From     float64 `json:"from_s"`
	Until    float64 `json:"until_s"`
	Plain    Side    `json:"plain"`
	Poolgate Side    `json:"poolgate"`
}

// Side is what one pool made of a scenario.
type Side struct {
	Pool         string   `json:"pool"`
	Streams      []Stream `json:"streams"`
	Dials        int      `json:"dials"`
	PeakBackends int      `json:"peak_backends"`
	// Lag is the furthest that the load fell behind its schedule.
	Lag float64 `json:"generator_lag_ms"`
	// FirstError is the first error that was neither a refusal nor a timeout.
	FirstError string `json:"first_error,omitempty"`
}

// Stream is what became of one kind of request. A time is nil if no request
// ended that way.
type Stream struct {
	Name       string   `json:"name"`
	Load       string   `json:"load"`
	Goodput    float64  `json:"on_time_per_s"`
	OnTime     int      `json:"on_time"`
	Refused    int      `json:"refused"`
	TimedOut   int      `json:"timed_out"`
	Errors     int      `json:"errors"`
	Unfinished int      `json:"unfinished"`
	P50        *float64 `json:"p50_ms"`
	P99        *float64 `json:"p99_ms"`
	RefusalP50 *float64 `json:"refusal_p50_ms"`
	RefusalP99 *float64 `json:"refusal_p99_ms"`
	Series     []Point  `json:"series"`
}

// Point is what became of the requests that were sent in the interval that ends
// at At. The table counts in the same way, so the points of its window add up to it.
type Point struct {
	At      float64  `json:"at_s"`
	Offered float64  `json:"offered_per_s"`
	Goodput float64  `json:"on_time_per_s"`
	Failed  float64  `json:"failed_per_s"`
	P99     *float64 `json:"p99_ms"`
}

// Length estimates how long the load will run.
func (d Drill) Length() time.Duration {
	var total time.Duration
	for _, s := range d.Scenarios {
		total += 2 * s.End()
	}
	return total.Round(time.Second)
}

// Check says why the scenario cannot run on the drill's target and handle, or returns nil.
func (d Drill) Check(s scenario.Scenario) error {
	if s.Reads && d.Handle != Pgx {
		return fmt.Errorf("%s needs PostgreSQL and --handle pgx", s.Name)
	}
	return d.Target.db.Check(s)
}

// Run runs each scenario through the plain pool and then the gated one. It
// writes each comparison to results as it ends, and draws on progress meanwhile.
func (d Drill) Run(ctx context.Context, results, progress io.Writer) (Report, error) {
	db := d.Target.db
	report := Report{Database: db.Kind, Version: db.Version, Throwaway: d.Target.Throwaway(), Handle: d.Handle, Seed: d.Seed}
	plain, gated := load.PlainSQL, load.GatedDB
	if d.Handle == Pgx {
		plain, gated = load.PlainPgx, load.GatedPgx
	}
	gated.Name = "poolgate"

	meter := newMeter(progress, 2*len(d.Scenarios))
	for _, s := range d.Scenarios {
		var sides [2]Side
		contenders := [2]load.Contender{plain, gated}
		if s.Reads {
			contenders[1] = load.GatedReads
		}
		for i, c := range contenders {
			result, err := load.Run(ctx, db, c, s, load.Options{Seed: d.Seed, Watch: meter.start(s, c.Name)})
			meter.clear()
			if err != nil {
				return Report{}, fmt.Errorf("%s: %w", s.Name, err)
			}
			sides[i] = newSide(c.Name, s, result)
		}
		c := Comparison{s.Name, s.About, s.Pool, max(s.Instances, 1), s.Window.From.Seconds(), s.Window.Until.Seconds(), sides[0], sides[1]}
		report.Scenarios = append(report.Scenarios, c)
		if err := c.writeText(results); err != nil {
			return Report{}, err
		}
	}
	return report, nil
}

func newSide(pool string, s scenario.Scenario, r load.Result) Side {
	side := Side{Pool: pool, Dials: r.Figures.Dials, PeakBackends: r.Figures.PeakBackends, Lag: millis(r.Lag)}
	if r.Err != nil {
		side.FirstError = r.Err.Error()
	}
	for i, f := range r.Figures.Streams {
		stream := Stream{
			// By arrival, like the rest of the table, so that its rows agree.
			Name: f.Name, Load: s.Streams[i].Describe(), Goodput: float64(f.Served) / s.Window.Length().Seconds(),
			OnTime: f.Served, Refused: f.Refused, TimedOut: f.TimedOut, Errors: f.Errored, Unfinished: f.Unfinished,
			P50: measured(f.P50), P99: measured(f.P99), RefusalP50: measured(f.RefusalP50), RefusalP99: measured(f.RefusalP99),
		}
		for end := load.Tick; end <= s.Window.Until; end += load.Tick {
			stream.Series = append(stream.Series, newPoint(end, r.Recorder.Over(f.Name, scenario.Span{From: end - load.Tick, Until: end})))
		}
		side.Streams = append(side.Streams, stream)
	}
	return side
}

func newPoint(end time.Duration, f scenario.StreamFigures) Point {
	rate := func(n int) float64 { return float64(n) / load.Tick.Seconds() }
	failed := f.Refused + f.TimedOut + f.Errored
	return Point{end.Seconds(), rate(f.Served + failed + f.Unfinished), rate(f.Served), rate(failed), measured(f.P99)}
}

func millis(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

func measured(d time.Duration) *float64 {
	if d == 0 {
		return nil
	}
	return new(millis(d))
}
