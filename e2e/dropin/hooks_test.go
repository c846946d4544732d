package dropin

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	. "github.com/poolgate/poolgate/e2e/handletest"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

type tenantKey struct{}

func TestConnectionReachesAnotherTenantOnlyThroughTheReuseHook(t *testing.T) {
	each(t, All, bareAndGated, func(t *testing.T, s subject) {
		set, get := "set app.tenant = %d", "select current_setting('app.tenant')::int"
		switch s.Kind {
		case MySQL:
			set, get = "set @tenant = %d", "select @tenant"
		case SQLite:
			set, get = "pragma cache_size = %d", "pragma cache_size"
		}
		setTenant := func(ctx context.Context, exec func(string) error) error {
			tenant, _ := ctx.Value(tenantKey{}).(int)
			return exec(fmt.Sprintf(set, tenant))
		}
		read := func(ctx context.Context, h *Handle, tenant int) error {
			got, err := h.Int(context.WithValue(ctx, tenantKey{}, tenant), get)
			if err == nil && got != tenant {
				t.Errorf("tenant %d ran as tenant %d", tenant, got)
			}
			return err
		}
		_, dsn := s.RecycledDB(t)

		// The first tenant leaves when its connection is all but ready.
		first, leave := context.WithCancel(t.Context())
		h := s.openHooked(t, dsn, 1, hooks{reuse: setTenant, connect: func(ctx context.Context, exec func(string) error) error {
			err := setTenant(ctx, exec)
			leave()
			time.Sleep(100 * time.Millisecond)
			return err
		}})
		_ = read(first, h, 1) // either result will do
		Must(t, read(t.Context(), h, 2))

		for range 3 {
			cold := s.openHooked(t, dsn, 4, hooks{connect: setTenant, reuse: setTenant})
			Concurrently(t, 4, 1, func(i int) error { return read(t.Context(), cold, i+1) })
		}
	})
}

type scanner func()

func (s scanner) Scan(any) error { s(); return nil }

func TestPanicInUserCodeReachesItsCaller(t *testing.T) {
	each(t, All, bareAndGated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		for _, place := range []string{"connect", "reuse", "valuer", "scanner"} {
			if place == "connect" && (s.Kind == Pgx || s.Kind == PgxDB) {
				continue // pgxpool dials on a goroutine of its own, where a panic ends the process
			}
			if place == "scanner" && s.Kind != Pgx {
				continue // database/sql keeps the rows locked, and closing them never returns
			}
			var armed atomic.Bool
			at := func(here string) func() {
				return func() {
					if here == place && armed.Swap(false) {
						panic(here)
					}
				}
			}
			hookAt := func(here string) hook {
				return func(context.Context, func(string) error) error { at(here)(); return nil }
			}
			// A bare pool may lose one connection to the panic, but no more.
			h := s.openHooked(t, dsn, 2, hooks{connect: hookAt("connect"), reuse: hookAt("reuse")})
			if place != "connect" {
				h.MustInt(t, "select 1")
			}
			armed.Store(true)
			func() {
				defer func() { Equal(t, "the panic", recover(), any(place)) }()
				t.Log(h.QueryRow(t.Context(), "select 1 + ?", valuer(at("valuer"))).Scan(scanner(at("scanner"))))
			}()
			Equal(t, "after a panic in "+place, h.MustInt(t, "select 2"), 2)
		}
	})
}

func TestMinConnsAreDialledWithTheConstructorsContext(t *testing.T) {
	each(t, onPgxpool, bareAndGated, func(t *testing.T, s subject) {
		for _, least := range [][2]int32{{2, 0}, {0, 2}} {
			db, dsn := s.RecycledDB(t)
			config := PgxConfig(t, dsn, 4)
			config.MinConns, config.MinIdleConns = least[0], least[1]
			config.BeforeConnect = func(ctx context.Context, _ *pgx.ConnConfig) error {
				if ctx.Value(tenantKey{}) == nil {
					return errors.New("no credentials in the context")
				}
				return nil
			}
			s.onConfig(context.WithValue(t.Context(), tenantKey{}, 1), t, config)
			db.WaitBackends(t, 2)
		}
	})
}

type queryCounter struct{ atomic.Int64 }

func (c *queryCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	if data.SQL == "select 7" {
		c.Add(1)
	}
	return ctx
}

func (*queryCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func TestConfigCopiedFromAConnectionOpensAnotherPool(t *testing.T) {
	each(t, onPgx, bareAndGated, func(t *testing.T, s subject) {
		_, dsn := s.RecycledDB(t)
		var traced queryCounter
		config := PgxConfig(t, dsn, 1)
		config.ConnConfig.Tracer = &traced
		first := subject{Pgx, s.mode}.onConfig(t.Context(), t, config).Pgx
		Must(t, first.AcquireFunc(t.Context(), func(conn *pgxpool.Conn) error {
			config = first.Config()
			config.ConnConfig = conn.Conn().Config()
			return nil
		}))
		first.Close()
		for i, s := range []subject{s, {s.Kind, bare}} {
			if s.Kind == Stdlib {
				s.onConnector(t, stdlib.GetConnector(*config.ConnConfig), 1).MustInt(t, "select 7")
			} else {
				s.onConfig(t.Context(), t, config).MustInt(t, "select 7")
			}
			Equal(t, "traced queries", int(traced.Load()), i+1)
		}
	})
}

func TestWhatTheDriverAcceptsReachesItUnchanged(t *testing.T) {
	mysql.RegisterDialContext("tunnel", func(ctx context.Context, addr string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", addr)
	})
	each(t, Servers, bareAndGated, func(t *testing.T, s subject) {
		db, dsn := s.RecycledDB(t)
		host, port, err := net.SplitHostPort(db.Addr)
		Must(t, err)
		const name = `a 'b' @#/=`
		query, texts := "select current_setting('application_name')", []string{
			dsn + "&application_name=a%20%27b%27%20%40%23%2F%3D",
			fmt.Sprintf(`host = %s port=%s user=%s password='%s' dbname=%s sslmode=disable application_name='a \'b\' @#/='`, host, port, db.User, db.Password, db.Database),
		}
		switch s.Kind {
		case MySQL:
			query, texts = "select @name", []string{fmt.Sprintf("%s:%s@tunnel(%s)/%s?@name=%%22a+'b'+%%40%%23%%2F%%3D%%22", db.User, db.Password, db.Addr, db.Database)}
		case Stdlib:
			registered := stdlib.RegisterConnConfig(PgxConfig(t, texts[0], 1).ConnConfig)
			defer stdlib.UnregisterConnConfig(registered)
			texts = append(texts, registered)
		case Pgx, PgxDB:
			s.onConfig(t.Context(), t, PgxConfig(t, dsn, math.MaxInt32)).MustInt(t, "select 1")
			if s.mode != bare {
				s.open(t, fmt.Sprint(dsn, "&pool_max_conns=", math.MaxInt32), 0).MustInt(t, "select 1")
			}
		}
		for _, text := range texts {
			Equal(t, "the name", s.open(t, text, 1).MustText(t, query), name)
		}
	})
}
