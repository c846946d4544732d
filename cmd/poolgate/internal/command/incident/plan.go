package incident

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// walk is one run, with the snapshot that its plan rests on.
type walk struct {
	options
	*inspect.Snapshot
	sampler *inspect.Sampler
	before  inspect.Window
	memory  inspect.Memory
	report  report

	overrides []config.Override // each that is planned for any instance
	stop      *step
	chosen    []*inspect.Backend
}

func (w *walk) add(title string) *step {
	s := &step{Title: title}
	w.report.Steps = append(w.report.Steps, s)
	return s
}

func (w *walk) plan() error {
	w.report = report{Version: inspect.FormatVersion, Checks: []check{}, Unseen: append([]string{}, w.Unseen...)}
	if w.undo {
		return w.planUndo(w.add("Clear the overrides of poolgate incident"))
	}
	if w.Server != nil && w.Server.Database != "" && w.filter.Databases == nil && !w.allDatabases {
		w.filter.Databases = []string{w.Server.Database}
	}
	w.freeze(w.add("Freeze retries"))
	w.adminPath(w.add("Confirm the admin path"))
	w.capClasses(w.add("Cap low-priority classes"))
	if err := w.pauseClasses(w.add("Pause batch work and migrations")); err != nil {
		return err
	}
	w.showRoots(w.add("Root blockers"))
	w.stop = w.add("Stop the chosen statements")
	if err := w.choose(); err != nil {
		return err
	}
	if w.publish {
		if err := w.planPublish(w.add("Publish the overrides")); err != nil {
			return err
		}
	}
	w.add("Verify").note("For up to %v: refusals, waiting, completions, tail latency, the admin path, and memory and I/O.", w.verify)
	return nil
}

func (w *walk) freeze(s *step) {
	w.override(s, func(*inspect.Instance) []config.Override { return []config.Override{{Kind: config.FreezeRetries}} })
	s.note("By hand: turn off retries in gateways, job queues and services without poolgate.")
	s.note("By hand: hold autoscaling, deploys and restarts. Each new instance opens a pool of its own.")
}

func (w *walk) adminPath(s *step) {
	switch db := w.Server; {
	case db == nil && w.TurnedAway:
		s.note("WARNING: the database has no slot for us. Use a role with a reserved slot.")
		if len(w.Instances) > 0 {
			s.note("Or free some slots with poolgate ctl resize.")
		}
	case db == nil:
		s.note("WARNING: there is no connection to the database, so no statement can be stopped.")
	default:
		s.note("%s at %s answers, and we keep this connection. %s", db.Product, db.Addr, slotsLeft(db))
		if db.Pooled {
			s.note("WARNING: --dsn leads through a pooler, where we queue with everyone else. Connect directly.")
		}
		if !db.MayCancel {
			s.note("WARNING: this role can stop only its own sessions. It needs pg_signal_backend, or on MySQL CONNECTION_ADMIN.")
		}
	}
	ready := 0
	for _, i := range w.Instances {
		switch {
		case !i.CanChange:
			s.note("WARNING: %s lets us look but not change. Give a token with full access.", i.Name())
		case i.Mode != poolgate.Enforce:
			s.note("WARNING: %s is in %s mode and will refuse limits. First run: poolgate ctl mode enforce", i.Name(), i.Mode)
		default:
			ready++
		}
	}
	if len(w.Instances) > 0 {
		s.note("Instances that take overrides: %d of %d.", ready, len(w.Instances))
	}
}

func slotsLeft(db *inspect.Server) string {
	text := fmt.Sprintf("%d of %d ordinary slots are free", max(0, db.Slots()-db.Connections-1), db.Slots())
	if db.MayUseReserved {
		return text + ", and this role may use the reserved ones."
	}
	return text + ", and this role has no reserved one."
}

func lowPriority(i *inspect.Instance) []adminapi.Class {
	at := slices.IndexFunc(i.Classes, func(c adminapi.Class) bool { return c.Name == poolgate.Default })
	return slices.DeleteFunc(slices.Clone(i.Classes), func(c adminapi.Class) bool { return at < 0 || c.Priority >= i.Classes[at].Priority })
}

func (w *walk) capClasses(s *step) {
	w.override(s, func(i *inspect.Instance) (caps []config.Override) {
		tenth := max(1, i.MaxConns/10)
		for _, c := range lowPriority(i) {
			present := cmp.Or(c.MaxConns, i.MaxConns)
			if c.Name == poolgate.Monitor {
				present = cmp.Or(c.MaxConns, tenth)
			}
			// An override replaces the class's own cap, and must never raise it.
			caps = append(caps, config.Override{Kind: config.CapClass, Target: string(c.Name), Conns: max(1, min(cmp.Or(w.cap, tenth), present))})
		}
		return caps
	})
	if len(w.Instances) == 0 {
		s.note("By hand: lower the connection limit of reporting roles, or their pool_size in PgBouncer.")
	}
}

func (w *walk) toPause(i *inspect.Instance) (pauses []config.Override) {
	names := w.pause
	if names == nil {
		names = []string{string(poolgate.Batch), "migration", "migrations"}
	}
	for _, c := range i.Classes {
		if slices.ContainsFunc(names, func(name string) bool { return strings.TrimSpace(name) == string(c.Name) }) {
			pauses = append(pauses, config.Override{Kind: config.PauseClass, Target: string(c.Name)})
		}
	}
	return pauses
}

func (w *walk) pauseClasses(s *step) error {
	var known []string
	for _, i := range w.Instances {
		for _, c := range i.Classes {
			known = append(known, string(c.Name))
		}
	}
	slices.Sort(known)
	for _, name := range w.pause {
		if name = strings.TrimSpace(name); len(known) > 0 && !slices.Contains(known, name) {
			return fmt.Errorf("--pause: no instance has the class %q; %s", name, adminclient.Printable(strictyaml.Suggest(name, slices.Compact(known))))
		}
	}
	w.override(s, w.toPause)
	s.note("By hand: stop cron jobs, backfills and migration runners that do not use poolgate.")
	for _, b := range w.Backends() {
		if b.Migrates() {
			s.note("A migration or maintenance: %v", b)
		}
	}
	return nil
}
