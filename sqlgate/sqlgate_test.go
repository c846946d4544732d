package sqlgate_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"io"
	"os/exec"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/sqlgate"
)

// echo is a driver with none of the optional interfaces. A query returns its argument.
type (
	echo     struct{}
	echoStmt struct{}
	echoRows struct{ left []driver.Value }
)

func (echo) Open(string) (driver.Conn, error)    { return echo{}, nil }
func (echo) Prepare(string) (driver.Stmt, error) { return echoStmt{}, nil }
func (echo) Begin() (driver.Tx, error)           { return echo{}, nil }
func (echo) Close() error                        { return nil }
func (echo) Commit() error                       { return nil }
func (echo) Rollback() error                     { return nil }

func (echoStmt) Close() error                                   { return nil }
func (echoStmt) NumInput() int                                  { return 1 }
func (echoStmt) Exec([]driver.Value) (driver.Result, error)     { return driver.RowsAffected(7), nil }
func (echoStmt) Query(args []driver.Value) (driver.Rows, error) { return &echoRows{args}, nil }

func (*echoRows) Columns() []string { return []string{"echo"} }
func (*echoRows) Close() error      { return nil }
func (r *echoRows) Next(dest []driver.Value) error {
	if copy(dest, r.left) == 0 {
		return io.EOF
	}
	r.left = nil
	return nil
}

func init() { sql.Register("echo", echo{}) }

func TestMinimalDriverWorksAndClosingItsHandleLeavesNothingRunning(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	pool, err := sqlgate.Open("echo", "", poolgate.Config{})
	if err != nil {
		t.Fatal(err)
	}
	db := pool.DB()
	tx, err := db.Begin()
	if err != nil {
		t.Fatal(err)
	}
	var got any
	if err := tx.QueryRow("q", int8(5)).Scan(&got); err != nil || got != int64(5) {
		t.Errorf("got %#v, %v; want the argument as an int64", got, err)
	}
	if _, err := db.Exec("q", sql.Named("n", 1)); err == nil {
		t.Error("a named argument was passed as positional")
	}
	if _, err := db.BeginTx(t.Context(), &sql.TxOptions{ReadOnly: true}); err == nil {
		t.Error("ReadOnly was ignored")
	}
	if err := db.Close(); err != nil || sqlgate.GateOf(db) != nil {
		t.Errorf("Close: %v, gate %p", err, sqlgate.GateOf(db))
	}
	// As in database/sql, work that has started may finish.
	if err := tx.Commit(); err != nil {
		t.Error(err)
	}
}

func TestNoDriverIsCompiledIn(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}", ".").Output()
	if err != nil {
		t.Fatal(err)
	}
	for _, module := range strings.Fields(string(out)) {
		if module != "github.com/poolgate/poolgate" {
			t.Errorf("sqlgate depends on %s", module)
		}
	}
}

// unsent is a driver that calls back, and then reports that it has sent nothing.
type unsent struct {
	timedConn
	before func()
}

func (d unsent) Connect(context.Context) (driver.Conn, error) { return d, nil }
func (unsent) Driver() driver.Driver                          { return echo{} }

func (d unsent) ExecContext(context.Context, string, []driver.NamedValue) (driver.Result, error) {
	d.before()
	return nil, driver.ErrBadConn
}

func TestAContextThatEndsInTheLastTryGivesItsOwnError(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	tries := 3 // database/sql makes that many
	pool := Got(sqlgate.New(unsent{before: func() {
		if tries--; tries == 0 {
			cancel()
		}
	}}, poolgate.Config{MaxConns: 1}))
	defer pool.Close()
	_, err := pool.DB().ExecContext(ctx, "update t set n = 1")
	Is(t, err, context.Canceled)
}
