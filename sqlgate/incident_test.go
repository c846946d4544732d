package sqlgate_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/retry"
	"github.com/poolgate/poolgate/sqlgate"
)

const ms = time.Millisecond

// timed is a driver whose statements take as long as their first argument says. With
// prepares set it prepares each, as MySQL's does.
type timed struct {
	echoStmt
	prepares bool
}

func (d timed) Connect(context.Context) (driver.Conn, error) { return timedConn{d}, nil }
func (timed) Driver() driver.Driver                          { return echo{} }
func (timed) NumInput() int                                  { return -1 }

func (timed) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	hold, _ := args[0].Value.(int64)
	select {
	case <-time.After(time.Duration(hold)):
		return driver.RowsAffected(1), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

type timedConn struct{ stmt timed }

func (c timedConn) Prepare(string) (driver.Stmt, error) { return c.stmt, nil }
func (timedConn) Begin() (driver.Tx, error)             { return echo{}, nil }
func (timedConn) Close() error                          { return nil }

func (c timedConn) ExecContext(ctx context.Context, _ string, args []driver.NamedValue) (driver.Result, error) {
	if c.stmt.prepares {
		return nil, driver.ErrSkip
	}
	return c.stmt.ExecContext(ctx, args)
}

// took is an argument that only its Value method turns into what the driver gets.
type took string

func (d took) Value() (driver.Value, error) {
	hold, err := time.ParseDuration(string(d))
	return int64(hold), err
}

func inFakeTime(t *testing.T, conns int, d timed, test func(*testing.T, *sql.DB)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		pool := Got(sqlgate.New(d, poolgate.Config{MaxConns: conns, Logger: slog.New(slog.DiscardHandler)}))
		defer pool.Close()
		test(t, pool.DB())
	})
}

// calls starts n calls at the given interval, and returns a function that waits for them.
func calls(n int, interval time.Duration, call func(i int)) (wait func()) {
	var all sync.WaitGroup
	all.Go(func() {
		for i := range n {
			all.Go(func() { call(i) })
			time.Sleep(interval)
		}
	})
	return all.Wait
}

func within(db *sql.DB, patience time.Duration, query string, hold time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	_, err := db.ExecContext(ctx, query, hold)
	return err
}

// web keeps a quick route going for six seconds, all of which must be served.
func web(t *testing.T, db *sql.DB) (wait func()) {
	return calls(300, 20*ms, func(int) { OK(t, within(db, 500*ms, "select a from pages where d = ?", 2*ms)) })
}

func TestNothingFailsWhileThePoolHasAConnectionToSpare(t *testing.T) {
	for _, conns := range []int{4, 8, 20} {
		for _, interval := range []time.Duration{0, 300 * ms / time.Duration(conns)} {
			inFakeTime(t, conns, timed{}, func(t *testing.T, db *sql.DB) {
				defer web(t, db)()
				report := func(hold time.Duration) func(int) {
					return func(i int) { OK(t, within(db, 1500*ms, "select a from reports where d = ?", hold+time.Duration(i))) }
				}
				calls(50, 20*ms, report(5*ms))()
				time.Sleep(5 * ms)
				calls(conns-1, interval, report(time.Second))()
			})
		}
	}
}

func TestAHotKeyIsFoundHoweverTheDriverSendsIt(t *testing.T) {
	for _, d := range []timed{{}, {prepares: true}} {
		inFakeTime(t, 10, d, func(t *testing.T, db *sql.DB) {
			var late atomic.Int32
			calls(2000, 2*ms, func(i int) {
				hold, began := took(fmt.Sprint(4*ms+time.Duration(i))), time.Now()
				if i > 500 && i%5 == 0 {
					hold = "1s"
				}
				_, err := db.ExecContext(context.Background(), "update accounts set n = n + 1 where d = ?", hold)
				if OK(t, err); hold != "1s" && time.Since(began) > 500*ms {
					late.Add(1)
				}
			})()
			Equal(t, "late calls on other rows", late.Load(), 0)
		})
	}
}

func TestARareStatementIsServedBesideABlockedOneFromItsCallStack(t *testing.T) {
	inFakeTime(t, 20, timed{}, func(t *testing.T, db *sql.DB) {
		calls(1500, 4*ms, func(i int) {
			query, hold, began := "insert into events values (?)", 5*ms, time.Now()
			if i%25 == 0 {
				query = "select a from users where d = ?"
			} else if i > 500 {
				hold = time.Duration(1600-i) * 4 * ms // until a lock is gone
			}
			_, err := db.ExecContext(context.Background(), query, hold+time.Duration(i))
			if OK(t, err); i%25 == 0 && time.Since(began) > 500*ms {
				t.Errorf("call %d took %v", i, time.Since(began))
			}
		})()
	})
}

func TestATransactionWithARefusedStatementIsKnownToHaveRolledBack(t *testing.T) {
	inFakeTime(t, 8, timed{}, func(t *testing.T, db *sql.DB) {
		retrier := Got(retry.New(db, retry.Config{}))
		var refused atomic.Int32
		calls(500, 10*ms, func(i int) {
			hold := 4*ms + time.Duration(i)
			if i > 100 && i%2 == 0 {
				hold = time.Hour
			}
			ctx, cancel := context.WithTimeout(context.Background(), time.Second)
			defer cancel()
			var ignored error
			err := retrier.Tx(ctx, func(ctx context.Context, tx *sql.Tx) error {
				_, ignored = tx.ExecContext(ctx, "update counters set n = n + 1 where d = ?", hold)
				return nil
			})
			if errors.Is(ignored, poolgate.ErrOverloaded) {
				if refused.Add(1); err == nil || errors.Is(err, retry.ErrOutcomeUnknown) {
					t.Errorf("got %v after %v", err, ignored)
				}
			}
		})()
		if refused.Load() == 0 {
			t.Error("no statement was refused")
		}
	})
}

// inTransactions runs body in as many transactions as the pool has connections.
func inTransactions(t *testing.T, db *sql.DB, conns int, body func()) {
	calls(conns, 0, func(int) {
		tx := Got(db.BeginTx(t.Context(), nil))
		Got(tx.ExecContext(t.Context(), "update orders set d = ?", ms))
		body()
		OK(t, tx.Commit())
	})()
}

func TestADeadlockThroughAnErrgroupIsBroken(t *testing.T) {
	for _, limit := range []int{-1, 2} {
		inFakeTime(t, 2, timed{}, func(t *testing.T, db *sql.DB) {
			began := time.Now()
			var broken atomic.Int32
			inTransactions(t, db, 2, func() {
				var g errgroup.Group
				g.SetLimit(limit)
				for range 4 {
					g.Go(func() error { return within(db, time.Hour, "select a from prices where d = ?", ms) })
				}
				if refusal, ok := errors.AsType[*poolgate.Refusal](g.Wait()); ok && refusal.Reason == poolgate.ReasonDeadlock {
					broken.Add(1)
				}
			})
			if broken.Load() == 0 || time.Since(began) > 5*time.Second {
				t.Errorf("limit %d: %d transactions heard of a deadlock, after %v", limit, broken.Load(), time.Since(began))
			}
		})
	}
}

func TestAWriteThatItsHolderDoesNotWaitForIsNoDeadlock(t *testing.T) {
	inFakeTime(t, 4, timed{}, func(t *testing.T, db *sql.DB) {
		var audits sync.WaitGroup
		defer audits.Wait()
		inTransactions(t, db, 4, func() {
			audits.Go(func() { OK(t, within(db, time.Hour, "insert into audit values (?)", ms)) })
			var remote sync.WaitGroup
			remote.Go(func() { time.Sleep(3 * time.Second) })
			remote.Wait()
		})
	})
}
