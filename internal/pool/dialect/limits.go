package dialect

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
