package dropin

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate"
	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func describe(err error) string { return fmt.Sprintf("%T: %v", err, err) }

func TestRejectedLoginGivesTheDriversErrorAtOnce(t *testing.T) {
	each(t, Servers, gated, func(t *testing.T, s subject) {
		db, _ := s.RecycledDB(t)
		r, dsn := db.Relay(t)
		for _, wrong := range []string{strings.Replace(dsn, db.Password, "wrong", 1), strings.Replace(dsn, "/"+db.Database, "/missing", 1)} {
			before := len(r.Dials())
			want := s.Plain(t, wrong, 1).Exec(t.Context(), "select 1")
			dialsEach := len(r.Dials()) - before
			const calls = 5 // enough to open a breaker
			h := s.open(t, wrong, 2)
			for range calls {
				Equal(t, "the error", describe(h.Exec(Within(t, soon), "select 1")), describe(want))
			}
			Equal(t, "dials", len(r.Dials())-before, (1+calls)*dialsEach)
			h.Close()
		}
	})
}

func TestConnectHooksErrorIsNoOverload(t *testing.T) {
	each(t, All, bareAndGated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		expired := errors.New("the token has expired")
		h := s.openHooked(t, dsn, 2, hooks{connect: func(context.Context, func(string) error) error { return expired }})
		for range 5 {
			if err := h.Exec(Within(t, soon), "select 1"); !errors.Is(err, expired) || errors.Is(err, poolgate.ErrOverloaded) {
				t.Fatalf("got %v; want the hook's error alone", err)
			}
		}
	})
}

func closeHandle(t *testing.T, h *Handle) {
	if h.Pgx != nil {
		h.Pgx.Close()
	} else {
		Must(t, h.DB.Close())
	}
}

func TestClosedPoolGivesTheBarePoolsError(t *testing.T) {
	each(t, All, gated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		after := func(h *Handle, end func(*testing.T, *Handle)) string {
			h.MustInt(t, "select 1")
			end(t, h)
			_, pin := h.Pin(t.Context())
			_, begin := h.Begin(t.Context())
			return fmt.Sprint(describe(h.Exec(t.Context(), "select 1")), "; ", describe(pin), "; ", describe(begin))
		}
		want := after(s.Plain(t, dsn, 1), closeHandle)
		Equal(t, "the handle's Close", after(s.open(t, dsn, 1), closeHandle), want)
		Equal(t, "Close", after(s.open(t, dsn, 1), func(_ *testing.T, h *Handle) { h.Close() }), want)
		Equal(t, "Shutdown", after(s.open(t, dsn, 1), func(t *testing.T, h *Handle) { Must(t, h.Shutdown(t.Context())) }), want)
	})
}

func TestPingsThatKeepFailingKeepTheirCause(t *testing.T) {
	each(t, onPgxpool, bareAndGated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		config := PgxConfig(t, dsn, 2)
		config.ShouldPing = func(_ context.Context, p pgxpool.ShouldPingParams) bool {
			_ = p.Conn.PgConn().Conn().Close() // so that the ping fails
			return true
		}
		err := s.onConfig(t.Context(), t, config).Exec(Within(t, 4*soon), "select 1")
		if !errors.Is(err, net.ErrClosed) || errors.Is(err, poolgate.ErrOverloaded) {
			t.Errorf("got %v; want the ping's error", err)
		}
	})
}

func TestUnreachableDatabaseMatchesTheDriversError(t *testing.T) {
	each(t, Servers, bareAndGated, func(t *testing.T, s subject) {
		dsn := "user=u sslmode=disable host=" + t.TempDir() // where there is no socket
		if s.Kind == MySQL {
			dsn = "u@unix(" + t.TempDir() + "/socket)/db"
		}
		h := s.open(t, dsn, 2)
		for call := range 5 { // before the breaker opens, and after
			err := h.Exec(Within(t, soon), "select 1")
			if !errors.As(err, new(*net.OpError)) || s.Driver == "pgx" && !errors.As(err, new(*pgconn.ConnectError)) {
				t.Errorf("%s does not match the driver's error", describe(err))
			}
			Equal(t, "refused as unavailable", ReasonOf(err) == poolgate.ReasonUnavailable, s.mode == poolgate.Enforce && call >= 3)
		}
	})
}

func TestRefusalKeepsSourcePathsAndHoldersForTheLog(t *testing.T) {
	each(t, All, byDefault, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		h := s.open(t, dsn, 1)
		request := poolgate.WithRequest(t.Context())
		holder, err := h.Pin(poolgate.WithLabels(poolgate.WithOperation(request, "payroll"), slog.String("customer", "acme")))
		Must(t, err)
		defer holder.Release()
		nested, cancel := context.WithTimeout(request, soon)
		defer cancel()
		for _, err := range []error{
			start(t, func() error { return h.Exec(Within(t, 200*time.Millisecond), "select 1") })(),
			h.Exec(nested, "select 1"), // a deadlock
		} {
			refusal, ok := errors.AsType[*poolgate.Refusal](err)
			if !ok || len(refusal.Holders) == 0 || refusal.Operation == "" {
				t.Fatalf("got %#v; want a refusal with its operation and holders", err)
			}
			for _, private := range []string{".go", "dropin", "handletest", "payroll", "acme", refusal.Operation} {
				if strings.Contains(err.Error(), private) {
					t.Errorf("%q shows %q", err, private)
				}
			}
			var log strings.Builder
			slog.New(slog.NewTextHandler(&log, nil)).Info("failed", "error", err)
			Has(t, log.String(), " error.", string(refusal.Reason), refusal.Operation, "payroll", ".go:")
		}
	})
}
