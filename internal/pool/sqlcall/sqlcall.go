// Package sqlcall calls a driver as database/sql would, whichever of the
// optional interfaces it has.
package sqlcall

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"strconv"
)

// The forms that predate contexts, which some drivers still have alone.
type (
	oldExecer interface {
		Exec(string, []driver.Value) (driver.Result, error)
	}
	oldQueryer interface {
		Query(string, []driver.Value) (driver.Rows, error)
	}
	oldStmt interface {
		Exec([]driver.Value) (driver.Result, error)
		Query([]driver.Value) (driver.Rows, error)
	}
	oldBeginner     interface{ Begin() (driver.Tx, error) }
	columnConverter interface {
		ColumnConverter(int) driver.ValueConverter
	}
)

// Direct reports whether a driver runs any statement without preparing it.
func Direct(c driver.Conn) bool {
	switch c.(type) {
	case driver.ExecerContext, driver.QueryerContext, oldExecer, oldQueryer:
		return true
	}
	return false
}

// Check converts an argument of a statement that is not prepared.
func Check(c driver.Conn, arg *driver.NamedValue) (err error) {
	if checker, ok := c.(driver.NamedValueChecker); ok {
		if err := checker.CheckNamedValue(arg); !errors.Is(err, driver.ErrSkip) {
			return err
		}
	}
	arg.Value, err = driver.DefaultParameterConverter.ConvertValue(arg.Value)
	return err
}

// Exec runs a statement with converted arguments, or returns driver.ErrSkip.
func Exec(ctx context.Context, c driver.Conn, query string, args []driver.NamedValue) (driver.Result, error) {
	switch execer := c.(type) {
	case driver.ExecerContext:
		return execer.ExecContext(ctx, query, args)
	case oldExecer:
		values, err := positional(ctx, args)
		if err != nil {
			return nil, err
		}
		return execer.Exec(query, values)
	}
	return nil, driver.ErrSkip
}

// Query runs a query with converted arguments, or returns driver.ErrSkip.
func Query(ctx context.Context, c driver.Conn, query string, args []driver.NamedValue) (driver.Rows, error) {
	switch queryer := c.(type) {
	case driver.QueryerContext:
		return queryer.QueryContext(ctx, query, args)
	case oldQueryer:
		values, err := positional(ctx, args)
		if err != nil {
			return nil, err
		}
		return queryer.Query(query, values)
	}
	return nil, driver.ErrSkip
}

// Prepare prepares a statement.
func Prepare(ctx context.Context, c driver.Conn, query string) (driver.Stmt, error) {
	if preparer, ok := c.(driver.ConnPrepareContext); ok {
		return preparer.PrepareContext(ctx, query)
	}
	s, err := c.Prepare(query)
	if err == nil && ctx.Err() != nil {
		_ = s.Close()
		return nil, ctx.Err()
	}
	return s, err
}

// ExecStmt converts the arguments, in place, and runs a prepared statement.
func ExecStmt(ctx context.Context, c driver.Conn, s driver.Stmt, args []driver.NamedValue) (driver.Result, error) {
	args, err := convert(c, s, args)
	if err != nil {
		return nil, err
	}
	if execer, ok := s.(driver.StmtExecContext); ok {
		return execer.ExecContext(ctx, args)
	}
	values, err := positional(ctx, args)
	if err != nil {
		return nil, err
	}
	return oldStmt(s).Exec(values)
}

// QueryStmt is ExecStmt for a query.
func QueryStmt(ctx context.Context, c driver.Conn, s driver.Stmt, args []driver.NamedValue) (driver.Rows, error) {
	args, err := convert(c, s, args)
	if err != nil {
		return nil, err
	}
	if queryer, ok := s.(driver.StmtQueryContext); ok {
		return queryer.QueryContext(ctx, args)
	}
	values, err := positional(ctx, args)
	if err != nil {
		return nil, err
	}
	return oldStmt(s).Query(values)
}

// Begin starts a transaction.
func Begin(ctx context.Context, c driver.Conn, opts driver.TxOptions) (driver.Tx, error) {
	beginner, ok := c.(driver.ConnBeginTx)
	switch {
	case ok:
		return beginner.BeginTx(ctx, opts)
	case sql.IsolationLevel(opts.Isolation) != sql.LevelDefault:
		return nil, errors.New("sql: driver does not support non-default isolation level")
	case opts.ReadOnly:
		return nil, errors.New("sql: driver does not support read-only transactions")
	}
	tx, err := oldBeginner(c).Begin()
	if err == nil && ctx.Err() != nil {
		_ = tx.Rollback()
		return nil, ctx.Err()
	}
	return tx, err
}

// Session runs statements of our own, which have no arguments.
type Session struct{ Conn driver.Conn }

// Exec implements dialect.Session.
func (s Session) Exec(ctx context.Context, statement string) error {
	if _, err := Exec(ctx, s.Conn, statement, nil); !errors.Is(err, driver.ErrSkip) {
		return err
	}
	_, err := s.Ask(ctx, statement)
	return err
}

// Ask implements dialect.Session.
func (s Session) Ask(ctx context.Context, query string) ([]string, error) {
	rows, err := Query(ctx, s.Conn, query, nil)
	if errors.Is(err, driver.ErrSkip) {
		var stmt driver.Stmt
		if stmt, err = Prepare(ctx, s.Conn, query); err == nil {
			defer stmt.Close()
			rows, err = QueryStmt(ctx, s.Conn, stmt, nil)
		}
	}
	if err != nil {
		return nil, err
	}
	values := make([]driver.Value, len(rows.Columns()))
	if err = rows.Next(values); errors.Is(err, io.EOF) {
		return nil, rows.Close()
	}
	row := make([]string, len(values))
	for i, value := range values {
		var text sql.NullString
		_ = text.Scan(value) // any value of a driver can be text
		row[i] = text.String
	}
	return row, errors.Join(err, rows.Close())
}

func positional(ctx context.Context, args []driver.NamedValue) ([]driver.Value, error) {
	values := make([]driver.Value, len(args))
	for i, arg := range args {
		if arg.Name != "" {
			return nil, errors.New("sql: driver does not support the use of Named Parameters")
		}
		values[i] = arg.Value
	}
	return values, ctx.Err()
}

// convert turns arguments, in place, into what the driver takes.
func convert(c driver.Conn, s driver.Stmt, args []driver.NamedValue) ([]driver.NamedValue, error) {
	checker, ok := s.(driver.NamedValueChecker)
	if !ok {
		checker, _ = c.(driver.NamedValueChecker)
	}
	want := s.NumInput()
	kept := args[:0]
	for _, arg := range args {
		arg.Ordinal = len(kept) + 1
		kept = append(kept, arg)
		last := &kept[len(kept)-1]
		err := driver.ErrSkip
		if checker != nil {
			err = checker.CheckNamedValue(last)
		}
		if errors.Is(err, driver.ErrSkip) {
			last.Value, err = convertPlain(s, want, *last)
		}
		if errors.Is(err, driver.ErrRemoveArgument) {
			kept = kept[:len(kept)-1]
		} else if err != nil {
			return nil, fmt.Errorf("sql: converting argument %s type: %w", describe(arg), err)
		}
	}
	if want >= 0 && len(kept) != want {
		return nil, fmt.Errorf("sql: expected %d arguments, got %d", want, len(kept))
	}
	return kept, nil
}

func convertPlain(s driver.Stmt, want int, arg driver.NamedValue) (value driver.Value, err error) {
	columns, ok := s.(columnConverter)
	if !ok || want >= 0 && arg.Ordinal > want {
		return driver.DefaultParameterConverter.ConvertValue(arg.Value)
	}
	if _, ok := arg.Value.(driver.Valuer); ok {
		if arg.Value, err = driver.DefaultParameterConverter.ConvertValue(arg.Value); err != nil {
			return nil, err
		}
	}
	return columns.ColumnConverter(arg.Ordinal - 1).ConvertValue(arg.Value)
}

func describe(arg driver.NamedValue) string {
	if arg.Name != "" {
		return fmt.Sprintf("with name %q", arg.Name)
	}
	return "$" + strconv.Itoa(arg.Ordinal)
}
