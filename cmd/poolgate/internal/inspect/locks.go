package inspect

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/pool/activity"
)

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
	for _, b := range sessions {
		if i := slices.IndexFunc(waitersOf[b.ID], func(w *Backend) bool { return slices.Contains(b.holds, w.wants) }); i >= 0 {
			b.contested = waitersOf[b.ID][i].wants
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
		b := byID[id]
		if b == nil {
			b = &Backend{ID: id, State: Hidden, Unseen: activity.MovedOn}
			if id == activity.UnknownBlocker {
				b.Unseen = waitersOf[id][0].whyUnseen
			}
		}
		if len(b.blockers) == 0 {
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
	// Queued is true if reads or writes were seen behind a barrier that waits for it.
	Queued bool

	// ref is the one under which it last blocked. It held a sessionLock then, and
	// it movesOn if it has blocked from more than one statement.
	ref                  string
	sessionLock, movesOn bool
}

// queued reports whether anything but a barrier waits for a barrier.
func (l *Lock) queued() bool {
	barriers := map[uint64]bool{}
	for _, b := range l.Behind {
		barriers[b.ID] = b.barrier
	}
	return slices.ContainsFunc(l.Behind, func(b *Backend) bool {
		return !b.barrier && slices.ContainsFunc(b.blockers, func(id uint64) bool { return barriers[id] })
	})
}

// Roots returns the blockers that still have the transaction or session lock with
// which they blocked, latest first.
//
// Waiters with short timeouts come and go, so that one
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
		// A session can let a lock go and take it again, and that is another hold.
		for _, then := range s.Backends {
			if seen, ok := latest[then.ID]; ok && !then.Still(roots[seen.index].ref, Terminate) {
				delete(now, then.ID)
			}
		}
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
				latest[b.ID], roots = seen, append(roots, Root{Lock: &current, ref: lock.Ref, sessionLock: lock.HoldsSessionLock()})
			}
			root := &roots[seen.index]
			root.Watched = Seconds(seen.at.Sub(s.at).Seconds())
			root.Lasted = max(root.Lasted, root.Watched+lock.LongestWait)
			root.Queued, root.movesOn = root.Queued || lock.queued(), root.movesOn || lock.statement != b.statement
		}
	}
	return roots
}

// HoldsSessionLock is that of [Backend], at the time when the root last blocked.
func (r Root) HoldsSessionLock() bool { return r.sessionLock }

// Blocked returns those that were seen to wait for the backend's present statement.
func (w Window) Blocked(b *Backend) (waiters []*Backend) {
	for _, s := range w.Servers() {
		if !slices.ContainsFunc(s.Backends, func(then *Backend) bool { return then.ID == b.ID && b.Still(then.Ref, Cancel) }) {
			continue
		}
		for _, other := range s.Backends {
			if slices.Contains(other.blockers, b.ID) && !other.WaitsForName() {
				waiters = append(waiters, other)
			}
		}
	}
	return waiters
}
