package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

const (
	// Tick is how often Options.Watch is called.
	Tick = 250 * time.Millisecond
	// census is how often backends are counted. Each count costs the server
	// about a millisecond.
	census = 100 * time.Millisecond
)

// Options adjusts a run.
type Options struct {
	// Seed decides the arrivals and the holds.
	Seed uint64
	// Watch, if set, is called every Tick while the load runs.
	Watch func(Progress)
}

// Progress is a look at a run that is under way.
type Progress struct {
	Elapsed  time.Duration
	Recorder *scenario.Recorder
	Pool     Pool
}

// Result is the record of a run.
type Result struct {
	Figures  scenario.Figures
	Recorder *scenario.Recorder
	// Lag is the furthest that the generator fell behind its schedule in the
	// window. It is part of the latencies: much of it means a busy machine.
	Lag time.Duration
	// Err is the first error that was neither a refusal nor a timeout.
	Err error
}

// Run opens and warms a pool, sends the scenario through it, closes it, and
// waits for its sessions to leave the server.
func Run(ctx context.Context, db *Database, c Contender, s scenario.Scenario, opts Options) (_ Result, err error) {
	removeDistance, err := db.addDistance(s)
	if err != nil {
		return Result{}, err
	}
	defer removeDistance()
	pool, err := Warm(ctx, db, c, s)
	defer func() { err = errors.Join(err, db.sweep(ctx)) }()
	if err != nil {
		return Result{}, err
	}
	closePool := sync.OnceFunc(pool.Close)
	defer closePool()
	// The last run's garbage is not this one's to collect.
	runtime.GC()

	var peak int
	var censusErr error
	var counting sync.WaitGroup
	countCtx, stopCounting := context.WithCancel(ctx)
	defer stopCounting()
	counting.Go(func() { peak, censusErr = db.peakBackends(countCtx) })

	result, err := send(ctx, db, pool, s, opts, func(cancel func()) {
		stopCounting()
		cancel()
		// Nothing else ends the wait of callers who have no context.
		closePool()
	})
	counting.Wait()
	result.Figures.PeakBackends = peak
	return result, errors.Join(err, censusErr)
}

// Warm prepares the database and returns a pool with every connection open.
// The caller closes it.
func Warm(ctx context.Context, db *Database, c Contender, s scenario.Scenario) (Pool, error) {
	if err := db.Prepare(ctx, s); err != nil {
		return nil, err
	}
	if s.Instances <= 1 {
		return warm(ctx, db, c, s)
	}
	var many instances
	for range s.Instances {
		pool, err := warm(ctx, db, c, s)
		if err != nil {
			many.Close()
			return nil, fmt.Errorf("instance %d of %d: %w", len(many.all)+1, s.Instances, err)
		}
		many.all = append(many.all, pool)
	}
	many.Pool = many.all[0]
	return many, nil
}

func warm(ctx context.Context, db *Database, c Contender, s scenario.Scenario) (Pool, error) {
	pool, err := c.Open(ctx, db, s)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.Name, err)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := pool.Warm(ctx, s.Pool); err != nil {
		pool.Close()
		return nil, fmt.Errorf("%s cannot open %d connections: %w", c.Name, s.Pool, err)
	}
	return pool, nil
}

// Send sends a prepared scenario through a pool that stays open. Unlike Run it
// does not count backends.
func Send(ctx context.Context, db *Database, pool Pool, s scenario.Scenario, opts Options) (Result, error) {
	return send(ctx, db, pool, s, opts, func(cancel func()) { cancel() })
}

// send ends the load with halt, which must cancel the requests that are still
// open.
func send(ctx context.Context, db *Database, pool Pool, s scenario.Scenario, opts Options, halt func(cancel func())) (Result, error) {
	run, stop := context.WithCancel(ctx)
	defer stop()
	warmDials := db.dials.Load()
	g := &generator{db: db, pool: pool, scenario: s, seed: opts.Seed, recorder: scenario.NewRecorder(s), start: time.Now()}
	g.begin(run)
	var lockErr error
	g.callers.Go(func() {
		if span := cmp.Or(s.Freeze, s.Lock); span.Length() > 0 && sleep(run, span.From) {
			lockErr = db.engine.lock(run, span.Length())
		}
	})

	for tick := Tick; !g.finished(); {
		// Past the window the run may end at any moment.
		if !sleep(ctx, max(min(tick, s.Window.Until)-g.now(), 5*time.Millisecond)) {
			break
		}
		if now := g.now(); now >= tick {
			tick = now.Truncate(Tick) + Tick
			if opts.Watch != nil {
				opts.Watch(Progress{now, g.recorder, pool})
			}
		}
	}
	dials := db.dials.Load() - warmDials
	halt(stop)
	g.callers.Wait()

	if err := ctx.Err(); err != nil {
		return Result{}, err
	}
	if lockErr != nil {
		return Result{}, fmt.Errorf("cannot lock the scratch table: %w", lockErr)
	}
	result := Result{Figures: g.recorder.Figures(), Recorder: g.recorder, Lag: time.Duration(g.lag.Load())}
	result.Figures.Dials = int(dials)
	if first := g.firstErr.Load(); first != nil {
		result.Err = *first
	}
	return result, nil
}

// peakBackends counts the pool's sessions until ctx ends.
func (db *Database) peakBackends(ctx context.Context) (peak int, err error) {
	for {
		// Cancelling a count would cost the connection.
		count, cancel := context.WithTimeout(context.WithoutCancel(ctx), chore)
		n, err := db.engine.backends(count)
		cancel()
		if err != nil {
			return peak, fmt.Errorf("cannot count backends: %w", err)
		}
		if peak = max(peak, n); !sleep(ctx, census) {
			return peak, nil
		}
	}
}
