package dialect

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// MySQLSQL is the flavor of MySQL and MariaDB.
var MySQLSQL = &Flavor{
	Name:               "mysql",
	LeavesTxOnDeadlock: true,
	DeleteSome:         "DELETE FROM %s WHERE %s LIMIT %d",
	TableComment:       "SELECT table_comment FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = ?",
	positions:          mysqlPosition,
	words: map[string]string{
		"now":       "UTC_TIMESTAMP(6)",
		"after":     "(UTC_TIMESTAMP(6) + INTERVAL ? MICROSECOND)",
		"micros":    "TIMESTAMPDIFF(MICROSECOND, '1970-01-01 00:00:00', %)",
		"nowMicros": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01 00:00:00', UTC_TIMESTAMP(6))",
		// InnoDB locks the rows that it scans, and would scan all of a small table.
		"index":           "FORCE INDEX (%)",
		"deleteByPrimary": "DELETE % FROM % FORCE INDEX (PRIMARY)",
		"same":            "= %",
		// A row that changes counts as two affected rows. One that does not
		// would count as one under clientFoundRows, just like an insert.
		"relock": "ON DUPLICATE KEY UPDATE touches = touches + 1",
		"ids":    "IN (?)",
	},
}

const (
	mysqlNoSuchTable = 1146
	mysqlInvalidConn = "invalid connection"
)

// mysqlFailure needs the message where one number has several meanings.
func mysqlFailure(number int, message string) Failure {
	switch number {
	case 1213, 1020, 3101: // deadlock, row changed under snapshot isolation, rolled back by the replication group
		return FailureConflict
	case 1205, 3572, 1317, 1969, 3024: // lock wait, NOWAIT, KILL QUERY, and the statement timeouts of MariaDB and MySQL
		return FailureTimeout
	case 1040, 1203, 1135: // too many connections, in all or for the user; no thread for another
		return FailureConnect
	case 1226: // a limit of the account; its hourly quotas outlast any retry
		if strings.Contains(message, "'max_user_connections'") {
			return FailureConnect
		}
	case 1053, 1927, 3169, 1158, 1159, 1160, 1161: // shutting down, killed on MariaDB and MySQL, the server's network errors
		return FailureLost
	case 4031: // closed as idle on MySQL, but a missing trigger on MariaDB
		if strings.Contains(message, "inactivity") {
			return FailureLost
		}
	}
	return FailurePermanent
}

func mysqlCommitRefused(number int) bool {
	switch number {
	case erOptionPreventsStmt, erLockWaitTimeout, erLockTableFull, 4060: // the last is MariaDB's ER_ROLLBACK_ONLY
		return true
	}
	return mysqlFailure(number, "") == FailureConflict
}

// mysqlPosition reads GTIDs, which need no privilege and, unlike a replica's
// own estimate of its lag, cannot look fresh while its link is silent.
func mysqlPosition(ctx context.Context, query QueryRow, replica bool) (Position, error) {
	var (
		version string
		logging bool
	)
	if err := query(ctx, "SELECT version(), @@log_bin", &version, &logging); err != nil {
		return Position{}, err
	}
	if !replica && !logging {
		return Position{}, errors.New("the primary keeps no binary log; turn on log_bin")
	}
	if strings.Contains(version, "MariaDB") {
		var applied, logged, history string
		err := query(ctx, "SELECT @@global.gtid_slave_pos, @@global.gtid_binlog_pos, @@global.gtid_binlog_state", &applied, &logged, &history)
		switch {
		case err != nil:
			return Position{}, err
		case replica:
			return parseMariaDBPosition(applied, "")
		}
		// What a primary applied before its promotion need not be in its own log.
		return parseMariaDBPosition(logged+","+applied, history+","+applied)
	}
	var mode, set string
	if err := query(ctx, "SELECT @@global.gtid_mode, @@global.gtid_executed", &mode, &set); err != nil {
		return Position{}, err
	}
	if mode != "ON" {
		return Position{}, fmt.Errorf("gtid_mode is %s; want ON", mode)
	}
	return parseMySQLPosition(set)
}

func gtidEntries(set string) []string { return strings.Fields(strings.ReplaceAll(set, ",", " ")) }

// mariaDBGTID is domain-server-sequence. The server is part of the source: after
// a failover, the new primary reuses the sequence numbers that it never got.
type mariaDBGTID struct{ domain, server, sequence uint64 }

func (g mariaDBGTID) addTo(set changeSet) {
	source := fmt.Sprint(g.domain, "-", g.server)
	set[source] = append(set[source], changeRange{last: g.sequence})
}

func parseMariaDBGTIDs(set string) ([]mariaDBGTID, error) {
	var gtids []mariaDBGTID
	for _, entry := range gtidEntries(set) {
		var g mariaDBGTID
		if _, err := fmt.Sscanf(entry, "%d-%d-%d", &g.domain, &g.server, &g.sequence); err != nil {
			return nil, fmt.Errorf("GTID %q: %w", entry, err)
		}
		gtids = append(gtids, g)
	}
	return gtids, nil
}

// parseMariaDBPosition takes the highest GTID of each domain in latest as the
// position, and those in earlier as what led to it.
func parseMariaDBPosition(latest, earlier string) (Position, error) {
	candidates, errLatest := parseMariaDBGTIDs(latest)
	history, errEarlier := parseMariaDBGTIDs(earlier)
	highest := map[uint64]mariaDBGTID{}
	for _, g := range candidates {
		if g.sequence > highest[g.domain].sequence {
			highest[g.domain] = g
		}
	}
	p := Position{changes: changeSet{}, earlier: changeSet{}}
	for _, g := range highest {
		g.addTo(p.changes)
	}
	for _, g := range history {
		g.addTo(p.earlier)
	}
	return p, errors.Join(errLatest, errEarlier)
}

// parseMySQLPosition reads a list of uuid:range:range, in which a tag may come
// before any range and applies to those after it.
func parseMySQLPosition(set string) (Position, error) {
	p := changeSet{}
	for _, entry := range gtidEntries(set) {
		uuid, rest, _ := strings.Cut(entry, ":")
		source := uuid
		for part := range strings.SplitSeq(rest, ":") {
			if part != "" && part[0] > '9' {
				source = uuid + ":" + part
				continue
			}
			from, to, isRange := strings.Cut(part, "-")
			if !isRange {
				to = from
			}
			first, errFirst := strconv.ParseUint(from, 10, 64)
			last, errLast := strconv.ParseUint(to, 10, 64)
			if err := errors.Join(errFirst, errLast); err != nil {
				return Position{}, fmt.Errorf("GTID set %q: %w", entry, err)
			}
			p[source] = append(p[source], changeRange{first, last})
		}
	}
	return Position{changes: p}, nil
}
