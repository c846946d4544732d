package dialect

import (
	"context"
	"slices"
)

// Position is a set of changes in a replication log: ranges of numbers for
// each source of changes.
type Position map[string][]positionRange

type positionRange struct{ first, last uint64 }

// PrimaryPosition returns the changes that a primary has committed.
func (f *Flavor) PrimaryPosition(ctx context.Context, query QueryRow) (Position, error) {
	return f.positions(ctx, query, false)
}

// ReplicaPosition returns the changes that a replica has applied.
func (f *Flavor) ReplicaPosition(ctx context.Context, query QueryRow) (Position, error) {
	return f.positions(ctx, query, true)
}

// Covers reports whether p holds every change in other.
func (p Position) Covers(other Position) bool {
	for source, ranges := range other {
		for _, want := range ranges {
			if !slices.ContainsFunc(p[source], func(have positionRange) bool {
				return have.first <= want.first && want.last <= have.last
			}) {
				return false
			}
		}
	}
	return true
}
