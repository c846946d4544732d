package dropin

import (
	"context"
	"database/sql"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/stdlib"

	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/pgxgate"
)

func TestEachHandleFromOpenDBClosesByItself(t *testing.T) {
	each(t, []Kind{Pgx}, bareAndGated, func(t *testing.T, s subject) {
		_, dsn := s.newDB(t)
		var shared *Handle
		openDB := func() *sql.DB { return stdlib.OpenDBFromPool(shared.Pgx) }
		if s.mode == bare {
			shared = s.Plain(t, dsn, 1)
		} else {
			pool, err := pgxgate.Open(t.Context(), dsn, s.config(1))
			shared, openDB = s.OfPgx(t, pool, err), pool.OpenDB
		}
		first, second := &Handle{DB: openDB()}, &Handle{DB: openDB()}
		backend := ask(t, first, s.Backend())

		holder := first.Hold(t, 1)[0]
		matches(t, "a call past the shared cap", exec(within(t, 200*time.Millisecond), second, "select 1"), context.DeadlineExceeded)
		holder.Release()

		must(t, first.DB.Close())
		if first.DB.Ping() == nil {
			t.Error("a closed handle still works")
		}
		equal(t, "the other handle's backend", ask(t, second, s.Backend()), backend)

		must(t, second.DB.Close())

		later := &Handle{DB: openDB()}
		defer later.DB.Close()
		equal(t, "a later handle's backend", ask(t, later, s.Backend()), backend)
		equal(t, "the pgx handle's backend", ask(t, shared, s.Backend()), backend)
	})
}
