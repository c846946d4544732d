package dialect

import (
	"errors"
	"reflect"
)

// MariaDB 12 makes read_only an enum, whose text is 0 as a number. Before that
// it is 0 or 1.
var mysql = &Dialect{
	Database:      MySQL,
	Remote:        true,
	ChecksContext: true,
	ReadOnlyQuery: "select concat(@@global.read_only) not in ('0', 'OFF') or concat(@@global.innodb_read_only) not in ('0', 'OFF')",
}

// Error numbers of MySQL and MariaDB.
const (
	erCheckRead             = 1020 // under innodb_snapshot_isolation
	erDBAccessDenied        = 1044
	erAccessDenied          = 1045
	erUnknownVariable       = 1193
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
