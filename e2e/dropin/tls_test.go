package dropin

import (
	"context"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/e2e/tlstest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
)

var offerTLS sync.Once

// overTLS makes dsn require TLS, which the shared server offers from then on.
func overTLS(t *testing.T, db *testdb.DB, dsn string) string {
	offerTLS.Do(func() { tlstest.Offer(t, db) })
	return strings.Replace(dsn, "sslmode=disable", "sslmode=require", 1)
}

func TestRollbackFreesLocksAfterAnUnsentStatementOverTLS(t *testing.T) {
	each(t, Postgres, bareAndGated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		db.Exec(t, "create table t as select 1 as n")
		tx := s.open(t, overTLS(t, db, dsn), 2).MustBegin(t.Context(), t)
		const update = "update t set n = ?"
		Must(t, tx.Exec(t.Context(), update, 2))
		ctx, leave := hangUp(t)
		_ = tx.Exec(ctx, update, valuer(leave)) // lib/pq may send it all the same
		_ = tx.Rollback()                       // the connection may be gone
		testdb.Within(t, soon, "the row's lock to go", func() bool { return db.Int(t, "select count(*) from (select from t for update skip locked) free") == 1 })
	})
}

func TestCapHoldsUnderRandomCancelsOverTLS(t *testing.T) {
	const size = 3
	each(t, Postgres, gated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		cfg := s.config(size)
		cfg.Conns.Grace = time.Millisecond
		h := s.openWith(t, overTLS(t, db, dsn), cfg)
		peak := db.PeakBackends(t)
		Concurrently(t, size, 1, func(seed int) error {
			random := rand.New(rand.NewPCG(uint64(seed), 0))
			pause := func() time.Duration { return time.Duration(random.IntN(10_000)) * time.Microsecond }
			for range 8 {
				tx, err := h.Begin(t.Context())
				if err != nil { // a busy machine may close connections slowly enough to fill the pool
					Is(t, err, poolgate.ErrOverloaded)
					continue
				}
				encoding := pause()
				_ = tx.Exec(Within(t, pause()), "select pg_sleep(0.003 * ?::int)", valuer(func() { time.Sleep(encoding) })) // either result will do
				_ = tx.Rollback()
			}
			return nil
		})
		AtMost(t, "backends", peak()-h.Gate.Stats().Conns.Control, size)
	})
}

// dialer is a custom dialer for both pgx and lib/pq.
type dialer func(ctx context.Context, network, addr string) (net.Conn, error)

func (d dialer) DialContext(ctx context.Context, network, addr string) (net.Conn, error) {
	return d(ctx, network, addr)
}

func (d dialer) Dial(network, addr string) (net.Conn, error) {
	return d(context.Background(), network, addr)
}

func (d dialer) DialTimeout(network, addr string, _ time.Duration) (net.Conn, error) {
	return d.Dial(network, addr)
}

func TestCancelRequestsUseTLSAndTheUsersDialer(t *testing.T) {
	// It outlives the driver's own request, so that the pool has cause to send another.
	const stubborn = "do $$ begin perform pg_sleep(60); exception when query_canceled then perform pg_sleep(3); end $$"
	each(t, Postgres, bareAndGated, func(t *testing.T, s subject) {
		db, _ := s.RecycledDB(t)
		r, dsn := db.Relay(t)
		var dialled atomic.Int64
		h := s.openHooked(t, overTLS(t, db, dsn), 1, hooks{dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			dialled.Add(1)
			return new(net.Dialer).DialContext(ctx, network, addr)
		}})
		ctx, cancel := context.WithCancel(t.Context())
		result := start(t, func() error { return h.Exec(ctx, stubborn) })
		awaitSleeper(t, db)
		cancel()
		db.WaitRunning(t, 0)
		_ = result() // lib/pq waits for the statement's own
		accepted := r.Accepted()
		AtMost(t, "connections, of which the dialer makes all", len(accepted), int(dialled.Load()))
		for _, conn := range accepted {
			Equal(t, "a cancel request in clear text", conn.Cancel, false)
		}
	})
}
