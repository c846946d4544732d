// Package mount_test runs the manual's wiring of a service with two pools.
package mount_test

import (
	"context"
	"net/http"

	promgate "github.com/poolgate/poolgate/contrib/prometheus"
	"github.com/poolgate/poolgate/httpgate"
	"github.com/poolgate/poolgate/mount"
)

func wire(ctx context.Context, shop, audit mount.Gated, mux http.Handler, apiAddr, opsAddr, file string) error {
	ops, err := mount.Start(mount.Config{Addr: opsAddr, File: file}, mount.Pool("shop", shop), mount.Pool("audit", audit))
	if err != nil {
		return err
	}
	ops.Handle("GET /metrics", promgate.All(ops.Manager()).Handler())
	guard, err := httpgate.New(shop.Gate(), httpgate.Config{})
	if err != nil {
		return err
	}
	return ops.Serve(ctx, &http.Server{Addr: apiAddr, Handler: guard.Wrap(mux)})
}
