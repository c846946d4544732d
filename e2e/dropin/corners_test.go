package dropin

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

// database/sql locks the connection that made a Result or prepared a Stmt, whoever has it by then.
func TestHolderNeverWaitsForACallerThatWaitsForIt(t *testing.T) {
	each(t, []Kind{PgxDB, MySQL, SQLite}, bareAndByDefault, func(t *testing.T, s subject) {
		const insert = "insert into t values (1)"
		for name, before := range map[string]func(*sql.DB) (inTx func() error, err error){
			"RowsAffected": func(db *sql.DB) (func() error, error) {
				result, err := db.Exec(insert)
				return func() error { _, err := result.RowsAffected(); return err }, err
			},
			"Stmt.Close": func(db *sql.DB) (func() error, error) {
				stmt, err := db.Prepare(insert)
				return func() error { return stmt.Close() }, err
			},
		} {
			dsn, _ := s.withTable(t)
			db := s.open(t, dsn, 1).DB
			Concurrently(t, 4, 40, func(int) error {
				inTx, err := before(db)
				time.Sleep(time.Millisecond) // other work
				var tx *sql.Tx
				if err == nil {
					tx, err = db.BeginTx(Within(t, 8*soon), nil)
				}
				if err != nil {
					return fmt.Errorf("%s: %w", name, err)
				}
				return errors.Join(inTx(), tx.Commit())
			})
		}
	})
}

func TestCancelBetweenRowsStopsTheQuery(t *testing.T) {
	each(t, sqlServers, bareAndByDefault, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		query := "select repeat('x', 40000), pg_sleep(0.05) from generate_series(1, 400)"
		if s.Kind == MySQL {
			query = `with recursive s (n) as (select 1 union all select n + 1 from s where n < 400)
				select repeat('x', 40000), sleep(0.05) from s`
		}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		h := s.open(t, dsn, 1)
		rows, err := h.Query(ctx, query)
		Must(t, err)
		Equal(t, "a first row", rows.Next(), true)
		cancel()
		Must(t, start(t, func() error { return h.Exec(t.Context(), "select 1") })())
	})
}

func TestQueryThatHoldsAWholeTransactionReportsWhatItDid(t *testing.T) {
	each(t, []Kind{Pq, MySQL, SQLite}, bareAndByDefault, func(t *testing.T, s subject) {
		dsn, committed := s.withTable(t)
		queries := []string{"begin; insert into t values (1); select 1; commit"}
		switch s.Kind {
		case MySQL:
			dsn += "&multiStatements=true"
			Must(t, s.Plain(t, dsn, 1).Exec(t.Context(),
				"create procedure pay() begin start transaction; insert into t values (1); select 1; commit; end"))
			queries = append(queries, "call pay()")
		case SQLite:
			queries = []string{"begin; commit; insert into t values (1) returning n"}
		}
		h := s.open(t, dsn, 2)
		for _, query := range queries {
			_, err := h.Int(t.Context(), query)
			if rows := committed(); err != nil || rows != 1 {
				t.Errorf("%s: %d rows committed, and the error is %v", query, rows, err)
			}
		}
	})
}

func TestScriptThatAQueryBeginsWorksOrFailsLoudly(t *testing.T) {
	each(t, []Kind{Pq, MySQL, SQLite}, bareAndByDefault, func(t *testing.T, s subject) {
		dsn, committed := s.withTable(t)
		query := "begin; insert into t values (1) returning n"
		if s.Kind == MySQL {
			dsn, query = dsn+"&multiStatements=true", "select 1; begin; insert into t values (1)"
		}
		h := s.open(t, dsn, 2)
		_, err := h.Int(t.Context(), query)
		if err = errors.Join(err, h.Exec(t.Context(), "commit")); err == nil && committed() != 1 {
			t.Error("every call returned nil, and the row is lost")
		}
	})
}

func TestScriptOutlastsRowsThatTheirContextCloses(t *testing.T) {
	each(t, []Kind{MySQL, SQLite}, byDefault, func(t *testing.T, s subject) {
		dsn, _ := s.withTable(t)
		h := s.open(t, dsn, 1)
		Must(t, h.Exec(t.Context(), "begin"))
		ctx, cancel := context.WithCancel(t.Context())
		rows, err := h.Query(ctx, "select 1 union all select 2")
		Must(t, err)
		cancel()
		testdb.Eventually(t, "the rows to close", func() bool { return h.DB.Stats().InUse == 0 })
		rows.Close()
		Must(t, h.Exec(Within(t, soon), "rollback"))
	})
}

func TestRawThatReturnsErrBadConnEndsTheSession(t *testing.T) {
	each(t, sqlServers, bareAndByDefault, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		h := s.open(t, dsn, 1)
		before := h.MustInt(t, s.Backend())
		conn, err := h.DB.Conn(t.Context())
		Must(t, err)
		Is(t, conn.Raw(func(any) error { return driver.ErrBadConn }), driver.ErrBadConn)
		if h.MustInt(t, s.Backend()) == before {
			t.Error("the next caller got the session that was thrown away")
		}
	})
}

func TestTransactionsContextLeavesPgxStatementsToTheirOwn(t *testing.T) {
	each(t, []Kind{PgxDB, Stdlib}, bareAndByDefault, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		tx, err := s.open(t, dsn, 1).DB.BeginTx(ctx, nil)
		Must(t, err)
		result := start(t, func() error { _, err := tx.Exec(s.Sleep(2 * time.Second)); return err })
		awaitSleeper(t, db)
		cancel()
		Must(t, result())
	})
}

func TestSettingsAreUndoneHoweverPgxIsGivenThem(t *testing.T) {
	each(t, []Kind{Pgx}, byDefault, func(t *testing.T, s subject) {
		ctx := t.Context()
		inTx := func(query string) func(*pgxpool.Pool) error {
			return func(pool *pgxpool.Pool) error {
				return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { _, err := tx.Exec(ctx, query); return err })
			}
		}
		for name, change := range map[string]func(*pgxpool.Pool) error{
			"a statement that AfterConnect prepared": inTx("tenant"),
			"a value with brackets":                  inTx("select set_config('app.tenant', array[7, 8]::text, false)"),
			"a transaction that a batch began": func(pool *pgxpool.Pool) error {
				var batch pgx.Batch
				batch.BeginTx(pgx.TxOptions{})
				results := pool.SendBatch(ctx, &batch)
				tx := results.Tx()
				Must(t, results.Close())
				_, err := tx.Exec(ctx, "set app.tenant = '7'")
				return errors.Join(err, tx.Commit(ctx))
			},
		} {
			_, dsn := s.RecycledDB(t)
			config := PgxConfig(t, dsn, 2)
			config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
				_, err := conn.Prepare(ctx, "tenant", "select set_config('app.tenant', '7', false)")
				return err
			}
			h := s.onConfig(ctx, t, config)
			h.Hold(t, 1)
			Must(t, change(h.Pgx))
			Equal(t, "the next holder's tenant after "+name, h.MustText(t, "select coalesce(current_setting('app.tenant', true), '')"), "")
		}
	})
}

// MySQL ties a statement to the database that is in use when it is prepared.
func TestStatementKeepsNoHoldersDatabase(t *testing.T) {
	each(t, []Kind{MySQL}, byDefault, func(t *testing.T, s subject) {
		dsn, _ := s.withTable(t)
		tenant, _ := s.RecycledDB(t)
		tenant.Exec(t, "create table t as select 7 as n")
		h := s.open(t, dsn, 2)
		stmt, err := h.DB.Prepare("select count(*) from t")
		Must(t, err)
		defer stmt.Close()
		h.Hold(t, 1) // the connection that has it prepared
		tx, err := h.DB.Begin()
		Must(t, err)
		_, err = tx.Exec("use `" + tenant.Database + "`")
		var rows int
		Must(t, errors.Join(err, tx.Stmt(stmt).QueryRow().Scan(&rows), tx.Commit()))
		Equal(t, "rows in the pool's own database", h.MustInt(t, "select count(*) from t"), 0)
		Must(t, stmt.QueryRow().Scan(&rows))
		Equal(t, "the same by the statement", rows, 0)
	})
}

func TestHijackedConnectionOutlivesItsPool(t *testing.T) {
	each(t, []Kind{Pgx}, bareAndByDefault, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		h := s.open(t, dsn, 2)
		held, err := h.Pgx.Acquire(t.Context())
		Must(t, err)
		conn := held.Hijack()
		defer conn.Close(context.Background())
		h.Close()
		Must(t, conn.Ping(t.Context()))
	})
}

// MySQL's error packet does not say whether a transaction is open.
func TestNoCallerLandsInAFailedProceduresTransaction(t *testing.T) {
	each(t, []Kind{MySQL}, byDefault, func(t *testing.T, s subject) {
		dsn, committed := s.withTable(t)
		h := s.open(t, dsn, 2)
		Must(t, h.Exec(t.Context(), "create procedure pay() begin start transaction; insert into t values (1); insert into nowhere values (1); commit; end"))
		Fails(t, "the procedure", h.Exec(t.Context(), "call pay()"))
		tx := h.MustBegin(t.Context(), t)
		Must(t, tx.Rollback())
		Equal(t, "rows of the failed procedure", committed(), 0)
	})
}
