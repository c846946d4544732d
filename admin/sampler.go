package admin

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

const (
	sampleEvery = time.Second
	// Recent figures reach back this many samples.
	windowSamples = 5
	pointsKept    = 300
)

// sampler keeps what rates and the charts need of the past.
type sampler struct {
	gate    *poolgate.Gate
	started time.Time
	stop    context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	samples []*sample // oldest first, and never empty
	points  []adminapi.Point
}

// sample is a snapshot without the operations' distributions, which would make
// it megabytes in a large program.
type sample struct {
	at         time.Time
	all        poolgate.Usage
	classes    map[poolgate.Class]poolgate.ClassStats
	operations map[operationKey]sums
}

type operationKey struct {
	name  string
	class poolgate.Class
}

type sums struct {
	adminapi.Total
	wait, hold, sql time.Duration
}

func sumsOf(u *poolgate.Usage) sums {
	refused := adminapi.Counts[uint64]{}
	if maps.Copy(refused, u.Refused); u.Expired > 0 {
		refused[poolgate.ReasonExpired] = u.Expired
	}
	would := adminapi.Counts[uint64]{}
	maps.Copy(would, u.WouldRefuse)
	return sums{
		Total: adminapi.Total{
			Admitted: u.Admitted, Finished: u.Hold.Count, Abandoned: u.Abandoned, RolledBack: u.RolledBack, Repeats: u.Repeats,
			Refused: refused, WouldRefuse: would,
		},
		wait: u.Wait.Sum, hold: u.Hold.Sum, sql: u.SQL.Sum,
	}
}

func startSampler(gate *poolgate.Gate) *sampler {
	ctx, stop := context.WithCancel(context.Background())
	s := &sampler{gate: gate, started: time.Now(), stop: stop}
	s.take()
	s.running.Go(func() {
		for ticks := time.Tick(sampleEvery); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
				s.take()
			}
		}
	})
	return s
}

func (s *sampler) close() {
	s.stop()
	s.running.Wait()
}

func (s *sampler) take() {
	stats := s.gate.Stats()
	next := &sample{at: time.Now(), all: stats.Usage, classes: stats.Classes, operations: make(map[operationKey]sums, len(stats.Operations))}
	for i := range stats.Operations {
		op := &stats.Operations[i]
		next.operations[operationKey{op.Name, op.Class}] = sumsOf(&op.Usage)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.samples) > 0 {
		last := s.samples[len(s.samples)-1]
		recent := usageSince(&next.all, &last.all, next.at.Sub(last.at)).Recent
		s.points = append(s.points[max(0, len(s.points)+1-pointsKept):], adminapi.Point{
			Time: next.at, Goodput: recent.Goodput, Refused: recent.Refused, WouldRefuse: recent.WouldRefuse.Sum(),
			Wait: recent.Wait, Hold: recent.Hold, Running: stats.Running, Waiting: stats.Waiting, Limit: stats.Limit,
		})
	}
	s.samples = append(s.samples[max(0, len(s.samples)+1-windowSamples):], next)
}

func (s *sampler) windowStart() *sample {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.samples[0]
}

func (s *sampler) pointsAfter(t time.Time) []adminapi.Point {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(append([]adminapi.Point{}, s.points...), func(p adminapi.Point) bool { return !p.Time.After(t) })
}

// usageSince is ratesSince with quantiles.
func usageSince(now, then *poolgate.Usage, window time.Duration) adminapi.Usage {
	u := ratesSince(now, sumsOf(then), window)
	quantiles := func(t *adminapi.Times, d poolgate.Distribution) {
		t.P50, t.P99 = adminapi.SecondsOf(d.Quantile(0.5)), adminapi.SecondsOf(d.Quantile(0.99))
	}
	quantiles(&u.Recent.Wait, now.Wait.Since(then.Wait))
	quantiles(&u.Recent.Hold, now.Hold.Since(then.Hold))
	quantiles(&u.Recent.SQL, now.SQL.Since(then.SQL))
	return u
}

func ratesSince(usage *poolgate.Usage, then sums, window time.Duration) adminapi.Usage {
	now, seconds := sumsOf(usage), max(window, time.Millisecond).Seconds()
	// An operation that the gate has retired starts again from zero.
	rate := func(now, then uint64) float64 { return float64(now-min(then, now)) / seconds }
	rates := func(now, then adminapi.Counts[uint64]) adminapi.Counts[float64] {
		out := adminapi.Counts[float64]{}
		for reason, n := range now {
			if n > then[reason] {
				out[reason] = rate(n, then[reason])
			}
		}
		return out
	}
	finished, abandoned := rate(now.Finished, then.Finished), rate(now.Abandoned, then.Abandoned)
	busy := func(now, then time.Duration) float64 { return max(now-then, 0).Seconds() / seconds }
	mean := func(now, then time.Duration) adminapi.Times {
		if finished == 0 {
			return adminapi.Times{}
		}
		return adminapi.Times{Mean: adminapi.Seconds(busy(now, then) / finished)}
	}
	return adminapi.Usage{Running: usage.Running, Waiting: usage.Waiting, Total: now.Total, Recent: adminapi.Recent{
		Admitted: rate(now.Admitted, then.Admitted), Goodput: max(finished-abandoned, 0), Abandoned: abandoned,
		RolledBack: rate(now.RolledBack, then.RolledBack), Repeats: rate(now.Repeats, then.Repeats),
		Refused: rates(now.Refused, then.Refused), WouldRefuse: rates(now.WouldRefuse, then.WouldRefuse),
		Busy: busy(now.hold, then.hold), Wait: mean(now.wait, then.wait), Hold: mean(now.hold, then.hold), SQL: mean(now.sql, then.sql),
	}}
}
