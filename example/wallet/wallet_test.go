package wallet_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/example/wallet"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/lab/testdb"
	"github.com/poolgate/poolgate/outbox"
)

func open(t *testing.T, cfg wallet.Config) *wallet.Service {
	cfg.Logger = slog.New(slog.NewTextHandler(t.Output(), nil))
	cfg.Mount.Admin.Token = "0123456789abcdef"
	s, err := wallet.Open(t.Context(), cfg)
	Must(t, err)
	t.Cleanup(func() { OK(t, s.Close()) })
	return s
}

func send(s *wallet.Service, method, path, key, body string) *httptest.ResponseRecorder {
	r := httptest.NewRequest(method, path, strings.NewReader(body))
	r.Header.Set("Idempotency-Key", key)
	w := httptest.NewRecorder()
	s.HTTP.ServeHTTP(w, r)
	return w
}

// settle repeats a request while it fails for want of time, as a client would.
func settle(t *testing.T, s *wallet.Service, method, path, key, body string) (w *httptest.ResponseRecorder) {
	testdb.Eventually(t, "an answer to "+path, func() bool {
		w = send(s, method, path, key, body)
		return w.Code < 500
	})
	return w
}

func TestTheAPI(t *testing.T) {
	t.Parallel()
	var events atomic.Int32
	s := open(t, wallet.Config{DSN: testdb.Postgres(t).DSN(), Deliver: func(context.Context, outbox.Delivery) error {
		events.Add(1)
		return nil
	}})
	for _, step := range []struct {
		method, path, key, body string
		status                  int
		want                    string
	}{
		{"GET", "/accounts/1", "", "", 200, `"balance":100000`},
		{"POST", "/transfers", "a", `{"from":2,"to":1,"amount":250}`, 201, `"balance":99750`},
		{"POST", "/transfers", "a", `{"amount": 250, "from": 2, "to": 1}`, 201, `"balance":99750`},
		{"GET", "/accounts/1", "", "", 200, `"balance":100250`},
		{"POST", "/transfers", "a", `{"from":2,"to":1,"amount":251}`, 422, "another payload"},
		{"POST", "/transfers", "b", `{"from":2,"to":1,"amount":100000}`, 402, `"declined":true`},
		{"POST", "/transfers", "c", `{"from":2,"to":99999,"amount":1}`, 404, "no such account"},
		{"POST", "/transfers", "d", `{"from":2,"to":1,"amount":-1}`, 400, "1 or more"},
		{"POST", "/transfers", "e", `{"from":2,"to":1,"amount":1}{}`, 400, "invalid character"},
		{"POST", "/transfers", "", `{"from":2,"to":1,"amount":1}`, 400, "Idempotency-Key"},
		{"GET", "/accounts/99999", "", "", 404, "no such account"},
		{"GET", "/export", "", "", 200, `[{"id":1,"balance":100250},{"id":2,"balance":99750},`},
		{"GET", "/stats", "", "", 200, `"critical":{"InFlight":0`},
	} {
		if w := settle(t, s, step.method, step.path, step.key, step.body); w.Code != step.status || !strings.Contains(w.Body.String(), step.want) {
			t.Errorf("%+v: got %d %.200s", step, w.Code, w.Body)
		}
	}
	testdb.Eventually(t, "the transfer's event", func() bool { return events.Load() > 0 })
}

func TestClientsThatRepeatRefusedTransfersPayOnce(t *testing.T) {
	t.Parallel()
	db := testdb.Postgres(t)
	s := open(t, wallet.Config{DSN: db.DSN(), MaxConns: 2, TransferDelay: 20 * time.Millisecond})
	Must(t, s.Gate.Update(func(c *poolgate.Config) { c.MaxQueue = 4 }))
	const transfers = 20
	var wg sync.WaitGroup
	for i := range 2 * transfers {
		wg.Go(func() {
			body := fmt.Sprintf(`{"from":%d,"to":1,"amount":1}`, 2+i/2)
			if w := settle(t, s, "POST", "/transfers", fmt.Sprint(i/2), body); w.Code != 201 {
				t.Errorf("got %d %s", w.Code, w.Body)
			}
		})
	}
	wg.Wait()
	Equal(t, "the balance", db.Int(t, "SELECT balance FROM wallet_accounts WHERE id = 1"), wallet.OpeningBalance+transfers)
	if s.Gate.Stats().Refused[poolgate.ReasonQueueFull] == 0 {
		t.Error("nothing was refused")
	}
}

func TestBalancesAreServedStaleWhileTheGateRefuses(t *testing.T) {
	t.Parallel()
	s := open(t, wallet.Config{DSN: testdb.Postgres(t).DSN()})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	go func() { _ = s.GRPC.Serve(listener) }()
	defer s.GRPC.Stop()
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	Must(t, err)
	defer conn.Close()

	settle(t, s, "GET", "/accounts/1", "", "")
	Must(t, s.Gate.Update(func(c *poolgate.Config) { c.Breaker.Force = poolgate.BreakerOpen }))
	if w := send(s, "POST", "/transfers", "k", `{"from":1,"to":2,"amount":1}`); w.Code != 503 {
		t.Errorf("a transfer: got %d %s, want 503", w.Code, w.Body)
	}
	testdb.Eventually(t, "a stale balance", func() bool {
		return strings.Contains(send(s, "GET", "/accounts/1", "", "").Body.String(), `"stale":true`)
	})
	for path, want := range map[string]int{"/accounts/2": 503, "/export": 503, "/livez": 200, "/readyz": 200, "/healthz": 200} {
		if w := send(s, "GET", path, "", ""); w.Code != want {
			t.Errorf("%s: got %d %s, want %d", path, w.Code, w.Body, want)
		}
	}
	var balance wrapperspb.Int64Value
	if err := conn.Invoke(t.Context(), wallet.BalanceMethod, wrapperspb.Int64(1), &balance); err != nil || balance.GetValue() != wallet.OpeningBalance {
		t.Errorf("a cached balance over gRPC: %d, %v", balance.GetValue(), err)
	}
	if err := conn.Invoke(t.Context(), wallet.BalanceMethod, wrapperspb.Int64(2), &balance); status.Code(err) != codes.Unavailable {
		t.Errorf("another balance over gRPC: got %v, want Unavailable", err)
	}
}
