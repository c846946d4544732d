package testdb_test

import (
	"database/sql"
	"testing"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

func open(t *testing.T, driver, dsn string) *sql.DB {
	t.Helper()
	pool, err := sql.Open(driver, dsn)
	Must(t, err)
	t.Cleanup(func() { _ = pool.Close() })
	return pool
}

func onBoth(t *testing.T, test func(*testing.T, func(testing.TB) *testdb.DB)) {
	t.Parallel()
	for name, fresh := range map[string]func(testing.TB) *testdb.DB{"postgres": testdb.Postgres, "mariadb": testdb.MySQL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, fresh)
		})
	}
}

func TestEachDatabaseCountsItsOwnBackends(t *testing.T) {
	onBoth(t, func(t *testing.T, fresh func(testing.TB) *testdb.DB) {
		db, other := fresh(t), fresh(t)
		peak := db.PeakBackends(t)
		db.Exec(t, "create table item (id int primary key)")
		db.Exec(t, "insert into item values (1)")
		pool := open(t, db.Driver(), db.DSN())
		tx, err := pool.Begin()
		Must(t, err)
		defer tx.Rollback()
		_, err = tx.Exec("update item set id = 2")
		Must(t, err)
		blocked := make(chan error, 1)
		go func() {
			_, err := pool.Exec("update item set id = 3")
			blocked <- err
		}()
		db.WaitBackends(t, 2)
		db.WaitRunning(t, 1)
		Equal(t, "backends of the other database", other.Backends(t), 0)
		Equal(t, "the peak", peak(), 2)
		Equal(t, "backends terminated", db.Terminate(t), 2)
		// The update may have got its lock before its own turn came.
		t.Log(<-blocked)
		if tx.Commit() == nil {
			t.Error("a terminated transaction committed")
		}
	})
}

func TestRotatedPasswordReplacesTheOldOne(t *testing.T) {
	onBoth(t, func(t *testing.T, fresh func(testing.TB) *testdb.DB) {
		db := fresh(t)
		db.Exec(t, "create table item (id int)")
		old := db.NewUser(t)
		user := db.RotatePassword(t, old)
		if open(t, old.Driver(), old.DSN()).Ping() == nil {
			t.Error("the old password still works")
		}
		_, err := open(t, user.Driver(), user.DSN()).Exec("insert into item values (1)")
		Must(t, err)
	})
}

func TestCommitWhoseReplyIsDroppedTookEffect(t *testing.T) {
	onBoth(t, func(t *testing.T, fresh func(testing.TB) *testdb.DB) {
		db := fresh(t)
		db.Exec(t, "create table item (id int)")
		r, dsn := db.Relay(t)
		r.DropReply(relay.Commit)
		tx, err := open(t, db.Driver(), dsn).BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelReadCommitted})
		Must(t, err)
		defer tx.Rollback()
		_, err = tx.Exec("insert into item values (1)")
		Must(t, err)
		if tx.Commit() == nil {
			t.Error("Commit got its reply")
		}
		Equal(t, "rows", db.Int(t, "select count(*) from item"), 1)
	})
}

func TestPgBouncerSharesItsBackends(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	pool := open(t, "pgx", db.PgBouncer(t, server.PgBouncerOptions{PoolSize: 1}).DSN())
	for range 3 {
		conn, err := pool.Conn(t.Context())
		Must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		Must(t, conn.PingContext(t.Context()))
	}
	Equal(t, "backends of three clients", db.Backends(t), 1)
}

func TestReplicaFollowsAndTakesWritesOncePromoted(t *testing.T) {
	t.Parallel()
	db, primary := testdb.PrivatePostgres(t, server.Settings{"max_connections": "17"})
	db.Exec(t, "create table item (id int)")
	Must(t, primary.Restart(t.Context()))
	copied, replica := testdb.Replica(t, db, primary)
	Equal(t, "max_connections", copied.Int(t, "show max_connections"), 17)
	db.Exec(t, "insert into item values (1)")
	testdb.Eventually(t, "the row to replicate", func() bool { return copied.Int(t, "select count(*) from item") == 1 })
	_, err := copied.Observer.Exec("insert into item values (2)")
	Says(t, err, "25006")
	Must(t, primary.Crash(t.Context()))
	Must(t, replica.Promote(t.Context()))
	copied.Exec(t, "insert into item values (2)")
}

func TestMariaDBKeepsCommitsAcrossACrashAndARestart(t *testing.T) {
	t.Parallel()
	db, s := testdb.PrivateMySQL(t, server.Settings{"max_connections": "17"})
	db.Exec(t, "create table item select 1 id")
	Must(t, s.Crash(t.Context()))
	if db.Observer.Ping() == nil {
		t.Error("a crashed server answers")
	}
	Must(t, s.Start(t.Context()))
	Must(t, s.Restart(t.Context()))
	Equal(t, "rows times max_connections", db.Int(t, "select count(*) * @@max_connections from item"), 17)
}

func TestMariaDBReplicasFailOver(t *testing.T) {
	t.Parallel()
	db, primary := testdb.PrivateMySQL(t, server.Settings{"log_bin": "bin"})
	db.Exec(t, "create table item (id int)")
	user := db.NewUser(t)
	next, promoted := testdb.Replica(t, db, primary)
	copied, replica := testdb.Replica(t, db, primary)
	user.Addr = promoted.Addr
	pool := open(t, user.Driver(), user.DSN())
	_, err := pool.Exec("insert into item values (1)")
	Says(t, err, "1290")
	db.Exec(t, "insert into item values (2)")
	Must(t, promoted.CatchUp(t.Context(), primary))
	Must(t, primary.Crash(t.Context()))
	Must(t, promoted.Promote(t.Context()))
	Must(t, replica.Follow(t.Context(), promoted.Addr))
	_, err = pool.Exec("insert into item values (4)")
	Must(t, err)
	Must(t, replica.CatchUp(t.Context(), promoted))
	for _, db := range []*testdb.DB{next, copied} {
		Equal(t, "the sum of the ids", db.Int(t, "select sum(id) from item"), 6)
	}
}

func TestDatabaseKnowsItsServer(t *testing.T) {
	t.Parallel()
	db := testdb.MySQL(t)
	maria := db.Int(t, "select version() like '%MariaDB%'") == 1
	if db.IsMariaDB() != maria || db.IsMySQL() == maria {
		t.Errorf("IsMariaDB is %t and IsMySQL is %t; the server says MariaDB: %t", db.IsMariaDB(), db.IsMySQL(), maria)
	}
	if db.Int(t, "select version() like concat(?, '.%')", db.Major(t)) != 1 {
		t.Errorf("the version does not start with %d", db.Major(t))
	}
	pg := testdb.Postgres(t)
	if pg.IsMariaDB() || pg.IsMySQL() || pg.Int(t, "select substring(version() from '[0-9]+')::int") != pg.Major(t) {
		t.Errorf("PostgreSQL: IsMariaDB is %t, IsMySQL is %t, Major is %d", pg.IsMariaDB(), pg.IsMySQL(), pg.Major(t))
	}
}
