package dialect

import "errors"

const postgresReadOnly = `select (pg_is_in_recovery() or current_setting('default_transaction_read_only')::bool)::int`

// The drivers of PostgreSQL. Both stop a statement with a cancel request,
// whose secret key fits one session only.
var (
	Pgx = &Dialect{Database: PostgreSQL, Remote: true, ReadOnlyQuery: postgresReadOnly, StopsOnTimeout: true}
	Pq  = &Dialect{Database: PostgreSQL, Remote: true, ReadOnlyQuery: postgresReadOnly, LateBadConn: true}
)

// SQLState returns the code of a PostgreSQL server's error, or "".
func SQLState(err error) string {
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) {
		return coded.SQLState()
	}
	return ""
}

func postgresKind(err error) Kind {
	switch SQLState(err) {
	case "57014": // query_canceled
		return Cancelled
	case "25006": // read_only_sql_transaction
		return ReadOnly
	case "42P05", "26000": // duplicate_prepared_statement, invalid_sql_statement_name
		return PreparedMixup
	case "0A000": // feature_not_supported: "cached plan must not change result type"
		return StalePlan
	}
	return Other
}
