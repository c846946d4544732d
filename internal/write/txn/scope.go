package txn

import (
	"context"
	"errors"
	"sync/atomic"
)

// scope is one run of a function that may be run again, as the calls within it
// see it through their context.
type scope struct {
	parent *scope
	// pool and session are the handle and the *session[T] of a transaction.
	// Both are nil under Do.
	pool, session any
	// depth counts the savepoints around the function.
	depth int32

	ended atomic.Bool
	// changed is set once another transaction within the function may have
	// committed. wrote is set too, unless that one is known to have committed and
	// is idempotent: running the function again would repeat its write.
	changed, wrote atomic.Bool
	// passedUp is the latest failure that a call within left to this one to retry.
	passedUp atomic.Pointer[verdict]
}

type scopeKey struct{}

func scopeOf(ctx context.Context) *scope {
	s, _ := ctx.Value(scopeKey{}).(*scope)
	return s
}

func (s *scope) enter(ctx context.Context) context.Context {
	return context.WithValue(ctx, scopeKey{}, s)
}

// Outside returns a context whose calls join no transaction of ctx.
func Outside(ctx context.Context) context.Context { return (*scope)(nil).enter(ctx) }

// InTx reports whether ctx is that of a running transaction.
func InTx(ctx context.Context) bool { return scopeOf(ctx).inTx() }

func (s *scope) inTx() bool {
	for ; s != nil; s = s.parent {
		if s.session != nil && !s.ended.Load() {
			return true
		}
	}
	return false
}

// mayRepeat reports whether some function around the caller could be run again.
func (s *scope) mayRepeat() bool {
	for ; s != nil; s = s.parent {
		if !s.ended.Load() && !s.wrote.Load() {
			return true
		}
	}
	return false
}

func (s *scope) markChanged(repeatable bool) {
	for ; s != nil; s = s.parent {
		s.changed.Store(true)
		if !repeatable {
			s.wrote.Store(true)
		}
	}
}

func (s *scope) passUp(v verdict) {
	for ; s != nil; s = s.parent {
		s.passedUp.Store(&v)
	}
}

// judge decides whether the function of s, which failed as v says, runs again.
func (s *scope) judge(v verdict) verdict {
	if inner := s.passedUp.Load(); inner != nil && errors.Is(v.err, inner.err) {
		v.failure, v.retry, v.notBefore = inner.failure, inner.retry, inner.notBefore
	}
	return s.afterCommits(v)
}

// afterCommits corrects v for what other transactions within the function have committed.
func (s *scope) afterCommits(v verdict) verdict {
	v.retry = v.retry && !s.wrote.Load()
	v.mayHaveWritten = v.mayHaveWritten || s.changed.Load()
	return v
}
