package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/failsafe-go/failsafe-go/priority"
	"github.com/platinummonkey/go-concurrency-limits/core"
	"github.com/platinummonkey/go-concurrency-limits/limit"
	"github.com/platinummonkey/go-concurrency-limits/limiter"
	"github.com/platinummonkey/go-concurrency-limits/strategy"
	"golang.org/x/sync/semaphore"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
)

// Both adaptive libraries start at this limit by default. Their default
// ceiling of 200 is lowered to the pool's size: above it they would only move
// the queue into the pool.
const initialLimit = 20

// inFront returns a contender that puts a limiter before a plain pool:
// pgxpool on PostgreSQL, and database/sql elsewhere.
func inFront(name string, wrap func(load.Pool, scenario.Scenario) (load.Pool, error)) load.Contender {
	return load.Contender{Name: name, Open: func(ctx context.Context, db *load.Database, s scenario.Scenario) (load.Pool, error) {
		plain := load.PlainSQL
		if db.Kind == load.PostgreSQL {
			plain = load.PlainPgx
		}
		pool, err := plain.Open(ctx, db, s)
		if err != nil {
			return nil, err
		}
		limited, err := wrap(pool, s)
		if err != nil {
			pool.Close()
		}
		return limited, err
	}}
}

// semaphorePool has a permit for each connection, and a fixed wait for one.
type semaphorePool struct {
	load.Pool
	permits *semaphore.Weighted
	wait    time.Duration
}

func withSemaphore(wait time.Duration) load.Contender {
	return inFront("semaphore, "+scenario.Duration(wait), func(pool load.Pool, s scenario.Scenario) (load.Pool, error) {
		return &semaphorePool{pool, semaphore.NewWeighted(int64(s.Pool)), wait}, nil
	})
}

func (p *semaphorePool) Query(ctx context.Context, st load.Statement) (float64, error) {
	if !p.permits.TryAcquire(1) {
		waiting, cancel := context.WithTimeout(ctx, p.wait)
		err := p.permits.Acquire(waiting, 1)
		cancel()
		if err != nil {
			return 0, poolgate.ErrOverloaded
		}
	}
	defer p.permits.Release(1)
	return p.Pool.Query(ctx, st)
}

// failsafePool is failsafe-go's prioritized adaptive limiter. Classes are its
// priorities, and tenants the users of its usage tracker.
type failsafePool struct {
	load.Pool
	limiter         adaptivelimiter.PriorityLimiter[float64]
	stopCalibrating context.CancelFunc
}

func withFailsafe(pool load.Pool, s scenario.Scenario) (load.Pool, error) {
	builder := adaptivelimiter.NewPrioritizerBuilder()
	if s.Streams[0].Tenant != "" {
		builder = builder.WithUsageTracker(&lockedTracker{UsageTracker: priority.NewUsageTracker(5*time.Second, len(s.Streams))})
	}
	prioritizer := builder.Build()
	adaptive := adaptivelimiter.NewBuilder[float64]().
		WithLimits(1, uint(s.Pool), uint(min(initialLimit, s.Pool))).
		WithQueueing(2, 3).
		BuildPrioritized(prioritizer)
	return &failsafePool{pool, adaptive, prioritizer.ScheduleCalibrations(context.Background(), time.Second)}, nil
}

func (p *failsafePool) Query(ctx context.Context, st load.Statement) (float64, error) {
	rank := priority.Medium
	switch poolgate.Class(st.Stream.Class) {
	case poolgate.Critical:
		rank = priority.VeryHigh
	case poolgate.Batch:
		rank = priority.VeryLow
	default:
	}
	labelled := ctx
	if st.Stream.Tenant != "" {
		labelled = priority.ContextWithUser(ctx, st.Stream.Tenant)
	}
	permit, err := p.limiter.AcquirePermitWithPriority(labelled, rank)
	if errors.Is(err, adaptivelimiter.ErrExceeded) {
		return 0, poolgate.ErrOverloaded
	} else if err != nil {
		return 0, err
	}
	n, err := p.Pool.Query(ctx, st)
	// As the library's own executor does.
	if err != nil && ctx.Err() != nil {
		permit.Drop()
	} else {
		permit.Record()
	}
	return n, err
}

func (p *failsafePool) Close() {
	p.stopCalibrating()
	p.Pool.Close()
}

// lockedTracker avoids a data race in failsafe-go v0.9.8, whose GetLevel reads a
// user's usage after it has let go of its own lock.
type lockedTracker struct {
	mu sync.Mutex
	priority.UsageTracker
}

func (t *lockedTracker) GetLevel(user string, rank priority.Priority) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.UsageTracker.GetLevel(user, rank)
}

func (t *lockedTracker) RecordUsage(user string, usage int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.UsageTracker.RecordUsage(user, usage)
}

func (t *lockedTracker) Calibrate() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.UsageTracker.Calibrate()
}

// gradientPool is go-concurrency-limits with Gradient2 and a LIFO backlog.
// Classes and tenants are its partitions.
type gradientPool struct {
	load.Pool
	limiter core.Limiter
}

type partitionKey struct{}

func partitionOf(st *scenario.Stream) string { return st.Class + st.Tenant }

func withGradient(pool load.Pool, s scenario.Scenario) (load.Pool, error) {
	// The library's defaults. The floor is that of this constructor: the other
	// one's floor of 20 would leave the limit no room to move.
	const (
		floor, smoothing, longWindow = 4, 0.2, 600
		window, minRTT, minSamples   = int64(time.Second), int64(100 * time.Microsecond), 100
	)
	initial, metrics := min(initialLimit, s.Pool), core.EmptyMetricRegistryInstance
	gradient, err := limit.NewGradient2Limit("pool", initial, s.Pool, min(floor, s.Pool), nil, smoothing, longWindow, nil, metrics)
	if err != nil {
		return nil, err
	}
	enforcement, err := partitioned(s, initial)
	if err != nil {
		return nil, err
	}
	adaptive, err := limiter.NewDefaultLimiter(gradient, window, window, minRTT, minSamples, enforcement, limit.NoopLimitLogger{}, metrics)
	if err != nil {
		return nil, err
	}
	backlog := limiter.QueueLimiterConfig{Ordering: limiter.OrderingLIFO, BacklogEvictDoneCtx: true}
	return &gradientPool{pool, limiter.NewQueueBlockingLimiterFromConfig(adaptive, backlog)}, nil
}

// partitioned guarantees tenants equal shares, and Critical nine tenths of the
// limit against Batch's one.
func partitioned(s scenario.Scenario, initial int) (core.Strategy, error) {
	metrics := core.EmptyMetricRegistryInstance
	partitions := map[string]*strategy.LookupPartition{}
	for _, st := range s.Streams {
		share := 1 / float64(len(s.Streams))
		switch poolgate.Class(st.Class) {
		case poolgate.Critical:
			share = 0.9
		case poolgate.Batch:
			share = 0.1
		default:
		}
		if name := partitionOf(&st); name != "" {
			partitions[name] = strategy.NewLookupPartitionWithMetricRegistry(name, share, 1, metrics)
		}
	}
	if len(partitions) == 0 {
		return strategy.NewPreciseStrategy(initial), nil
	}
	lookup := func(ctx context.Context) string {
		name, _ := ctx.Value(partitionKey{}).(string)
		return name
	}
	return strategy.NewLookupPartitionStrategyWithMetricRegistry(partitions, lookup, int32(initial), metrics)
}

func (p *gradientPool) Query(ctx context.Context, st load.Statement) (float64, error) {
	labelled := ctx
	if name := partitionOf(st.Stream); name != "" {
		labelled = context.WithValue(ctx, partitionKey{}, name)
	}
	listener, ok := p.limiter.Acquire(labelled)
	if !ok {
		return 0, poolgate.ErrOverloaded
	}
	n, err := p.Pool.Query(ctx, st)
	switch {
	case err == nil:
		listener.OnSuccess()
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		listener.OnDropped()
	default:
		listener.OnIgnore()
	}
	return n, err
}

// group is a name for several contenders.
type group string

const (
	plainPools     group = "plain"
	semaphores     group = "semaphores"
	adaptiveLimits group = "adaptive"
	gatedPools     group = "poolgate"
)

// contender is an entry of the benchmark.
type contender struct {
	load.Contender
	// id names it in flags and in results.
	id    string
	group group
	// needsPgx is true if it runs on PostgreSQL alone.
	needsPgx bool
	// plain is the id of the plain pool with the same handle as a gated one.
	plain string
}

const (
	idPgxpool = "pgxpool"
	idSQL     = "sql"
)

var contenders = []contender{
	{Contender: load.PlainPgx, id: idPgxpool, group: plainPools, needsPgx: true},
	{Contender: load.PlainSQL, id: idSQL, group: plainPools},
	{Contender: withSemaphore(10 * time.Millisecond), id: "sem10", group: semaphores},
	{Contender: withSemaphore(100 * time.Millisecond), id: "sem100", group: semaphores},
	{Contender: inFront("failsafe-go", withFailsafe), id: "failsafe", group: adaptiveLimits},
	{Contender: inFront("go-concurrency-limits", withGradient), id: "gradient2", group: adaptiveLimits},
	{Contender: load.GatedPgx, id: "poolgate-pgx", group: gatedPools, needsPgx: true, plain: idPgxpool},
	{Contender: load.GatedDB, id: "poolgate-db", group: gatedPools, plain: idSQL},
}

const contenderHelp = "pgxpool, sql, sem10, sem100, failsafe, gradient2, poolgate-pgx, poolgate-db; or the groups plain, semaphores, adaptive, rivals, poolgate, all"

// pickContenders returns those of the named contenders that run on the database.
func pickContenders(names []string, on database) ([]contender, error) {
	var picked []contender
	for _, name := range names {
		before := len(picked)
		for _, c := range contenders {
			named := name == c.id || name == string(c.group) || name == "all" || name == "rivals" && c.group != gatedPools
			if named && (!c.needsPgx || on == postgres) {
				picked = append(picked, c)
			}
		}
		if len(picked) == before {
			return nil, fmt.Errorf("no contender %q runs on %s; there are %s", name, on, contenderHelp)
		}
	}
	return picked, nil
}

func (c contender) gated() bool { return c.group == gatedPools }
