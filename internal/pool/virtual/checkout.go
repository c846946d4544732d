package virtual

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/peek"
)

// This file leases a real connection when database/sql takes a virtual one from
// its pool, and returns it when database/sql takes that back.

func (v *conn) acquire(ctx context.Context) error {
	db := v.db
	if s := db.script.Load(); s != nil && s.goroutine == stack.Goroutine() && db.script.CompareAndSwap(s, nil) {
		v.real, v.lease, v.lone, v.scripted = s.real, s.lease, stack.Entered().Lone(), true
		if resetter, ok := v.real.Driver.(driver.SessionResetter); ok {
			_ = resetter.ResetSession(ctx) // no other connection has the transaction
		}
	} else {
		real, lease, err := v.get(ctx)
		if err != nil {
			return db.plainError(err)
		}
		v.real, v.lease, v.lone, v.scripted = real, lease, lease.Entry().Lone(), false
	}
	v.used, v.goroutine = true, stack.Goroutine()
	v.real.sweep(false, v.dropped...)
	v.dropped = nil
	if !v.real.Cuttable() {
		v.real.holder.Store(v)
	}
	return nil
}

// get waits for a lease without database/sql's lock on v. A Result or a Stmt
// that came from v takes that lock too, and its caller may hold the very
// connection that this one is waiting for.
func (v *conn) get(ctx context.Context) (*Real, *gate.Lease, error) {
	if v.outer != nil {
		v.outer.Unlock()
		defer v.outer.Lock()
	}
	tried := v.db.met.Load()
	if tried > 0 {
		v.db.met.Store(0)
	}
	return v.db.opts.Source.Get(ctx, v.db.group, int(tried))
}

// ResetSession implements driver.SessionResetter. database/sql ignores its
// error unless that is ErrBadConn, so a failure waits for the call that follows.
// DB.Conn makes none, and is sent on to Connect, which can fail.
func (v *conn) ResetSession(ctx context.Context) error {
	if ctx == waking {
		return nil
	}
	if v.dead {
		v.db.met.Add(1)
		return driver.ErrBadConn
	}
	if v.outer == nil {
		v.outer = peek.LockOf(v.db.SQL, v)
	}
	if v.outer == nil || v.db.failed.has(ctx) {
		return driver.ErrBadConn
	}
	if v.lost = v.acquire(ctx); v.lost == nil {
		return nil
	}
	if stack.Entered() == stack.Pin {
		v.db.failed.put(ctx, v.lost)
		return driver.ErrBadConn
	}
	_, refused := errors.AsType[*poolgate.Refusal](v.lost)
	v.spent = !refused
	return nil
}

// IsValid implements driver.Validator. database/sql calls it as it takes conn back.
func (v *conn) IsValid() bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.real != nil {
		v.returnLocked()
	}
	v.lost = nil
	return !v.spent || v.dead
}

// Close implements driver.Conn. After ErrBadConn it comes in place of IsValid.
func (v *conn) Close() error {
	v.mu.Lock()
	if v.real != nil {
		v.bad = true
		v.returnLocked()
	}
	if v.mu.Unlock(); v.dead {
		v.db.dead.Add(-1)
	}
	// database/sql may be closing it for a setter's sake. One that was never
	// used may be closed under the handle's lock.
	switch {
	case !v.used, v.db.closed.Load():
	case v.prepared: // a Stmt that closes takes the handle's lock, and then ours
		go v.db.Tend()
	default:
		v.db.tend(1)
	}
	return nil
}

// returnLocked ends the lease.
func (v *conn) returnLocked() {
	r, lease := v.real, v.lease
	if r.Cause() != nil {
		v.abortLocked()
	}
	if v.tx != nil { // after a panic
		v.tx.grace.End()
	}
	sound := !v.bad && v.tx == nil && v.rows == nil && (r.Cause() == nil || !r.Cuttable()) && r.Alive()
	if validator, ok := r.Driver.(driver.Validator); ok && !v.bad && r.Cause() == nil {
		sound = validator.IsValid() && sound
	}
	if sound {
		r.sweep((r.Forgets || v.forgets || !v.db.opts.Owner) && len(r.bound) > 0)
	}
	if !r.Cuttable() {
		r.holder.Store(nil)
	}
	goesOn := sound && v.scripted && r.Cause() == nil && r.LeftOpen()
	running := !sound && (v.rows != nil || !r.Alive())
	v.real, v.lease, v.tx, v.rows, v.bad, v.forgets = nil, nil, nil, nil, false, false
	if goesOn {
		lease.SetState(gate.IdleInTx)
		if v.db.script.Store(&script{r, lease, v.goroutine}); v.db.closed.Load() {
			v.db.endScript()
		}
		return
	}
	if v.dead = running && r.Lingers && !v.spent && !r.Alive(); v.dead {
		v.db.dead.Add(1)
	}
	if v.spent = !sound; running {
		r.Drop()
	}
	v.db.opts.Source.Put(r, lease, !sound && v.db.opts.Owner)
}

// script is a transaction that was begun by a statement on a pool of one. It
// keeps its lease between statements, so that no other goroutine's lands in it.
type script struct {
	real      *Real
	lease     *gate.Lease
	goroutine uint64
}

func (db *DB) endScript() {
	if s := db.script.Swap(nil); s != nil {
		db.opts.Source.Put(s.real, s.lease, true)
	}
}

// checkLoneLocked fails a statement that would begin a script in a larger pool.
func (v *conn) checkLoneLocked() error {
	if !v.lone || v.scripted || v.real == nil || !v.real.LeftOpen() {
		return nil
	}
	if v.db.Tend(); v.real.Pool().Single() {
		v.scripted = true
		return nil
	}
	return poolgate.ErrLoneBegin
}

// abortLocked ends the driver's open results and transaction, for its own
// bookkeeping, on a connection that was seized. The holder learns of it from lost.
func (v *conn) abortLocked() {
	// After ErrBadConn, database/sql would start a cancelled call again.
	if v.lost = v.real.Cause(); !errors.Is(v.lost, poolgate.ErrCancelled) {
		v.lost = fmt.Errorf("%w: %w", driver.ErrBadConn, v.lost)
	}
	for v.rows != nil {
		rs := v.rows
		rs.err = v.lost
		_ = rs.closeLocked()
		rs.call.grace.End()
	}
	if t := v.tx; t != nil {
		v.lease.RolledBack()
		// SQLite objects only if an interrupt has rolled back already, and its
		// connection may be the database.
		if t.real.Rollback() != nil && v.real.Dialect().Database != dialect.SQLite {
			v.bad = true
		}
		t.grace.End()
		v.tx = nil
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
