package poolgate

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/gate/tags"
)

// WithClass says what the work done with the returned context is for.
func WithClass(ctx context.Context, class Class) context.Context {
	return tags.With(ctx, func(t *tags.Tags) { t.Class = string(class) })
}

// WithOperation names the work in stats and limits. Without a name, an
// operation goes by the function that makes the call.
func WithOperation(ctx context.Context, name string) context.Context {
	return tags.With(ctx, func(t *tags.Tags) { t.Operation = name })
}

// WithTenant says whose work it is. Tenants that wait for the same
// connections get equal connection time.
func WithTenant(ctx context.Context, tenant string) context.Context {
	return tags.With(ctx, func(t *tags.Tags) { t.Tenant = tenant })
}

// WithKey lets at most limit leases with this key be held at once. Name a hot
// row with it, and its callers wait in the gate, not on a lock with a
// connection each. A limit below 1 means no limit.
func WithKey(ctx context.Context, key string, limit int) context.Context {
	return tags.With(ctx, func(t *tags.Tags) { t.Key, t.KeyLimit = key, limit })
}

// WithLabels attaches labels, such as an order id, that appear in leak reports
// and in the list of holders. They play no part in scheduling.
func WithLabels(ctx context.Context, labels ...slog.Attr) context.Context {
	return tags.With(ctx, func(t *tags.Tags) { t.Labels = slices.Concat(t.Labels, labels) })
}

// WithRequest marks the start of a request. Once it has had a connection, its
// later calls go ahead of new requests and are not shed. Calls that share one
// cancellable context are recognised without it.
func WithRequest(ctx context.Context) context.Context {
	return tags.With(ctx, func(t *tags.Tags) { t.Request = new(tags.Request) })
}

// WithBudget gives database work d from now to finish. It bounds waits and
// statements as a deadline does, in every mode, but survives
// [context.WithoutCancel]. It never extends an earlier budget. Only a gated
// pool sees it.
func WithBudget(ctx context.Context, d time.Duration) context.Context {
	return tags.With(ctx, func(t *tags.Tags) {
		if by := time.Now().Add(d); t.Budget.IsZero() || by.Before(t.Budget) {
			t.Budget = by
		}
	})
}

// Detach is [context.WithoutCancel] for database work that must outlive a
// caller who hangs up, but not that caller's deadline, which becomes its budget.
func Detach(ctx context.Context) context.Context {
	return tags.With(context.WithoutCancel(ctx), func(t *tags.Tags) { t.Budget = t.Deadline(ctx) })
}
