package poolgatetest

import (
	"context"
	"database/sql/driver"
	"io"
)

// empty is every part of a driver for a database that has no rows.
type empty struct{}

func (empty) Connect(context.Context) (driver.Conn, error) { return empty{}, nil }
func (empty) Driver() driver.Driver                        { return empty{} }
func (empty) Open(string) (driver.Conn, error)             { return empty{}, nil }
func (empty) Close() error                                 { return nil }

func (empty) Begin() (driver.Tx, error)                                    { return empty{}, nil }
func (empty) BeginTx(context.Context, driver.TxOptions) (driver.Tx, error) { return empty{}, nil }
func (empty) Commit() error                                                { return nil }
func (empty) Rollback() error                                              { return nil }

func (empty) Prepare(string) (driver.Stmt, error)        { return empty{}, nil }
func (empty) NumInput() int                              { return -1 }
func (empty) CheckNamedValue(*driver.NamedValue) error   { return nil }
func (empty) Exec([]driver.Value) (driver.Result, error) { return empty{}, nil }
func (empty) Query([]driver.Value) (driver.Rows, error)  { return empty{}, nil }

func (empty) ExecContext(context.Context, []driver.NamedValue) (driver.Result, error) {
	return empty{}, nil
}

func (empty) QueryContext(context.Context, []driver.NamedValue) (driver.Rows, error) {
	return empty{}, nil
}

func (empty) LastInsertId() (int64, error) { return 1, nil }
func (empty) RowsAffected() (int64, error) { return 1, nil }
func (empty) Columns() []string            { return nil }
func (empty) Next([]driver.Value) error    { return io.EOF }
