package conns_test

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/hook"
)

// fake is a database in fake time, and a source of connections to it.
type fake struct {
	*conns.Pool
	dialect *dialect.Dialect
	idle    conns.Stack

	mu              sync.Mutex
	down            error
	handshake, exit time.Duration
	dials, closes   []time.Time
	dialing, peak   int
}

type link struct {
	*fake
	conn *conns.Conn
}

func newFake(t *testing.T, d *dialect.Dialect, cfg poolgate.Config) *fake {
	cfg.Logger = slog.New(slog.DiscardHandler)
	gate, err := poolgate.New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	f := &fake{dialect: d}
	f.Pool = conns.New(conns.Options{Gate: gate, OwnGate: true, Source: f})
	f.Start()
	t.Cleanup(func() {
		f.Pool.Close()
		time.Sleep(time.Minute) // for slow backends
	})
	return f
}

func (f *fake) with(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}

func (f *fake) Dial(ctx context.Context, c *conns.Conn) (err error) {
	var handshake time.Duration
	f.with(func() {
		f.dials, handshake, err = append(f.dials, time.Now()), f.handshake, f.down
		f.dialing++
		f.peak = max(f.peak, f.dialing)
	})
	defer f.with(func() { f.dialing-- })
	select {
	case <-time.After(handshake):
	case <-ctx.Done():
		return ctx.Err()
	}
	c.Attach(link{f, c}, f.dialect, nil)
	return err
}

func (f *fake) Withdraw(pick func(*conns.Conn) bool) { f.idle.Withdraw(pick) }

func (*fake) Tend() {}

func (f *fake) Close() {
	for _, c := range f.idle.Close() {
		c.Dismiss()
	}
}

func (link) Stale(context.Context, time.Duration) bool { return false }
func (link) Ping(context.Context) error                { return nil }
func (link) ReadOnly(context.Context) (bool, error)    { return false, nil }
func (l link) Sever()                                  { l.conn.Retire() }

func (l link) Store() {
	if !l.idle.Push(l.conn) {
		l.conn.Dismiss()
	}
}

func (l link) Close(context.Context) {
	var exit time.Duration
	l.with(func() { l.closes, exit = append(l.closes, time.Now()), l.exit })
	time.Sleep(exit)
}

func (f *fake) get(ctx context.Context) (*conns.Conn, error) {
	lease, err := f.Group().Acquire(ctx)
	if err != nil {
		return nil, err
	}
	return f.take(ctx, lease)
}

func (f *fake) take(ctx context.Context, lease hook.Lease) (*conns.Conn, error) {
	ticket := &conns.Ticket{Lease: lease}
	c, err := f.idle.Take(ctx, f.Pool, ticket)
	if err == nil {
		c.Lend(ticket, hook.InSQL)
	}
	return c, err
}

// use has n callers hold a connection each, all at once.
func (f *fake) use(t *testing.T, n int, hold time.Duration) {
	var wg sync.WaitGroup
	for range n {
		wg.Go(func() {
			c, err := f.get(t.Context())
			if err != nil {
				t.Error(err)
				return
			}
			time.Sleep(hold)
			c.Put()
		})
	}
	wg.Wait()
}

func reasonOf(err error) poolgate.Reason {
	if refusal, ok := errors.AsType[*poolgate.Refusal](err); ok {
		return refusal.Reason
	}
	return ""
}

func TestIdleConnectionsAboveTheNeedCloseSlowly(t *testing.T) {
	for name, c := range map[string]struct {
		dialect *dialect.Dialect
		cfg     poolgate.Config
		left    int
	}{
		"to one":              {dialect.Pgx, poolgate.Config{}, 1},
		"to Min":              {dialect.Pgx, poolgate.Config{Conns: poolgate.ConnConfig{Min: 4}}, 4},
		"not in observe mode": {dialect.Pgx, poolgate.Config{Mode: poolgate.Observe}, 10},
		"not in SQLite":       {dialect.Of("modernc.org/sqlite"), poolgate.Config{}, 10},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c.cfg.MaxConns = 10
				f := newFake(t, c.dialect, c.cfg)
				f.use(t, 10, time.Second)
				time.Sleep(25 * time.Second)
				if open := f.Status().Open; open != 10 {
					t.Errorf("%d open after 25 s; want all 10", open)
				}
				time.Sleep(4 * time.Minute)
				if open := f.Status().Open; open != c.left {
					t.Errorf("%d open in the end; want %d", open, c.left)
				}
				f.with(func() {
					if n := len(f.closes); n > 0 && f.closes[n-1].Sub(f.closes[0]) < 4*time.Second {
						t.Errorf("%d closed within %v", n, f.closes[n-1].Sub(f.closes[0]))
					}
				})
			})
		})
	}
}

func TestLifetimesAreSpreadBelowTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		born := time.Now()
		f := newFake(t, dialect.Pgx, poolgate.Config{MaxConns: 40, Conns: poolgate.ConnConfig{MaxLifetime: 20 * time.Second}})
		f.use(t, 40, time.Second)
		time.Sleep(20 * time.Second)
		f.with(func() {
			first, last := f.closes[0].Sub(born), f.closes[len(f.closes)-1].Sub(born)
			if len(f.closes) != 40 || first < 15*time.Second || last > 20200*time.Millisecond || last-first < 2*time.Second {
				t.Errorf("%d closed, from %v to %v", len(f.closes), first, last)
			}
		})
	})
}

func TestDialOutlivesItsCallerAndServesTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, dialect.Pgx, poolgate.Config{MaxConns: 1, MaxWait: 300 * time.Millisecond})
		f.with(func() { f.handshake = time.Second })
		for range 3 {
			if _, err := f.get(t.Context()); reasonOf(err) != poolgate.ReasonConnecting {
				t.Fatalf("got %v", err)
			}
		}
		f.use(t, 1, 0)
		if dials := f.Status().Dials; dials != 1 {
			t.Errorf("%d dials; want 1", dials)
		}
	})
}

func TestABudgetEndsTheWaitForADialAsADeadlineDoes(t *testing.T) {
	for _, mode := range []poolgate.Mode{poolgate.Enforce, poolgate.Observe, poolgate.Off} {
		synctest.Test(t, func(t *testing.T) {
			f := newFake(t, dialect.Pgx, poolgate.Config{MaxConns: 1, Mode: mode})
			f.with(func() { f.handshake = 5 * time.Second })
			start := time.Now()
			_, err := f.get(poolgate.WithBudget(t.Context(), time.Second))
			if waited := time.Since(start); !errors.Is(err, context.DeadlineExceeded) || waited != time.Second {
				t.Errorf("%s: got %v after %v", mode, err, waited)
			}
		})
	}
}

func TestDialsAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, dialect.Pgx, poolgate.Config{MaxConns: 12, Conns: poolgate.ConnConfig{MaxDials: 3}})
		f.with(func() { f.handshake = 100 * time.Millisecond })
		f.use(t, 12, time.Second)
		f.with(func() {
			if f.peak != 3 || len(f.dials) != 12 {
				t.Errorf("%d dials, %d at once; want 12 and 3", len(f.dials), f.peak)
			}
		})
	})
}

func TestSilentDatabaseOpensTheBreakerAfterOneTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, dialect.Pgx, poolgate.Config{MaxConns: 4})
		f.with(func() { f.handshake = time.Hour })
		start := time.Now()
		for range 5 {
			if _, err := f.get(t.Context()); reasonOf(err) != poolgate.ReasonUnavailable || errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("got %v", err)
			}
		}
		if took := time.Since(start); took != conns.DefaultConnectTimeout {
			t.Errorf("five refusals took %v", took)
		}
	})
}

func TestOldFailureRefusesNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, dialect.Pgx, poolgate.Config{MaxConns: 4})
		down := errors.New("connection refused")
		f.with(func() { f.down, f.handshake = down, time.Millisecond })
		if _, err := f.get(t.Context()); !errors.Is(err, down) {
			t.Fatalf("got %v", err)
		}
		time.Sleep(2 * time.Minute)
		probes := f.Status().Dials
		f.with(func() { f.down = nil })
		time.Sleep(time.Minute)
		if s := f.Status(); s.Dials != probes || probes < 60 || probes > 240 {
			t.Errorf("%d probes, then %d; want about two a second for a minute, then none", probes, s.Dials)
		}
		f.use(t, 4, time.Second)
	})
}

func TestForcedBreakerLetsCallersWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, dialect.Pgx, poolgate.Config{Breaker: poolgate.BreakerConfig{Force: poolgate.BreakerClosed}})
		f.with(func() { f.down = errors.New("connection refused") })
		time.AfterFunc(5*time.Second, func() { f.with(func() { f.down = nil }) })
		f.use(t, 1, 0)
	})
}

func TestSlotCountsUntilTheBackendStopsOrIsWrittenOff(t *testing.T) {
	for exit, want := range map[time.Duration]time.Duration{time.Second: time.Second, 10 * time.Second: 2 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			f := newFake(t, dialect.Pgx, poolgate.Config{MaxConns: 1})
			f.with(func() { f.exit = exit })
			c, err := f.get(t.Context())
			if err != nil {
				t.Fatal(err)
			}
			start := time.Now()
			c.Retire()
			f.use(t, 1, 0)
			if waited, off := time.Since(start), f.Status().WrittenOff; waited != want || (off == 1) != (exit > want) {
				t.Errorf("backend gone in %v: waited %v with %d written off; want %v", exit, waited, off, want)
			}
		})
	}
}

func TestAWaiterGetsTheConnectionWhoseReleaseLetItIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, dialect.Pgx, poolgate.Config{MaxConns: 2})
		first, _ := f.get(t.Context())
		second, _ := f.get(t.Context())
		admitted := make(chan hook.Lease)
		go func() {
			lease, _ := f.Group().Acquire(t.Context())
			admitted <- lease
		}()
		synctest.Wait()
		first.Put()
		second.Put()
		got, err := f.take(t.Context(), <-admitted)
		if err != nil || got != first {
			t.Fatalf("got %p, %v; want %p, not the newest, %p", got, err, first, second)
		}
		got.Put()
	})
}
