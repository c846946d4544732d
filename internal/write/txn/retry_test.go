package txn

import (
	"context"
	"database/sql/driver"
	"errors"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/tags"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

type stateError string

func (e stateError) Error() string    { return "SQLSTATE " + string(e) }
func (e stateError) SQLState() string { return string(e) }

const errConflict, errPassword = stateError("40001"), stateError("28P01")

var errDial = &net.OpError{Op: "dial", Err: errors.New("connection refused")}

func newDB(t *testing.T, cfg Config) *DB[struct{}] {
	t.Helper()
	db, err := New[struct{}](new([64]byte), nil, nil, cfg)
	Must(t, err)
	return db.With(Options{ReadOnly: true})
}

// attempts counts the runs of a function that fails with err the given number of times.
func attempts(ctx context.Context, db *DB[struct{}], err error, failures int) (n int) {
	_ = db.Do(ctx, func(context.Context) error {
		if n++; n > failures {
			return nil
		}
		return err
	})
	return n
}

func TestWhatDoRetries(t *testing.T) {
	refusal := func(reason poolgate.Reason, cause error, after time.Duration) error {
		return &poolgate.Refusal{Reason: reason, Cause: cause, RetryAfter: after}
	}
	for _, c := range []struct {
		err               error
		reads, idempotent int
	}{
		{errConflict, 5, 5},
		{errDial, 5, 5},
		{stateError("53300"), 5, 5},
		{driver.ErrBadConn, 5, 5},
		{stateError("57014"), 1, 5},
		{errPassword, 1, 1},
		{errors.Join(errDial, errPassword), 1, 1},
		{stateError("42501"), 1, 1},
		{context.Canceled, 1, 1},
		{errors.Join(ErrOutcomeUnknown, driver.ErrBadConn), 1, 1},
		{refusal(poolgate.ReasonUnavailable, errDial, 0), 5, 5},
		{refusal(poolgate.ReasonUnavailable, errDial, time.Minute), 1, 1},
		{refusal(poolgate.ReasonUnavailable, errPassword, 0), 1, 1},
		{refusal(poolgate.ReasonUnavailable, nil, 0), 1, 1},
		{refusal(poolgate.ReasonQueueFull, nil, 0), 1, 1},
		{refusal(poolgate.ReasonDeadline, context.DeadlineExceeded, 0), 1, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			db := newDB(t, Config{})
			reads := attempts(t.Context(), db, c.err, 99)
			idempotent := attempts(t.Context(), db.With(Options{Idempotent: true}), c.err, 99)
			undeclared := attempts(t.Context(), db.With(Options{}), c.err, 99)
			if undeclared != 1 || reads != c.reads || idempotent != c.idempotent {
				t.Errorf("%v: %d attempts, %d when read-only and %d when idempotent; want 1, %d and %d", c.err, undeclared, reads, idempotent, c.reads, c.idempotent)
			}
		})
	}
}

func TestLastErrorDoesNotDenyAnEarlierEffect(t *testing.T) {
	unreachable := &poolgate.Refusal{Reason: poolgate.ReasonUnavailable, Cause: errDial}
	shed := &poolgate.Refusal{Reason: poolgate.ReasonShedding}
	writes, reads := Options{Idempotent: true}, Options{ReadOnly: true, Idempotent: true}
	for _, c := range []struct {
		opts    Options
		errs    []error
		unknown bool
	}{
		{writes, []error{driver.ErrBadConn, shed}, true},
		{writes, []error{driver.ErrBadConn, errConflict, errPassword}, true},
		{writes, []error{context.DeadlineExceeded, unreachable, shed}, true},
		{writes, []error{errConflict, shed}, true},
		{writes, []error{unreachable, shed}, true},
		{writes, []error{errConflict, ErrRolledBack}, true},
		{writes, []error{errConflict, errPassword}, false},
		{writes, []error{driver.ErrBadConn, nil}, false},
		{writes, []error{shed}, false},
		{reads, []error{driver.ErrBadConn, shed}, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			db, n, last := newDB(t, Config{}).With(c.opts), 0, c.errs[len(c.errs)-1]
			err := db.Do(t.Context(), func(context.Context) error { n++; return c.errs[n-1] })
			if n != len(c.errs) || errors.Is(err, ErrOutcomeUnknown) != c.unknown || (db.Stats().Unknown == 1) != c.unknown {
				t.Errorf("%v: got %v after %d attempts, and %+v", c.errs, err, n, db.Stats())
			}
			if hidden := c.unknown && deniesEffect(last); errors.Is(err, last) == hidden || c.unknown && deniesEffect(err) {
				t.Errorf("%v: got %v; want it to match the last error, unless that denies an effect", c.errs, err)
			}
		})
	}
}

func TestBackoffIsFullJitterUnderADoublingCeiling(t *testing.T) {
	for n, ceiling := range map[int]time.Duration{1: 10 * time.Millisecond, 3: 40 * time.Millisecond, 8: time.Second, 1000: time.Second} {
		var tenths [10]int
		for range 2000 {
			tenths[Backoff(n, 10*time.Millisecond, time.Second)*10/ceiling]++ // out of range above the ceiling
		}
		for i, count := range tenths {
			if count < 100 {
				t.Errorf("after failure %d, %d of 2000 waits fell in tenth %d of %v", n, count, i, ceiling)
			}
		}
	}
}

func TestRetriesStayWithinTheDeadlineAndTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db := newDB(t, Config{MaxAttempts: 99})
		deadline, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		for _, bound := range []func() context.Context{
			func() context.Context { return deadline },
			func() context.Context { return poolgate.WithBudget(t.Context(), time.Second) },
		} {
			start := time.Now()
			err := db.Do(bound(), func(context.Context) error { return errConflict })
			if took := time.Since(start); took >= time.Second || took == 0 || !errors.Is(err, errConflict) {
				t.Errorf("got %v after %v, want the conflict within the second", err, took)
			}
		}
	})
}

func TestCallerWhoLeavesBeforeARetryGetsBothErrors(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	db := newDB(t, Config{})
	err := db.Do(ctx, func(context.Context) error { cancel(); return errConflict })
	if !errors.Is(err, errConflict) || !errors.Is(err, context.Canceled) || db.Stats().Retries != 0 {
		t.Errorf("got %v and %+v, want the conflict, the cancel and no retry", err, db.Stats())
	}
}

func TestRetryWaitsForRetryAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		attempts(t.Context(), newDB(t, Config{}), &poolgate.Refusal{Reason: poolgate.ReasonUnavailable, Cause: errDial, RetryAfter: time.Second}, 1)
		if took := time.Since(start); took < time.Second {
			t.Errorf("retried after %v, want a second or more", took)
		}
	})
}

func TestRetriesStopWhenTheBucketIsEmpty(t *testing.T) {
	quick := Config{MaxAttempts: 3, BaseDelay: 1, MaxDelay: 1} // no time passes, so nothing is refilled
	total := func(ctx context.Context, db *DB[struct{}], calls int, err error, failures int) (n int) {
		for range calls {
			n += attempts(ctx, db, err, failures)
		}
		return n
	}
	synctest.Test(t, func(t *testing.T) {
		ctx, db := t.Context(), newDB(t, quick)
		Equal(t, "attempts: contention that retries overcome", total(ctx, db, 1000, errConflict, 2), 3000)
		Equal(t, "attempts: calls that always fail", total(ctx, db, 1000, errConflict, 99), 1100)
		total(ctx, db, 100, nil, 0)
		Equal(t, "attempts: after 100 successes", total(ctx, db, 100, errConflict, 99), 110)
		time.Sleep(5 * time.Second)
		Equal(t, "attempts: after five quiet seconds", total(ctx, db, 100, errConflict, 99), 105)
		total(ctx, db, 1000, &poolgate.Refusal{Reason: poolgate.ReasonShedding}, 99)
		Equal(t, "attempts: after refusals", total(ctx, db, 100, errConflict, 99), 100)

		db = newDB(t, quick)
		repeat := tags.With(ctx, func(t *tags.Tags) { t.Request = &tags.Request{Repeat: true} })
		total(repeat, db, 1000, nil, 0)
		Equal(t, "attempts: clients' repeats that always fail", total(repeat, db, 1000, errConflict, 99), 1050)
		total(repeat, db, 1000, nil, 0)
		Equal(t, "attempts: after those repeats", total(ctx, db, 100, errConflict, 99), 150)
	})
}
