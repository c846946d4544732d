package dialect

import "context"

// ConnectionLimits returns a query for one row: the server's limit, how many of
// those are reserved, and the user's or database's own limit, or 0.
func (f *Flavor) ConnectionLimits() string {
	if f == MySQLSQL {
		// The administrator's connection is on top of max_connections.
		return "SELECT @@max_connections, 0, GREATEST(CAST(@@max_user_connections AS SIGNED), 0)"
	}
	// reserved_connections came with version 16. A limit of -1 is none, and
	// superusers are exempt from both.
	return `SELECT current_setting('max_connections')::int,
		current_setting('superuser_reserved_connections')::int + coalesce(current_setting('reserved_connections', true)::int, 0),
		CASE WHEN rolsuper THEN 0 ELSE coalesce(least(nullif(rolconnlimit, -1), nullif(datconnlimit, -1)), 0) END
		FROM pg_roles, pg_database WHERE rolname = session_user AND datname = current_database()`
}

// Limits is how many connections a server allows.
type Limits struct {
	// Max is the server's limit, Reserved the part of it that is kept for
	// administrators, and User the user's or database's own limit, or 0.
	Max, Reserved, User int
}

// ReadLimits asks for the limits that bind the connected user. It needs no privilege.
func (f *Flavor) ReadLimits(ctx context.Context, query QueryRow) (l Limits, err error) {
	err = query(ctx, f.ConnectionLimits(), &l.Max, &l.Reserved, &l.User)
	return l, err
}

// CountConnections asks how many connections the server has, of all users. It needs no privilege.
func (f *Flavor) CountConnections(ctx context.Context, query QueryRow) (n int, err error) {
	if f == MySQLSQL {
		err = query(ctx, "SHOW GLOBAL STATUS LIKE 'Threads_connected'", new(string), &n)
	} else {
		err = query(ctx, "SELECT sum(numbackends)::int FROM pg_stat_database", &n)
	}
	return n, err
}
