package dialect

import (
	"context"
	"slices"
)

// Position says which changes of a replication log a server has.
type Position struct {
	changes changeSet
	// earlier holds more changes that a primary is known to have, which a
	// replica's position need not mention: a MariaDB replica names only the last
	// server to write.
	earlier changeSet
	// timeline is PostgreSQL's. After a failover, the same numbers stand for
	// other changes on another timeline. A standby's may be out of date.
	timeline int64
}

// changeSet has ranges of numbers for each source of changes.
type changeSet map[string][]changeRange

type changeRange struct{ first, last uint64 }

// PrimaryPosition returns the changes that a primary has committed.
func (f *Flavor) PrimaryPosition(ctx context.Context, query QueryRow) (Position, error) {
	return f.positions(ctx, query, false)
}

// ReplicaPosition returns the changes that a replica has applied.
func (f *Flavor) ReplicaPosition(ctx context.Context, query QueryRow) (Position, error) {
	return f.positions(ctx, query, true)
}

// Covers reports whether p is known to hold every change in other.
func (p Position) Covers(other Position) bool {
	return p.timeline == other.timeline && p.reaches(other)
}

// Exceeds reports whether p goes further than primary does in one of primary's
// sources. Other sources, such as a replica's own writes, do not count.
func (p Position) Exceeds(primary Position) bool {
	for source, ranges := range p.changes {
		if have := primary.ranges(source); len(have) > 0 && !within(ranges, have) {
			return true
		}
	}
	return false
}

// Meets reports whether p has an older timeline than primary but exactly the same
// offset. Such a standby has followed a failover, and only reports it late.
func (p Position) Meets(primary Position) bool {
	return p.timeline < primary.timeline && p.reaches(primary) && primary.reaches(p)
}

func (p Position) reaches(other Position) bool {
	for source, ranges := range other.changes {
		if !within(ranges, p.ranges(source)) {
			return false
		}
	}
	return true
}

func (p Position) ranges(source string) []changeRange {
	return slices.Concat(p.changes[source], p.earlier[source])
}

func within(ranges, have []changeRange) bool {
	for _, want := range ranges {
		if !slices.ContainsFunc(have, func(r changeRange) bool { return r.first <= want.first && want.last <= r.last }) {
			return false
		}
	}
	return true
}
