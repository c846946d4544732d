package virtual

import (
	"database/sql/driver"
	"errors"
	"io"
	"reflect"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// rows is an open result. Its call lasts until it is closed. Each optional
// interface falls back on what database/sql assumes of a driver without it.
type rows struct {
	conn      *conn
	call      call
	real      driver.Rows // nil once closed
	temporary driver.Stmt // prepared for this result alone
	binding   *binding
	next      *rows
	err       error // why it was closed under its reader
	failed    bool
	severable bool // only Sever makes the lock worth taking for each row
}

// openLocked returns the result of a query, given the driver's error.
func (v *conn) openLocked(rs *rows, err error) (driver.Rows, error) {
	if err != nil {
		return nil, v.endWriteLocked(rs.call, err)
	}
	rs.conn, rs.next, v.rows = v, v.rows, rs
	rs.severable = !v.real.Cuttable()
	v.lease.SetState(gate.RowsUnread)
	return withScanner(rs), nil
}

func (rs *rows) closeLocked() error {
	link := &rs.conn.rows
	for *link != rs {
		link = &(*link).next
	}
	*link = rs.next
	err := rs.real.Close()
	rs.real = nil
	if rs.binding != nil {
		rs.binding.busy = false
	}
	if rs.temporary != nil {
		_ = rs.temporary.Close() // as database/sql does
	}
	return err
}

func (rs *rows) Close() error {
	v := rs.conn
	v.mu.Lock()
	defer v.mu.Unlock()
	if rs.real == nil {
		return nil
	}
	v.lease.SetReading(true)
	// The MySQL driver stops following its context, and then reads all the rest.
	if v.real.Dialect().Database == dialect.MySQL && rs.call.caller.Err() != nil {
		defer v.real.CutAfterGrace()()
	}
	err := rs.closeLocked()
	v.lease.SetReading(false)
	if err = v.endLocked(rs.call, err); err != nil || rs.failed {
		return err
	}
	return v.checkLoneLocked()
}

// read runs one step of the driver's rows.
func (rs *rows) read(step func() error) error {
	v := rs.conn
	if rs.severable {
		v.mu.Lock()
		defer v.mu.Unlock()
	}
	if rs.real == nil {
		return rs.err
	}
	if cause := v.real.Cause(); cause != nil {
		v.returnLocked()
		return cause
	}
	v.lease.SetReading(true)
	err := step()
	v.lease.SetReading(false)
	if err == nil || errors.Is(err, io.EOF) && v.real.Cause() == nil {
		return err
	}
	rs.failed = true
	return v.judgeLocked(rs.call, err)
}

func (rs *rows) Next(dest []driver.Value) error {
	return rs.read(func() error { return rs.real.Next(dest) })
}

func (rs *rows) NextResultSet() error {
	return rs.read(func() error {
		if sets, ok := rs.real.(driver.RowsNextResultSet); ok {
			return sets.NextResultSet()
		}
		return io.EOF
	})
}

// ask calls f if the driver's rows are open and are a T.
func ask[T driver.Rows](rs *rows, f func(T)) {
	rs.conn.mu.Lock()
	defer rs.conn.mu.Unlock()
	if real, ok := rs.real.(T); ok {
		f(real)
	}
}

func (rs *rows) Columns() (names []string) {
	ask(rs, func(r driver.Rows) { names = r.Columns() })
	return names
}

func (rs *rows) HasNextResultSet() (has bool) {
	ask(rs, func(r driver.RowsNextResultSet) { has = r.HasNextResultSet() })
	return has
}

func (rs *rows) ColumnTypeScanType(i int) reflect.Type {
	t := reflect.TypeFor[any]()
	ask(rs, func(r driver.RowsColumnTypeScanType) { t = r.ColumnTypeScanType(i) })
	return t
}

func (rs *rows) ColumnTypeDatabaseTypeName(i int) (name string) {
	ask(rs, func(r driver.RowsColumnTypeDatabaseTypeName) { name = r.ColumnTypeDatabaseTypeName(i) })
	return name
}

func (rs *rows) ColumnTypeLength(i int) (length int64, ok bool) {
	ask(rs, func(r driver.RowsColumnTypeLength) { length, ok = r.ColumnTypeLength(i) })
	return length, ok
}

func (rs *rows) ColumnTypeNullable(i int) (nullable, ok bool) {
	ask(rs, func(r driver.RowsColumnTypeNullable) { nullable, ok = r.ColumnTypeNullable(i) })
	return nullable, ok
}

func (rs *rows) ColumnTypePrecisionScale(i int) (precision, scale int64, ok bool) {
	ask(rs, func(r driver.RowsColumnTypePrecisionScale) { precision, scale, ok = r.ColumnTypePrecisionScale(i) })
	return precision, scale, ok
}
