package txn

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/tags"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// verdict is how an attempt ended.
type verdict struct {
	err     error
	failure dialect.Failure
	// retry says that another attempt is safe and could succeed.
	retry     bool
	notBefore time.Duration
	// reconcile says that the next attempt would learn the outcome of a COMMIT,
	// which no caller further out could do.
	reconcile bool
	// mayHaveWritten says that some of the attempt's work may stand although it failed.
	mayHaveWritten bool
}

// classify judges an error of work that may have had an effect.
func classify(err error, idempotent bool) verdict {
	v := verdict{err: err}
	if err == nil || errors.Is(err, ErrOutcomeUnknown) {
		return v
	}
	if refusal, ok := errors.AsType[*poolgate.Refusal](err); ok {
		// Only a failure to connect is retried. Any other refusal asks for less load.
		dialing := refusal.Reason == poolgate.ReasonUnavailable || refusal.Reason == poolgate.ReasonConnecting
		if dialing && dialect.FailureOf(refusal.Cause) != dialect.FailurePermanent {
			v.failure, v.retry, v.notBefore = dialect.FailureConnect, true, refusal.RetryAfter
		}
		return v
	}
	v.failure = dialect.FailureOf(err)
	switch v.failure {
	case dialect.FailureConnect, dialect.FailureConflict:
		v.retry = true
	case dialect.FailureLost, dialect.FailureTimeout:
		v.retry = idempotent
	case dialect.FailurePermanent:
	}
	return v
}

// Do runs fn, which is no transaction, under the rules of retry.DB.Do.
func (db *DB[T]) Do(ctx context.Context, fn func(context.Context) error) error {
	parent := scopeOf(ctx)
	if parent.inTx() || !db.opts.Idempotent && !db.opts.ReadOnly {
		// With no scope of its own, the calls within fn retry as they would without it.
		if err := ctx.Err(); err != nil {
			return err
		}
		return fn(ctx)
	}
	var past history
	err := db.policy.run(ctx, parent, &past, func() verdict {
		s := &scope{parent: parent}
		defer s.ended.Store(true)
		v := classify(fn(s.enter(ctx)), db.opts.Idempotent)
		// To most drivers, a dial that is cut off is a lost connection too.
		v.retry = v.retry || db.opts.ReadOnly && v.failure == dialect.FailureLost
		v.mayHaveWritten = !db.opts.ReadOnly
		return s.judge(v)
	})
	if doubt := past.doubt(err); doubt != nil {
		return db.policy.unknown(doubt)
	}
	return err
}

// run calls attempt until it succeeds or a rule forbids another. It returns the
// error of the last attempt, and adds the others to past.
func (p *policy) run(ctx context.Context, parent *scope, past *history, attempt func() verdict) error {
	var conflicts int64
	for n := 1; ; n++ {
		if err := ctx.Err(); err != nil && n == 1 {
			return err
		}
		v := attempt()
		if v.err == nil || v.failure == dialect.FailurePermanent && !v.retry && !errors.Is(v.err, poolgate.ErrOverloaded) {
			if !parent.mayRepeat() {
				p.credit(ctx, conflicts)
			}
			return v.err
		}
		if parent.inTx() || parent.mayRepeat() && !v.reconcile {
			if v.retry && v.cutOff() {
				// These errors are often sentinels. Wrapping tells this one, which may be
				// retried, from the same one of a later write, which may have taken effect.
				v.err = fmt.Errorf("%w", v.err)
			}
			parent.passUp(v)
			return v.err
		}
		if !v.retry || n >= p.MaxAttempts {
			return v.err
		}
		delay := v.notBefore + Backoff(n, p.BaseDelay, p.MaxDelay)
		if ctx.Err() == nil && (v.notBefore > p.MaxDelay || !p.allow(ctx, delay)) {
			return v.err
		}
		if err := Sleep(ctx, delay); err != nil {
			return fmt.Errorf("%w (not retried: %w)", v.err, err)
		}
		if v.failure == dialect.FailureConflict {
			conflicts++
		}
		past.add(v)
		p.retries.Add(1)
	}
}

// credit adds a tenth of a retry to the bucket for a call that got its answer,
// unless its request is itself a repeat. It also refunds the call's retries after
// conflicts, which are the normal cost of contention and no sign of overload.
func (p *policy) credit(ctx context.Context, conflicts int64) {
	tenths := conflicts * retryCost
	if !isRepeat(ctx) {
		tenths++
	}
	p.bucket.earn(tenths)
}

func isRepeat(ctx context.Context) bool {
	request := tags.From(ctx).Request
	return request != nil && request.Repeat
}

// allow reports whether a retry may start after delay, and pays for it. Retries
// within a client's own retry multiply, so they get only half of the bucket.
func (p *policy) allow(ctx context.Context, delay time.Duration) bool {
	if by := tags.From(ctx).Deadline(ctx); !by.IsZero() && time.Until(by) <= delay {
		return false
	}
	var keep int64
	if isRepeat(ctx) {
		keep = bucketSize / 2
	}
	if p.gate != nil && p.gate.Config().RetriesFrozen || !p.bucket.spend(keep) {
		p.denied.Add(1)
		return false
	}
	return true
}

// Backoff returns the wait after the nth failure in a row: a random time up to
// a ceiling that starts at base and doubles until it reaches limit.
func Backoff(n int, base, limit time.Duration) time.Duration {
	ceiling := limit
	if doublings := max(0, n-1); base <= limit>>doublings {
		ceiling = base << doublings
	}
	return rand.N(ceiling)
}

// Sleep waits for d, or returns the error of ctx.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err()
}
