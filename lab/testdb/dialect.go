package testdb

import "github.com/poolgate/poolgate/lab/server"

// dialect is the SQL that differs between servers. The format strings take
// names and passwords made by this package only.
type dialect struct {
	createDatabase []string // %[1]s database, %[2]s observer, %[3]s password
	dropDatabase   string   // %s database
	createUser     []string // %[1]s database, %[2]s user, %[3]s password
	setPassword    string   // %s user, %s password
	backends       string   // ids of the test's sessions
	running        string   // narrows backends to those in a statement
	statement      string   // the column of backends that has its text
	terminate      string   // %d id
	major          string   // the first number of the version
}

var dialects = map[server.Protocol]dialect{
	server.PostgresProtocol: {
		createDatabase: []string{
			"create database %[1]s template template0",
			"create role %[2]s login superuser password '%[3]s'",
		},
		dropDatabase: "drop database %s with (force)",
		createUser: []string{
			"create role %[2]s login password '%[3]s' in role pg_read_all_data, pg_write_all_data",
			"grant all on database %[1]s to %[2]s",
			"grant all on schema public to %[2]s",
		},
		setPassword: "alter role %s password '%s'",
		backends: `select pid from pg_stat_activity
			where datname = current_database() and backend_type = 'client backend' and usename <> current_user`,
		running:   " and state = 'active'",
		statement: "query",
		terminate: "select pg_terminate_backend(%d)",
		major:     "select current_setting('server_version_num')::int / 10000",
	},
	server.MySQLProtocol: {
		createDatabase: []string{
			"create database %[1]s",
			"create user %[2]s identified by '%[3]s'",
			"grant all on *.* to %[2]s with grant option",
		},
		dropDatabase: "drop database %s",
		createUser: []string{
			"create user %[2]s identified by '%[3]s'",
			"grant all on %[1]s.* to %[2]s",
		},
		setPassword: "alter user %s identified by '%s'",
		backends: `select id from information_schema.processlist
			where db = database() and user <> substring_index(current_user(), '@', 1)`,
		running:   " and info is not null",
		statement: "info",
		terminate: "kill %d",
		major:     "select substring_index(version(), '.', 1)",
	},
}
