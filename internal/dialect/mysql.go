package dialect

import (
	"context"
	"crypto/rand"
	"database/sql/driver"
	"errors"
	"reflect"
	"time"
)

var mysql = &Dialect{
	Database:      MySQL,
	Remote:        true,
	ReadOnlyQuery: "select @@global.read_only + 0 <> 0 or @@global.innodb_read_only + 0 <> 0",
	IDQuery:       "select connection_id()",
	Mark:          markMySQL,
}

// Error numbers of MySQL and MariaDB.
const (
	erCheckRead             = 1020 // under innodb_snapshot_isolation
	erNoSuchThread          = 1094
	erLockWaitTimeout       = 1205
	erLockTableFull         = 1206
	erLockDeadlock          = 1213
	erOptionPreventsStmt    = 1290
	erCantExecuteInReadOnly = 1792
	erReadOnlyMode          = 1836
)

// TimeoutEndsTxQuery returns one row holding 0 if a lock wait timeout takes back
// only its own statement.
const TimeoutEndsTxQuery = "select @@innodb_rollback_on_timeout + 0"

const firstPoll, slowestPoll = time.Millisecond, 100 * time.Millisecond

// MySQLNumber returns the number of a MySQL server's error, or 0.
func MySQLNumber(err error) int {
	for ; err != nil; err = errors.Unwrap(err) {
		if joined, ok := err.(interface{ Unwrap() []error }); ok {
			for _, part := range joined.Unwrap() {
				if n := MySQLNumber(part); n != 0 {
					return n
				}
			}
		}
		if v := reflect.Indirect(reflect.ValueOf(err)); v.Kind() == reflect.Struct && v.Type().Name() == "MySQLError" {
			if number := v.FieldByName("Number"); number.CanUint() {
				return int(number.Uint())
			}
		}
	}
	return 0
}

func mysqlKind(err error) Kind {
	switch MySQLNumber(err) {
	case erOptionPreventsStmt, erCantExecuteInReadOnly, erReadOnlyMode:
		return ReadOnly
	case erLockDeadlock, erCheckRead, erLockTableFull:
		return TxEnded
	case erLockWaitTimeout:
		return TxMayHaveEnded
	}
	return Other
}

// markMySQL has the session take a lock with a name that no other session has.
// Connection ids repeat across servers, so behind a proxy or after a failover a
// remembered id could be a stranger's. The server itself resolves the name,
// within the KILL statement.
func markMySQL(ctx context.Context, conn driver.ExecerContext) (Killer, error) {
	name := "'poolgate:" + rand.Text() + "'"
	if _, err := conn.ExecContext(ctx, "DO GET_LOCK("+name+", 0)", nil); err != nil {
		return nil, err
	}
	return func(ctx context.Context, control Execer) error {
		// A session that has not seen its socket close survives KILL QUERY,
		// with its transaction and locks.
		kill := "KILL QUERY "
		for pause := firstPoll; ; pause = min(2*pause, slowestPoll) {
			_, err := control.ExecContext(ctx, kill+"IS_USED_LOCK("+name+")")
			if MySQLNumber(err) == erNoSuchThread {
				return nil
			}
			if err != nil {
				return err
			}
			kill = "KILL CONNECTION "
			time.Sleep(pause)
		}
	}, nil
}
