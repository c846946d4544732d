package dialect

import (
	"reflect"
)

// read_only is compared as text. In MariaDB 12 it is an enum, and each of its
// names would convert to the number 0.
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

// versionCommentQuery detects a proxy: ProxySQL and Vitess answer this exact
// text themselves.
const versionCommentQuery = "select @@version_comment limit 1"

// TimeoutEndsTxQuery returns 1 if a lock wait timeout rolls back the whole
// transaction, and 0 if it rolls back only its statement.
const TimeoutEndsTxQuery = "select @@innodb_rollback_on_timeout + 0"

// MySQLNumber returns the number of a MySQL server's error, or 0.
func MySQLNumber(err error) (number int) {
	anyCause(err, func(cause error) bool {
		if v := reflect.Indirect(reflect.ValueOf(cause)); v.Kind() == reflect.Struct && v.Type().Name() == "MySQLError" {
			if field := v.FieldByName("Number"); field.CanUint() {
				number = int(field.Uint())
			}
		}
		return number != 0
	})
	return number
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
