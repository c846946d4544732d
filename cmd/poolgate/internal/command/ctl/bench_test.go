package ctl_test

import (
	"fmt"
	"io"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/command/ctl"
	"github.com/poolgate/poolgate/internal/testkit/busygate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// BenchmarkCtl counts the instances' own work too, since they run in this process.
func BenchmarkCtl(b *testing.B) {
	b.Setenv("POOLGATE_TOKEN", token)
	for _, line := range []string{"status", "phase phase-0 -m why"} {
		for _, size := range []struct{ instances, scale int }{{1, 1}, {1, 10}, {10, 1}, {100, 1}} {
			b.Run(fmt.Sprintf("%s/instances=%d/%dx", strings.Fields(line)[0], size.instances, size.scale), func(b *testing.B) {
				args := strings.Fields(line)
				for range size.instances {
					handler, err := admin.New(busygate.New(b, size.scale), admin.Config{Token: token})
					Must(b, err)
					b.Cleanup(handler.Close)
					server := httptest.NewServer(handler)
					b.Cleanup(server.Close)
					args = append(args, "-a", server.URL)
				}
				for i := 0; b.Loop(); i++ {
					if args[0] == "phase" {
						args[1] = fmt.Sprint("phase-", i%2)
					}
					cmd := ctl.Command()
					cmd.SetOut(io.Discard)
					if cmd.SetArgs(args); cmd.Execute() != nil {
						b.Fatal("it failed")
					}
				}
			})
		}
	}
}
