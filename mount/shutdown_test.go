package mount_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/mount"
)

// gateOnly is a pool with no database.
type gateOnly struct{ gate *poolgate.Gate }

func (p gateOnly) Gate() *poolgate.Gate               { return p.gate }
func (p gateOnly) DB() *sql.DB                        { return nil }
func (p gateOnly) Shutdown(ctx context.Context) error { return p.gate.Shutdown(ctx) }

func start() (ops *mount.Service, shop, audit *poolgate.Gate) {
	shop, audit = Got(poolgate.New(poolgate.Config{})), Got(poolgate.New(poolgate.Config{}))
	cfg := mount.Config{Admin: admin.Config{Token: "0123456789abcdef"}}
	return Got(mount.Start(cfg, mount.Pool("shop", gateOnly{shop}), mount.Pool("audit", gateOnly{audit}))), shop, audit
}

func use(gate *poolgate.Gate) error {
	lease, err := gate.Acquire(context.Background())
	if err == nil {
		lease.Release()
	}
	return err
}

func TestWorkOnTheMainPoolCanUseAnotherToItsEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ops, shop, audit := start()
		payment, done := Got(shop.Acquire(t.Context())), make(chan error)
		go func() { done <- ops.Shutdown(t.Context()) }()
		time.Sleep(time.Second)
		OK(t, use(audit))
		payment.Release()
		OK(t, <-done)
		Says(t, use(audit), "closed")
	})
}

func TestShutdownGoesOnPastAStopThatFailsOrHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ops, shop, _ := start()
		var order []string
		failing := func(name string) func(context.Context) error {
			return func(context.Context) error {
				OK(t, use(shop))
				order = append(order, name)
				return errors.New(name + " failed")
			}
		}
		ops.OnShutdown(failing("fleet"))
		ops.OnShutdown(func(context.Context) error { <-t.Context().Done(); return nil })
		ops.OnShutdown(func(ctx context.Context) error {
			ops.OnShutdown(failing("late"))
			return failing("worker")(ctx)
		})
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		began := time.Now()
		Says(t, ops.Shutdown(ctx), "worker failed", "still running", "fleet failed")
		Equal(t, "the time", time.Since(began), 21*time.Second)
		Equal(t, "the order", fmt.Sprint(order), "[worker late fleet]")
		Says(t, use(shop), "closed")
	})
}

func TestTheServerStopsBeforeWhatWasAddedWhileItRan(t *testing.T) {
	ops, _, _ := start()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	server := &http.Server{Addr: "127.0.0.1:0"}
	server.BaseContext = func(net.Listener) context.Context {
		ops.OnShutdown(func(context.Context) error {
			late := Got(net.Listen("tcp", "127.0.0.1:0"))
			OK(t, late.Close())
			Is(t, server.Serve(late), http.ErrServerClosed)
			return nil
		})
		server.BaseContext = nil
		stop()
		return context.Background()
	}
	OK(t, ops.Serve(ctx, server))
}

func TestServeReturnsOnceThePoolsAreShutDown(t *testing.T) {
	ops, _, _ := start()
	Must(t, ops.Shutdown(t.Context()))
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	OK(t, ops.Serve(ctx, &http.Server{Addr: "127.0.0.1:0"}))
	OK(t, ctx.Err())
}
