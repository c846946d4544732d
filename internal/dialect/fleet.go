package dialect

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
)

// FleetSQL holds what differs in the SQL of package fleet's table. The
// statements are templates for [Flavor.SQL].
type FleetSQL struct {
	// Create makes the table poolgate_fleet if it is missing.
	Create string
	// NowMillis is the server's clock in milliseconds since 1970.
	NowMillis string
	// Replace follows an INSERT into that table, and overwrites a row with the same name.
	Replace string
	// InsertNew takes a name and a value, and affects no row if the name exists.
	InsertNew string

	census func(fleet string, known []string) string
}

var fleetSQL = map[*Flavor]*FleetSQL{
	PostgresSQL: {
		Create: `CREATE TABLE IF NOT EXISTS poolgate_fleet (name text COLLATE "C" PRIMARY KEY, ` +
			`value text NOT NULL, expires_ms bigint NOT NULL DEFAULT 0) WITH (fillfactor = 20)`,
		NowMillis: "(extract(epoch FROM statement_timestamp()) * 1000)::bigint",
		Replace:   "ON CONFLICT (name) DO UPDATE SET value = excluded.value, expires_ms = excluded.expires_ms",
		InsertNew: "INSERT INTO poolgate_fleet (name, value) VALUES (?, ?) ON CONFLICT DO NOTHING",
		// Every user can read these two columns of every session.
		census: func(fleet string, known []string) string {
			return fmt.Sprintf(`SELECT id, count(*) FROM (
				SELECT substring(application_name FROM '%s:([0-9a-f]+)$') AS id, datname FROM pg_stat_activity) AS sessions
				WHERE id IS NOT NULL AND (datname = current_database() OR id IN ('%s')) GROUP BY id`,
				fleetLabel(fleet), strings.Join(known, "','"))
		},
	},
	MySQLSQL: {
		Create: "CREATE TABLE IF NOT EXISTS poolgate_fleet (name varbinary(255) PRIMARY KEY, " +
			"value mediumblob NOT NULL, expires_ms bigint NOT NULL DEFAULT 0) ENGINE = InnoDB",
		NowMillis: "TIMESTAMPDIFF(MICROSECOND, '1970-01-01 00:00:00', UTC_TIMESTAMP(6)) DIV 1000",
		Replace:   "ON DUPLICATE KEY UPDATE value = VALUES(value), expires_ms = VALUES(expires_ms)",
		InsertNew: "INSERT IGNORE INTO poolgate_fleet (name, value) VALUES (?, ?)",
		// Locks cannot be listed, only asked for by name.
		census: func(fleet string, known []string) string {
			var cases strings.Builder
			for _, id := range known {
				fmt.Fprintf(&cases, "WHEN IS_USED_LOCK(%s) THEN '%s' ", sessionLock(fleet, id), id)
			}
			return fmt.Sprintf(`SELECT CASE %sWHEN db <=> DATABASE() THEN '%s' END AS instance, count(*)
				FROM information_schema.processlist WHERE IS_USED_LOCK(%s) GROUP BY instance`,
				cases.String(), strangers, sessionLock(fleet, ""))
		},
	},
}

// strangers stands for all the instances that a MySQL census was not told of.
const strangers = "0"

// Fleet returns the flavor's SQL for package fleet.
func (f *Flavor) Fleet() *FleetSQL { return fleetSQL[f] }

func fleetLabel(fleet string) string { return "poolgate:" + fleet }

// sessionLock is an expression for a lock's name, given a session's id.
func sessionLock(fleet, instance string) string {
	return fmt.Sprintf("CONCAT('%s:%s:', id)", fleetLabel(fleet), instance)
}

// FleetLabel returns the statement that marks a session as that of one instance
// of a fleet, or "" if the database has no way to show that. The two ids are in
// lower-case hex, and have at most 20 digits together.
func (d *Dialect) FleetLabel(fleet, instance string) string {
	switch d.Database {
	case PostgreSQL:
		// The server keeps 63 bytes. PgBouncer carries this setting to whichever
		// backend serves the client.
		return fmt.Sprintf("SELECT set_config('application_name', ltrim(left(current_setting('application_name'), 32) || ' %s:%s'), false)",
			fleetLabel(fleet), instance)
	case MySQL:
		return fmt.Sprintf("DO (SELECT GET_LOCK(%s, 0) + GET_LOCK(%s, 0) FROM (SELECT CONNECTION_ID() AS id) AS me)",
			sessionLock(fleet, instance), sessionLock(fleet, ""))
	default:
		return ""
	}
}

// Census counts the sessions that [Dialect.FleetLabel] has marked, by instance.
// Instances that are not among known count only in the current database, since
// a fleet in another may have the same name.
func (s *FleetSQL) Census(ctx context.Context, conn *sql.Conn, fleet string, known []string) (map[string]int, error) {
	var ids []string
	for _, id := range known {
		// They come from the store, and go into the statement's text.
		if id != "" && len(id) <= 20 && strings.Trim(id, "0123456789abcdef") == "" {
			ids = append(ids, id)
		}
	}
	rows, err := conn.QueryContext(ctx, s.census(fleet, ids))
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	shown := map[string]int{}
	for rows.Next() {
		var id sql.NullString
		var n int
		if err := rows.Scan(&id, &n); err != nil {
			return nil, err
		}
		if id.Valid {
			shown[id.String] = n
		}
	}
	return shown, rows.Err()
}

// AccessDenied reports whether a statement failed for want of a privilege on a
// table or schema.
func AccessDenied(err error) bool {
	const insufficientPrivilege, erTableAccessDenied = "42501", 1142
	return SQLState(err) == insufficientPrivilege || MySQLNumber(err) == erTableAccessDenied
}
