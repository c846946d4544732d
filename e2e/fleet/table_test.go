package fleet_test

import (
	"testing"

	_ "github.com/lib/pq"

	"github.com/poolgate/poolgate/fleet"
	"github.com/poolgate/poolgate/fleet/storetest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

// checkDefaults runs the table and a fleet on sessions with unusual defaults.
// setting is a query for what the user's own sessions must go on seeing.
func checkDefaults(t *testing.T, db *testdb.DB, driver, dsn, setting string) {
	plain := openPlain(t, driver, dsn)
	plain.SetMaxOpenConns(1)
	read := func() (value string) {
		Must(t, plain.QueryRowContext(t.Context(), setting).Scan(&value))
		return value
	}
	before := read()
	Must(t, fleet.NewTable(plain).Put(t.Context(), fleet.Record{Key: "probe", Value: "x"}))
	Equal(t, "rows that another session sees", db.Int(t, "SELECT count(*) FROM poolgate_fleet"), 1)
	Equal(t, setting+" after the table used the session", read(), before)
	cfg := even
	cfg.Lease = 0 // the default: these rounds take more statements, which a busy machine delays
	joinBoth(t, cfg, openPool(t, driver, dsn), openPool(t, driver, dsn))
	storetest.Run(t, fleet.NewTable(openPlain(t, driver, dsn)))
}

func TestTableIgnoresMySQLSessionDefaults(t *testing.T) {
	t.Parallel()
	prefix := "tx"
	if server.IsMySQL() {
		prefix = "transaction"
	}
	for _, params := range []string{
		"autocommit=0",
		prefix + "_read_only=1",
		prefix + "_isolation='SERIALIZABLE'&autocommit=0&" + prefix + "_read_only=1",
		"sql_safe_updates=1&clientFoundRows=true&sql_mode='ANSI'",
		"sql_select_limit=1",
	} {
		t.Run(params, func(t *testing.T) {
			t.Parallel()
			db := testdb.MySQL(t)
			checkDefaults(t, db, db.Driver(), db.NewUser(t).DSN()+"&"+params, "SELECT concat(@@autocommit, @@sql_safe_updates, @@"+prefix+"_read_only)")
		})
	}
}

const postgresDefaults = "SELECT current_setting('transaction_isolation') || current_setting('transaction_read_only')"

func TestTableIgnoresPostgresSessionDefaults(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ driver, params string }{
		{"pgx", "default_transaction_isolation=serializable"},
		{"pgx", "default_transaction_read_only=on"},
		{"postgres", "options=-cdefault_transaction_isolation%3Dserializable%20-cdefault_transaction_read_only%3Don%20-cdefault_transaction_deferrable%3Don"},
	} {
		t.Run(c.driver, func(t *testing.T) {
			t.Parallel()
			db := testdb.Postgres(t)
			checkDefaults(t, db, c.driver, db.NewUser(t).DSN()+"&"+c.params, postgresDefaults)
		})
	}
	t.Run("a role's, through PgBouncer", func(t *testing.T) {
		t.Parallel()
		db := testdb.Postgres(t)
		for _, setting := range []string{"default_transaction_isolation = 'repeatable read'", "default_transaction_read_only = on"} {
			db.Exec(t, "ALTER ROLE "+db.User+" IN DATABASE "+db.Database+" SET "+setting)
		}
		dsn := db.PgBouncer(t, server.PgBouncerOptions{Mode: "transaction"}).DSN() + "&default_query_exec_mode=exec"
		checkDefaults(t, db, db.Driver(), dsn, postgresDefaults)
	})
}

func TestTableDoesNotWriteToADatabaseThatWasMadeReadOnly(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	db.Exec(t, "ALTER DATABASE "+db.Database+" SET default_transaction_read_only = on")
	err := fleet.NewTable(openPlain(t, db.Driver(), db.DSN())).Put(t.Context(), fleet.Record{Key: "k", Value: "v"})
	Says(t, err, "read-only")
}
