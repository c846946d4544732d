package virtual

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/poolgate/poolgate/internal/gate/stack"
)

// failures carries the error of a DB.Conn through database/sql's retries, which
// run on the caller's goroutine, to Connect.
type failures struct {
	count       atomic.Int32
	byGoroutine sync.Map // to *failure
}

type failure struct {
	err  error
	done <-chan struct{} // tells its call from a later one
	stop func() bool
}

// put keeps err until it is taken, or until ctx ends, which ends the retries.
func (f *failures) put(ctx context.Context, err error) {
	goroutine, kept := stack.Goroutine(), &failure{err: err, done: ctx.Done()}
	_ = f.drop(goroutine) // an earlier call never took its error
	f.count.Add(1)
	f.byGoroutine.Store(goroutine, kept)
	kept.stop = context.AfterFunc(ctx, func() {
		if f.byGoroutine.CompareAndDelete(goroutine, kept) {
			f.count.Add(-1)
		}
	})
}

func (f *failures) has(ctx context.Context) bool {
	if f.count.Load() == 0 {
		return false
	}
	kept, ok := f.byGoroutine.Load(stack.Goroutine())
	return ok && kept.(*failure).done == ctx.Done()
}

func (f *failures) take(ctx context.Context) error {
	if !f.has(ctx) {
		return nil
	}
	return f.drop(stack.Goroutine())
}

func (f *failures) drop(goroutine uint64) error {
	found, ok := f.byGoroutine.LoadAndDelete(goroutine)
	if !ok {
		return nil
	}
	f.count.Add(-1)
	found.(*failure).stop()
	return found.(*failure).err
}
