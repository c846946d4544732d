package handletest_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/sqlgate"
)

// transcript describes all that a caller can learn from a query.
func transcript(rows *sql.Rows, err error) string {
	if err != nil {
		return fmt.Sprintf("%T: %v", err, err)
	}
	defer rows.Close()
	var out strings.Builder
	for more := true; more; more = rows.NextResultSet() {
		types, _ := rows.ColumnTypes()
		values := make([]any, len(types))
		for i, ct := range types {
			values[i] = new(any)
			fmt.Fprintln(&out, ct.Name(), ct.DatabaseTypeName(), ct.ScanType(), fmt.Sprint(ct.Length()), fmt.Sprint(ct.Nullable()), fmt.Sprint(ct.DecimalSize()))
		}
		for rows.Next() {
			fmt.Fprintln(&out, rows.Scan(values...))
			for _, v := range values {
				fmt.Fprintf(&out, "%#v\n", *v.(*any))
			}
		}
	}
	return out.String() + fmt.Sprint(rows.Err())
}

type cents int64

func (c cents) Value() (driver.Value, error) { return fmt.Sprint(int64(c)), nil }

func TestResultsAndErrorsAreThoseOfTheBareDriver(t *testing.T) {
	Each(t, SQL, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		if k == MySQL {
			dsn += "&multiStatements=true"
		}
		bare := k.Plain(t, dsn, 1).DB
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 1})
		Must(t, h.Exec(t.Context(), "create table t (n int not null, price decimal(8, 2), name varchar(20))"))
		Must(t, h.Exec(t.Context(), "insert into t values (1, 2.5, 'a'), (2, null, 'b')"))
		Equal(t, "the driver", fmt.Sprintf("%T", h.DB.Driver()), fmt.Sprintf("%T", bare.Driver()))
		succeeded := 0
		for _, c := range []struct {
			query string
			args  []any
		}{
			{"select * from t order by n", nil},
			{"select cast(? as decimal(20))", []any{uint64(math.MaxUint64)}},
			{"select n from t where n = ?", []any{cents(2)}},
			{"select n from t where n = ?", []any{(*cents)(nil)}},
			{"select n from t where n = ?", []any{struct{}{}}},
			{"select n from t where n = ?", nil},
			{"select n from t where n = ?", []any{1, 2}},
			{"select n from t where n = any(?)", []any{[]int64{2, 3}}},
			{"select n from t where n = :n", []any{sql.Named("n", 2)}},
			{"select n from t where n = @n", []any{pgx.NamedArgs{"n": 2}}},
			{"select n from t where n = ?", []any{pgx.QueryExecModeSimpleProtocol, 2}},
			{"select 1 as a; select 'x' as b, 3 as c", nil},
			{"select nothing from nowhere", nil},
		} {
			query := k.Bind(c.query)
			want := transcript(bare.QueryContext(t.Context(), query, c.args...))
			if got := transcript(h.DB.QueryContext(t.Context(), query, c.args...)); got != want {
				t.Errorf("%s %v:\n%s\nwant\n%s", query, c.args, got, want)
			}
			if strings.HasSuffix(want, "\n<nil>") {
				succeeded++
			}
		}
		if succeeded < 5 {
			t.Errorf("only %d queries worked on the bare driver", succeeded)
		}
	})
}

func TestCopyThroughLibPq(t *testing.T) {
	t.Parallel()
	db, dsn := Pq.NewDB(t)
	db.Exec(t, "create table t (n int)")
	h := Pq.Open(t, dsn, poolgate.Config{MaxConns: 2})
	Concurrently(t, 6, 1, func(int) error { return copyIn(t.Context(), h.DB, 100) })
	wantInt(t, h.Session, 600, "select count(*) from t")
}

func copyIn(ctx context.Context, db *sql.DB, rows int) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	stmt, err := tx.PrepareContext(ctx, "COPY t (n) FROM STDIN")
	for n := 0; n < rows && err == nil; n++ {
		_, err = stmt.ExecContext(ctx, n)
	}
	if err == nil {
		_, err = stmt.ExecContext(ctx)
	}
	if err == nil {
		err = stmt.Close()
	}
	if err != nil {
		return err
	}
	return tx.Commit()
}

func TestPreparedStatementIsBoundOncePerConnectionAndFreed(t *testing.T) {
	Each(t, SQL, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h, ctx := k.Open(t, dsn, poolgate.Config{MaxConns: 1}), t.Context()
		if _, err := h.DB.PrepareContext(ctx, "selekt"); err == nil && k != SQLite {
			t.Error("bad SQL was prepared")
		}
		stmt, err := h.DB.PrepareContext(ctx, k.Bind("select 41 + ?"))
		Must(t, err)
		Concurrently(t, 20, 1, func(n int) error {
			var got int
			err := stmt.QueryRowContext(ctx, n).Scan(&got)
			Equal(t, "the sum", got, 41+n)
			return err
		})
		tx, err := h.DB.BeginTx(ctx, nil)
		Must(t, err)
		_, err = tx.StmtContext(ctx, stmt).ExecContext(ctx, 1)
		Must(t, err)
		Must(t, tx.Commit())
		if k == SQLite {
			return
		}
		status := func(name string) (n int) {
			Must(t, h.DB.QueryRowContext(ctx, "show session status like '"+name+"'").Scan(&name, &n))
			return n
		}
		wantOpen := func(want int) {
			if k != MySQL {
				wantInt(t, h.Session, want, "select count(*) from pg_prepared_statements where statement like 'select 41%'")
			} else if prepared, closed := status("Com_stmt_prepare"), status("Com_stmt_close"); prepared != 2 || closed != 1-want {
				t.Errorf("%d statements prepared and %d closed; want 2, counting the bad SQL, and %d", prepared, closed, 1-want)
			}
		}
		wantOpen(1)
		Must(t, stmt.Close())
		Must(t, h.DB.PingContext(ctx))
		wantOpen(0)
	})
}

func TestPoolSettersReachTheGateAndRealConnections(t *testing.T) {
	Each(t, SQL, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 4})
		h.DB.SetMaxOpenConns(2)
		h.DB.SetMaxIdleConns(4)
		h.Warm(t, 2)
		held := h.Hold(t, 2)
		var wg sync.WaitGroup
		for range 3 {
			wg.Go(func() {
				OK(t, h.Exec(t.Context(), "select 1"))
			})
		}
		testdb.Eventually(t, "the gate to see the queue", func() bool { return h.Gate.Stats().Waiting == 3 })
		Equal(t, "dials", h.Gate.Stats().Conns.Dials, 2)
		h.DB.SetMaxOpenConns(0)
		wg.Wait()

		h.DB.SetConnMaxIdleTime(time.Millisecond)
		testdb.Eventually(t, "idle connections to close", func() bool { return h.Gate.Stats().Conns.Open == 2 })
		h.DB.SetConnMaxIdleTime(0)
		time.Sleep(300 * time.Millisecond)
		h.DB.SetConnMaxLifetime(time.Millisecond)
		wantInt(t, held[0].Session, 1, "select 1")
		held[0].Release()
		testdb.Eventually(t, "the old connection to close", func() bool { return h.Gate.Stats().Conns.Open == 1 })
	})
}

func TestRawGivesTheDriversOwnConnection(t *testing.T) {
	Each(t, SQL, func(t *testing.T, k Kind) {
		_, dsn := k.NewDB(t)
		h := k.Open(t, dsn, poolgate.Config{MaxConns: 1})
		bare := k.Plain(t, dsn, 1).DB
		types := map[string]bool{}
		for _, db := range []*sql.DB{h.DB, bare} {
			conn, err := db.Conn(t.Context())
			Must(t, err)
			Must(t, sqlgate.Raw(t.Context(), conn, func(c driver.Conn) error {
				types[fmt.Sprintf("%T", c)] = true
				return c.(driver.Pinger).Ping(t.Context())
			}))
			Must(t, conn.Close())
		}
		if len(types) != 1 || sqlgate.GateOf(h.DB) != h.Gate || sqlgate.GateOf(bare) != nil {
			t.Errorf("types %v, gates %p and %p", types, sqlgate.GateOf(h.DB), sqlgate.GateOf(bare))
		}
	})
}

type panicky struct{}

func (panicky) Value() (driver.Value, error) { panic("boom") }

func TestPanicInAnArgumentHarmsNoLaterCaller(t *testing.T) {
	t.Parallel()
	_, dsn := Pq.NewDB(t)
	h := Pq.Open(t, dsn, poolgate.Config{MaxConns: 1})
	ctx, cancel := context.WithCancel(t.Context())
	func() {
		defer func() { _ = recover() }()
		t.Error("no panic:", h.Exec(ctx, "select ?", panicky{}))
	}()
	time.AfterFunc(50*time.Millisecond, cancel)
	Must(t, h.Exec(t.Context(), Pq.Sleep(300*time.Millisecond)))
}

func TestTransactionThatMySQLRolledBackAcceptsNothingMore(t *testing.T) {
	t.Parallel()
	db, dsn := MySQL.NewDB(t)
	db.Exec(t, "create table t (n int)")
	h, ctx := MySQL.Open(t, dsn, poolgate.Config{}), t.Context()
	tx := h.MustBegin(ctx, t)
	deadlock := tx.Exec(ctx, "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213")
	for _, err := range []error{tx.Exec(ctx, "insert into t values (1)"), tx.Commit()} {
		if deadlock == nil || !errors.Is(err, deadlock) {
			t.Errorf("got %v; want %v", err, deadlock)
		}
	}
	wantInt(t, h.Session, 0, "select count(*) from t")
}

func TestSetMaxOpenConnsOnAWarmHandleHidesNoQueue(t *testing.T) {
	t.Parallel()
	_, dsn := SQLite.NewDB(t)
	h := SQLite.Open(t, dsn, poolgate.Config{MaxConns: 4})
	h.Hold(t, 2)
	h.DB.SetMaxOpenConns(2)
	ctx, leave := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer leave()
	for range 5 {
		wg.Go(func() { _ = h.Exec(ctx, "select 1") })
	}
	testdb.Eventually(t, "the gate to see the queue", func() bool { return h.Gate.Stats().Waiting == 5 })
}

func TestPrepareAfterUseRunsInTheNewDatabase(t *testing.T) {
	t.Parallel()
	_, dsn := MySQL.NewDB(t)
	h, ctx := MySQL.Open(t, dsn, poolgate.Config{MaxConns: 1}), t.Context()
	const query = "select database()"
	earlier, err := h.DB.PrepareContext(ctx, query)
	Must(t, err)
	defer earlier.Close()
	conn, err := h.DB.Conn(ctx)
	Must(t, err)
	defer conn.Close()
	_, err = conn.ExecContext(ctx, "use information_schema")
	Must(t, err)
	later, err := conn.PrepareContext(ctx, query)
	Must(t, err)
	defer later.Close()
	var name string
	Must(t, later.QueryRowContext(ctx).Scan(&name))
	Equal(t, "the statement's database", name, "information_schema")
}
