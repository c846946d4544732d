package dialect

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"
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
	// settings is a query for the session's defaults, from which plain makes a bracket.
	settings string
	plain    func(settings map[string]string) Bracket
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
		// A database or server that is read-only by default may have been demoted, and is left so.
		settings: `SELECT name, setting FROM pg_settings WHERE name = 'default_transaction_isolation'
			OR name = 'default_transaction_read_only' AND source IN ('client', 'session', 'user', 'database user')`,
		plain: plainPostgres,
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
				FROM information_schema.processlist WHERE IS_USED_LOCK(%s) GROUP BY instance`+AllRows,
				cases.String(), strangers, sessionLock(fleet, ""))
		},
		settings: "SHOW SESSION VARIABLES WHERE Variable_name IN ('" + strings.Join(slices.Sorted(maps.Keys(plainVariables)), "','") + "')",
		plain:    plainMySQL,
	},
}

// AllRows ends a SELECT, and overrides MySQL's sql_select_limit.
const AllRows = " LIMIT 1000000000"

// Bracket holds the statements, if any, to run before and after another.
type Bracket struct{ Before, After string }

// Plain returns the bracket in which a statement on conn autocommits, may write,
// and waits for a locked row, whatever the session's defaults are. The bracket
// leaves the session as it was. Most sessions need none, and get an empty one.
func (s *FleetSQL) Plain(ctx context.Context, conn *sql.Conn) (Bracket, error) {
	settings, err := queryMap[string](ctx, conn, s.settings)
	return s.plain(settings), err
}

// plainPostgres uses a transaction, since a pooler would hand a session's setting
// to other clients.
func plainPostgres(settings map[string]string) Bracket {
	switch {
	case settings["default_transaction_read_only"] == "on":
		return postgresTransaction(" READ WRITE")
	case settings["default_transaction_isolation"] != "read committed":
		return postgresTransaction("")
	}
	return Bracket{}
}

// postgresTransaction has a timeout that frees the rows of a process that freezes in it.
func postgresTransaction(mode string) Bracket {
	return Bracket{"BEGIN ISOLATION LEVEL READ COMMITTED" + mode + "; SET LOCAL idle_in_transaction_session_timeout = '1s'", "COMMIT"}
}

// LimitLockWait adds to a bracket from [FleetSQL.Plain], so that PostgreSQL gives
// up waiting for a lock by itself. Its backend does not notice that the client has
// left, and a pooler may drop the request to cancel.
func (f *Flavor) LimitLockWait(b Bracket, limit time.Duration) Bracket {
	if f == PostgresSQL {
		b = cmp.Or(b, postgresTransaction(""))
		b.Before += fmt.Sprintf("; SET LOCAL lock_timeout = %d", min(max(1, limit.Milliseconds()), math.MaxInt32))
	}
	return b
}

// plainVariables are the values that the table needs. A lone statement that
// commits at once does the same at each of MySQL's isolation levels.
var plainVariables = map[string]bool{"autocommit": true, "sql_safe_updates": false, "transaction_read_only": false, "tx_read_only": false}

// plainMySQL uses no transaction, which a frozen process would keep open.
func plainMySQL(settings map[string]string) Bracket {
	var set, reset []string
	for _, name := range slices.Sorted(maps.Keys(plainVariables)) {
		if value, has := settings[name]; has && (value == "ON") != plainVariables[name] {
			set = append(set, fmt.Sprintf("%s = %t", name, plainVariables[name]))
			reset = append(reset, fmt.Sprintf("%s = %t", name, !plainVariables[name]))
		}
	}
	if set == nil {
		return Bracket{}
	}
	return Bracket{"SET " + strings.Join(set, ", "), "SET " + strings.Join(reset, ", ")}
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
	shown, err := queryMap[int](ctx, conn, s.census(fleet, ids))
	return shown, noLabelsIfRefused(err)
}

// queryMap runs a query for keys and values, and leaves out a key that is NULL.
func queryMap[V int | string](ctx context.Context, conn *sql.Conn, query string) (map[string]V, error) {
	rows, err := conn.QueryContext(ctx, query)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	values := map[string]V{}
	for rows.Next() {
		var key sql.NullString
		var value V
		if err := rows.Scan(&key, &value); err != nil {
			return nil, err
		}
		if key.Valid {
			values[key.String] = value
		}
	}
	return values, rows.Err()
}

// ErrNoLabels matches the reason why a server's sessions cannot be labelled and counted.
var ErrNoLabels = errors.New("named locks are of no use here")

// CheckLabels returns an error that matches [ErrNoLabels] if the server behind
// conn refuses a fleet's labels or its census, or is a proxy that a label would hamper.
func (f *Flavor) CheckLabels(ctx context.Context, conn *sql.Conn, fleet string) error {
	if f != MySQLSQL {
		return nil
	}
	var comment string
	if err := conn.QueryRowContext(ctx, versionCommentQuery).Scan(&comment); err != nil {
		return err
	}
	if strings.Contains(comment, "ProxySQL") {
		return fmt.Errorf("%w: ProxySQL stops sharing a backend that takes one", ErrNoLabels)
	}
	// Vitess refuses this, and must not be sent a lock.
	if _, err := f.Fleet().Census(ctx, conn, fleet, nil); err != nil {
		return err
	}
	name := "'poolgate:" + rand.Text() + "'"
	_, err := conn.ExecContext(ctx, "DO GET_LOCK("+name+", 0), RELEASE_LOCK("+name+")")
	return noLabelsIfRefused(err)
}

// noLabelsIfRefused marks the errors of a server that has no named locks, or not
// in this form. Other errors may be temporary, and must not count as zero sessions.
func noLabelsIfRefused(err error) error {
	const (
		erParseError      = 1064
		erUnknownError    = 1105 // Percona XtraDB Cluster
		erNotSupportedYet = 1235 // MariaDB with Galera, and Vitess
		erSPDoesNotExist  = 1305 // no such function
	)
	switch MySQLNumber(err) {
	case erParseError, erUnknownError, erNotSupportedYet, erSPDoesNotExist:
		return fmt.Errorf("%w: %w", ErrNoLabels, err)
	}
	return err
}

// AccessDenied reports whether a statement failed for want of a privilege on a
// table or schema.
func AccessDenied(err error) bool {
	const insufficientPrivilege, erTableAccessDenied = "42501", 1142
	return SQLState(err) == insufficientPrivilege || MySQLNumber(err) == erTableAccessDenied
}
