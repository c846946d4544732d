package fallback_test

import (
	"context"
	"database/sql"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/fallback"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

var (
	errBroken = errors.New("broken")
	refused   = &poolgate.Refusal{Reason: poolgate.ReasonShedding}
	minute    = fallback.Freshness{MaxAge: time.Minute}
)

// source stands for a database in fake time. A read takes a second, and returns
// its own number or the error that was set when it began.
type source struct {
	*fallback.Cache[string, int64]
	loads atomic.Int64
	err   error
}

// ownError is the context key of an error that only one caller gets.
type ownError struct{}

func inFakeTime(t *testing.T, test func(*testing.T, *source)) {
	synctest.Test(t, func(t *testing.T) {
		reads, err := fallback.New(new(sql.DB), fallback.Config[*sql.DB]{})
		Must(t, err)
		defer reads.Close()
		s := new(source)
		s.Cache, err = fallback.NewCache(reads, fallback.CacheConfig{}, func(ctx context.Context, _ *sql.DB, key string) (int64, error) {
			n, err := s.loads.Add(1), s.err
			if own, ok := ctx.Value(ownError{}).(error); ok {
				err = own
			}
			select {
			case <-time.After(time.Second):
			case <-ctx.Done():
				return 0, ctx.Err()
			}
			if key == "panic" && n == 1 {
				panic("boom")
			}
			return n, err
		})
		Must(t, err)
		test(t, s)
	})
}

func (s *source) expect(ctx context.Context, t *testing.T, fresh fallback.Freshness, want fallback.Item[int64]) {
	t.Helper()
	if got, err := s.Get(ctx, "k", fresh); err != nil || got != want {
		t.Errorf("with %+v: got %+v, %v; want %+v", fresh, got, err, want)
	}
}

func item(value int64, age time.Duration, stale bool) fallback.Item[int64] {
	return fallback.Item[int64]{Value: value, Age: age, Stale: stale}
}

func TestEachCallerGetsTheAgeItAskedFor(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s *source) {
		ctx := t.Context()
		s.expect(ctx, t, minute, item(1, 0, false))
		s.expect(ctx, t, minute, item(1, time.Second, false)) // age counts from the read's start
		s.expect(ctx, t, fallback.Freshness{}, item(2, 0, false))
		time.Sleep(time.Minute)
		s.expect(ctx, t, fallback.Freshness{MaxAge: time.Hour}, item(2, 61*time.Second, false))
		s.expect(ctx, t, fallback.Freshness{MaxAge: time.Minute, MaxStale: time.Hour}, item(3, 0, false))
		if _, err := s.Get(ctx, "k", fallback.Freshness{MaxAge: -1}); err == nil {
			t.Error("a negative age was accepted")
		}
	})
}

func TestStaleOnlyWhenAskedAndRefused(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s *source) {
		ctx, tolerant := t.Context(), fallback.Freshness{MaxAge: time.Minute, MaxStale: time.Hour}
		s.expect(ctx, t, minute, item(1, 0, false))
		time.Sleep(time.Minute)

		s.err = refused
		s.expect(ctx, t, tolerant, item(1, 61*time.Second, true))
		_, err := s.Get(ctx, "k", minute)
		Is(t, err, refused)

		s.err = errBroken
		_, err = s.Get(ctx, "k", tolerant)
		Is(t, err, errBroken)

		s.err = refused
		time.Sleep(time.Hour)
		_, err = s.Get(ctx, "k", tolerant)
		Is(t, err, refused)
	})
}

func TestAbsentKeysAreRememberedAndErrorsAreNot(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s *source) {
		for _, s.err = range []error{errBroken, errBroken, sql.ErrNoRows, sql.ErrNoRows, sql.ErrNoRows} {
			_, err := s.Get(t.Context(), "k", minute)
			Is(t, err, s.err)
		}
		Equal(t, "loads", s.loads.Load(), 3)
		s.err = nil
		s.Invalidate("k")
		s.expect(t.Context(), t, minute, item(4, 0, false))
	})
}

func TestConcurrentMissesShareOneRead(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s *source) {
		var wg sync.WaitGroup
		for range 100 {
			wg.Go(func() { s.expect(t.Context(), t, minute, item(1, 0, false)) })
		}
		wg.Wait()
		Equal(t, "loads", s.loads.Load(), 1)
	})
}

func TestTenantsShareInvalidationsButNoAnswers(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s *source) {
		a, b := poolgate.WithTenant(t.Context(), "a"), poolgate.WithTenant(t.Context(), "b")
		s.midRead(a, "k", minute)
		s.expect(b, t, minute, item(2, 0, false))
		s.expect(a, t, minute, item(1, 1500*time.Millisecond, false))
		s.expect(t.Context(), t, minute, item(3, 0, false))
		s.Invalidate("k")
		time.Sleep(time.Second)
		for i, ctx := range []context.Context{a, b, t.Context()} {
			s.expect(ctx, t, minute, item(int64(4+i), 0, false))
			s.expect(ctx, t, minute, item(int64(4+i), time.Second, false))
		}
	})
}

func TestCallersThatAreAllRefusedDoNotTakeTurns(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s *source) {
		s.err = refused
		start := time.Now()
		var wg sync.WaitGroup
		for range 100 {
			wg.Go(func() {
				_, err := s.Get(t.Context(), "k", minute)
				Is(t, err, refused)
			})
		}
		wg.Wait()
		Equal(t, "callers that got a refusal of their own", s.loads.Load(), 100)
		Equal(t, "wait", time.Since(start), 3*time.Second)
	})
}

// midRead starts a read with ctx, and returns half way through it.
func (s *source) midRead(ctx context.Context, key string, fresh fallback.Freshness) {
	go func() {
		defer func() { _ = recover() }()
		_, _ = s.Get(ctx, key, fresh)
	}()
	time.Sleep(time.Second / 2)
}

func TestReadUnderWayIsSharedOnlyIfItIsGoodEnough(t *testing.T) {
	for name, test := range map[string]func(*testing.T, *source){
		"caller needs the present": func(t *testing.T, s *source) {
			s.midRead(t.Context(), "k", fallback.Freshness{})
			s.expect(t.Context(), t, fallback.Freshness{}, item(2, 0, false))
		},
		"key was invalidated": func(t *testing.T, s *source) {
			s.midRead(t.Context(), "k", minute)
			s.Invalidate("k")
			s.expect(t.Context(), t, minute, item(2, 0, false))
		},
		"starter is of another class": func(t *testing.T, s *source) {
			s.midRead(poolgate.WithClass(t.Context(), poolgate.Batch), "k", minute)
			s.expect(t.Context(), t, minute, item(2, 0, false))
		},
		"starter leaves": func(t *testing.T, s *source) {
			brief, cancel := context.WithTimeout(t.Context(), 700*time.Millisecond)
			defer cancel()
			s.midRead(brief, "k", minute)
			s.expect(t.Context(), t, minute, item(2, 0, false))
		},
		"starter is refused": func(t *testing.T, s *source) {
			s.midRead(context.WithValue(t.Context(), ownError{}, refused), "k", minute)
			s.expect(t.Context(), t, minute, item(2, 0, false))
		},
		"starter fails": func(t *testing.T, s *source) {
			s.midRead(context.WithValue(t.Context(), ownError{}, errBroken), "k", minute)
			s.expect(t.Context(), t, minute, item(2, 0, false))
		},
		"key was invalidated within the same tick of the clock": func(t *testing.T, s *source) {
			go func() { _, _ = s.Get(t.Context(), "k", minute) }()
			synctest.Wait()
			s.Invalidate("k")
			s.expect(t.Context(), t, minute, item(2, 0, false))
		},
		"starter panics": func(t *testing.T, s *source) {
			s.midRead(t.Context(), "panic", minute)
			got, err := s.Get(t.Context(), "panic", minute)
			Must(t, err)
			Equal(t, "value", got.Value, 2)
		},
		"caller has less time": func(t *testing.T, s *source) {
			s.midRead(t.Context(), "k", minute)
			brief, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			defer cancel()
			start := time.Now()
			_, err := s.Get(brief, "k", minute)
			Is(t, err, context.DeadlineExceeded)
			_, err = s.Get(poolgate.WithBudget(t.Context(), 100*time.Millisecond), "k", minute)
			Is(t, err, context.DeadlineExceeded)
			Equal(t, "wait", time.Since(start), 200*time.Millisecond)
			time.Sleep(time.Second)
		},
	} {
		t.Run(name, func(t *testing.T) { inFakeTime(t, test) })
	}
}
