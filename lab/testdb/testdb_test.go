package testdb_test

import (
	"database/sql"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, driver, dsn string) *sql.DB {
	t.Helper()
	pool, err := sql.Open(driver, dsn)
	check(t, err)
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
		check(t, err)
		defer tx.Rollback()
		_, err = tx.Exec("update item set id = 2")
		check(t, err)
		blocked := make(chan error, 1)
		go func() {
			_, err := pool.Exec("update item set id = 3")
			blocked <- err
		}()
		db.WaitBackends(t, 2)
		db.WaitRunning(t, 1)
		if n := other.Backends(t); n != 0 {
			t.Errorf("the other database has %d backends, want 0", n)
		}
		if n := peak(); n != 2 {
			t.Errorf("peak is %d, want 2", n)
		}
		if n := db.Terminate(t); n != 2 {
			t.Errorf("terminated %d backends, want 2", n)
		}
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
		check(t, err)
	})
}

func TestCommitWhoseReplyIsDroppedTookEffect(t *testing.T) {
	onBoth(t, func(t *testing.T, fresh func(testing.TB) *testdb.DB) {
		db := fresh(t)
		db.Exec(t, "create table item (id int)")
		r, dsn := db.Relay(t)
		r.DropReply(relay.Commit)
		tx, err := open(t, db.Driver(), dsn).BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelReadCommitted})
		check(t, err)
		defer tx.Rollback()
		_, err = tx.Exec("insert into item values (1)")
		check(t, err)
		if tx.Commit() == nil {
			t.Error("Commit got its reply")
		}
		if n := db.Int(t, "select count(*) from item"); n != 1 {
			t.Errorf("%d rows, want 1", n)
		}
	})
}

func TestPgBouncerSharesItsBackends(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	pool := open(t, "pgx", db.PgBouncer(t, server.PgBouncerOptions{PoolSize: 1}).DSN())
	for range 3 {
		conn, err := pool.Conn(t.Context())
		check(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		check(t, conn.PingContext(t.Context()))
	}
	if n := db.Backends(t); n != 1 {
		t.Errorf("three clients have %d backends, want 1", n)
	}
}

func TestReplicaFollowsAndTakesWritesOncePromoted(t *testing.T) {
	t.Parallel()
	db, primary := testdb.PrivatePostgres(t, server.Settings{"max_connections": "17"})
	db.Exec(t, "create table item (id int)")
	check(t, primary.Restart(t.Context()))
	copied, replica := testdb.Replica(t, db, primary)
	if n := copied.Int(t, "show max_connections"); n != 17 {
		t.Errorf("max_connections is %d, want 17", n)
	}
	db.Exec(t, "insert into item values (1)")
	testdb.Eventually(t, "the row to replicate", func() bool { return copied.Int(t, "select count(*) from item") == 1 })
	if _, err := copied.Observer.Exec("insert into item values (2)"); err == nil || !strings.Contains(err.Error(), "25006") {
		t.Errorf("write to the replica: got %v, want a read-only error", err)
	}
	check(t, primary.Crash(t.Context()))
	check(t, replica.Promote(t.Context()))
	copied.Exec(t, "insert into item values (2)")
}

func TestMariaDBKeepsCommitsAcrossACrashAndARestart(t *testing.T) {
	t.Parallel()
	db, s := testdb.PrivateMySQL(t, server.Settings{"max_connections": "17"})
	db.Exec(t, "create table item select 1 id")
	check(t, s.Crash(t.Context()))
	if db.Observer.Ping() == nil {
		t.Error("a crashed server answers")
	}
	check(t, s.Start(t.Context()))
	check(t, s.Restart(t.Context()))
	if n := db.Int(t, "select count(*) * @@max_connections from item"); n != 17 {
		t.Errorf("rows times max_connections is %d, want 17", n)
	}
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
	if _, err := pool.Exec("insert into item values (1)"); err == nil || !strings.Contains(err.Error(), "1290") {
		t.Errorf("write to the replica: got %v, want a read-only error", err)
	}
	db.Exec(t, "insert into item values (2)")
	check(t, promoted.CatchUp(t.Context(), primary))
	check(t, primary.Crash(t.Context()))
	check(t, promoted.Promote(t.Context()))
	check(t, replica.Follow(t.Context(), promoted.Addr))
	_, err := pool.Exec("insert into item values (4)")
	check(t, err)
	check(t, replica.CatchUp(t.Context(), promoted))
	for _, db := range []*testdb.DB{next, copied} {
		if sum := db.Int(t, "select sum(id) from item"); sum != 6 {
			t.Errorf("the ids add up to %d, want 6", sum)
		}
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
