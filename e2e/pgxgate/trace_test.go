package pgxgate_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

func TestCopyToAMissingTableHarmsNoLaterStatement(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, _ *testdb.DB, open opener) {
		conn, err := open(nil).Pgx().Acquire(t.Context())
		Must(t, err)
		defer conn.Release()
		ctx, cancel := context.WithCancel(t.Context())
		_, err = conn.CopyFrom(ctx, pgx.Identifier{"missing"}, []string{"n"}, pgx.CopyFromRows([][]any{{1}}))
		cancel()
		Fails(t, "the copy", err)
		_, err = conn.Exec(t.Context(), "select pg_sleep(0.3)")
		Must(t, err)
	})
}

func TestHandWrittenCommitThatWasNotSentCanBeRepeated(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, db *testdb.DB, open opener) {
		db.Exec(t, "create table t (n int)")
		conn, err := open(nil).Pgx().Acquire(t.Context())
		Must(t, err)
		defer conn.Release()
		_, err = conn.Exec(t.Context(), "begin; insert into t values (1)")
		Must(t, err)
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		_, err = conn.Exec(ended, "commit")
		Fails(t, "a commit with an ended context", err)
		_, err = conn.Exec(t.Context(), "commit")
		Must(t, err)
		Equal(t, "rows after the commit", db.Int(t, "select count(*) from t"), 1)
	})
}

func TestACallOnPgConnIsSQLAndNoLeak(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, db *testdb.DB, open opener) {
		pool := open(nil)
		conn, err := pool.Pgx().Acquire(t.Context())
		Must(t, err)
		defer conn.Release()
		done := make(chan error)
		go func() { done <- conn.Conn().PgConn().Exec(t.Context(), "select pg_sleep(60)").Close() }()
		db.WaitStatement(t, "select pg_sleep(60)")
		Equal(t, "the state during the call", pool.Gate().Holders()[0].State, poolgate.StateInSQL)
		Must(t, conn.Conn().PgConn().CancelRequest(t.Context()))
		Fails(t, "the cancelled call", <-done)
		if state := pool.Gate().Holders()[0].State; state == poolgate.StateInSQL {
			t.Errorf("after the call the state is %s", state)
		}
	})
}

// slowWrites returns from a write so late that pgx starts to read in the background.
type slowWrites struct{ net.Conn }

func (c slowWrites) Write(b []byte) (int, error) {
	defer time.Sleep(100 * time.Millisecond)
	return c.Conn.Write(b)
}

func TestAReadAheadIsNotTimeInSQL(t *testing.T) {
	each(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, _ *testdb.DB, open opener) {
		pool := open(func(c *pgxpool.Config) {
			c.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
				conn, err := new(net.Dialer).DialContext(ctx, network, addr)
				return slowWrites{conn}, err
			}
		})
		_, err := pool.Pgx().Exec(t.Context(), "select 1")
		Must(t, err)
		conn, err := pool.Pgx().Acquire(t.Context())
		Must(t, err)
		defer conn.Release()
		Must(t, conn.Conn().PgConn().Exec(t.Context(), "select pg_sleep(0.2)").Close())
		if state := pool.Gate().Holders()[0].State; state == poolgate.StateInSQL {
			t.Errorf("after the call the state is %s", state)
		}
		testdb.Eventually(t, "rows to show as unread", func() bool {
			rows, err := conn.Query(t.Context(), "select 1 union select 2")
			Must(t, err)
			defer rows.Close()
			return rows.Next() && pool.Gate().Holders()[0].State == poolgate.StateRowsUnread
		})
	})
}
