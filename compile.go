package poolgate

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/sched"
)

// compile returns the engine's part of a config that is valid and filled.
func (c Config) compile() gate.Config {
	out := gate.Config{
		MaxConns: c.MaxConns, MaxQueue: c.MaxQueue, Enforce: c.Mode == Enforce, Observe: c.Mode == Observe,
		Classes: map[string]gate.ClassConfig{}, Callers: map[string]string{}, Operations: map[string]gate.OperationConfig{},
		Draining: c.Draining, RetriesFrozen: c.RetriesFrozen, LeakAfter: c.LeakAfter,
		Logger: c.logger, Report: c.report, Error: errorOf,
	}
	for _, name := range slices.AppendSeq(slices.Collect(maps.Keys(builtinPriority)), maps.Keys(c.Classes)) {
		class := c.Classes[name]
		class.Priority = cmp.Or(class.Priority, builtinPriority[name], builtinPriority[Default])
		class.MaxWait = cmp.Or(class.MaxWait, c.MaxWait)
		out.Classes[string(name)] = gate.ClassConfig(class)
	}
	for prefix, class := range c.Callers {
		out.Callers[prefix] = string(class)
	}
	for name, op := range c.Operations {
		out.Operations[name] = gate.OperationConfig(op)
	}
	if b := c.Breaker; b.Force != BreakerClosed {
		out.Breaker = gate.BreakerConfig{Wait: b.Wait, For: b.For, ForcedOpen: b.Force == BreakerOpen}
	}
	if c.OnWait != nil {
		out.OnWait = func(ctx context.Context, class, operation string, waited time.Duration, why sched.Why, err error) {
			refusal, _ := errors.AsType[*Refusal](err)
			c.OnWait(ctx, Wait{Class: Class(class), Operation: operation, Waited: waited, Bound: boundOf(why), Refusal: refusal})
		}
	}
	return out
}

func (c Config) logger() *slog.Logger { return cmp.Or(c.Logger, slog.Default()) }

func (c Config) report(message string, held gate.Holder) {
	h := holderOf(held)
	attrs := []slog.Attr{
		slog.String("site", h.Site), slog.String("state", string(h.State)), slog.Duration("age", h.Age),
		slog.String("class", string(h.Class)), slog.String("operation", h.Operation),
	}
	if h.Tenant != "" {
		attrs = append(attrs, slog.String("tenant", h.Tenant))
	}
	attrs = append(attrs, slog.GroupAttrs("labels", h.Labels...))
	c.logger().LogAttrs(context.Background(), slog.LevelWarn, message, attrs...)
}
