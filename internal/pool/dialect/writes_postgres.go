package dialect

import (
	"context"
	"errors"
	"reflect"
	"strings"
)

// PostgresSQL is the flavor of PostgreSQL.
var PostgresSQL = &Flavor{
	Name:           "postgres",
	WritableCTE:    true,
	ForceIndexes:   "SELECT set_config(name, 'off', true) FROM unnest(ARRAY['enable_seqscan', 'enable_bitmapscan', 'enable_sort', 'jit']) AS name",
	DeleteSome:     "DELETE FROM %[1]s WHERE ctid = ANY(ARRAY(SELECT ctid FROM %[1]s WHERE %[2]s LIMIT %[3]d FOR UPDATE SKIP LOCKED))",
	TableComment:   "SELECT COALESCE(obj_description(to_regclass($1), 'pg_class'), '')",
	LockMigrations: "SELECT pg_advisory_xact_lock(8101816766044402789)", // "poolgate" in ASCII
	numbered:       true,
	positions:      postgresPosition,
	words: map[string]string{
		"now":             "statement_timestamp()",
		"after":           "(statement_timestamp() + CAST(? AS bigint) * interval '1 microsecond')",
		"micros":          "CAST(extract(epoch FROM %) * 1000000 AS bigint)",
		"nowMicros":       "CAST(extract(epoch FROM statement_timestamp()) * 1000000 AS bigint)",
		"deleteByPrimary": "DELETE FROM %",
		"index":           "",
		// With a plain =, the planner drops the column from an ORDER BY and may
		// then walk another index past every row that differs in it.
		"same": "= ANY(ARRAY[%])",
		// The row is locked although it is not updated, so concurrent writers
		// queue without a serialization failure.
		"relock": "ON CONFLICT (%) DO UPDATE SET touches = 0 WHERE false",
		"ids":    "= ANY(CAST(? AS bigint[]))",
	},
}

const (
	postgresUndefinedTable = "42P01"

	pgxConnClosed       = "conn closed"
	pgxPoolClosed       = "closed pool"
	pgxConnectFailed    = "failed to connect to `"
	pgxCommitRollback   = "commit unexpectedly resulted in rollback"
	pqFailedTransaction = "pq: could not complete operation in a failed transaction"
)

// pqWriteFailed knows the error of a write during lib/pq's login, which hides the network's.
func pqWriteFailed(err error) bool { return reflect.TypeOf(err).String() == "*pq.safeRetryError" }

func postgresFailure(state string, err error) Failure {
	switch state {
	case "40001", "40P01": // serialization_failure, deadlock_detected
		return FailureConflict
	case "57014", "55P03", "25P03", "25P04": // query_canceled, lock_not_available, and the two transaction timeouts
		return FailureTimeout
	case "53300", "57P03", "08001": // too_many_connections, cannot_connect_now, unable to connect
		return FailureConnect
	case "57P01", "57P02", "57P05", "08000", "08003", "08006": // shutdown, crash, idle_session_timeout, connection failures
		return FailureLost
	}
	return PgBouncerFailure(err)
}

func postgresCommitRefused(state string) bool {
	// A lost session, a cancel, a full disk or a fault in the server can come
	// after the commit record is written. 40003 says so in as many words.
	for _, class := range []string{"08", "53", "57", "58", "XX", "25P03", "25P04", "40003"} {
		if strings.HasPrefix(state, class) {
			return false
		}
	}
	return true
}

// postgresPositionQuery takes a primary's timeline from the name of its WAL
// file. A standby has no function for its own. Its WAL receiver shows it at once,
// but only to members of pg_read_all_stats; the control file shows it to anyone,
// by the next restartpoint.
const postgresPositionQuery = `SELECT CAST(system_identifier AS text), pg_is_in_recovery(),
	CAST(CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END - '0/0' AS bigint),
	CASE WHEN pg_is_in_recovery() THEN greatest(
		(SELECT received_tli FROM pg_stat_wal_receiver),
		(SELECT timeline_id FROM pg_control_checkpoint()),
		(SELECT min_recovery_end_timeline FROM pg_control_recovery()))
	ELSE CAST(CAST('x' || left(pg_walfile_name(pg_current_wal_flush_lsn()), 8) AS bit(32)) AS int) END
	FROM pg_control_system()`

// postgresPosition names the cluster as the source, so that a replica of some
// other primary never counts as fresh.
func postgresPosition(ctx context.Context, query QueryRow, replica bool) (Position, error) {
	var (
		cluster          string
		recovering       bool
		offset, timeline int64
	)
	err := query(ctx, postgresPositionQuery, &cluster, &recovering, &offset, &timeline)
	switch {
	case err != nil:
		return Position{}, err
	case replica && !recovering:
		return Position{}, errors.New("the server is not a standby")
	case !replica && recovering:
		return Position{}, errors.New("the primary is a standby")
	}
	return Position{changes: changeSet{cluster: {{last: uint64(max(offset, 0))}}}, timeline: timeline}, nil
}
