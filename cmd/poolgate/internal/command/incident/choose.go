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

// The choices that stand for a group of backends, beside those by idleness.
const (
	chooseRoots      = "roots"
	chooseMigrations = "migrations"
	chooseAll        = "all"
)

var reference = regexp.MustCompile(`^(\d+)(@[0-9a-f]{12})?$`)

func choice(word string) string { return strings.ToLower(strings.TrimSpace(word)) }

// choose turns --cancel and --terminate into actions. A choice that cannot be
// right is an error before anything is changed.
func (w *walk) choose() error {
	if len(w.cancel)+len(w.terminate) == 0 {
		w.suggest()
		return nil
	}
	if w.Server == nil && w.sources.DSN == "" {
		return errors.New("--cancel and --terminate need --dsn")
	}
	for _, word := range w.cancel {
		if err := w.resolve(choice(word), inspect.Cancel); err != nil {
			return fmt.Errorf("--cancel %w", err)
		}
	}
	for _, word := range w.terminate {
		if err := w.resolve(choice(word), inspect.Terminate); err != nil {
			return fmt.Errorf("--terminate %w", err)
		}
	}
	return nil
}

func (w *walk) suggest() {
	w.stop.note("None is chosen. Choose with --cancel or --terminate.")
	for _, stop := range w.remedies() {
		w.stop.note("Suggested: %s (%s).", inspect.Flags([]inspect.Stop{stop}), stop.Why)
	}
	if s := w.Server; s != nil && s.Connections+1 >= s.Slots() {
		if n, flags := s.Idlers(s.Backends, inspect.ChooseIdle, inspect.Seconds(w.idleFor.Seconds())); n > 0 {
			w.stop.note("Suggested: %s (it frees %s).", flags, inspect.Count(n, "connection"))
		}
	}
}

func (w *walk) resolve(word string, how inspect.Signal) error {
	var group []inspect.Stop
	switch word {
	case chooseRoots:
		group = w.stopRoots(how)
	case chooseMigrations:
		for _, b := range w.Backends() {
			if waiters := w.before.Blocked(b); b.Migrates() && (b.IsBarrier() || len(waiters) > 0) && w.inReach(b, waiters) {
				group = append(group, b.Stop(how))
			}
		}
	case inspect.ChooseIdle, inspect.ChooseIdleInTx, chooseAll:
		var err error
		if group, err = w.stopSessions(word, how); err != nil {
			return fmt.Errorf("%s: %w", word, err)
		}
	default:
		return w.resolveReference(word, how)
	}
	group = slices.DeleteFunc(group, func(s inspect.Stop) bool { return !s.Backend.Stoppable() || !w.filter.FromSource(s.Backend) })
	for _, stop := range group {
		w.pick(stop)
	}
	if len(group) == 0 {
		w.stop.note("%q chooses no backend.", word)
	}
	return nil
}

// inScope reports whether a backend, or one that waits for it, is in a database
// that this run may act on.
func (w *walk) inScope(b *inspect.Backend, waiters []*inspect.Backend) bool {
	return w.filter.InDatabase(b) || slices.ContainsFunc(waiters, w.filter.InDatabase)
}

// inReach is inScope, and says what it leaves out.
func (w *walk) inReach(b *inspect.Backend, waiters []*inspect.Backend) bool {
	if !w.inScope(b, waiters) {
		w.stop.note("Left alone, as it is in another database (see --database): %v", b)
		return false
	}
	return true
}

// stopSessions chooses by who a session is, whether or not it blocks.
func (w *walk) stopSessions(word string, how inspect.Signal) (stops []inspect.Stop, err error) {
	switch f := w.filter; {
	case word != inspect.ChooseIdleInTx && f.Users == nil && f.Applications == nil && f.Clients == nil:
		return nil, errors.New("say whose sessions, with --user, --application or --client")
	case word != chooseAll && how == inspect.Cancel:
		return nil, errors.New("such sessions run no statement; --terminate ends them")
	}
	elsewhere := 0
	for _, b := range w.Backends() {
		stop := b.Stop(how)
		chosen := how == inspect.Terminate || b.Is(inspect.Running, inspect.Locked)
		if word != chooseAll {
			chosen, stop.WhileIdle = b.IdleAs(word, inspect.Seconds(w.idleFor.Seconds())), true
		}
		if chosen && w.filter.InDatabase(b) {
			stops = append(stops, stop)
		} else if chosen && w.filter.FromSource(b) {
			elsewhere++
		}
	}
	if elsewhere > 0 {
		w.stop.note("Left alone in other databases (see --database): %s.", inspect.Count(elsewhere, "session"))
	}
	return stops, nil
}

func (w *walk) resolveReference(word string, how inspect.Signal) error {
	m := reference.FindStringSubmatch(word)
	if m == nil {
		return fmt.Errorf(`%.40q: want a reference such as 4711@0c1f5e77a2b9, a root blocker's id, roots, migrations, idle, idle-in-tx or all`, word)
	}
	at := slices.IndexFunc(w.Backends(), func(b *inspect.Backend) bool { return fmt.Sprint(b.ID) == m[1] })
	if at < 0 {
		w.stop.note("%s is not among the sessions seen, and is left alone.", word)
		return nil
	}
	b := w.Backends()[at]
	stop := b.Stop(how)
	if m[2] != "" {
		stop.Ref = word
	}
	switch {
	case !b.Stoppable():
		return fmt.Errorf("%s: this role cannot see what that session does, so its identity cannot be checked; grant it pg_monitor", word)
	case !b.Still(stop.Ref, how):
		w.stop.note("%s has moved on to other work, and is left alone.", word)
	// By now a pooled connection's id alone may stand for anybody's work.
	case m[2] == "" && !slices.ContainsFunc(w.before.Roots(), func(root inspect.Root) bool { return root.Backend == b }):
		return fmt.Errorf("%s: it is no root blocker now; to stop it anyway give its reference, from:\n%s", word, inspect.Bullets([]string{b.String()})[0])
	case how == inspect.Cancel && !b.Is(inspect.Running, inspect.Locked):
		return fmt.Errorf("%s: it is %s and runs no statement; --terminate ends its session and rolls its work back", word, b.State)
	default:
		w.pick(stop)
	}
	return nil
}

// pick keeps the first, and so the gentler, choice for a backend.
func (w *walk) pick(stop inspect.Stop) {
	if slices.ContainsFunc(w.chosen, func(b *inspect.Backend) bool { return b.ID == stop.Backend.ID }) {
		return
	}
	w.chosen = append(w.chosen, stop.Backend)
	w.stop.Actions = append(w.stop.Actions, &action{What: fmt.Sprint(stop.How, " ", stop.Backend), Result: planned, do: func(ctx context.Context) error {
		return w.sampler.Signal(ctx, stop)
	}})
}
