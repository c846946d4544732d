package gate_test

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// BenchmarkWatch is all that a gate does each second to diagnose itself, with a full pool of 100.
func BenchmarkWatch(b *testing.B) {
	for _, size := range []struct{ operations, waiters int }{{100, 100}, {2000, 10_000}} {
		b.Run(fmt.Sprintf("%d operations, %d waiters", size.operations, size.waiters), func(b *testing.B) {
			g := Got(poolgate.New(poolgate.Config{MaxConns: 100, Mode: poolgate.Observe, Logger: slog.New(slog.DiscardHandler)}))
			defer g.Close()
			for i := range 100 + size.waiters {
				ctx := poolgate.WithOperation(context.Background(), fmt.Sprint("op", i%size.operations))
				go func() { _, _ = g.Acquire(ctx) }() // it ends with the gate
			}
			engine := (*gate.Gate)(g)
			for engine.Load().Waiting < size.waiters {
				time.Sleep(time.Millisecond)
			}
			b.ReportAllocs()
			for b.Loop() {
				engine.MoveWindow()
			}
		})
	}
}
