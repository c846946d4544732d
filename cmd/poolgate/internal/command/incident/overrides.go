package incident

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

// idPrefix marks our overrides. Their ids are the same in every run, so that a
// second run extends the first and --undo finds them.
const idPrefix = "incident-"

// everywhere adds an action that calls the instances side by side.
func (s *step) everywhere(what string, instances []*inspect.Instance, call adminclient.Call) {
	clients := make([]*adminclient.Client, len(instances))
	for i, instance := range instances {
		clients[i] = instance.Client
	}
	s.Actions = append(s.Actions, &action{What: what, Result: planned, do: func(ctx context.Context) error {
		var errs []error
		for _, r := range adminclient.Each(ctx, clients, call) {
			if r.Err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", r.Client.Name, r.Err))
			}
		}
		return errors.Join(errs...)
	}})
}

// gather returns each distinct override that the instances have or need, in
// order, and the instances of each.
func gather(instances []*inspect.Instance, of func(*inspect.Instance) []config.Override) (order []config.Override, where map[config.Override][]*inspect.Instance) {
	where = map[config.Override][]*inspect.Instance{}
	for _, i := range instances {
		for _, o := range of(i) {
			if where[o] == nil {
				order = append(order, o)
			}
			if !slices.Contains(where[o], i) {
				where[o] = append(where[o], i)
			}
		}
	}
	return order, where
}

// override plans the overrides that each instance needs, alike ones together.
func (w *walk) override(s *step, needs func(*inspect.Instance) []config.Override) {
	order, where := gather(w.Instances, needs)
	for _, o := range order {
		s.everywhere(fmt.Sprintf("%v on %s, for %v, owned by %s", o, inspect.Count(len(where[o]), "instance"), w.lasts, w.by.Owner), where[o], w.set(o, false))
	}
	w.overrides = append(w.overrides, order...)
}

func (w *walk) set(o config.Override, publish bool) adminclient.Call {
	// A class's name may hold what an id may not.
	kind, _, _ := strings.Cut(string(o.Kind), "_")
	return adminclient.Override(adminapi.OverrideRequest{
		ID: fmt.Sprintf("%s%s-%08x", idPrefix, kind, crc32.ChecksumIEEE([]byte(o.Target))), Kind: o.Kind, Target: o.Target, Conns: o.Conns,
		For: adminapi.SecondsOf(w.lasts), Publish: publish, Author: w.by,
	})
}

// planPublish comes after the steps that end the incident, and none of those
// waits for it: a fleet's store is often the database that is in trouble.
func (w *walk) planPublish(s *step) error {
	members := slices.DeleteFunc(slices.Clone(w.Instances), func(i *inspect.Instance) bool { return i.Fleet == nil })
	if len(members) == 0 {
		return errors.New("--publish needs an instance that is in a fleet, and none that answers is")
	}
	// A fleet has one cap for a class, and any but the lowest would raise some member's.
	slices.SortStableFunc(w.overrides, func(a, b config.Override) int { return cmp.Compare(a.Conns, b.Conns) })
	var published []config.Override
	for _, o := range w.overrides {
		if slices.ContainsFunc(published, func(p config.Override) bool { return p.Kind == o.Kind && p.Target == o.Target }) {
			continue
		}
		published = append(published, o)
		if through := messengers(members, o); len(through) > 0 {
			s.everywhere(fmt.Sprintf("publish %q through %s", o, inspect.Count(len(through), "instance")), through, w.set(o, true))
		}
	}
	return nil
}

// messengers returns, for each fleet, one member that will take o. Fleets in
// different stores may have one name, so their members tell them apart.
func messengers(members []*inspect.Instance, o config.Override) (through []*inspect.Instance) {
	served := map[string]bool{}
	for _, i := range members {
		names := []string{i.Fleet.Name}
		for _, m := range i.Fleet.Members {
			names = append(names, m.Instance)
		}
		slices.Sort(names)
		fleet := strings.Join(names, "\n")
		knows := o.Target == "" || slices.ContainsFunc(i.Classes, func(c adminapi.Class) bool { return string(c.Name) == o.Target })
		if knows && !served[fleet] {
			// A member that has lost its store speaks for no other.
			served[fleet], through = i.Fleet.Error == "" && len(i.Fleet.Members) > 0, append(through, i)
		}
	}
	return through
}

func (w *walk) planUndo(s *step) error {
	if len(w.Instances) == 0 {
		return errors.New("--undo needs an instance that answers; give --admin")
	}
	order, where := gather(w.Instances, func(i *inspect.Instance) (ours []config.Override) {
		for _, active := range i.Config.Overrides {
			// Copies differ in their times, and a cap in its size.
			if o := active.Override; strings.HasPrefix(o.ID, idPrefix) {
				ours = append(ours, config.Override{ID: o.ID, Kind: o.Kind, Target: o.Target, Author: config.Author{Owner: o.Owner}})
			}
		}
		return ours
	})
	// The pauses end before the caps, and the freeze last.
	kinds := []config.Kind{config.PauseClass, config.CapClass, config.FreezeRetries}
	slices.SortStableFunc(order, func(a, b config.Override) int { return slices.Index(kinds, a.Kind) - slices.Index(kinds, b.Kind) })
	for _, o := range order {
		name := strings.TrimSpace(string(o.Kind) + " " + o.Target)
		what := fmt.Sprintf("clear %s on %s, set by %s", name, inspect.Count(len(where[o]), "instance"), o.Owner)
		s.everywhere(what, where[o], adminclient.Clear(adminapi.ClearRequest{ID: o.ID, Author: w.by}))
	}
	return nil
}
