package differential

import (
	"crypto/x509"
	"database/sql"
	"database/sql/driver"
	"encoding/pem"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"modernc.org/sqlite"

	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

// A dialect is the SQL that differs between servers.
type dialect struct {
	start       func(*testing.T) *database
	session     string    // an expression for the session's id
	params      [2]string // placeholders for a number and a text
	stall       string    // a statement that runs until it is stopped
	stallInRows string    // the same, after it has sent some rows
	all         string    // lists the pool's sessions
	stalled     string    // lists those that have stalled
	kill        string    // ends session %s
	set         []string  // ways to change a setting to %s
	show        string    // reads that setting, whose default is 4
	capture     []string  // statements that leave a transaction open
}

const (
	postgresSessions = "select pid from pg_stat_activity where datname = current_database() and backend_type = 'client backend' and usename <> current_user"
	mariadbSessions  = "select id from information_schema.processlist where db = database() and user <> substring_index(current_user(), '@', 1)"
	endless          = "with recursive c(n) as (select stalling() union all select n + 1 from c) "
)

var (
	postgres = &dialect{
		start: startPostgres, session: "pg_backend_pid()", params: [2]string{"$1", "$2"},
		stall:       "select pg_sleep(600)",
		stallInRows: "select repeat('x', 40000), pg_sleep(n / 3 * 600) from generate_series(1, 3) n",
		all:         postgresSessions, stalled: postgresSessions + " and wait_event = 'PgSleep'",
		kill: "select pg_terminate_backend(%s)",
		set: []string{"set app.tenant = '%s'", `/* x */ SET SESSION "app.tenant" TO '%s'`,
			"select 1; set app.tenant = '%s'", "select SET_CONFIG('app.tenant', '%s', false)"},
		show:    "select coalesce(nullif(current_setting('app.tenant', true), ''), '4')",
		capture: []string{"begin", "/* x */ START TRANSACTION"},
	}
	mariadb = &dialect{
		start: startMariaDB, session: "connection_id()", params: [2]string{"?", "?"},
		stall:       "select sleep(600)",
		stallInRows: "select repeat('x', 40000), sleep(n div 3 * 600) from three",
		all:         mariadbSessions, stalled: mariadbSessions + " and state = 'User sleep'",
		kill:    "kill %s",
		set:     []string{"set session div_precision_increment = %s", "/* x */ SET @@div_precision_increment = %s"},
		show:    "select @@div_precision_increment",
		capture: []string{"begin", "set autocommit = 0"},
	}
	sqliteFile = &dialect{
		start: startSQLite, session: "(select id from session)", params: [2]string{"?", "?"},
		stall: endless + "select count(*) from c", stallInRows: endless + "select n, n from c",
	}
)

// A database serves one program at a time.
type database struct {
	*dialect
	observer *sql.DB
	dsn      string
	tlsDSN   string
	relay    *relay.Relay // nil for SQLite
	relayDSN string
	file     string // only for SQLite
}

func (d *dialect) database(t *testing.T) *database {
	db := d.start(t)
	db.dialect = d
	return db
}

func newDatabase(observer *sql.DB) *database {
	for _, query := range []string{
		"create table item (id int primary key, v text, session bigint)",
		"create table three (n int primary key)",
		"insert into three values (1), (2), (3)",
	} {
		must(observer.Exec(query))
	}
	return &database{observer: observer}
}

func onServer(t *testing.T, db *testdb.DB, tlsDSN string) *database {
	d := newDatabase(db.Observer)
	d.dsn, d.tlsDSN = db.DSN(), tlsDSN
	d.relay, d.relayDSN = db.Relay(t)
	return d
}

// certificate returns httptest's certificate and key as one PEM text.
func certificate() string {
	s := httptest.NewTLSServer(nil)
	s.Close()
	c := s.TLS.Certificates[0]
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Certificate[0]})) +
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(c.PrivateKey))}))
}

var enableTLS sync.Once

func startPostgres(t *testing.T) *database {
	db := testdb.Postgres(t)
	enableTLS.Do(func() {
		// The server must own its key, so it writes the file.
		db.Exec(t, "copy (select regexp_split_to_table('"+certificate()+"', '\n')) to program 'umask 077; tee server.crt > server.key'")
		db.Exec(t, "alter system set ssl = on")
		db.Exec(t, "select pg_reload_conf()")
		testdb.Eventually(t, "TLS", func() bool {
			return db.Int(t, "select count(*) from pg_settings where name = 'ssl' and setting = 'on'") == 1
		})
	})
	return onServer(t, db, strings.Replace(db.DSN(), "sslmode=disable", "sslmode=require", 1))
}

func startMariaDB(t *testing.T) *database {
	// Not in t.TempDir, which the server's account may be unable to enter.
	dir := must(os.MkdirTemp("", "poolgate-tls"))
	t.Cleanup(func() { check(os.RemoveAll(dir)) })
	file := filepath.Join(dir, "tls.pem")
	check(os.Chmod(dir, 0o755))
	check(os.WriteFile(file, []byte(certificate()), 0o644))
	db, _ := testdb.PrivateMySQL(t, server.Settings{"ssl_cert": file, "ssl_key": file})
	db.Observer.SetMaxIdleConns(2)
	return onServer(t, db, db.DSN()+"&tls=skip-verify")
}

// sqliteStalls counts the endless statements that SQLite has begun.
var sqliteStalls atomic.Int64

func init() {
	sqlite.MustRegisterScalarFunction("stalling", 0, func(*sqlite.FunctionContext, []driver.Value) (driver.Value, error) {
		return sqliteStalls.Add(1), nil
	})
}

func startSQLite(t *testing.T) *database {
	if _, err := os.Stat("/proc/self/fd"); err != nil {
		t.Skip("SQLite's sessions are counted in /proc")
	}
	file := filepath.Join(must(filepath.EvalSymlinks(t.TempDir())), "test.db")
	dsn := "file:" + file + "?_pragma=journal_mode(wal)&_pragma=synchronous(off)"
	observer := must(sql.Open("sqlite", dsn+"&_pragma=busy_timeout(10000)"))
	observer.SetMaxIdleConns(0)
	t.Cleanup(func() { check(observer.Close()) })
	d := newDatabase(observer)
	d.dsn, d.file = dsn, file
	return d
}

// table runs a query on the observer's own connection.
func (d *database) table(query string) (all [][]string) {
	rows := must(d.observer.Query(query))
	defer rows.Close()
	for rows.Next() {
		row := make([]string, len(must(rows.Columns())))
		dest := make([]any, len(row))
		for i := range row {
			dest[i] = &row[i]
		}
		check(rows.Scan(dest...))
		all = append(all, row)
	}
	check(rows.Err())
	return all
}

// sessions counts the pool's sessions. Each one of SQLite has the log open.
func (d *database) sessions() (n int) {
	if d.file == "" {
		return len(d.table(d.all))
	}
	for _, fd := range must(os.ReadDir("/proc/self/fd")) {
		if target, _ := os.Readlink("/proc/self/fd/" + fd.Name()); target == d.file+"-wal" {
			n++
		}
	}
	return n
}

func (d *database) stalling() bool { return d.file == "" && len(d.table(d.stalled)) > 0 }

// kill ends the sessions that a query lists.
func (d *database) kill(list string) {
	for _, row := range d.table(list) {
		_, _ = d.observer.Exec(fmt.Sprintf(d.dialect.kill, row[0])) // it may have just ended
	}
}

// count returns how many rows with ids from first to last are committed.
func (d *database) count(first, last int) int {
	return len(d.table(fmt.Sprintf("select id from item where id between %d and %d", first, last)))
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
