package admin

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

const (
	sampleEvery = time.Second
	// Quantiles reach back this many samples.
	windowSamples = 5
	pointsKept    = 300
)

// sampler keeps what quantiles and the charts need of the past.
type sampler struct {
	gate    *poolgate.Gate
	started time.Time
	stop    context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	samples []*sample // oldest first, and never empty
	points  []adminapi.Point
}

// sample is a snapshot without the operations, whose distributions would make
// it megabytes in a large program.
type sample struct {
	at      time.Time
	limit   int
	all     poolgate.Usage
	classes map[poolgate.Class]poolgate.ClassStats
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
	next := &sample{at: time.Now(), limit: stats.Limit, all: stats.Usage, classes: stats.Classes}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.samples) > 0 {
		last := s.samples[len(s.samples)-1]
		s.points = append(s.points[max(0, len(s.points)+1-pointsKept):], pointOf(next, last))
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

func pointOf(next, last *sample) adminapi.Point {
	now, then, seconds := totalOf(&next.all), totalOf(&last.all), max(next.at.Sub(last.at), time.Millisecond).Seconds()
	finished := float64(now.Finished - then.Finished)
	p := adminapi.Point{
		Time: next.at, Goodput: max(0, finished-float64(now.Abandoned-then.Abandoned)) / seconds,
		Refused: adminapi.Counts[float64]{}, WouldRefuse: float64(now.WouldRefuse.Sum()-then.WouldRefuse.Sum()) / seconds,
		Wait: timesOf(next.all.Wait.Since(last.all.Wait)), Hold: timesOf(next.all.Hold.Since(last.all.Hold)),
		Running: next.all.Running, Waiting: next.all.Waiting, Limit: next.limit,
	}
	for reason, n := range now.Refused {
		if n > then.Refused[reason] {
			p.Refused[reason] = float64(n-then.Refused[reason]) / seconds
		}
	}
	return p
}

func timesOf(d poolgate.Distribution) adminapi.Times {
	return adminapi.Times{Mean: meanOf(d.Sum, d.Count), P50: adminapi.SecondsOf(d.Quantile(0.5)), P99: adminapi.SecondsOf(d.Quantile(0.99))}
}

// withQuantiles adds those of the leases that ended between then and now.
func withQuantiles(u adminapi.Usage, now, then *poolgate.Usage) adminapi.Usage {
	add := func(t *adminapi.Times, d poolgate.Distribution) {
		since := timesOf(d)
		t.P50, t.P99 = since.P50, since.P99
	}
	add(&u.Recent.Wait, now.Wait.Since(then.Wait))
	add(&u.Recent.Hold, now.Hold.Since(then.Hold))
	add(&u.Recent.SQL, now.SQL.Since(then.SQL))
	return u
}
