package dialect

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
)

const postgresReadOnly = `select (pg_is_in_recovery() or current_setting('default_transaction_read_only')::bool)::int`

// The drivers of PostgreSQL. Both stop a statement with a cancel request,
// whose secret key fits one session only.
var (
	Pgx = &Dialect{Database: PostgreSQL, Remote: true, ReadOnlyQuery: postgresReadOnly, ChecksContext: true}
	Pq  = &Dialect{Database: PostgreSQL, Remote: true, ReadOnlyQuery: postgresReadOnly, Resends: true, AwaitsCancel: true}
)

// Pooled reports whether the id that a session was given at login is a pooler's.
// PgBouncer makes up 31 or 32 random bits, and a process id on Linux has at most
// 22, so this misses up to one pooled session in 500.
func (d *Dialect) Pooled(id uint64) bool { return d.Database == PostgreSQL && id > 1<<22 }

// markPostgres has the session take an advisory lock with a random key, since
// its pid alone could be a stranger's later or on another server. A backend
// with another pid is a pooler's, serves other clients too, and is left alone.
func markPostgres(ctx context.Context, s Session, pid uint64) (Killer, error) {
	high, low := rand.Int32(), rand.Int32()
	lock := fmt.Sprintf("select pg_try_advisory_lock(%d, %d) where pg_backend_pid() = %d", high, low, pid)
	if err := s.Exec(ctx, lock); err != nil {
		return nil, err
	}
	return func(ctx context.Context, control Execer) error {
		_, err := control.ExecContext(ctx, fmt.Sprintf(
			"select pg_terminate_backend(pid) from pg_locks where locktype = 'advisory' and classid = %d and objid = %d and pid = %d", high, low, pid))
		return err
	}, nil
}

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
	case "25006", "0A000": // read_only_sql_transaction; feature_not_supported, a standby's answer to BEGIN READ WRITE
		return ReadOnly
	case "42P05", "26000": // duplicate_prepared_statement, invalid_sql_statement_name
		return PreparedMixup
	}
	return Other
}
