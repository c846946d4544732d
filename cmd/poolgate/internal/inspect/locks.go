package inspect

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// unknownBlocker stands for a holder with no session that we can see, such as
// a prepared transaction.
const unknownBlocker = 0

// Lock is a backend in the lock tree.
type Lock struct {
	*Backend
	// Waiters has each waiter once, beneath the worst root that it waits for.
	Waiters []*Lock `json:"waiters,omitempty"`

	// The rest is set on roots only.

	// Behind is all that wait for it, directly or not. Blocks is their number.
	Behind      []*Backend `json:"-"`
	Blocks      int        `json:"blocks,omitempty"`
	LongestWait Seconds    `json:"longest_wait_seconds,omitempty"`
	// Cycle is true if it waits, in turn, for one of its waiters.
	Cycle bool `json:"cycle,omitempty"`
}

// lockTree returns the root blockers, those with the most waiters first.
func lockTree(sessions []*Backend) (roots []*Lock) {
	byID, waitersOf := map[uint64]*Backend{}, map[uint64][]*Backend{}
	sessions = slices.SortedFunc(slices.Values(sessions), func(a, b *Backend) int {
		return cmp.Or(cmp.Compare(b.InState, a.InState), cmp.Compare(a.ID, b.ID))
	})
	for _, b := range sessions {
		byID[b.ID] = b
		for _, id := range b.blockers {
			waitersOf[id] = append(waitersOf[id], b)
		}
	}
	reached := map[uint64]bool{}
	addRoot := func(b *Backend) {
		root := &Lock{Backend: b, Cycle: len(b.blockers) > 0}
		descend(&Lock{Backend: b}, waitersOf, map[uint64]bool{}, func(w *Backend) {
			root.Behind, root.LongestWait, reached[w.ID] = append(root.Behind, w), max(root.LongestWait, w.InState), true
		})
		root.Blocks, reached[b.ID], roots = len(root.Behind), true, append(roots, root)
	}
	for _, id := range slices.Sorted(maps.Keys(waitersOf)) {
		if b := cmp.Or(byID[id], &Backend{ID: id, State: Hidden}); len(b.blockers) == 0 {
			addRoot(b)
		}
	}
	// A waiter that no root leads to is in a cycle, or behind one.
	for _, b := range sessions {
		if len(b.blockers) > 0 && !reached[b.ID] {
			for seen := map[uint64]bool{}; !seen[b.ID]; b = byID[b.blockers[0]] {
				seen[b.ID] = true
			}
			addRoot(b)
		}
	}
	slices.SortStableFunc(roots, func(a, b *Lock) int {
		return cmp.Or(cmp.Compare(b.Blocks, a.Blocks), cmp.Compare(b.LongestWait, a.LongestWait), cmp.Compare(b.InTx, a.InTx))
	})
	placed := map[uint64]bool{}
	for _, root := range roots {
		descend(root, waitersOf, placed, func(*Backend) {})
	}
	return roots
}

// descend hangs beneath root, breadth first, the waiters that are not yet placed.
func descend(root *Lock, waitersOf map[uint64][]*Backend, placed map[uint64]bool, visit func(*Backend)) {
	placed[root.ID] = true
	for queue := []*Lock{root}; len(queue) > 0; queue = queue[1:] {
		for _, w := range waitersOf[queue[0].ID] {
			if !placed[w.ID] {
				placed[w.ID] = true
				visit(w)
				node := &Lock{Backend: w}
				queue[0].Waiters, queue = append(queue[0].Waiters, node), append(queue, node)
			}
		}
	}
}

// Root is a root blocker over a window.
type Root struct {
	*Lock
	// Watched is how long its present transaction was seen to block others.
	// Lasted adds the wait before that, which may have been for an earlier holder.
	Watched, Lasted Seconds
}

// Roots returns the blockers that are still in the transaction in which they
// blocked, latest first. Waiters with short timeouts come and go, so that one
// sample may show a brief wait or none: the tree is the latest that had any.
func (w Window) Roots() (roots []Root) {
	servers, now := w.Servers(), map[uint64]*Backend{}
	for _, b := range w.Last().Backends() {
		now[b.ID] = b
	}
	type sighting struct {
		index int
		at    time.Time
	}
	latest := map[uint64]sighting{}
	for _, s := range slices.Backward(servers) {
		for _, lock := range s.Locks {
			b := now[lock.ID]
			if s == w.Last().Server {
				b = lock.Backend
			} else if b == nil || !b.Still(lock.Ref, Terminate) {
				continue
			}
			seen, ok := latest[b.ID]
			if !ok {
				current := *lock
				current.Backend, seen = b, sighting{len(roots), s.at}
				latest[b.ID], roots = seen, append(roots, Root{Lock: &current})
			}
			root := &roots[seen.index]
			root.Watched = Seconds(seen.at.Sub(s.at).Seconds())
			root.Lasted = max(root.Lasted, root.Watched+lock.LongestWait)
		}
	}
	return roots
}

// Remedy returns the signal that would make a backend let go. Cancelling does
// nothing to one that is between statements.
func (b *Backend) Remedy() Signal {
	if b.Is(Running, Locked) {
		return Cancel
	}
	return Terminate
}
