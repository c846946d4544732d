package handletest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

// Within returns a context that ends after d, or with the test.
func Within(t testing.TB, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// ReasonOf returns why the gate refused a call, or "" for any other result.
func ReasonOf(err error) poolgate.Reason {
	if refusal, ok := errors.AsType[*poolgate.Refusal](err); ok {
		return refusal.Reason
	}
	return ""
}

// Concurrently has each worker make its calls in turn, and waits for them all.
// An error fails the test and ends that worker.
func Concurrently(t testing.TB, workers, calls int, call func(worker int) error) {
	var wg sync.WaitGroup
	for worker := range workers {
		wg.Go(func() {
			var err error
			for n := 0; n < calls && err == nil; n++ {
				err = call(worker)
			}
			expect.OK(t, err)
		})
	}
	wg.Wait()
}

// Crowd is a number of workers that repeat one call.
type Crowd struct {
	Served, Failed atomic.Int64
	firstError     atomic.Pointer[error]
	// Stop waits for the calls under way, and returns the first error of all.
	Stop func() error
}

// StartCrowd starts workers, which stop with the test at the latest.
func StartCrowd(t *testing.T, workers int, call func() error) *Crowd {
	c := &Crowd{}
	var stopped atomic.Bool
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for !stopped.Load() {
				err := call()
				if err == nil {
					c.Served.Add(1)
					continue
				}
				c.Failed.Add(1)
				c.firstError.CompareAndSwap(nil, &err)
				time.Sleep(100 * time.Millisecond)
			}
		})
	}
	c.Stop = func() error {
		stopped.Store(true)
		wg.Wait()
		if err := c.firstError.Load(); err != nil {
			return *err
		}
		return nil
	}
	t.Cleanup(func() { _ = c.Stop() })
	return c
}

// AwaitServed waits until n more calls have succeeded.
func (c *Crowd) AwaitServed(t *testing.T, n int64) {
	t.Helper()
	want := c.Served.Load() + n
	testdb.Eventually(t, fmt.Sprint(n, " more calls to succeed"), func() bool { return c.Served.Load() >= want })
}

// AtMost fails the test if got is above limit.
func AtMost[V cmp.Ordered](t testing.TB, what string, got, limit V) {
	t.Helper()
	if got > limit {
		t.Errorf("%s: got %v, want at most %v", what, got, limit)
	}
}

// Fails fails the test unless there is an error.
func Fails(t testing.TB, what string, err error) {
	t.Helper()
	if err == nil {
		t.Errorf("%s: got no error", what)
	}
}
