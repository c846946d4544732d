package virtual

import (
	"cmp"
	"context"
	"database/sql/driver"
	"time"

	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/hook"
)

type tx struct {
	conn *conn
	real driver.Tx
	ctx  context.Context
	// ended is the error with which the server rolled the transaction back.
	ended error
	// doubt is an error with which it may have. The server is asked only if the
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
	c := v.watchLocked(ctx, by)
	ends, err := Ask(c.ctx, v.real.Driver, dialect.TimeoutEndsTxQuery)
	if err = v.endLocked(c, err); err != nil || v.real == nil {
		return cmp.Or(err, v.lost)
	}
	if ends != "0" {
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
	c, err := v.beginLocked(ctx)
	if err != nil {
		return nil, err
	}
	// Drivers keep this context until the transaction ends. A watch lasts that
	// long, but the limit of one statement must not.
	lasting := c.ctx
	if !v.real.Watched() {
		lasting = ctx
	}
	t := &tx{conn: v, ctx: ctx}
	if t.real, err = begin(lasting, v.real.Driver, opts); err == nil {
		v.tx = t
	}
	if err = v.endLocked(c, err); err != nil {
		return nil, err
	}
	return t, nil
}

// Commit watches the transaction's context, which not all drivers do.
func (t *tx) Commit() error {
	v := t.conn
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := v.usableLocked(); err != nil {
		return err
	}
	by := v.lease.StatementBy(t.ctx, true)
	if t.ended == nil && passed(by) {
		t.ended = conns.ErrStatementLimit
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
	v.real.SetState(hook.InSQL)
	c := v.watchLocked(t.ctx, by)
	v.tx = nil
	err := t.real.Commit()
	if err != nil {
		v.lease.RolledBack()
	}
	return v.endWriteLocked(c, err)
}

// Rollback succeeds on a lost connection, whose end rolls back.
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
	ctx, by := t.ctx, v.lease.StatementBy(t.ctx, true)
	if ctx.Err() != nil || passed(by) {
		v.lease.Abandon()
		ctx, by = context.WithoutCancel(ctx), time.Now().Add(conns.RollbackTimeout)
	}
	v.lease.RolledBack()
	v.real.SetState(hook.InSQL)
	c := v.watchLocked(ctx, by)
	v.tx = nil
	return v.endLocked(c, t.real.Rollback())
}
