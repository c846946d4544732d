package virtual

import (
	"cmp"
	"context"
	"database/sql/driver"
	"slices"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/sqlcall"
)

type tx struct {
	conn     *conn
	real     driver.Tx
	ctx      context.Context
	readOnly bool
	// grace is the context that the driver got, and may keep until the end.
	grace *conns.Grace
	// ended is the error with which the server rolled the transaction back.
	ended error
	// doubt is an error after which the server may have rolled back. The server is asked only if the
	// holder goes on, as most roll back.
	doubt error
}

// note records what a statement's error means for the transaction.
func (t *tx) note(err error) {
	if kind := dialect.KindOf(err); kind == dialect.TxEnded {
		t.ended = err
	} else if kind == dialect.TxMayHaveEnded {
		t.doubt = err
	}
}

// settleLocked resolves doubt. It returns nil if the transaction can go on.
func (t *tx) settleLocked(ctx context.Context, by time.Time) error {
	v := t.conn
	c := v.sendLocked(ctx, by)
	ends, err := sqlcall.Session{Conn: v.real.Driver}.Ask(c.ctx, dialect.TimeoutEndsTxQuery)
	if err = v.endLocked(c, err); err != nil || v.real == nil {
		return cmp.Or(err, v.lost)
	}
	if !slices.Contains(ends, "0") {
		t.ended = t.doubt
	}
	t.doubt = nil
	return t.ended
}

// Begin implements driver.Conn.
func (v *conn) Begin() (driver.Tx, error) { return v.BeginTx(context.Background(), driver.TxOptions{}) }

// BeginTx implements driver.ConnBeginTx.
func (v *conn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	by, err := v.checkLocked(ctx)
	if err != nil {
		return nil, err
	}
	t := &tx{conn: v, ctx: ctx, readOnly: opts.ReadOnly}
	driverCtx, grace := v.real.WithGrace(ctx, time.Time{})
	t.grace = grace.Lasting()
	if err := t.runLocked("begin", by, func() (err error) {
		if t.real, err = sqlcall.Begin(driverCtx, v.real.Driver, opts); err == nil {
			v.tx = t
		}
		return err
	}); err != nil {
		return nil, err
	}
	return t, nil
}

// runLocked runs the step that begins or ends the transaction. Only taking the
// connection away can make it end by a time of our own.
func (t *tx) runLocked(query string, by time.Time, step func() error) error {
	v := t.conn
	v.tx = nil
	v.real.Sending(v.lease, query)
	v.lease.SetState(gate.InSQL)
	stop := v.real.SeizeAt(v.lease, by)
	defer func() {
		if stop(); v.tx == nil {
			t.grace.End()
		}
	}()
	return v.endLocked(call{ctx: t.ctx, caller: t.ctx}, step())
}

func (t *tx) Commit() error {
	v := t.conn
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := v.usableLocked(); err != nil {
		return err
	}
	lease := v.lease
	by := lease.StatementBy(t.ctx, true)
	if t.ended == nil && passed(by) {
		t.ended = poolgate.ErrStatementLimit
	}
	if t.ended == nil && t.doubt != nil {
		if t.ended = t.settleLocked(t.ctx, by); v.real == nil {
			return t.ended
		}
	}
	if t.ended != nil {
		_ = t.rollbackLocked() // if it fails, so does the connection
		return t.ended
	}
	if v.real.BeginCommit(lease) != nil {
		return v.usableLocked()
	}
	defer v.real.EndCommit(lease)
	err := t.runLocked("commit", by, t.real.Commit)
	if err != nil {
		lease.RolledBack()
	}
	return err
}

// Rollback succeeds on a connection that was seized, whose end rolls back.
func (t *tx) Rollback() error {
	t.conn.mu.Lock()
	defer t.conn.mu.Unlock()
	if t.conn.usableLocked() != nil {
		return nil
	}
	return t.rollbackLocked()
}

func (t *tx) rollbackLocked() error {
	v := t.conn
	by, left := v.lease.StatementBy(t.ctx, true), t.ctx.Err() != nil
	outlasts := left && t.grace.Outlast()
	if left || passed(by) {
		v.lease.Abandon()
	}
	if left && v.real.Pool().Enforcing() || passed(by) {
		by = time.Now().Add(conns.RollbackTimeout)
	}
	// database/sql would not trust such a driver's connection after this.
	_, resets := v.real.Driver.(driver.SessionResetter)
	if _, validates := v.real.Driver.(driver.Validator); left && !outlasts && (!resets || !validates) {
		v.bad, v.spent = true, true
	}
	v.lease.RolledBack()
	return t.runLocked("rollback", by, t.real.Rollback)
}
