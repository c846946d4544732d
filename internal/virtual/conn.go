package virtual

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/hook"
)

// errMaybeSent replaces a driver.ErrBadConn that database/sql must not retry.
var errMaybeSent = errors.New("poolgate: the connection was lost, and the statement may have taken effect")

// conn is a virtual connection. It leases a real one at its first call and
// keeps it until database/sql takes conn back, which it shows by calling
// IsValid or Close. That is what pins a sql.Conn and a transaction.
type conn struct {
	db *DB

	// database/sql makes one call at a time. The lock is against Sever.
	mu    sync.Mutex
	real  *Real
	lease hook.Lease
	// lost is the error of all calls once real is gone. Another connection
	// would not have this one's locks, settings or transaction.
	lost    error
	bad     bool // the driver has given real up
	tx      *tx
	rows    *rows // the open results, as a list
	private []*stmt
}

// call is one request to the driver.
type call struct {
	ctx    context.Context // for the driver
	caller context.Context
	watch  *conns.Watch
}

func (v *conn) beginLocked(ctx context.Context) (call, error) {
	if v.real == nil && v.lost == nil {
		lease, err := v.db.group.Acquire(ctx)
		if err != nil {
			return call{}, err
		}
		if v.real, err = v.db.source.Get(ctx, lease); err != nil {
			return call{}, err
		}
		v.lease = lease
		if !v.real.Cuttable() {
			v.real.holder.Store(v)
		}
	} else if err := v.usableLocked(); err != nil {
		return call{}, err
	} else if v.tx != nil && v.tx.ended != nil {
		return call{}, v.tx.ended
	} else {
		v.real.SetState(hook.InSQL)
	}
	by := v.lease.StatementBy(ctx, false)
	err := ctx.Err()
	if err == nil && passed(by) {
		err = conns.ErrStatementLimit
	}
	if err != nil {
		v.lease.Abandon()
		v.restLocked()
		return call{}, err
	}
	if v.tx != nil && v.tx.doubt != nil {
		if err := v.tx.settleLocked(ctx, by); err != nil {
			return call{}, err
		}
		v.real.SetState(hook.InSQL)
	}
	return v.watchLocked(ctx, by), nil
}

func passed(by time.Time) bool { return !by.IsZero() && time.Until(by) <= 0 }

func (v *conn) watchLocked(ctx context.Context, by time.Time) call {
	watched, w := v.real.Watch(ctx, by)
	return call{ctx: watched, caller: ctx, watch: w}
}

// usableLocked returns the error of a conn whose real one is gone or was cut.
func (v *conn) usableLocked() error {
	if v.real != nil {
		if cause := v.real.Cause(); cause != nil {
			v.dropLocked(cause)
		}
	}
	return v.lost
}

// endLocked finishes a call, and returns the error for its caller.
func (v *conn) endLocked(c call, err error) error {
	if err != nil && !v.real.Watched() && c.ctx.Err() != nil {
		v.lease.Abandon()
	}
	c.watch.End()
	if err = v.judgeLocked(err); v.real != nil {
		v.restLocked()
	}
	return err
}

// endWriteLocked is endLocked for a call that must not run twice.
func (v *conn) endWriteLocked(c call, err error) error {
	late := v.real.Dialect().LateBadConn
	if err = v.endLocked(c, err); late && errors.Is(err, driver.ErrBadConn) {
		return errMaybeSent
	}
	return err
}

// judgeLocked decides what a call's result means for the real connection.
func (v *conn) judgeLocked(err error) error {
	r := v.real
	if cause := r.Cause(); cause != nil {
		v.dropLocked(cause)
		return blame(cause, err)
	}
	if err == nil {
		return nil
	}
	r.Observe(err)
	if v.tx != nil {
		v.tx.note(err)
	}
	// Drivers also say ErrBadConn of a connection that is only busy with rows.
	if v.rows == nil {
		v.bad = v.bad || errors.Is(err, driver.ErrBadConn)
		if r.Cuttable() && (v.bad || !r.Alive()) {
			v.dropLocked(nil)
		}
	}
	return err
}

// blame returns the error of a call that was cut for cause. What a driver
// makes of its socket's timeout would only mislead, and ErrBadConn be retried.
func blame(cause, err error) error {
	switch {
	case err == nil, errors.Is(err, cause):
		return err
	case dialect.SQLState(err) != "":
		return fmt.Errorf("%w: %w", cause, err)
	}
	return cause
}

func (v *conn) restLocked() {
	switch {
	case v.rows != nil:
		v.real.SetState(hook.RowsUnread)
	case v.tx != nil:
		v.real.SetState(hook.IdleInTx)
	default:
		v.real.SetState(hook.Held)
	}
}

// dropLocked gives up a real connection that was cut for cause, or, with no
// cause, has failed. Its statement is stopped now, not when conn is returned.
func (v *conn) dropLocked(cause error) {
	r := v.real
	if v.lost = driver.ErrBadConn; cause != nil {
		v.lost = fmt.Errorf("%w: %w", driver.ErrBadConn, cause)
	}
	v.abortLocked()
	if !r.Cuttable() {
		v.returnLocked()
		return
	}
	v.forgetLocked()
	if cause == nil {
		r.Lost()
	} else {
		r.Retire()
	}
	if r.Seized() {
		v.db.source.Dispose(r)
	}
}

// abortLocked ends the driver's open results and transaction, for its own
// bookkeeping. The holder learns of it from lost.
func (v *conn) abortLocked() {
	for v.rows != nil {
		rs := v.rows
		rs.err = v.lost
		_ = rs.closeLocked()
		rs.call.watch.End()
	}
	if v.tx != nil {
		v.lease.RolledBack()
		// SQLite objects only if an interrupt has rolled back already, and its
		// connection may be the database.
		if v.tx.real.Rollback() != nil && v.real.Dialect().Database != dialect.SQLite {
			v.bad = true
		}
		v.tx = nil
	}
}

func (v *conn) forgetLocked() {
	for _, s := range v.private {
		s.own = nil
	}
	if !v.real.Cuttable() {
		v.real.holder.Store(nil)
	}
	v.real, v.lease, v.private, v.bad = nil, nil, nil, false
}

// returnLocked ends the lease.
func (v *conn) returnLocked() {
	r := v.real
	sound := !v.bad && v.tx == nil && r.Alive()
	if sound && (v.private != nil || r.swept != v.db.texts.closed.Load()) {
		v.unbindLocked()
		sound = r.Alive()
	}
	v.forgetLocked()
	if sound {
		v.db.source.Put(r)
		return
	}
	if r.Lost(); r.Cuttable() && r.Seized() {
		v.db.source.Dispose(r)
	}
}

// Sever takes back a seized connection that is not Cuttable. It waits for a
// call that is under way.
func (r *Real) Sever() {
	v := r.holder.Load()
	if v == nil {
		return
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	// An unknown driver's rows may point into buffers that the holder is reading.
	if v.real == r && (v.rows == nil || r.Dialect().Database == dialect.SQLite) {
		_ = v.usableLocked()
	}
}

// IsValid implements driver.Validator. database/sql calls it as it takes conn back.
func (v *conn) IsValid() bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.usableLocked() == nil && v.real != nil {
		v.returnLocked()
	}
	v.lost = nil
	return true
}

// Close implements driver.Conn. After ErrBadConn it comes in place of IsValid.
func (v *conn) Close() error {
	v.mu.Lock()
	v.bad = v.real != nil
	v.mu.Unlock()
	v.IsValid()
	return nil
}

// ResetSession implements driver.SessionResetter, without which database/sql
// would close conn after a cancelled transaction.
func (*conn) ResetSession(context.Context) error { return nil }

// CheckNamedValue implements driver.NamedValueChecker. Arguments are converted
// later, by the real connection.
func (*conn) CheckNamedValue(*driver.NamedValue) error { return nil }

// Ping implements driver.Pinger.
func (v *conn) Ping(ctx context.Context) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	c, err := v.beginLocked(ctx)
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
	c, err := v.beginLocked(ctx)
	if err != nil {
		return nil, err
	}
	result, err := exec(c.ctx, v.real.Driver, query, args)
	v.noteSettingLocked(query, err)
	return result, v.endWriteLocked(c, err)
}

// QueryContext implements driver.QueryerContext.
func (v *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	c, err := v.beginLocked(ctx)
	if err != nil {
		return nil, err
	}
	result, temporary, err := Query(c.ctx, v.real.Driver, query, args)
	v.noteSettingLocked(query, err)
	if err != nil {
		return nil, v.endWriteLocked(c, err)
	}
	return v.openLocked(&rows{call: c, real: result, temporary: temporary}), nil
}

func (v *conn) noteSettingLocked(query string, err error) {
	if err == nil && v.real.Dialect().Remote {
		if name := dialect.Setting(query); name != "" {
			v.real.NoteSetting(name)
			if name == dialect.DatabaseSetting {
				v.db.texts.unshare(v.real.bound)
			}
		}
	}
}

// Raw runs f on the driver's own connection behind a gated one. It reports
// false if driverConn is not gated.
func Raw(ctx context.Context, driverConn driver.Conn, f func(driver.Conn) error) (bool, error) {
	v, ok := driverConn.(*conn)
	if !ok {
		return false, nil
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	c, err := v.beginLocked(ctx)
	if err != nil {
		return true, err
	}
	defer c.watch.End() // in case f panics
	return true, v.endLocked(c, f(v.real.Driver))
}
