package incident

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"net/http"
	"slices"
	"strings"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/adminapi"
	"github.com/poolgate/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/internal/strictyaml"
)

// idPrefix marks our overrides. Their ids are the same in every run, so that a
// second run extends the first and --undo finds them.
const idPrefix = "incident-"

// walk is one run, with the snapshot that its plan rests on.
type walk struct {
	options
	*inspect.Snapshot
	sampler *inspect.Sampler
	before  inspect.Window
	memory  inspect.Memory
	report  report

	stop   *step
	chosen map[*inspect.Backend]inspect.Signal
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
	w.add("Verify").note("For up to %v: refusals, waiting, completions, the admin path, and memory and I/O.", w.verify)
	return nil
}

// everywhere adds an action that calls the instances side by side.
func (s *step) everywhere(what string, instances []*inspect.Instance, call func(*adminapi.Client, context.Context) (adminapi.Change, error)) {
	clients := make([]*adminapi.Client, len(instances))
	for i, instance := range instances {
		clients[i] = instance.Client
	}
	s.Actions = append(s.Actions, &action{What: what, Result: planned, do: func(ctx context.Context) error {
		var errs []error
		for _, r := range adminapi.Each(ctx, clients, call) {
			if r.Err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", r.Client.Name, r.Err))
			}
		}
		return errors.Join(errs...)
	}})
}

// override plans the overrides that each instance needs, alike ones together.
func (w *walk) override(s *step, needs func(*inspect.Instance) []config.Override) {
	var order []config.Override
	where := map[config.Override][]*inspect.Instance{}
	for _, i := range w.Instances {
		for _, o := range needs(i) {
			if where[o] = append(where[o], i); len(where[o]) == 1 {
				order = append(order, o)
			}
		}
	}
	for _, o := range order {
		// A class's name may hold what an id may not.
		kind, _, _ := strings.Cut(string(o.Kind), "_")
		request := adminapi.OverrideRequest{
			ID: fmt.Sprintf("%s%s-%08x", idPrefix, kind, crc32.ChecksumIEEE([]byte(o.Target))), Kind: o.Kind, Target: o.Target, Conns: o.Conns,
			For: adminapi.SecondsOf(w.lasts), Publish: w.publish, Author: w.by,
		}
		what := fmt.Sprintf("%v on %s, for %v, owned by %s", o, inspect.Count(len(where[o]), "instance"), w.lasts, w.by.Owner)
		s.everywhere(what, where[o], func(c *adminapi.Client, ctx context.Context) (adminapi.Change, error) {
			return c.Override(ctx, request)
		})
	}
}

func (w *walk) freeze(s *step) {
	w.override(s, func(*inspect.Instance) []config.Override { return []config.Override{{Kind: config.FreezeRetries}} })
	s.note("By hand: turn off retries in gateways, job queues and services without poolgate.")
	s.note("By hand: hold autoscaling, deploys and restarts. Each new instance opens a pool of its own.")
}

func (w *walk) adminPath(s *step) {
	switch db := w.Server; {
	case db == nil && w.TurnedAway:
		s.note("WARNING: the database has no slot for us. Use a role with a reserved slot, or free some with poolgate ctl resize.")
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
			return fmt.Errorf("--pause: no instance has the class %q; %s", name, adminapi.Printable(strictyaml.Suggest(name, slices.Compact(known))))
		}
	}
	w.override(s, w.toPause)
	s.note("By hand: stop cron jobs, backfills and migration runners that do not use poolgate.")
	for _, b := range w.migrations() {
		s.note("A migration or maintenance (--cancel migrations): %v", b)
	}
	return nil
}

func (w *walk) planUndo(s *step) error {
	if len(w.Instances) == 0 {
		return errors.New("--undo needs an instance that answers; give --admin")
	}
	var order []config.Override
	where := map[string][]*inspect.Instance{}
	for _, i := range w.Instances {
		for _, active := range i.Config.Overrides {
			if o := active.Override; strings.HasPrefix(o.ID, idPrefix) {
				if where[o.ID] = append(where[o.ID], i); len(where[o.ID]) == 1 {
					order = append(order, o)
				}
			}
		}
	}
	// The pauses end before the caps, and the freeze last.
	for _, o := range slices.Backward(order) {
		what := fmt.Sprintf("clear %q on %s, set by %s", o, inspect.Count(len(where[o.ID]), "instance"), o.Owner)
		s.everywhere(what, where[o.ID], func(c *adminapi.Client, ctx context.Context) (adminapi.Change, error) {
			change, err := c.Clear(ctx, adminapi.ClearRequest{ID: o.ID, Author: w.by})
			if refusal, ok := errors.AsType[*adminapi.Error](err); ok && refusal.Status == http.StatusNotFound {
				return change, nil // it expired, or the fleet withdrew it
			}
			return change, err
		})
	}
	return nil
}
