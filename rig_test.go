package poolgate_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
)

const ms = time.Millisecond

// rig is a gate in fake time, entered as a pool enters it.
type rig struct {
	*poolgate.Gate
	t     *testing.T
	group *gate.Group
	calls sync.WaitGroup
}

func withGate(t *testing.T, cfg poolgate.Config, test func(*testing.T, *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		g, err := poolgate.New(cfg)
		if err != nil {
			t.Fatal(err)
		}
		r := &rig{Gate: g, t: t, group: (*gate.Gate)(g).NewGroup(nil)}
		defer r.calls.Wait()
		defer g.Close()
		test(t, r)
	})
}

// call is one Acquire on a goroutine of its own.
type call struct {
	done  chan struct{}
	lease *gate.Lease
	err   error
	took  time.Duration
}

// start returns once the call is answered or waits.
func (r *rig) start(ctx context.Context) *call {
	c := &call{done: make(chan struct{})}
	r.calls.Go(func() {
		defer close(c.done)
		began := time.Now()
		if c.lease, c.err = r.group.Acquire(ctx); c.err == nil {
			c.lease.SetState(gate.InSQL)
		}
		c.took = time.Since(began)
	})
	synctest.Wait()
	return c
}

func (c *call) waiting() bool {
	synctest.Wait()
	select {
	case <-c.done:
		return false
	default:
		return true
	}
}

func (c *call) granted() bool { return !c.waiting() && c.err == nil }

func (r *rig) hold(ctx context.Context, n int) []*gate.Lease {
	r.t.Helper()
	var leases []*gate.Lease
	for range n {
		c := r.start(ctx)
		if !c.granted() {
			r.t.Fatalf("lease %d of %d was not granted: %v", len(leases)+1, n, c.err)
		}
		leases = append(leases, c.lease)
	}
	return leases
}

func (r *rig) refused(c *call, reason poolgate.Reason, after time.Duration) poolgate.Refusal {
	r.t.Helper()
	<-c.done
	refusal, ok := errors.AsType[*poolgate.Refusal](c.err)
	// The gate's timer has a grain of its own.
	if !ok || refusal.Reason != reason || c.took < after || c.took > after+after/100 {
		r.t.Fatalf("got %v after %v; want %s after %v", c.err, c.took, reason, after)
	}
	return *refusal
}

// use holds a connection for a while.
func (r *rig) use(ctx context.Context, hold time.Duration) error {
	l, err := r.group.Acquire(ctx)
	if err != nil {
		return err
	}
	l.SetState(gate.InSQL)
	time.Sleep(hold)
	l.Release()
	return nil
}

// workers loop until the gate closes.
func (r *rig) workers(ctx context.Context, n int, hold time.Duration) {
	for range n {
		r.calls.Go(func() {
			for {
				if refusal, ok := errors.AsType[*poolgate.Refusal](r.use(ctx, hold)); ok {
					if refusal.Reason == poolgate.ReasonClosed {
						return
					}
					time.Sleep(5 * ms)
				}
			}
		})
	}
}

func (r *rig) within(ctx context.Context, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(ctx, d)
	r.t.Cleanup(cancel)
	return ctx
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

var background = context.Background()

func as(class poolgate.Class) context.Context { return poolgate.WithClass(background, class) }

func named(name string) context.Context { return poolgate.WithOperation(background, name) }

type classes = map[poolgate.Class]poolgate.ClassConfig
