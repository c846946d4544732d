package dropin

import (
	"context"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// fakeServer speaks enough of PostgreSQL's protocol, over pipes, for the real
// drivers to run in fake time. A query that is a duration takes that long. Port
// 1 never answers.
type fakeServer struct {
	login, latency time.Duration
	opened, closed atomic.Int64
}

const fakeDSN = "host=127.0.0.1 port=2 user=u sslmode=disable "

func (f *fakeServer) open(t *testing.T, s subject, dsn string, size int) *Handle {
	return s.openHooked(t, dsn, size, hooks{dialer: func(_ context.Context, _, addr string) (net.Conn, error) {
		client, server := net.Pipe()
		context.AfterFunc(t.Context(), func() { _ = server.Close() })
		go func() {
			defer server.Close()
			if strings.HasSuffix(addr, ":1") {
				_, _ = io.Copy(io.Discard, server) // until the client gives up
			} else {
				f.serve(t.Context(), pgproto3.NewBackend(server, server))
			}
		}()
		return client, nil
	}})
}

func (f *fakeServer) serve(ctx context.Context, b *pgproto3.Backend) {
	status := byte('I')
	answer := func(after time.Duration, messages ...pgproto3.BackendMessage) {
		select {
		case <-ctx.Done():
		case <-time.After(after):
		}
		for _, m := range append(messages, &pgproto3.ReadyForQuery{TxStatus: status}) {
			b.Send(m)
		}
		_ = b.Flush() // the next Receive fails too
	}
	first, _ := b.ReceiveStartupMessage()
	if _, ok := first.(*pgproto3.StartupMessage); !ok {
		return
	}
	defer f.closed.Add(1)
	answer(f.login, &pgproto3.AuthenticationOk{}, &pgproto3.BackendKeyData{ProcessID: uint32(f.opened.Add(1)), SecretKey: []byte("abcd")})
	for {
		message, _ := b.Receive()
		query, ok := message.(*pgproto3.Query)
		if !ok {
			return
		}
		takes, _ := time.ParseDuration(query.String)
		answer(f.latency+takes, &pgproto3.CommandComplete{CommandTag: []byte("SELECT 0")})
	}
}

func inFakeTime(t *testing.T, test func(*testing.T, subject)) {
	each(t, Postgres, bareAndGated, func(t *testing.T, s subject) {
		synctest.Test(t, func(t *testing.T) {
			t.Cleanup(func() { time.Sleep(time.Minute) }) // for the drivers' goroutines to end
			test(t, s)
		})
	})
}

func (f *fakeServer) keepsAll(t *testing.T, h *Handle, size int, d time.Duration) {
	h.Warm(t, size)
	for began := time.Now(); time.Since(began) < d; time.Sleep(10 * time.Second) {
		Must(t, h.Exec(t.Context(), "1ms"))
		if n := f.closed.Load(); n > 0 {
			t.Fatalf("%d connections closed within %v", n, time.Since(began).Round(time.Second))
		}
	}
}

func TestLightTrafficClosesNoConnection(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s subject) {
		d := 70 * time.Minute // database/sql has no limits of its own
		if s.Kind == Pgx || s.Kind == PgxDB {
			d = 29 * time.Minute // pgxpool closes what was idle for 30
		}
		var f fakeServer
		f.keepsAll(t, f.open(t, s, fakeDSN, 4), 4, d)
	})
}

func TestConnectionsLiveTheirWholeLifetime(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s subject) {
		const lifetime = 5 * time.Minute
		var f fakeServer
		var h *Handle
		if s.Kind == Pgx || s.Kind == PgxDB {
			h = f.open(t, s, fakeDSN+"pool_max_conn_lifetime="+lifetime.String(), 8)
		} else {
			h = f.open(t, s, fakeDSN, 8)
			h.DB.SetConnMaxLifetime(lifetime)
		}
		f.keepsAll(t, h, 8, lifetime-time.Second)
		time.Sleep(lifetime)
		if n := f.closed.Load(); n < 8 {
			t.Errorf("%d of 8 connections closed within twice their lifetime", n)
		}
	})
}

func TestDialReachesTheHostBehindASilentOne(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s subject) {
		for _, hosts := range []string{"127.0.0.2,127.0.0.1", "127.0.0.1,127.0.0.1"} {
			h := new(fakeServer).open(t, s, "host="+hosts+" port=1,2 user=u sslmode=disable connect_timeout=12", 1)
			Equal(t, hosts, h.Exec(Within(t, 2*time.Minute), "1ms"), nil)
		}
	})
}

func TestSlowLoginAndSlowPingAreWaitedFor(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s subject) {
		for _, f := range []*fakeServer{{login: 100 * time.Second}, {latency: 5 * time.Second}} {
			h := f.open(t, s, fakeDSN, 1)
			for range 2 {
				OK(t, h.Exec(Within(t, 10*time.Minute), "1ms"))
				time.Sleep(5 * time.Second) // so that the next is preceded by a ping
			}
			Equal(t, "sessions", f.opened.Load(), 1)
		}
	})
}

func TestCallerWaitsAsLongAsItsDeadlineAllows(t *testing.T) {
	inFakeTime(t, func(t *testing.T, s subject) {
		for _, c := range []struct {
			waiter     string
			ctx        func() context.Context
			statement  string
			statements int
		}{
			{"120 s behind one statement", func() context.Context { return Within(t, 2*time.Minute) }, "34s", 1},
			{"120 s behind many", func() context.Context { return Within(t, 2*time.Minute) }, "1s", 34},
			{"no deadline behind a holder that makes progress", t.Context, "1s", 90},
		} {
			h := new(fakeServer).open(t, s, fakeDSN, 1)
			held := make(chan struct{})
			go func() {
				conn, err := h.Pin(t.Context())
				close(held)
				if OK(t, err); err == nil {
					defer conn.Release()
					for range c.statements {
						OK(t, conn.Exec(t.Context(), c.statement))
					}
				}
			}()
			<-held
			Equal(t, c.waiter, h.Exec(c.ctx(), "1ms"), nil)
			time.Sleep(2 * time.Minute)
		}
	})
}
