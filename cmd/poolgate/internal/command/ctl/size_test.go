package ctl_test

import (
	"database/sql"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	_ "modernc.org/sqlite"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/ctl"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/stage"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/sqlgate"
)

// sized is an instance whose pool starts with 5 connections.
type sized struct {
	t     *testing.T
	db    *sql.DB
	gate  *poolgate.Gate
	flags []string
}

func newSized(t *testing.T, driver, dsn string) sized {
	return newSizedWith(t, driver, dsn, poolgate.ConnConfig{})
}

func newSizedWith(t *testing.T, driver, dsn string, conns poolgate.ConnConfig) sized {
	pool := Got(sqlgate.Open(driver, dsn, poolgate.Config{MaxConns: 5, Conns: conns, Logger: slog.New(slog.DiscardHandler)}))
	t.Cleanup(func() { OK(t, pool.Close()) })
	return sized{t, pool.DB(), pool.Gate(), stage.Admin(t, pool.Gate())}
}

func (s sized) run(args ...string) string {
	var out strings.Builder
	cmd := ctl.Command()
	cmd.SilenceErrors, cmd.SilenceUsage = true, true
	cmd.SetOut(&out)
	cmd.SetErr(&out)
	cmd.SetArgs(append(append(args, "-m", "test"), s.flags...))
	err := cmd.ExecuteContext(s.t.Context())
	return fmt.Sprint(out.String(), err)
}

// want repeats a command, which a busy server may leave unanswered, until it says this.
func (s sized) want(line, says string, size int) {
	s.t.Helper()
	var last string
	testdb.Eventually(s.t, line+" to say "+says, func() bool {
		if out := s.run(strings.Fields(line)...); out != last {
			last = out
			s.t.Log(out)
		}
		return strings.Contains(last, says)
	})
	Equal(s.t, "the size after "+line, s.gate.Stats().MaxConns, size)
}

func TestSizeThatTheServerCannotGiveIsRefused(t *testing.T) {
	t.Parallel()
	stage.Each(t, server.Settings{"max_connections": "40"}, func(t *testing.T, site *stage.Site) {
		s := newSized(t, site.App.Driver(), site.App.DSN())
		s.want("resize 999999", "connections, not 999999: it allows 40", 5)
		s.want("resize 40", "the pool stays at 5, because the database can give this pool at most", 5)
		s.want("resize 25", "resize to 25", 25)
		s.want("resize 5", "resize to 5", 5)

		others := site.New(t).Pool(site.Monitor)
		for range 20 {
			defer Got(others.Conn(t.Context())).Close()
		}
		s.want("resize 25", "to other clients", 5)

		limit := "alter user %s with max_user_connections 8"
		if site.IsPostgres() {
			limit = "alter role %s connection limit 8"
		}
		user := site.NewUser(t)
		site.Exec(t, fmt.Sprintf(limit, user.User))
		s = newSized(t, user.Driver(), user.DSN())
		s.want("resize 8", "at most 7 connections, not 8: it allows this user 8", 5)
		s.want("resize 7", "resize to 7", 7)
		s = newSizedWith(t, user.Driver(), site.App.DSN(), poolgate.ConnConfig{ControlDSN: user.DSN()})
		s.want("resize 8", "resize to 8", 8) // the limit is the control connection's alone

		// A version is not refused, since the file could set the same.
		s = newSized(t, site.App.Driver(), site.App.DSN())
		Has(t, s.run("config", "apply", stage.File(t, "max_conns: 5000")), "the database ", "5000")
	})
}

func TestPoolShrinksButDoesNotGrowWhileTheServerIsAway(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	relay, dsn := db.Relay(t)
	relay.Refuse(true)
	s := newSized(t, db.Driver(), dsn)
	s.want("resize 6", "did not say whether it has room for 6 connections", 5)
	s.want("resize 2", "resize to 2", 2)
}

func TestSizeIsFreeWhereTheServersLimitDoesNotBind(t *testing.T) {
	t.Parallel()
	newSized(t, "sqlite", filepath.Join(t.TempDir(), "db")).want("resize 5000", "resize to 5000", 5000)

	db := testdb.Postgres(t)
	dsn := db.PgBouncer(t, server.PgBouncerOptions{Mode: "session"}).DSN()
	// One client of PgBouncer in 500 looks like a direct one, so each try has a new pool.
	testdb.Eventually(t, "a large pool behind PgBouncer", func() bool {
		return strings.Contains(newSized(t, db.Driver(), dsn).run("resize", "5000"), "resize to 5000")
	})
	testdb.Eventually(t, "the same with a control connection that bypasses PgBouncer", func() bool {
		s := newSizedWith(t, db.Driver(), dsn, poolgate.ConnConfig{ControlDSN: db.DSN()})
		return s.db.PingContext(t.Context()) == nil && strings.Contains(s.run("resize", "5000"), "resize to 5000")
	})
}

func TestNumbersThatDoNothingGetPlainAnswers(t *testing.T) {
	f := newFleet(t, 1)
	f.want("cap batch 50 -m test", 0, "a cap of 50 holds nothing back, since the whole pool is 8")
	if out := f.want("cap batch 7 -m test", 0); strings.Contains(out, "holds nothing back") {
		t.Error(out)
	}
	f.want("overrides", 0, "cap class batch at 50 (not in force: a newer override replaces it)")
	f.want("resize 99999999999999999999 -m test", 2, "want a whole number from 1 to a million")
}
