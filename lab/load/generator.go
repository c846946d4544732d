package load

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/lab/scenario"
)

// generator sends one scenario's requests through one pool.
type generator struct {
	db       *Database
	pool     Pool
	scenario scenario.Scenario
	seed     uint64
	recorder *scenario.Recorder

	start   time.Time
	callers sync.WaitGroup
	// owed counts the window's requests that the run still waits for, and the
	// streams that have yet to send all of theirs.
	owed atomic.Int64
	// lag is the furthest that an arrival in the window fell behind its time.
	lag      maximum
	firstErr atomic.Pointer[error]
}

// maximum is the greatest value seen. It is safe for concurrent use.
type maximum struct{ atomic.Int64 }

func (m *maximum) see(v int64) {
	for old := m.Load(); v > old && !m.CompareAndSwap(old, v); {
		old = m.Load()
	}
}

func (g *generator) now() time.Duration { return time.Since(g.start) }

// begin starts every stream. They send until ctx ends.
func (g *generator) begin(ctx context.Context) {
	for i := range g.scenario.Streams {
		c := newCaller(ctx, g, &g.scenario.Streams[i])
		if len(c.stream.Rate) > 0 {
			g.owed.Add(1)
			g.callers.Go(func() { c.dispatch(i) })
		}
		for w := range c.stream.Workers {
			g.callers.Go(func() { c.work(g.scenario.Worker(i, w, g.seed)) })
		}
	}
}

// finished reports whether more load could no longer change the figures.
func (g *generator) finished() bool {
	now := g.now()
	return now >= g.scenario.End() || now >= g.scenario.Window.Until && g.owed.Load() == 0
}

// caller makes the requests of one stream.
type caller struct {
	*generator
	stream *scenario.Stream
	text   string
	// run ends when the load stops, and base is the parent of each request.
	run, base context.Context
}

func newCaller(run context.Context, g *generator, st *scenario.Stream) *caller {
	base := run
	if st.ContextTimeout() == 0 && st.CancelAfter == 0 {
		// These requests get no context of their own, and one that they all
		// shared would make them look like a single request.
		base = context.Background()
	}
	if st.Work == scenario.PointRead && g.scenario.RoundTrip == 0 {
		// They end at once anyway. Cutting them off would cost connections, and
		// the next slice of a cost measurement would pay for the dials.
		base = context.Background()
	}
	if st.Class != "" {
		base = poolgate.WithClass(base, poolgate.Class(st.Class))
	}
	if st.Tenant != "" {
		base = poolgate.WithTenant(base, st.Tenant)
	}
	return &caller{g, st, g.db.text(g.scenario, st), run, base}
}

// dispatch starts each request at its time, however many are still open.
func (c *caller) dispatch(stream int) {
	sentWindow := sync.OnceFunc(func() { c.owed.Add(-1) })
	defer sentWindow()
	// Goroutines are reused, as a server's are: growing a fresh stack for each
	// request would take processor time from the database.
	idle := make(chan scenario.Request)
	defer close(idle)
	timer := time.NewTimer(0)
	defer timer.Stop()
	for r := range c.scenario.Arrivals(stream, c.seed) {
		if r.At >= c.scenario.Window.Until {
			sentWindow()
		}
		if early := r.At - c.now(); early > 0 {
			timer.Reset(early)
			select {
			case <-timer.C:
			case <-c.run.Done():
			}
		}
		if c.run.Err() != nil {
			return
		}
		if c.scenario.Window.Contains(r.At) {
			c.lag.see(int64(c.now() - r.At))
		}
		c.owe(r, 1)
		select {
		case idle <- r:
		default:
			c.callers.Go(func() {
				for next, ok := r, true; ok; next, ok = <-idle {
					c.serve(next)
				}
			})
		}
	}
}

func (c *caller) work(next func(now time.Duration) scenario.Request) {
	for c.run.Err() == nil {
		r := next(c.now())
		c.owe(r, 1)
		if c.serve(r) != scenario.Served {
			sleep(c.run, c.stream.Pause)
		}
	}
}

// owe leaves out requests so patient that the run would not outlast them anyway.
func (c *caller) owe(r scenario.Request, n int64) {
	if c.scenario.Window.Contains(r.At) && c.stream.Patience() <= c.scenario.Tail {
		c.owed.Add(n)
	}
}

// serve makes a request and records it. The gate tells operations apart by the
// six frames nearest the pool. Those are all below here, and only the site's
// differ between requests: workers, arrivals and retries that share a site must
// look alike.
func (c *caller) serve(r scenario.Request) scenario.Result {
	o := c.persist(r)
	c.recorder.Record(o)
	c.owe(r, -1)
	return o.Result
}

// persist makes attempts until one succeeds or none is left.
func (c *caller) persist(r scenario.Request) scenario.Outcome {
	for n, began := 0, r.At; ; n++ {
		o := c.attempt(r, n, began)
		if n == c.stream.Retries || o.Result == scenario.Served || o.Result == scenario.Unfinished {
			return o
		}
		began = o.End
	}
}

// attempt makes a request's nth attempt, whose time counts from began.
func (c *caller) attempt(r scenario.Request, n int, began time.Duration) scenario.Outcome {
	st, ctx := c.stream, c.base
	if timeout := st.ContextTimeout(); timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, c.start.Add(began+timeout))
		defer cancel()
	}
	if st.CancelAfter > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer cancel()
		// From now, not from the schedule: a caller that is a little late would
		// otherwise hang up before it had sent anything.
		defer time.AfterFunc(st.CancelAfter, cancel).Stop()
	}

	o := scenario.Outcome{Stream: r.Stream, At: r.At, End: c.now()}
	statements := max(st.Statements, 1)
	var err error
	if st.Lookup {
		_, err = c.issue(ctx, Statement{Stream: st, Site: LookupSite, Instance: r.Instance, sql: "select 1"})
		o.End = c.now()
	}
	for i := 0; i < statements && err == nil; i++ {
		var busy time.Duration
		busy, err = c.issue(ctx, statement(st, c.text, r, st.HoldOf(r, n*statements+i, o.End)))
		o.End, o.Busy, o.Started = c.now(), o.Busy+busy, o.Started || err == nil
	}
	o.Result = c.result(err, o.End-began)
	o.Failed = err != nil && o.Result != scenario.Unfinished
	return o
}

// issue sends one statement, and returns how long the server slept for it.
func (c *caller) issue(ctx context.Context, st Statement) (time.Duration, error) {
	seconds, err := st.handler()(ctx, c.pool, st)
	if err != nil || c.stream.Work != scenario.Sleep {
		return 0, err
	}
	return time.Duration(seconds * float64(time.Second)), nil
}

func (c *caller) result(err error, took time.Duration) scenario.Result {
	switch patience := c.stream.Patience(); {
	case c.run.Err() != nil:
		// Whatever ends now does so in a pool that is emptying.
		return scenario.Unfinished
	case patience > 0 && took >= patience:
		return scenario.TimedOut
	case err == nil:
		return scenario.Served
	case errors.Is(err, poolgate.ErrOverloaded):
		return scenario.Refused
	case errors.Is(err, context.DeadlineExceeded):
		return scenario.TimedOut
	}
	first := err // a copy, so that only this path allocates
	c.firstErr.CompareAndSwap(nil, &first)
	return scenario.Errored
}
