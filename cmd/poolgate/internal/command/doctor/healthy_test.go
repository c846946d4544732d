package doctor

import (
	"context"
	"flag"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/health"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/metrics"
)

var healthyFor = flag.Duration("healthy", 0, "time for which to watch a healthy service")

// failingLog fails the test with each line.
type failingLog struct{ *testing.T }

func (l failingLog) Write(line []byte) (int, error) {
	l.Errorf("logged: %s", line)
	return len(line), nil
}

// It depends on the machine, which can stall a healthy service, so CI leaves it out.
func TestAHealthyBusyServiceRaisesNothing(t *testing.T) {
	if *healthyFor == 0 {
		t.Skip("give -healthy a duration")
	}
	s := stage.Private(t, "postgres", nil).New(t)
	pool, flags := s.Instance(s.App, poolgate.Config{MaxConns: 8})
	s.Must(pool.Gate().Update(func(c *poolgate.Config) { c.Logger = slog.New(slog.NewTextHandler(failingLog{t}, nil)) }))
	var failures atomic.Int64
	work := func(name string, workers int, pause time.Duration, statements func() []string) {
		s.Loop(workers, 0, func(test context.Context, _ int) error {
			time.Sleep(rand.N(2 * pause))
			ctx, cancel := context.WithTimeout(poolgate.WithOperation(test, name), 5*time.Second)
			defer cancel()
			err := inTx(ctx, pool.DB(), true, statements()...)
			if err != nil && test.Err() == nil {
				failures.Add(1)
			}
			return err
		})
	}
	work("browse", 12, 30*time.Millisecond, func() []string { return []string{read, s.Sleep(10 * time.Millisecond)} })
	work("pay", 4, 40*time.Millisecond, func() []string { return []string{stage.Update(1 + rand.N(5)), s.Sleep(5 * time.Millisecond)} })
	work("report", 1, time.Second, func() []string { return []string{s.Sleep(rand.N(time.Second))} })

	reader := metrics.NewReader(pool.Gate(), metrics.Config{})
	checks, err := health.New(pool.Gate(), health.Config{Probe: pool.DB().PingContext})
	s.Must(err)
	began, looks := time.Now(), map[string]int{}
	for time.Since(began) < *healthyFor {
		r, text := examine(s, append(flags, "--for=5s", "--too-long=2s")...)
		if slices.ContainsFunc(r.Findings, func(f *finding) bool { return f.Severity != notice }) {
			t.Errorf("doctor found:\n%s", text)
		}
		for _, sample := range reader.Read().Samples {
			if sample.Name == "diagnosis" {
				looks[sample.Labels[0]+" "+sample.Labels[1]]++
			} else if sample.Name == "trouble" && sample.Value != 0 {
				t.Error("the metric says trouble")
			}
		}
		if report := checks.Check(t.Context()); report.Status == health.Down {
			t.Errorf("health: %+v", report)
		}
	}
	stats, seconds := pool.Gate().Stats(), time.Since(began).Seconds()
	t.Logf("%.0f transactions a second on %.1f of 8 connections, %d failed; diagnoses: %v",
		float64(stats.Admitted)/seconds, stats.Hold.Sum.Seconds()/seconds, failures.Load(), looks)
}
