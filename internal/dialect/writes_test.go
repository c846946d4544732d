package dialect

import (
	"fmt"
	"testing"

	mysqldriver "github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/lib/pq"
)

func TestDriversSentinelsAreKnownByTheirText(t *testing.T) {
	for _, err := range []error{mysqldriver.ErrInvalidConn, pgconn.ErrConnClosed} {
		if got := FailureOf(fmt.Errorf("%w and %w", errUnknownServer, err)); got != FailureLost {
			t.Errorf("%v: got failure %d, want a lost session", err, got)
		}
	}
	for _, err := range []error{pgx.ErrTxCommitRollback, pq.ErrInFailedTransaction} {
		if !CommitOfFailedTx(err) {
			t.Errorf("%v is not recognised", err)
		}
	}
}

func TestOnlyAnAnswerProvesThatACommitFailed(t *testing.T) {
	for err, want := range map[error]bool{
		&pgconn.PgError{Code: "40001"}:        true,
		&pq.Error{Code: "23505"}:              true,
		&pgconn.PgError{Code: "57P01"}:        false,
		&pgconn.PgError{Code: "57014"}:        false,
		&pgconn.PgError{Code: "40003"}:        false,
		&pgconn.PgError{Code: "08P01"}:        false,
		&mysqldriver.MySQLError{Number: 1213}: true,
		&mysqldriver.MySQLError{Number: 1205}: true,
		&mysqldriver.MySQLError{Number: 1180}: false,
		&mysqldriver.MySQLError{Number: 1317}: false,
		mysqldriver.ErrInvalidConn:            false,
		pgconn.ErrConnClosed:                  false,
	} {
		if got := CommitRefused(err); got != want {
			t.Errorf("%v: got %v, want %v", err, got, want)
		}
	}
}

func TestPositionCovers(t *testing.T) {
	for _, c := range []struct {
		parse            func(string) (Position, error)
		replica, primary string
		want             bool
	}{
		{parseMariaDBPosition, "0-2-10,1-1-5", "0-1-9,1-1-5", true},
		{parseMariaDBPosition, "0-1-10", "0-1-9,1-1-5", false},
		{parseMariaDBPosition, "", "0-1-1", false},
		{parseMySQLPosition, "a:1-10,\nb:1", "a:1-9,\nb:1", true},
		{parseMySQLPosition, "a:1-4:6-10", "a:1-9", false}, // applied out of order
		{parseMySQLPosition, "a:1-4:6-10", "a:1-4:6-9", true},
		{parseMySQLPosition, "a:1-9", "a:1-4:tag:1-2", false},
		{parseMySQLPosition, "a:1-9:tag:1-3", "a:1-4:tag:1-2", true},
	} {
		replica, err := c.parse(c.replica)
		primary, err2 := c.parse(c.primary)
		if err != nil || err2 != nil || replica.Covers(primary) != c.want {
			t.Errorf("%q covers %q: want %v (%v, %v)", c.replica, c.primary, c.want, err, err2)
		}
	}
	for _, parse := range []func(string) (Position, error){parseMariaDBPosition, parseMySQLPosition} {
		if _, err := parse("garbage"); err == nil {
			t.Error("garbage was read as a position")
		}
	}
}
