package dropin

import (
	"context"
	"errors"
	"regexp"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"

	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/fleet"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/server"
	"github.com/poolgate/poolgate/lab/testdb"
)

func insertIn(ctx context.Context, begin func(context.Context) (*Tx, error)) error {
	tx, err := begin(ctx)
	if err != nil {
		return err
	}
	if err := tx.Exec(ctx, "insert into t values (1)"); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

func TestPoolLeavesAStandbyWhenItsAddressMoves(t *testing.T) {
	t.Parallel()
	t.Run("PostgreSQL", func(t *testing.T) {
		primary, s := testdb.PrivatePostgres(t, nil)
		primary.Exec(t, "create table t (n int)")
		standby, _ := testdb.Replica(t, primary, s)
		leavesStandby(t, Postgres, standby.Endpoint, primary.Addr, "select pg_is_in_recovery()::int")
	})
	t.Run("MySQL", func(t *testing.T) {
		primary, s := testdb.PrivateMySQL(t, server.Settings{"log_bin": "binlog"})
		primary.Exec(t, "create table t (n int)")
		user := primary.NewUser(t) // a replica lets a superuser write
		replica, _ := testdb.Replica(t, primary, s)
		user.Addr = replica.Addr
		leavesStandby(t, []Kind{MySQL}, user, primary.Addr, "select @@global.read_only")
	})
}

func leavesStandby(t *testing.T, kinds []Kind, standby server.Endpoint, primary, isStandby string) {
	const size = 2
	each(t, kinds, gated, func(t *testing.T, s subject) {
		r, dsn := (&testdb.DB{Endpoint: standby}).Relay(t)
		h := s.open(t, dsn, size)
		h.Warm(t, size)
		Equal(t, "on a standby", h.MustInt(t, isStandby), 1)
		Must(t, r.Redirect(primary))
		var failures []error
		for range 20 {
			if err := insertIn(t.Context(), h.Begin); err != nil {
				failures = append(failures, err)
			}
		}
		if len(failures) > size {
			t.Errorf("%d of 20 transactions failed, with %v; want at most one for each connection", len(failures), failures[0])
		}
	})
}

// From MariaDB 12, read_only is an enum, and a query gets its name as a string.
// Here an older server is really read-only, and is made to give such a name.
func TestDemotionIsSeenWhereReadOnlyIsAnEnum(t *testing.T) {
	t.Parallel()
	variable := regexp.MustCompile(`(?i)@@(global\.)?read_only\b`)
	db, _ := testdb.PrivateMySQL(t, nil)
	db.Exec(t, "create table t (n int)")
	dsn := db.NewUser(t).DSN()
	for _, value := range []string{"$0", "if($0, 'ON', 'OFF')", "if($0, 'NO_LOCK', 'OFF')", "if($0, 'NO_LOCK_NO_ADMIN', 'OFF')"} {
		for _, mode := range gated {
			s, what := subject{MySQL, mode}, string(mode)+", "+value
			db.Exec(t, "set global read_only = 0")
			h := s.openHooked(t, dsn, 1, hooks{rewrite: func(query string) (string, error) { return variable.ReplaceAllString(query, value), nil }})
			backend := h.MustInt(t, s.Backend())
			Fails(t, "a write in a read-only transaction", insertIn(t.Context(), h.BeginReadOnly))
			Equal(t, what+": the backend of a server that takes writes", h.MustInt(t, s.Backend()), backend)
			db.Exec(t, "set global read_only = 1")
			Fails(t, "a write on a read-only server", insertIn(t.Context(), h.Begin))
			if h.MustInt(t, s.Backend()) == backend {
				t.Errorf("%s: the connection to the demoted server was kept", what)
			}
		}
	}
}

func TestMySQLSessionHoldsNoNamedLock(t *testing.T) {
	each(t, []Kind{MySQL}, bareAndGated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		Equal(t, "named locks", s.open(t, dsn, 2).MustInt(t, "select release_all_locks()"), 0)
	})
}

func refuseNamedLocks(query string) (string, error) {
	if strings.Contains(strings.ToLower(query), "get_lock") {
		return "", &mysql.MySQLError{Number: 1105, Message: "this cluster prohibits GET_LOCK"}
	}
	return query, nil
}

func TestFleetMemberDialsAServerThatRefusesNamedLocks(t *testing.T) {
	each(t, []Kind{MySQL}, gated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		h := s.openHooked(t, dsn, 2, hooks{rewrite: refuseNamedLocks})
		member, err := fleet.Join(t.Context(), h.Gate, fleet.Config{Budget: 20, MaxInstances: 2})
		Must(t, err)
		defer member.Close()
		h.MustInt(t, "select 1")
		Equal(t, "dial errors", h.Gate.Stats().Conns.DialErrors, 0)
	})
}

func TestStatementIsKilledOnAServerThatRefusesNamedLocks(t *testing.T) {
	each(t, []Kind{MySQL}, gated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		update := lockedRow(t, db)
		h := s.openHooked(t, dsn, 2, hooks{rewrite: refuseNamedLocks})
		h.Warm(t, 2)
		waiting := func() int {
			return db.Int(t, "select count(*) from information_schema.processlist where db = database() and info = ?", update)
		}
		ctx, cancel := context.WithCancel(t.Context())
		result := start(t, func() error { return h.Exec(ctx, update) })
		testdb.Eventually(t, "the statement to wait", func() bool { return waiting() == 1 })
		cancel()
		Is(t, result(), context.Canceled)
		testdb.Within(t, soon, "the statement to be killed", func() bool { return waiting() == 0 })
		Equal(t, "dial errors", h.Gate.Stats().Conns.DialErrors, 0)
	})
}
