package incident

import (
	"context"
	"slices"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
)

const stuck inspect.Seconds = 0.5

const rootsShown = 10

func (w *walk) showRoots(s *step) {
	var locks []*inspect.Lock
	for _, root := range w.before.Roots() {
		locks = append(locks, root.Lock)
	}
	s.Notes = inspect.Tree(locks[:min(len(locks), rootsShown)], 3, inspect.InFull)
	switch {
	case len(locks) > rootsShown:
		s.note("And %d more; see poolgate top.", len(locks)-rootsShown)
	case w.Server == nil || len(locks) == 0 && w.Server.UnreadWaits > 0:
		s.note("Not known.")
	case len(locks) == 0:
		s.note("None.")
	}
}

// isStuck tells a root that stays from a busy row's present holder. Its waiters
// may be seen only now and then, as when a gate holds them back.
func isStuck(root inspect.Root) bool {
	if !root.Stoppable() {
		return root.LongestWait >= stuck // it cannot be followed from sample to sample
	}
	return root.Watched >= stuck || root.IdleAs(inspect.ChooseIdleInTx, inspect.LeastIdle)
}

func (w *walk) stuckRoots() []inspect.Root {
	return slices.DeleteFunc(w.before.Roots(), func(root inspect.Root) bool { return !isStuck(root) })
}

// remedies returns the first few signals that would free the run's databases.
func (w *walk) remedies() []inspect.Stop {
	roots := slices.DeleteFunc(w.stuckRoots(), func(root inspect.Root) bool {
		return root.Leads(inspect.LeastIdle) || !w.inScope(root.Backend, root.Behind)
	})
	stops := slices.DeleteFunc(inspect.Remedies(roots), func(s inspect.Stop) bool { return !w.filter.FromSource(s.Backend) })
	return stops[:min(len(stops), rootsShown)]
}

// stopRoots is the choice "roots". Where more than one answer could be right it
// takes none, and the session has to be named.
func (w *walk) stopRoots(how inspect.Signal) (stops []inspect.Stop) {
	for _, root := range w.stuckRoots() {
		if !w.inReach(root.Backend, root.Behind) {
			continue
		}
		for _, stop := range root.Remedy() {
			flags := inspect.Flags([]inspect.Stop{stop})
			switch isRoot := stop.Backend == root.Backend; {
			case !isRoot && !root.Queued:
				w.stop.note("Only a migration waits for %s, and both are left alone. To take the migration out of the queue: %s", root.Ref, flags)
			case !isRoot && how == inspect.Cancel && stop.How != how:
				w.stop.note("A cancel does not stop %s; --terminate ends its session.", stop.Ref)
			case !isRoot:
				w.stop.note("%s is chosen because %s.", stop.Ref, stop.Why)
				stops = append(stops, stop)
			case root.Is(inspect.Idle) || root.HoldsSessionLock() && (!root.Is(inspect.IdleInTx) || root.InState < stuck):
				w.stop.note("A session's lock may be a leader's or a backup's, so its holder is left alone unless you name it: %s", flags)
			case how == inspect.Cancel && !root.Is(inspect.Running, inspect.Locked):
				w.stop.note("%s runs no statement to cancel; --terminate ends its session.", root.Ref)
			default:
				if how == inspect.Cancel && stop.How != how {
					w.stop.note("Cancelling %s may not be enough: %s.", root.Ref, stop.Why)
				}
				stops = append(stops, root.Stop(how))
			}
		}
	}
	return stops
}

// offerRemedies asks about each, unless the flags have chosen.
func (w *walk) offerRemedies(ctx context.Context, c console) error {
	if w.undo || len(w.cancel)+len(w.terminate) > 0 {
		return nil
	}
	for _, stop := range w.remedies() {
		question := "Cancel its statement?"
		if stop.How == inspect.Terminate {
			question = "End its session, and roll its transaction back?"
		}
		if c.say("%v", stop.Backend); c.confirm(ctx, question) {
			w.pick(stop)
		}
		if ctx.Err() != nil {
			break
		}
	}
	return ctx.Err()
}
