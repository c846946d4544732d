package txn

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/gate/tags"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

const (
	// rollbackLimit is how long a ROLLBACK may take before its connection is
	// given up.
	rollbackLimit = 5 * time.Second
	// rollbackGrace is how long a caller waits for one past its own deadline.
	rollbackGrace = 50 * time.Millisecond
)

var (
	errAbandoned  = errors.New("its function panicked")
	errConcurrent = errors.New("retry: a transaction's context was used by two nested calls at once, or after its function returned")
)

// session is one transaction on the server, with the calls nested in it.
type session[T any] struct {
	db    *DB[T]
	tx    Tx[T]
	call  *call
	ctx   context.Context // the outermost caller's
	scope scope

	// committed is set once it has committed, or may have.
	committed   atomic.Bool
	afterCommit atomic.Pointer[func()]
	// connLost is set once its connection is known to be gone.
	connLost atomic.Bool
	// endedByCaller is set if there was nothing left to roll back.
	endedByCaller atomic.Bool

	mu sync.Mutex
	// depth counts the open savepoints.
	depth int32
	// over is set when a commit or a rollback starts, and cause is why it was
	// rolled back.
	over  bool
	cause error
}

// finish takes the transaction for its commit, or says why there can be none.
func (s *session[T]) finish() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.over:
		return fmt.Errorf("%w: %w", ErrRolledBack, s.cause)
	case s.depth > 0:
		return errConcurrent
	case s.ctx.Err() != nil:
		return s.ctx.Err()
	}
	if by := tags.From(s.ctx).Deadline(s.ctx); !by.IsZero() && time.Until(by) <= 0 {
		return context.DeadlineExceeded
	}
	s.over = true
	return nil
}

// aborted returns why the transaction was rolled back, if it was.
func (s *session[T]) aborted() (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cause != nil, s.cause
}

// abort rolls the whole transaction back, unless it is over already. From then
// on the driver rejects its statements.
func (s *session[T]) abort(cause error) {
	s.mu.Lock()
	over := s.over
	if !over {
		s.over, s.cause = true, cause
	}
	s.mu.Unlock()
	if over {
		return
	}
	limit := time.Now().Add(rollbackLimit)
	rollback := func() error { return s.tx.Rollback(limit) }
	var err error
	if by := s.rollbackBy(); by.Before(limit) {
		err = await(by, rollback) // it outlasts the caller if it must, which saves the connection
	} else {
		err = rollback()
	}
	// After any other error the driver drops the connection, which rolls back too.
	s.endedByCaller.Store(errors.Is(err, ErrEndedByCaller))
}

// rollbackBy returns when the caller stops waiting for a rollback.
func (s *session[T]) rollbackBy() time.Time {
	now := time.Now()
	by := tags.From(s.ctx).Deadline(s.ctx)
	switch {
	case s.ctx.Err() != nil, !by.IsZero() && by.Before(now):
		by = now
	case by.IsZero():
		by = now.Add(rollbackLimit)
	}
	return by.Add(rollbackGrace)
}

// nest runs body under a savepoint, for a caller that is depth savepoints in.
func (s *session[T]) nest(ctx context.Context, parent *scope, depth int32, opts Options, body Body[T]) (err error) {
	if outer := s.db.opts.Isolation; opts.Isolation > outer && (outer != sql.LevelDefault || opts.Isolation > sql.LevelReadCommitted) {
		return fmt.Errorf("retry: a nested call asks for %v isolation, but the transaction that it joins has %v", opts.Isolation, outer)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	var restrict string
	if opts.ReadOnly && !s.db.opts.ReadOnly {
		f, err := s.db.driver.Flavor(ctx, s.db.driver.Within(s.tx.Native()))
		if err != nil {
			return err
		}
		if f != dialect.PostgresSQL {
			return errors.New("retry: a nested call asks for ReadOnly, but it joins a transaction that can write, which MySQL cannot restrict")
		}
		restrict = "SET LOCAL transaction_read_only = on" // the end of the savepoint lifts it
	}
	if err := s.descend(depth); err != nil {
		return err
	}
	inner := &scope{parent: parent, pool: s.scope.pool, session: s, depth: depth + 1}
	name := "SAVEPOINT poolgate_" + strconv.Itoa(int(inner.depth))
	returned := false
	defer func() {
		if !returned {
			_ = s.undo(name, errAbandoned) // the panic goes on, and may be recovered
		}
		inner.ended.Store(true)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.depth--
	}()

	if err = s.control(name); err == nil && restrict != "" {
		err = s.control(restrict)
	}
	if err != nil {
		returned = true
		return err
	}
	err = body(inner.enter(ctx), Open[T]{session: s, nested: true})
	returned = true
	if err != nil {
		return s.undo(name, err)
	}
	return s.control("RELEASE " + name)
}

// descend keeps savepoints strictly nested. Two goroutines whose savepoints
// overlapped could roll back each other's work.
func (s *session[T]) descend(from int32) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.cause != nil:
		return fmt.Errorf("%w: %w", ErrRolledBack, s.cause)
	case s.over, s.depth != from:
		return errConcurrent
	}
	s.depth++
	return nil
}

// undo takes back the work of a nested call that failed with cause. A conflict
// dooms the whole transaction: MySQL has rolled it back, and on PostgreSQL only
// a new snapshot can succeed.
func (s *session[T]) undo(savepoint string, cause error) error {
	if dialect.FailureOf(cause) == dialect.FailureConflict {
		s.abort(cause)
		return cause
	}
	if s.exec("ROLLBACK TO "+savepoint) != nil {
		s.abort(cause)
		return cause
	}
	_ = s.control("RELEASE " + savepoint) // a failure is the outermost call's to report
	return cause
}

// control runs a savepoint statement. If that fails, nobody knows what the
// transaction holds, so it is rolled back.
func (s *session[T]) control(statement string) error {
	err := s.exec(statement)
	if err == nil {
		return nil
	}
	s.abort(err)
	_, cause := s.aborted()
	return fmt.Errorf("%w: %w", ErrRolledBack, cmp.Or(cause, err))
}

// exec runs a statement of our own. It takes the outermost caller's context,
// since a nested call whose time is up must still be undone.
func (s *session[T]) exec(statement string) error {
	_, err := s.db.driver.Within(s.tx.Native()).Exec(s.ctx, statement)
	if dialect.FailureOf(err) == dialect.FailureLost {
		s.connLost.Store(true)
	}
	return err
}
