package incident

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
)

// One that has blocked others for this long is more than a busy row's present holder.
const stuck inspect.Seconds = 0.5

const rootsShown = 10

func (w *walk) showRoots(s *step) {
	var locks []*inspect.Lock
	for _, root := range w.before.Roots() {
		locks = append(locks, root.Lock)
	}
	s.Notes = inspect.Tree(locks[:min(len(locks), rootsShown)], 3)
	switch {
	case len(locks) > rootsShown:
		s.note("And %d more; see poolgate top.", len(locks)-rootsShown)
	case w.Server == nil || len(locks) == 0 && w.Server.UnreadWaits > 0:
		s.note("Not known.")
	case len(locks) == 0:
		s.note("None.")
	}
}

// roots returns the blockers that "roots" chooses. One outside any transaction
// holds a session's lock, as an elected leader does, and has to be named.
func (w *walk) roots() (roots []*inspect.Backend) {
	for _, root := range w.before.Roots() {
		if root.Watched >= stuck && root.Ref != "" && root.State != inspect.Idle {
			roots = append(roots, root.Backend)
		}
	}
	return roots
}

var maintenance = regexp.MustCompile(`(?i)^(alter|drop|create (unique )?index|reindex|cluster|truncate|lock|optimize|rename|vacuum|refresh)\b`)

func (w *walk) migrations() []*inspect.Backend {
	return slices.DeleteFunc(slices.Clone(w.Backends()), func(b *inspect.Backend) bool {
		return !b.Is(inspect.Running, inspect.Locked) || !maintenance.MatchString(b.Query)
	})
}

// choose turns --cancel and --terminate into actions. A choice that cannot be
// right is an error before anything is changed.
func (w *walk) choose() error {
	w.chosen = map[*inspect.Backend]inspect.Signal{}
	if len(w.cancel)+len(w.terminate) == 0 {
		w.stop.note("None is chosen. Choose with --cancel or --terminate.")
		return nil
	}
	if w.Server == nil && w.sources.DSN == "" {
		return errors.New("--cancel and --terminate need --dsn")
	}
	for _, word := range w.cancel {
		if err := w.resolve(strings.ToLower(strings.TrimSpace(word)), inspect.Cancel); err != nil {
			return fmt.Errorf("--cancel %w", err)
		}
	}
	for _, word := range w.terminate {
		if err := w.resolve(strings.ToLower(strings.TrimSpace(word)), inspect.Terminate); err != nil {
			return fmt.Errorf("--terminate %w", err)
		}
	}
	return nil
}

var reference = regexp.MustCompile(`^(\d+)(@[0-9a-f]{12})?$`)

func (w *walk) resolve(word string, how inspect.Signal) error {
	if word == "roots" || word == "migrations" {
		group := w.roots()
		if word == "migrations" {
			group = w.migrations()
		}
		for _, b := range group {
			if how == inspect.Cancel && b.Remedy() != how {
				w.stop.note("%s runs no statement to cancel; --terminate ends its session.", b.Ref)
			} else {
				w.pick(b, how)
			}
		}
		if len(group) == 0 {
			w.stop.note("No backend is among the %s.", word)
		}
		return nil
	}
	m := reference.FindStringSubmatch(word)
	if m == nil {
		return fmt.Errorf(`%.40q: want a reference such as 4711@0c1f5e77a2b9, a root blocker's id, "roots" or "migrations"`, word)
	}
	at := slices.IndexFunc(w.Backends(), func(b *inspect.Backend) bool { return fmt.Sprint(b.ID) == m[1] })
	if at < 0 {
		w.stop.note("%s is not among the sessions seen, and is left alone.", word)
		return nil
	}
	switch b := w.Backends()[at]; {
	case b.Ref == "":
		return fmt.Errorf("%s: this role cannot see what that session does, so its identity cannot be checked; grant it pg_monitor", word)
	case m[2] != "" && !b.Still(word, how):
		w.stop.note("%s has moved on to other work, and is left alone.", word)
	// By now a pooled connection's id alone may stand for anybody's work.
	case m[2] == "" && !slices.ContainsFunc(w.before.Roots(), func(root inspect.Root) bool { return root.Backend == b }):
		return fmt.Errorf("%s: it is no root blocker now; to stop it anyway give its reference, from:\n%s", word, inspect.Bullets([]string{b.String()})[0])
	case how == inspect.Cancel && b.Remedy() != how:
		return fmt.Errorf("%s: it is %s and runs no statement; --terminate ends its session and rolls its work back", word, b.State)
	default:
		w.pick(b, how)
	}
	return nil
}

// pick keeps the first, and so the gentler, choice for a backend.
func (w *walk) pick(b *inspect.Backend, how inspect.Signal) {
	if w.chosen[b] != "" {
		return
	}
	w.chosen[b] = how
	w.stop.Actions = append(w.stop.Actions, &action{What: fmt.Sprint(how, " ", b), Result: planned, do: func(ctx context.Context) error {
		return w.sampler.Signal(ctx, b, how)
	}})
}

// offerRoots asks about each root blocker that was shown, unless the flags have chosen.
func (w *walk) offerRoots(ctx context.Context, c console) error {
	if w.undo || len(w.cancel)+len(w.terminate) > 0 {
		return nil
	}
	roots := w.roots()
	for _, b := range roots[:min(len(roots), rootsShown)] {
		question := "Cancel its statement?"
		if b.Remedy() == inspect.Terminate {
			question = "End its session, and roll its transaction back?"
		}
		if c.say("%v", b); c.confirm(ctx, question) {
			w.pick(b, b.Remedy())
		}
		if ctx.Err() != nil {
			break
		}
	}
	return ctx.Err()
}
