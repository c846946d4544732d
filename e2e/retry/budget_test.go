package retry_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/txntest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/retry"
)

func TestNestedRetriesDoNotMultiply(t *testing.T) { Each(t, PerServer, nestedRetries, nestedRetries) }

func nestedRetries[T any](t *testing.T, e *Env[T]) {
	e = e.On(t, e.DSN, 8)
	// The layers are set up apart, as in two packages of a service.
	service, repository := e.NewDB(t, retry.Config{MaxAttempts: 3}), e.NewDB(t, retry.Config{MaxAttempts: 3})
	var (
		attempts atomic.Int64
		wg       sync.WaitGroup
	)
	conflict := func(ctx context.Context, tx T) error {
		attempts.Add(1)
		return e.Exec(ctx, tx, e.Conflict())
	}
	layers := []func(context.Context) error{
		func(ctx context.Context) error {
			return service.With(retry.Options{Idempotent: true}).Do(ctx, func(ctx context.Context) error { return repository.Tx(ctx, conflict) })
		},
		func(ctx context.Context) error {
			return repository.Tx(ctx, func(ctx context.Context, _ T) error { return service.Tx(ctx, conflict) })
		},
	}
	start := time.Now()
	for worker := range 10 {
		wg.Go(func() {
			for range 100 {
				if layers[worker%2](t.Context()) == nil {
					t.Error("a conflict was lost")
				}
			}
		})
	}
	wg.Wait()
	// The budget holds 100 retries and regains one a second.
	most := 1100 + int64(time.Since(start)/time.Second) + 1
	if got := attempts.Load(); got < 1100 || got > most {
		t.Errorf("1,000 calls made %d attempts, want 1100 to %d", got, most)
	}
}

func TestBackoffHoldsNoConnection(t *testing.T) { Each(t, Everywhere, backoffFree, backoffFree) }

func backoffFree[T any](t *testing.T, e *Env[T]) {
	e = e.On(t, e.DSN, 1)
	patient := e.NewDB(t, retry.Config{BaseDelay: 1000 * time.Hour})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ran, done := make(chan struct{}, 5), make(chan error, 1)
	go func() {
		done <- patient.Tx(ctx, func(ctx context.Context, tx T) error {
			defer func() { ran <- struct{}{} }()
			return e.Exec(ctx, tx, e.Conflict())
		})
	}()
	<-ran
	testdb.Eventually(t, "the connection to be free", func() bool { return e.InUse() == 0 })
	Must(t, e.ExecOnPool(ctx, "SELECT 1"))
	Equal(t, "calls that had returned", len(done), 0)
	cancel()
	Is(t, <-done, context.Canceled)
}

func TestGateStopsRetries(t *testing.T) { Each(t, Gated, gateStops, gateStops) }

func gateStops[T any](t *testing.T, e *Env[T]) {
	runs := 0
	conflict := func(ctx context.Context, tx T) error { runs++; return e.Exec(ctx, tx, e.Conflict()) }

	Must(t, e.Gate.Update(func(c *poolgate.Config) { c.RetriesFrozen = true }))
	_ = e.DB.Tx(t.Context(), conflict)
	Equal(t, "runs while frozen", runs, 1)
	Equal(t, "stats while frozen", e.DB.Stats(), retry.Stats{Denied: 1})

	Must(t, e.Gate.Update(func(c *poolgate.Config) { c.RetriesFrozen = false }))
	_ = e.DB.Tx(t.Context(), conflict)
	Equal(t, "runs after the thaw", runs, 1+5)

	Must(t, e.Gate.Update(func(c *poolgate.Config) {
		c.Classes[poolgate.Default] = poolgate.ClassConfig{Paused: true, MaxWait: time.Millisecond}
	}))
	Is(t, e.DB.Tx(t.Context(), conflict), poolgate.ErrOverloaded)
	Equal(t, "retries after a refusal", e.DB.Stats().Retries, 4)
}
