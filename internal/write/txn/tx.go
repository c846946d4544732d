package txn

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/tags"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// Body is the work of a transaction.
type Body[T any] func(ctx context.Context, tx Open[T]) error

// Open is a running transaction as its body sees it.
type Open[T any] struct {
	session *session[T]
	nested  bool
}

// Native returns the driver's own transaction.
func (o Open[T]) Native() T { return o.session.tx.Native() }

// Querier runs statements in the transaction.
func (o Open[T]) Querier() Querier { return o.session.db.driver.Within(o.Native()) }

// Claim runs lock, which must wait for any earlier attempt at this transaction
// to end and then see whether it committed. The body promises not to repeat
// work that did. That makes it idempotent, and another attempt the way to
// reconcile an unknown COMMIT.
func (o Open[T]) Claim(ctx context.Context, lock func(context.Context) error) error {
	if o.nested {
		return lock(ctx) // the transaction around it is not covered
	}
	c := o.session.call
	c.claims = true
	if c.doubt != nil {
		// The earlier session may hold its locks for hours behind a dead network.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, o.session.db.policy.CommitTimeout)
		defer cancel()
	}
	err := lock(ctx)
	if err == nil {
		c.doubt = nil
	}
	return err
}

// call is what the attempts of one Tx share.
type call struct {
	claims bool
	// doubt is the error of a COMMIT whose outcome is still unknown.
	doubt error
	past  history
}

// Tx runs body under the rules of retry.DB.Tx.
func (db *DB[T]) Tx(ctx context.Context, body Body[T]) error {
	parent := scopeOf(ctx)
	if s, depth := db.joined(parent); s != nil {
		return s.nest(ctx, parent, depth, db.opts, body)
	}
	var c call
	err := db.policy.run(ctx, parent, &c.past, func() verdict { return db.attempt(ctx, parent, &c, body) })
	if c.doubt != nil && db.opts.Confirm != nil && db.confirm(ctx) {
		return nil
	}
	if doubt := cmp.Or(c.doubt, c.past.doubt(err)); doubt != nil {
		return db.policy.unknown(doubt)
	}
	return err
}

// joined returns the transaction on this pool that a call from s belongs to.
// A goroutine that the transaction started, and that outlives its commit, joins none.
func (db *DB[T]) joined(s *scope) (*session[T], int32) {
	for ; s != nil; s = s.parent {
		if outer, ok := s.session.(*session[T]); ok && s.pool == db.pool {
			if outer.committed.Load() {
				break
			}
			return outer, s.depth
		}
	}
	return nil, 0
}

func (db *DB[T]) attempt(ctx context.Context, parent *scope, c *call, body Body[T]) verdict {
	tx, err := db.driver.Begin(ctx, sql.TxOptions{Isolation: db.opts.Isolation, ReadOnly: db.opts.ReadOnly})
	if err != nil {
		v := classify(err, true) // nothing has run
		v.reconcile = c.doubt != nil
		return v
	}
	s := &session[T]{db: db, tx: tx, call: c, ctx: ctx}
	s.scope.parent, s.scope.pool, s.scope.session = parent, db.pool, s
	defer s.scope.ended.Store(true)
	defer s.abort(errAbandoned) // on a panic or runtime.Goexit

	err = body(s.scope.enter(ctx), Open[T]{session: s})
	if err == nil {
		err = s.finish()
	}
	if err == nil {
		return s.scope.afterCommits(s.commit())
	}
	v := s.scope.judge(s.failed(err))
	v.reconcile = c.doubt != nil
	return v
}

// failed rolls back and judges the body's error.
func (s *session[T]) failed(err error) verdict {
	aborted, cause := s.aborted()
	if !aborted {
		cause = err
	}
	v := classify(cause, s.idempotent())
	if v.failure == dialect.FailureLost || v.failure == dialect.FailureConnect {
		// The server rolls back when a session ends. But if ours still answers,
		// the error came from something else that the body was talking to.
		if !aborted {
			_ = s.exec("SELECT 1") // it sets connLost
		}
		v.retry = s.connLost.Load()
	}
	if s.abort(err); s.endedByCaller.Load() {
		s.scope.parent.markChanged(false)
		s.call.doubt = fmt.Errorf("%w (it returned: %w)", ErrEndedByCaller, neutral(err))
		return verdict{err: err}
	}
	v.err = err
	if aborted && !errors.Is(err, cause) {
		// A nested call lost the transaction, and the body went on without it.
		v.err = fmt.Errorf("%w: %w (then: %w)", ErrRolledBack, cause, err)
	}
	return v
}

func (s *session[T]) idempotent() bool { return s.db.opts.Idempotent || s.call.claims }

func (s *session[T]) commit() verdict {
	opts := s.db.opts
	err := s.tx.Commit(s.commitBy())
	if unsent, ok := errors.AsType[Unsent](err); ok {
		return classify(unsent.Err, true)
	}
	switch {
	case errors.Is(err, poolgate.ErrOverloaded): // a statement was refused, so no COMMIT was sent
		return classify(err, true)
	case errors.Is(err, poolgate.ErrCancelled): // a cancel spares a COMMIT that has been sent
		return verdict{err: err}
	case dialect.CommitOfFailedTx(err):
		return verdict{err: fmt.Errorf("%w by the server, after an error that the function ignored: %w", ErrRolledBack, err)}
	case dialect.CommitRefused(err):
		return classify(err, s.idempotent())
	case err != nil && opts.ReadOnly && !errors.Is(err, ErrEndedByCaller):
		return classify(err, true) // there was nothing to commit
	}
	if !opts.ReadOnly {
		s.scope.parent.markChanged(err == nil && opts.Idempotent)
	}
	s.committed.Store(true)
	if err == nil {
		if hook := s.afterCommit.Load(); hook != nil {
			(*hook)()
		}
		return verdict{}
	}
	s.call.doubt = err
	again := s.call.claims && !errors.Is(err, ErrEndedByCaller)
	return verdict{err: err, failure: dialect.FailureLost, retry: again, reconcile: again}
}

// commitBy returns when to stop waiting for a COMMIT. A caller who merely hangs
// up does not stop it, since that would lose the outcome for nothing.
func (s *session[T]) commitBy() time.Time {
	now := time.Now()
	limit := s.db.policy.CommitTimeout
	if by := tags.From(s.ctx).Deadline(s.ctx); !by.IsZero() {
		left := by.Sub(now)
		// Keep time to reconcile, unless that could cut short a healthy commit.
		if (s.call.claims || s.db.opts.Confirm != nil) && left > time.Second {
			left /= 2
		}
		limit = min(limit, left)
	}
	return now.Add(limit)
}

// confirm asks the user's function whether a transaction committed. It asks
// again after a no, because the COMMIT may still have been on its way.
func (db *DB[T]) confirm(ctx context.Context) bool {
	p := db.policy
	ctx, cancel := context.WithTimeout(ctx, p.CommitTimeout)
	defer cancel()
	for n := 1; ctx.Err() == nil; n++ {
		committed, err := db.opts.Confirm(ctx)
		if err == nil && committed {
			return true
		}
		delay := Backoff(n, p.BaseDelay, p.MaxDelay)
		if n >= p.MaxAttempts || err != nil && !classify(err, true).retry || !p.allow(ctx, delay) || Sleep(ctx, delay) != nil {
			break
		}
	}
	return false
}

// AfterCommit has hook called if the transaction of ctx on this pool is known
// to commit. A transaction keeps one hook, so it suits hints and nothing more.
func (db *DB[T]) AfterCommit(ctx context.Context, hook *func()) {
	if s, _ := db.joined(scopeOf(ctx)); s != nil {
		s.afterCommit.Store(hook)
	}
}
