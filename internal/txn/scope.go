package txn

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/tags"
)

// scope is one run of a user's function, as the calls within it see it through
// their context.
type scope struct {
	parent *scope
	// pool and session are the handle and the *session[T] of a transaction.
	// Both are nil under Do.
	pool, session any
	// depth counts the savepoints around the function.
	depth int32

	// Under Do on a gated pool, request counts the function's leases. Those that
	// are not excused served statements on the pool, which may have been writes.
	request *tags.Request
	excused atomic.Int64
	// harmless means that the user has declared such statements safe to repeat.
	harmless bool

	ended atomic.Bool
	// wrote is set once another transaction within the function may have
	// committed. Running the function again would repeat that write.
	wrote atomic.Bool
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
		if !s.ended.Load() && !s.written() {
			return true
		}
	}
	return false
}

// written reports whether running the function again could repeat a write. A
// yes stands, whatever is excused later.
func (s *scope) written() bool {
	if !s.harmless && s.strays() > 0 {
		s.wrote.Store(true)
	}
	return s.wrote.Load()
}

// countLeases returns a context whose leases s can count.
func (s *scope) countLeases(ctx context.Context) context.Context {
	if tags.From(ctx).Request == nil {
		ctx = poolgate.WithRequest(ctx)
	}
	s.request = tags.From(ctx).Request
	s.excused.Store(leases(s.request))
	return ctx
}

func leases(request *tags.Request) int64 {
	if request == nil {
		return 0
	}
	return int64(request.Leases())
}

func (s *scope) strays() int64 { return leases(s.request) - s.excused.Load() }

// excuse says that n leases of request have no effect that s does not know of.
func (s *scope) excuse(request *tags.Request, n int64) {
	for ; s != nil && n > 0; s = s.parent {
		if s.request == request {
			s.excused.Add(n)
		}
	}
}

func (s *scope) markWritten() {
	for ; s != nil; s = s.parent {
		s.wrote.Store(true)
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
	if s.written() {
		v.retry = false
	}
	return v
}
