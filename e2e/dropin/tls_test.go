package dropin

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	"github.com/poolgate/poolgate/lab/testdb"
)

var offerTLS sync.Once

// overTLS makes dsn require TLS, which the shared server offers from then on.
func overTLS(t *testing.T, db *testdb.DB, dsn string) string {
	offerTLS.Do(func() {
		lender := httptest.NewTLSServer(nil) // of a certificate
		lender.Close()
		key, err := x509.MarshalPKCS8PrivateKey(lender.TLS.Certificates[0].PrivateKey)
		must(t, err)
		text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: lender.Certificate().Raw}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
		// The server insists on owning its key, so it writes the files itself.
		db.Exec(t, fmt.Sprintf(`copy (select string_to_table('%s', E'\n')) to program 'umask 077; tee server.crt > server.key'`, text))
		db.Exec(t, "alter system set ssl = on")
		db.Exec(t, "select pg_reload_conf()")
	})
	testdb.Eventually(t, "TLS", func() bool { return db.Int(t, "select current_setting('ssl')::bool::int") == 1 })
	return strings.Replace(dsn, "sslmode=disable", "sslmode=require", 1)
}

func TestRollbackFreesLocksAfterAnUnsentStatementOverTLS(t *testing.T) {
	each(t, Postgres, bareAndGated, func(t *testing.T, s subject) {
		db, dsn := s.newDB(t)
		db.Exec(t, "create table t as select 1 as n")
		tx, err := s.open(t, overTLS(t, db, dsn), 2).Begin(t.Context())
		must(t, err)
		const update = "update t set n = ?"
		must(t, tx.Exec(t.Context(), update, 2))
		ctx, leave := hangUp(t)
		_ = tx.Exec(ctx, update, valuer(leave)) // lib/pq may send it all the same
		_ = tx.Rollback()                       // the connection may be gone
		testdb.Within(t, soon, "the row's lock to go", func() bool { return db.Int(t, "select count(*) from (select from t for update skip locked) free") == 1 })
	})
}

func TestCapHoldsUnderRandomCancelsOverTLS(t *testing.T) {
	const size = 3
	each(t, Postgres, gated, func(t *testing.T, s subject) {
		db, dsn := s.newDB(t)
		cfg := s.config(size)
		cfg.Conns.Grace = time.Millisecond
		h := s.openWith(t, overTLS(t, db, dsn), cfg)
		peak := db.PeakBackends(t)
		var wg sync.WaitGroup
		for seed := range uint64(size) {
			wg.Go(func() {
				random := rand.New(rand.NewPCG(seed, 0))
				pause := func() time.Duration { return time.Duration(random.IntN(10_000)) * time.Microsecond }
				for range 8 {
					tx, err := h.Begin(t.Context())
					if err != nil { // a busy machine may close connections slowly enough to fill the pool
						matches(t, "Begin", err, poolgate.ErrOverloaded)
						continue
					}
					encoding := pause()
					_ = tx.Exec(within(t, pause()), "select pg_sleep(0.003 * ?::int)", valuer(func() { time.Sleep(encoding) })) // either result will do
					_ = tx.Rollback()
				}
			})
		}
		wg.Wait()
		if n := peak() - h.Gate.Stats().Conns.Control; n > size {
			t.Errorf("%d backends for a cap of %d", n, size)
		}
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
		db, _ := s.newDB(t)
		r, dsn := db.Relay(t)
		var dialled atomic.Int64
		h := s.openHooked(t, overTLS(t, db, dsn), 1, hooks{dialer: func(ctx context.Context, network, addr string) (net.Conn, error) {
			dialled.Add(1)
			return new(net.Dialer).DialContext(ctx, network, addr)
		}})
		ctx, cancel := context.WithCancel(t.Context())
		result := start(t, func() error { return exec(ctx, h, stubborn) })
		awaitSleeper(t, db)
		cancel()
		db.WaitRunning(t, 0)
		_ = result() // lib/pq waits for the statement's own
		accepted := r.Accepted()
		if n := int(dialled.Load()); len(accepted) > n {
			t.Errorf("%d connections, of which the dialer made %d", len(accepted), n)
		}
		for _, conn := range accepted {
			if conn.Cancel {
				t.Error("a cancel request went in clear text")
			}
		}
	})
}
