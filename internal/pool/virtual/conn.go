package virtual

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/sqlcall"
)

// conn is a virtual connection. It passes each call on to the real one, and
// returns the driver's own results and errors.
type conn struct {
	db       *DB
	outer    *sync.Mutex // database/sql's lock on it, once that is known
	used     bool
	prepared bool    // a Stmt may refer to it
	spent    bool    // its real connection has closed, or never opened
	dead     bool    // it stands in for one that Lingers
	dropped  []*text // closed here, but still open on another conn

	// database/sql makes one call at a time. The lock is against Sever.
	mu        sync.Mutex
	real      *Real
	lease     *gate.Lease
	lone      bool // it goes back after one statement
	scripted  bool
	forgets   bool // its statements were prepared under settings that will be undone
	goroutine uint64
	// lost is the error of all calls while there is no real connection. Another
	// would not have this one's locks, settings or transaction.
	lost error
	bad  bool // real must not be used again
	tx   *tx
	rows *rows // the open results, as a list
}

// call is one request to the driver.
type call struct {
	ctx    context.Context // for the driver
	caller context.Context
	by     time.Time
	grace  *conns.Grace
	query  string
	// commits means that a cancel spares it.
	commits bool
}

// usableLocked returns the error of a conn whose real one is gone or was seized.
func (v *conn) usableLocked() error {
	if v.real != nil && v.real.Cause() != nil {
		v.returnLocked()
	}
	return v.lost
}

// checkLocked returns why a call must not be sent, or else when it must end.
func (v *conn) checkLocked(ctx context.Context) (by time.Time, err error) {
	if err := v.usableLocked(); err != nil {
		return by, err
	}
	if v.tx != nil && v.tx.ended != nil {
		return by, v.tx.ended
	}
	if err = ctx.Err(); err != nil && v.real.Dialect().ChecksContext { // the driver has an answer of its own
		return by, nil
	}
	if by = v.lease.StatementBy(ctx, false); err == nil && passed(by) {
		err = poolgate.ErrStatementLimit
	}
	if err != nil {
		v.lease.Abandon()
		return by, err
	}
	if v.tx != nil && v.tx.doubt != nil {
		err = v.tx.settleLocked(ctx, by)
	}
	return by, err
}

func passed(by time.Time) bool { return !by.IsZero() && time.Until(by) <= 0 }

// beginLocked starts a call, whose query is empty if it has none.
func (v *conn) beginLocked(ctx context.Context, query string) (call, error) {
	by, err := v.checkLocked(ctx)
	if err != nil {
		return call{}, err
	}
	commits := v.real.Dialect().Commits(query)
	if commits && v.real.BeginCommit(v.lease) != nil {
		return call{}, v.usableLocked()
	}
	v.real.Sending(v.lease, query)
	c := v.sendLocked(ctx, by)
	c.commits = commits
	return c, nil
}

func (v *conn) sendLocked(ctx context.Context, by time.Time) call {
	v.lease.SetState(gate.InSQL)
	driverCtx, grace := v.real.WithGrace(ctx, by)
	return call{ctx: driverCtx, caller: ctx, by: by, grace: grace}
}

// beforeLocked prepares for what a statement does to its session.
func (v *conn) beforeLocked(c *call, query string, args []driver.NamedValue) {
	if c.query = query; !v.real.MayAffect(query) || v.real.Dialect().ChecksContext && c.ctx.Err() != nil {
		return
	}
	v.db.Tend() // the pool may just have become one of one
	values := make([]any, len(args))
	for i, arg := range args {
		values[i] = arg.Value
	}
	if v.real.Before(c.ctx, query, values, v.lone).Streams {
		// The data may end early because the context has, and must not then be committed.
		c.grace.End()
		c.ctx, c.grace = conns.Limit(c.caller, c.by)
	}
}

// endLocked finishes a call, and returns the error for its caller.
func (v *conn) endLocked(c call, err error) error {
	if c.commits {
		defer v.real.EndCommit(v.lease)
	}
	err = v.judgeLocked(c, err)
	c.grace.End()
	switch {
	case v.real == nil, v.lone && v.rows == nil: // it is about to be returned
	case v.rows != nil:
		v.lease.SetState(gate.RowsUnread)
	case v.tx != nil:
		v.lease.SetState(gate.IdleInTx)
	default:
		v.lease.SetState(gate.Held)
	}
	return err
}

// endTryLocked is endLocked for a call that database/sql tries again after
// ErrBadConn. That try would give the error of an ended context, but idle
// connections of ours may have used the tries up.
func (v *conn) endTryLocked(c call, err error) error {
	if err = v.endLocked(c, err); v.lone && errors.Is(err, driver.ErrBadConn) && c.caller.Err() != nil {
		v.bad = v.real != nil
		return c.caller.Err()
	}
	return err
}

// endWriteLocked is endTryLocked for a statement, which must not run twice.
func (v *conn) endWriteLocked(c call, err error) error {
	resent := v.lone && v.real.Dialect().Resends
	if err = v.endTryLocked(c, err); resent && errors.Is(err, driver.ErrBadConn) {
		return poolgate.ErrMaybeSent
	}
	return err
}

// judgeLocked decides what a call's result means for the real connection.
func (v *conn) judgeLocked(c call, err error) error {
	r := v.real
	if cause := r.Cause(); cause != nil {
		v.returnLocked()
		return withCause(cause, err)
	}
	if err == nil || err == driver.ErrSkip { //nolint:errorlint // as database/sql compares it
		return err
	}
	r.Observe(err, v.tx != nil && v.tx.readOnly)
	if v.tx != nil {
		v.tx.note(err)
	} else {
		r.Failed(c.query)
	}
	ended := c.ctx.Err()
	if ended == nil && v.tx != nil && r.Dialect().AwaitsCancel {
		ended = v.tx.ctx.Err()
	}
	if ended != nil {
		v.lease.Abandon()
	}
	// A driver may also call a connection invalid that is only busy with rows.
	if (v.rows == nil || ended != nil) && r.Cuttable() && !r.Alive() {
		v.bad = true
		r.DropAfter(err, ended != nil)
	}
	switch {
	case ended == nil:
	case c.caller.Err() == nil && passed(c.by):
		return withCause(poolgate.ErrStatementLimit, err)
	case r.Dialect().AwaitsCancel && errors.Is(err, os.ErrDeadlineExceeded): // the server never answered
		return ended
	}
	return err
}

// withCause returns the error of a call that the pool ended for cause. What a driver
// makes of that would only mislead, and ErrBadConn be retried.
func withCause(cause, err error) error {
	switch {
	case err == nil, errors.Is(err, cause):
		return err
	case dialect.SQLState(err) != "":
		return fmt.Errorf("%w: %w", cause, err)
	}
	return cause
}

// rescueLocked is deferred by the calls after whose panic database/sql would
// keep the connection for ever.
func (v *conn) rescueLocked(returned *bool) {
	if !*returned && v.real != nil && v.lone {
		v.bad = true
		v.returnLocked()
		v.lost = driver.ErrBadConn
	}
}

// CheckNamedValue implements driver.NamedValueChecker.
func (v *conn) CheckNamedValue(arg *driver.NamedValue) (err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.real == nil || !sqlcall.Direct(v.real.Driver) {
		return nil
	}
	returned := false
	defer func() {
		if !returned && v.lone { // a Valuer has panicked, which does the connection no harm
			v.returnLocked()
			v.lost = driver.ErrBadConn
		}
	}()
	err = sqlcall.Check(v.real.Driver, arg)
	returned = true
	return err
}

// Ping implements driver.Pinger.
func (v *conn) Ping(ctx context.Context) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	c, err := v.beginLocked(ctx, "")
	if err != nil {
		return err
	}
	if pinger, ok := v.real.Driver.(driver.Pinger); ok {
		err = pinger.Ping(c.ctx)
	}
	return v.endLocked(c, err)
}

// ExecContext implements driver.ExecerContext.
func (v *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := v.declareLocked(ctx, query, args); err != nil {
		return nil, err
	}
	c, err := v.beginLocked(ctx, query)
	if err != nil {
		return nil, err
	}
	defer func() { c.grace.End() }() // in case of a panic
	v.beforeLocked(&c, query, args)
	result, err := sqlcall.Exec(c.ctx, v.real.Driver, query, args)
	if err = v.endWriteLocked(c, err); err == nil {
		err = v.checkLoneLocked()
	}
	return result, err
}

// QueryContext implements driver.QueryerContext.
func (v *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := v.declareLocked(ctx, query, args); err != nil {
		return nil, err
	}
	c, err := v.beginLocked(ctx, query)
	if err != nil {
		return nil, err
	}
	returned := false
	defer v.rescueLocked(&returned)
	v.beforeLocked(&c, query, args)
	result, err := sqlcall.Query(c.ctx, v.real.Driver, query, args)
	returned = true
	return v.openLocked(&rows{call: c, real: result}, err)
}

// Raw runs f on the driver's own connection behind a gated one. It reports
// false if driverConn is not gated.
func Raw(driverConn driver.Conn, f func(driver.Conn) error) (bool, error) {
	v, ok := driverConn.(*conn)
	if !ok {
		return false, nil
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	c, err := v.beginLocked(context.Background(), "")
	if err != nil {
		return true, err
	}
	defer c.grace.End() // in case f panics
	v.real.Tap()        // pgx closes the socket of a COPY that times out, and sends no cancel request
	return true, v.endLocked(c, f(v.real.Driver))
}
