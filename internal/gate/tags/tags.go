// Package tags holds what a context says about its work, as one value that
// costs the gate a single lookup.
package tags

import (
	"context"
	"log/slog"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// Tags describes a piece of work. The zero value is unlabelled work.
type Tags struct {
	Class     string
	Operation string
	Tenant    string
	Key       string
	KeyLimit  int
	Labels    []slog.Attr
	// Budget is a deadline that survives context.WithoutCancel.
	Budget  time.Time
	Request *Request
	// Statement is set for a call that waits again, now that its statement is known.
	Statement *sched.Statement
	// Rider is set for a call that another's lease may carry.
	Rider Rider
}

// Rider is a call that can do without a connection of its own.
type Rider interface {
	// MayRide is called under the gate's lock, so it must not block.
	MayRide() bool
}

type key struct{}

var none Tags

// From returns the tags of ctx, never nil. The caller must not change them.
func From(ctx context.Context) *Tags {
	if t, ok := ctx.Value(key{}).(*Tags); ok {
		return t
	}
	return &none
}

// IsNone reports whether t is what [From] returns for a context that has no tags.
func (t *Tags) IsNone() bool { return t == &none }

// Wanted reports whether a call of Context.Value is that of [From]. A context
// that holds its Tags within itself answers it, and saves the allocations of [With].
func Wanted(valueKey any) bool { return valueKey == key{} }

// With returns a context whose tags are those of ctx after change.
func With(ctx context.Context, change func(*Tags)) context.Context {
	t := *From(ctx)
	change(&t)
	return context.WithValue(ctx, key{}, &t)
}

// Deadline returns the earlier of the deadline of ctx and the budget, or the
// zero time if there is neither.
func (t *Tags) Deadline(ctx context.Context) time.Time {
	if d, ok := ctx.Deadline(); ok && (t.Budget.IsZero() || d.Before(t.Budget)) {
		return d
	}
	return t.Budget
}
