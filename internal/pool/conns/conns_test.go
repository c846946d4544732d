package conns_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

var errDown = &net.OpError{Op: "dial", Err: errors.New("connection refused")}

// fake is a database in fake time, and a source of connections to it.
type fake struct {
	*conns.Pool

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

func newFake(t *testing.T, cfg poolgate.Config) *fake {
	cfg.Logger = slog.New(slog.DiscardHandler)
	gate, err := poolgate.New(cfg)
	Must(t, err)
	f := new(fake)
	f.Pool = conns.New(conns.Options{Gate: gate, OwnGate: true, Source: f, BindsDials: true})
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
	c.Attach(link{f, c}, conns.Traits{Dialect: dialect.Pgx})
	return err
}

func (*fake) Withdraw(func(*conns.Conn) bool) {}
func (*fake) Tend()                           {}
func (*fake) Close()                          {}

func (link) Ping(context.Context) error                    { return nil }
func (link) Exec(context.Context, string) error            { return nil }
func (link) Ask(context.Context, string) ([]string, error) { return nil, nil }
func (l link) Sever()                                      { l.conn.Drop(); l.conn.Dismiss() }
func (l link) Store()                                      { l.conn.Put(nil) }

func (l link) Close() {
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

func (f *fake) take(ctx context.Context, lease *gate.Lease) (*conns.Conn, error) {
	ticket := &conns.Ticket{Lease: lease}
	for {
		c, err := f.Obtain(ctx, ticket, nil)
		if err != nil {
			return nil, err
		}
		if c.Vet(ctx, ticket) {
			c.Lend(ticket)
			return c, nil
		}
	}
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
			c.Put(nil)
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

func TestLifetimesAreSpreadBelowTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		born := time.Now()
		f := newFake(t, poolgate.Config{MaxConns: 40, Conns: poolgate.ConnConfig{MaxLifetime: 20 * time.Second}})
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
		f := newFake(t, poolgate.Config{MaxConns: 1, MaxWait: 300 * time.Millisecond})
		f.with(func() { f.handshake = time.Second })
		for range 3 {
			_, err := f.get(t.Context())
			Equal(t, "the reason", reasonOf(err), poolgate.ReasonConnecting)
		}
		f.use(t, 1, 0)
		Equal(t, "dials", f.Status().Dials, 1)
	})
}

func TestABudgetEndsTheWaitForADialAsADeadlineDoes(t *testing.T) {
	for _, mode := range []poolgate.Mode{poolgate.Enforce, poolgate.Observe, poolgate.Off} {
		synctest.Test(t, func(t *testing.T) {
			f := newFake(t, poolgate.Config{MaxConns: 1, Mode: mode})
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
		f := newFake(t, poolgate.Config{MaxConns: 12, Conns: poolgate.ConnConfig{MaxDials: 3}})
		f.with(func() { f.handshake = 100 * time.Millisecond })
		f.use(t, 12, time.Second)
		f.with(func() {
			Equal(t, "dials", len(f.dials), 12)
			Equal(t, "dials at once", f.peak, 3)
		})
	})
}

func TestConnectTimeoutOpensTheBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, poolgate.Config{MaxConns: 4, Conns: poolgate.ConnConfig{ConnectTimeout: 3 * time.Second}})
		f.with(func() { f.handshake = time.Hour })
		start := time.Now()
		for range 5 {
			if _, err := f.get(t.Context()); reasonOf(err) != poolgate.ReasonUnavailable || errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("got %v", err)
			}
		}
		Equal(t, "the time for five refusals", time.Since(start), 3*time.Second)
	})
}

func (f *fake) getWithin(t *testing.T, d time.Duration) error {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	defer cancel()
	c, err := f.get(ctx)
	if err == nil {
		c.Put(nil)
	}
	return err
}

func TestSilentDatabaseIsRefusedAndRejoinedWithNoTimeoutSet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, poolgate.Config{MaxConns: 1})
		f.with(func() { f.handshake = time.Hour })
		for start := time.Now(); time.Since(start) < 21*time.Second; time.Sleep(10 * time.Millisecond) {
			_ = f.getWithin(t, time.Second) // it cannot succeed
		}
		start := time.Now()
		if err := f.getWithin(t, time.Second); reasonOf(err) != poolgate.ReasonUnavailable || time.Since(start) > 0 {
			t.Errorf("got %v after %v; want a refusal at once", err, time.Since(start))
		}
		f.with(func() { f.handshake = 0 })
		OK(t, f.getWithin(t, time.Minute)) // a patient caller
	})
}

func TestHandshakeThatOutlastsEveryDeadlineStillWarmsThePool(t *testing.T) {
	for _, handshake := range []time.Duration{time.Second, 15 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			f := newFake(t, poolgate.Config{MaxConns: 1})
			f.with(func() { f.handshake = handshake })
			for start := time.Now(); f.getWithin(t, 100*time.Millisecond) != nil; time.Sleep(10 * time.Millisecond) {
				if time.Since(start) > 2*handshake+2*time.Second {
					t.Fatalf("a handshake of %v never ended", handshake)
				}
			}
		})
	}
}

func TestOldFailureRefusesNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, poolgate.Config{MaxConns: 4})
		f.with(func() { f.down, f.handshake = errDown, time.Millisecond })
		for call := 1; call <= 4; call++ {
			if _, err := f.get(t.Context()); !errors.Is(err, errDown) || errors.Is(err, poolgate.ErrOverloaded) != (call == 4) {
				t.Fatalf("call %d got %v; want the driver's error three times, and then a refusal", call, err)
			}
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

func TestForcedBreakerRefusesNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, poolgate.Config{Breaker: poolgate.BreakerConfig{Force: poolgate.BreakerClosed}})
		f.with(func() { f.down = errDown })
		for range 10 {
			if _, err := f.get(t.Context()); !errors.Is(err, errDown) || reasonOf(err) != "" {
				t.Fatalf("got %v; want the driver's error", err)
			}
		}
		f.with(func() { f.down = nil })
		f.use(t, 1, 0)
	})
}

func TestSlotCountsUntilTheBackendStopsOrIsWrittenOff(t *testing.T) {
	for exit, want := range map[time.Duration]time.Duration{time.Second: time.Second, 10 * time.Second: 2 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			f := newFake(t, poolgate.Config{MaxConns: 1})
			f.with(func() { f.exit = exit })
			c, err := f.get(t.Context())
			Must(t, err)
			start := time.Now()
			go c.Link().Sever()
			f.use(t, 1, 0)
			if waited, off := time.Since(start), f.Status().WrittenOff; waited != want || (off == 1) != (exit > want) {
				t.Errorf("backend gone in %v: waited %v with %d written off; want %v", exit, waited, off, want)
			}
		})
	}
}

func TestAWaiterGetsTheConnectionWhoseReleaseLetItIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, poolgate.Config{MaxConns: 2})
		first, _ := f.get(t.Context())
		second, _ := f.get(t.Context())
		admitted := make(chan *gate.Lease)
		go func() {
			lease, _ := f.Group().Acquire(t.Context())
			admitted <- lease
		}()
		synctest.Wait()
		first.Put(nil)
		second.Put(nil)
		got, err := f.take(t.Context(), <-admitted)
		if err != nil || got != first {
			t.Fatalf("got %p, %v; want %p, not the newest, %p", got, err, first, second)
		}
		got.Put(nil)
	})
}

func TestTrimDoesNotCountAConnectionThatIsAboutToClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake(t, poolgate.Config{MaxConns: 3})
		f.use(t, 3, time.Second)
		picked := 0
		leaving := f.WithdrawKept(func(*conns.Conn) bool { picked++; return picked <= 2 })
		f.Trim(1)
		for _, c := range leaving {
			c.Dismiss()
		}
		time.Sleep(time.Second)
		f.with(func() {
			if len(f.closes) != 2 {
				t.Errorf("%d of 3 connections closed, with room for one", len(f.closes))
			}
		})
	})
}
