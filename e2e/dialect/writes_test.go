package dialect_test

import (
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	mysqldriver "github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/lib/pq"

	. "github.com/poolgate/poolgate/internal/pool/dialect"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestDriversSentinelsAreKnownByTheirText(t *testing.T) {
	for _, err := range []error{mysqldriver.ErrInvalidConn, pgconn.ErrConnClosed} {
		Equal(t, err.Error(), FailureOf(fmt.Errorf("%w and %w", errors.New("another"), err)), FailureLost)
	}
	for _, err := range []error{pgx.ErrTxCommitRollback, pq.ErrInFailedTransaction} {
		if !CommitOfFailedTx(err) {
			t.Errorf("%v is not recognised", err)
		}
	}
}

// failingWrites dials connections whose nth write finds its deadline passed.
type failingWrites struct {
	net.Conn
	n int
}

func (f failingWrites) Dial(network, address string) (_ net.Conn, err error) {
	f.Conn, err = net.Dial(network, address)
	return &f, err
}

func (f failingWrites) DialTimeout(network, address string, _ time.Duration) (net.Conn, error) {
	return f.Dial(network, address)
}

func (f *failingWrites) Write(p []byte) (int, error) {
	if f.n--; f.n == 0 {
		_ = f.SetDeadline(time.Unix(1, 0)) // the write reports any error
	}
	return f.Conn.Write(p)
}

func TestALoginThatFailsAtAnyWriteIsALostConnection(t *testing.T) {
	dsn := testdb.Postgres(t).DSN()
	for i, write := range []string{"the startup message", "the choice of SCRAM", "the proof of the password"} {
		_, err := pq.DialOpen(failingWrites{n: i + 1}, dsn)
		Equal(t, fmt.Sprintf("%s (%v)", write, err), FailureOf(err), FailureLost)
	}
}

func TestCodesWithSeveralMeaningsAreToldApartByTheirText(t *testing.T) {
	for message, want := range map[string]Failure{
		"no more connections allowed (max_client_conn)":                                                        FailureConnect,
		"client connections exceeded (max_db_client_connections)":                                              FailureConnect,
		"server login has been failing, try again later (server_login_retry)":                                  FailureConnect,
		"server login has been failing, cached error: connect failed (server_login_retry)":                     FailureConnect,
		`server login has been failing, cached error: password authentication failed for user "a" (server_log`: FailurePermanent,
		"the database system is starting up":                                                                   FailureConnect,
		"query_wait_timeout":                                                                                   FailureConnect,
		"query timeout":                                                                                        FailureTimeout,
		"server conn crashed?":                                                                                 FailureLost,
		"SASL authentication failed":                                                                           FailurePermanent,
		"no such database: shop":                                                                               FailurePermanent,
		"transaction blocks not allowed in statement pooling mode":                                             FailurePermanent,
		`bind message supplies 1 parameters, but prepared statement "" requires 2`:                             FailurePermanent,
	} {
		for _, err := range []error{&pgconn.PgError{Code: "08P01", Message: message}, &pq.Error{Code: "08P01", Message: message}} {
			Equal(t, err.Error(), FailureOf(fmt.Errorf("after a query timeout: %w", err)), want)
		}
	}
	for err, want := range map[error]Failure{
		&pgconn.PgError{Code: "P0001", Message: "server conn crashed?"}:                                                       FailurePermanent,
		&mysqldriver.MySQLError{Number: 1226, Message: "User 'a' has exceeded the 'max_user_connections' resource"}:           FailureConnect,
		&mysqldriver.MySQLError{Number: 1226, Message: "User 'a' has exceeded the 'max_updates' resource"}:                    FailurePermanent,
		&mysqldriver.MySQLError{Number: 4031, Message: "The client was disconnected by the server because of inactivity."}:    FailureLost,
		&mysqldriver.MySQLError{Number: 4031, Message: "Referenced trigger 'a' for the given action time and event type ..."}: FailurePermanent,
	} {
		Equal(t, err.Error(), FailureOf(err), want)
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
		Equal(t, err.Error(), CommitRefused(err), want)
	}
}
