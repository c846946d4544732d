// Package stage puts faults on a test's database for top, doctor and incident to find.
package stage

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/sqlgate"
)

// Secret is a value in staged statements, which no output may hold.
const Secret = "s3cr3t"

// Site is a database with a table "items" of the ids 1 to 5, and two more users.
type Site struct {
	*testdb.DB
	// App may write, and Monitor has a monitoring role's rights.
	App, Monitor server.Endpoint
}

// Private starts a "postgres", or under any other name MariaDB or MySQL, of the test's own, since the commands
// see all of a server.
func Private(t testing.TB, name string, settings server.Settings) *Site {
	var db *testdb.DB
	if name == "postgres" {
		db, _ = testdb.PrivatePostgres(t, settings)
	} else {
		db, _ = testdb.PrivateMySQL(t, settings)
	}
	s := &Site{DB: db, App: db.NewUser(t), Monitor: db.NewUser(t)}
	db.Exec(t, "create table items (id int primary key, note varchar(20))")
	db.Exec(t, "insert into items (id) values (1), (2), (3), (4), (5)")
	if s.IsPostgres() {
		db.Exec(t, "grant pg_monitor to "+s.Monitor.User)
	} else {
		db.Exec(t, "grant process on *.* to "+s.Monitor.User)
	}
	if s.IsMySQL() {
		db.Exec(t, "grant select on performance_schema.* to "+s.Monitor.User)
	}
	return s
}

// IsPostgres tells PostgreSQL from MariaDB and MySQL.
func (s *Site) IsPostgres() bool { return s.Protocol == server.PostgresProtocol }

// Sleep returns a statement that takes d.
func (s *Site) Sleep(d time.Duration) string {
	if s.IsPostgres() {
		return fmt.Sprintf("select pg_sleep(%g)", d.Seconds())
	}
	return fmt.Sprintf("select sleep(%g)", d.Seconds())
}

// Update returns a statement that locks a row.
func Update(id int) string {
	return fmt.Sprintf("update items set note = '%s' where id = %d", Secret, id)
}

// Stage is one test's use of a site. All that it starts ends with the test.
type Stage struct {
	*Site
	T       testing.TB
	running sync.WaitGroup
}

// New returns a stage on s.
func (s *Site) New(t testing.TB) *Stage {
	stage := &Stage{Site: s, T: t}
	t.Cleanup(func() {
		stage.running.Wait()
		// The sessions that filled a server take a moment to exit.
		testdb.Eventually(t, "a free slot", func() bool { return s.Observer.PingContext(context.Background()) == nil })
		s.Terminate(t)
	})
	return stage
}

// Must ends the test on an error.
func (s *Stage) Must(err error) {
	s.T.Helper()
	if err != nil {
		s.T.Fatal(err)
	}
}

// Pool returns a plain pool.
func (s *Stage) Pool(e server.Endpoint) *sql.DB {
	db, err := sql.Open(e.Driver(), e.DSN())
	s.Must(err)
	db.SetMaxIdleConns(100)
	s.T.Cleanup(func() { _ = db.Close() }) // its sessions may have been ended
	return db
}

// Begin returns a transaction that has run the statements.
func (s *Stage) Begin(db *sql.DB, statements ...string) *sql.Tx {
	s.T.Helper()
	tx, err := db.BeginTx(s.T.Context(), nil)
	s.Must(err)
	for _, statement := range statements {
		_, err := tx.ExecContext(s.T.Context(), statement)
		s.Must(err)
	}
	return tx
}

// Execer is a pool or a transaction.
type Execer interface {
	ExecContext(context.Context, string, ...any) (sql.Result, error)
}

// Start sends a statement, and returns where its result will arrive.
func (s *Stage) Start(on Execer, statement string) <-chan error {
	result := make(chan error, 1)
	s.running.Go(func() {
		_, err := on.ExecContext(s.T.Context(), statement)
		result <- err
	})
	return result
}

// Loop has n workers repeat some work, whether or not it fails.
func (s *Stage) Loop(n int, pause time.Duration, work func(ctx context.Context, worker int) error) {
	for worker := range n {
		s.running.Go(func() {
			for ctx := s.T.Context(); ctx.Err() == nil; time.Sleep(pause) {
				_ = work(ctx, worker) // failures are part of what is staged
			}
		})
	}
}

// Repeat is Loop for one statement.
func (s *Stage) Repeat(n int, db *sql.DB, statement string, args ...any) {
	s.Loop(n, 10*time.Millisecond, func(ctx context.Context, _ int) error {
		_, err := db.ExecContext(ctx, statement, args...)
		return err
	})
}

// Instance opens a gated pool, and returns the flags that lead to its admin handler.
func (s *Stage) Instance(e server.Endpoint, cfg poolgate.Config) (*sqlgate.Pool, []string) {
	cfg.Logger = slog.New(slog.DiscardHandler)
	pool, err := sqlgate.Open(e.Driver(), e.DSN(), cfg)
	s.Must(err)
	s.T.Cleanup(func() { _ = pool.Close() }) // it names the staged leaks
	return pool, Admin(s.T, pool.Gate())
}

// Admin serves a gate's admin handler, and returns the flags that lead to it.
func Admin(t testing.TB, gate *poolgate.Gate) []string { return Serve(t, Manage(t, gate)) }

// Manage returns a manager of the gate.
func Manage(t testing.TB, gate *poolgate.Gate) *config.Manager {
	manager, err := config.Manage(gate, config.Options{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(manager.Close)
	return manager
}

// Serve is Admin for a gate that has a manager.
func Serve(t testing.TB, manager *config.Manager) []string {
	const token = "0123456789abcdef"
	handler, err := admin.New(manager, admin.Config{Token: token, Instance: "shop"})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(handler.Close)
	web := httptest.NewServer(handler)
	t.Cleanup(web.Close)
	return []string{"--admin", web.URL, "--admin-timeout=30s", "--token-file", File(t, token)}
}

// File returns the name of a new file.
func File(t testing.TB, text string) string {
	name := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return name
}

// Run runs a command, and fails the test if that prints Secret or an escape.
func Run(t testing.TB, cmd *cobra.Command, args ...string) (string, error) {
	t.Helper()
	var out strings.Builder
	cmd.SilenceErrors, cmd.SilenceUsage = true, true
	cmd.SetIn(strings.NewReader(""))
	cmd.SetOut(&out)
	cmd.SetArgs(append([]string{"--timeout=30s", "--dsn="}, args...))
	err := cmd.ExecuteContext(t.Context())
	if all := fmt.Sprint(out.String(), err); strings.Contains(all, Secret) || strings.ContainsAny(all, "\x1b\u009b") {
		t.Errorf("the output has a value or an escape:\n%q", all)
	}
	return out.String(), err
}

// Want fails the test unless text has each of the parts.
func Want(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("want %q in:\n%s", part, text)
			return
		}
	}
}

// Each runs a test on private PostgreSQL and MariaDB servers, side by side.
func Each(t *testing.T, settings server.Settings, test func(*testing.T, *Site)) {
	var lanes sync.WaitGroup
	defer lanes.Wait()
	for _, name := range []string{"postgres", "mariadb"} {
		lanes.Go(func() { t.Run(name, func(t *testing.T) { test(t, Private(t, name, settings)) }) })
	}
}
