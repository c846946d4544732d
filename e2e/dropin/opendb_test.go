package dropin

import (
	"context"
	"database/sql"
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/stdlib"

	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/pgxgate"
)

func TestEachHandleFromOpenDBClosesByItself(t *testing.T) {
	each(t, []Kind{Pgx}, bareAndGated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		shared, openDB := s.openDBs(t, dsn)
		first, second := PgxDB.WrapDB(openDB()), PgxDB.WrapDB(openDB())
		backend := first.MustInt(t, s.Backend())

		holder := first.Hold(t, 1)[0]
		Is(t, second.Exec(Within(t, 200*time.Millisecond), "select 1"), context.DeadlineExceeded)
		holder.Release()

		Must(t, first.DB.Close())
		Fails(t, "a closed handle", first.DB.Ping())
		Equal(t, "the other handle's backend", second.MustInt(t, s.Backend()), backend)

		Must(t, second.DB.Close())

		later := PgxDB.WrapDB(openDB())
		defer later.DB.Close()
		Equal(t, "a later handle's backend", later.MustInt(t, s.Backend()), backend)
		Equal(t, "the pgx handle's backend", shared.MustInt(t, s.Backend()), backend)
	})
}

// openDBs returns a pgx pool of one connection, and a function that opens another handle on it.
func (s subject) openDBs(t *testing.T, dsn string) (*Handle, func() *sql.DB) {
	if s.mode == bare {
		shared := s.Plain(t, dsn, 1)
		return shared, func() *sql.DB { return stdlib.OpenDBFromPool(shared.Pgx) }
	}
	pool, err := pgxgate.Open(t.Context(), dsn, s.config(1))
	return s.OfPgx(t, pool, err), pool.OpenDB
}

func TestStatementOfOpenDBLeavesNothingToAnotherHandle(t *testing.T) {
	each(t, []Kind{Pgx}, bareAndByDefault, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		db.Exec(t, "create table t (price float4)")
		_, open := s.openDBs(t, dsn)
		insert := func() {
			handle := open()
			stmt, err := handle.Prepare("insert into t values ($1)")
			Must(t, err)
			_, err = stmt.Exec("1234567.89")
			Must(t, errors.Join(err, stmt.Close(), handle.Close()))
		}
		insert()
		db.Exec(t, "truncate t; alter table t alter price type numeric(12, 2)")
		insert()
		Equal(t, "exact prices", db.Int(t, "select count(*) from t where price = 1234567.89"), 1)
	})
}

// stdlib.OpenDBFromPool keeps no connection, so it prepares a statement for each use.
func TestStatementOfOpenDBFollowsAMigration(t *testing.T) {
	each(t, []Kind{Pgx}, bareAndByDefault, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		db.Exec(t, "create table t as select 1 as n")
		_, open := s.openDBs(t, dsn)
		handle := open()
		defer handle.Close()
		stmt, err := handle.Prepare("select n from t")
		Must(t, err)
		defer stmt.Close()
		db.Exec(t, "alter table t alter n type bigint")
		for range 3 {
			OK(t, stmt.QueryRow().Scan(new(int)))
		}
	})
}
