package virtual

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"strconv"
)

// This file calls a driver as database/sql would, whichever of the optional
// interfaces it has.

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

func exec(ctx context.Context, c driver.Conn, query string, args []driver.NamedValue) (result driver.Result, err error) {
	err = driver.ErrSkip
	switch execer := c.(type) {
	case driver.ExecerContext:
		if args, err = convert(c, nil, args); err == nil {
			result, err = execer.ExecContext(ctx, query, args)
		}
	case oldExecer:
		var values []driver.Value
		if values, err = positional(convert(c, nil, args)); err == nil {
			result, err = execer.Exec(query, values)
		}
	}
	if !errors.Is(err, driver.ErrSkip) {
		return result, err
	}
	s, err := prepare(ctx, c, query)
	if err != nil {
		return nil, err
	}
	defer s.Close()
	return execStmt(ctx, c, s, args)
}

// Query runs a query on a driver's connection. If that took a prepared
// statement, the caller must close it after the rows.
func Query(ctx context.Context, c driver.Conn, query string, args []driver.NamedValue) (result driver.Rows, s driver.Stmt, err error) {
	err = driver.ErrSkip
	switch queryer := c.(type) {
	case driver.QueryerContext:
		if args, err = convert(c, nil, args); err == nil {
			result, err = queryer.QueryContext(ctx, query, args)
		}
	case oldQueryer:
		var values []driver.Value
		if values, err = positional(convert(c, nil, args)); err == nil {
			result, err = queryer.Query(query, values)
		}
	}
	if !errors.Is(err, driver.ErrSkip) {
		return result, nil, err
	}
	if s, err = prepare(ctx, c, query); err != nil {
		return nil, nil, err
	}
	if result, err = queryStmt(ctx, c, s, args); err != nil {
		_ = s.Close()
		return nil, nil, err
	}
	return result, s, nil
}

// Ask returns, as text, the one number that a query of our own yields.
func Ask(ctx context.Context, c driver.Conn, query string) (string, error) {
	rows, stmt, err := Query(ctx, c, query, nil)
	if err != nil {
		return "", err
	}
	if stmt != nil {
		defer stmt.Close()
	}
	row := make([]driver.Value, 1)
	err = rows.Next(row)
	return fmt.Sprint(row[0]), errors.Join(err, rows.Close())
}

func prepare(ctx context.Context, c driver.Conn, query string) (driver.Stmt, error) {
	if preparer, ok := c.(driver.ConnPrepareContext); ok {
		return preparer.PrepareContext(ctx, query)
	}
	return c.Prepare(query)
}

func execStmt(ctx context.Context, c driver.Conn, s driver.Stmt, args []driver.NamedValue) (driver.Result, error) {
	args, err := convert(c, s, args)
	if execer, ok := s.(driver.StmtExecContext); ok && err == nil {
		return execer.ExecContext(ctx, args)
	}
	values, err := positional(args, err)
	if err != nil {
		return nil, err
	}
	return oldStmt(s).Exec(values)
}

func queryStmt(ctx context.Context, c driver.Conn, s driver.Stmt, args []driver.NamedValue) (driver.Rows, error) {
	args, err := convert(c, s, args)
	if queryer, ok := s.(driver.StmtQueryContext); ok && err == nil {
		return queryer.QueryContext(ctx, args)
	}
	values, err := positional(args, err)
	if err != nil {
		return nil, err
	}
	return oldStmt(s).Query(values)
}

func begin(ctx context.Context, c driver.Conn, opts driver.TxOptions) (driver.Tx, error) {
	if beginner, ok := c.(driver.ConnBeginTx); ok {
		return beginner.BeginTx(ctx, opts)
	}
	if sql.IsolationLevel(opts.Isolation) != sql.LevelDefault || opts.ReadOnly {
		return nil, errors.New("sql: driver does not support isolation levels or read-only transactions")
	}
	return oldBeginner(c).Begin()
}

func positional(args []driver.NamedValue, err error) ([]driver.Value, error) {
	values := make([]driver.Value, len(args))
	for i, arg := range args {
		if arg.Name != "" && err == nil {
			err = errors.New("sql: driver does not support the use of Named Parameters")
		}
		values[i] = arg.Value
	}
	return values, err
}

// convert turns arguments, in place, into what the driver takes. s may be nil.
func convert(c driver.Conn, s driver.Stmt, args []driver.NamedValue) ([]driver.NamedValue, error) {
	checker, ok := s.(driver.NamedValueChecker)
	if !ok {
		checker, _ = c.(driver.NamedValueChecker)
	}
	want := -1
	if s != nil {
		want = s.NumInput()
	}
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
