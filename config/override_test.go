package config_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/gate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestEveryOverrideActsIsLoggedAndReverts(t *testing.T) {
	for _, c := range []struct {
		kind   config.Kind
		target string
		conns  int
		sets   string
	}{
		{config.Resize, "", 3, "max_conns=3"},
		{config.CapClass, "critical", 1, "classes.critical.max_conns=1"},
		{config.PauseClass, "batch", 0, "classes.batch.paused=true"},
		{config.CapOperation, "export", 2, "operations.export.max_conns=2"},
		{config.BlockOperation, "export", 0, "operations.export.blocked=true"},
		{config.FreezeRetries, "", 0, "retries_frozen=true"},
		{config.ForceBreaker, "open", 0, "breaker.force=open"},
		{config.Drain, "", 0, "draining=true"},
		{config.SetMode, "observe", 0, "mode=observe"},
	} {
		withRig(t, poolgate.Config{MaxConns: 20}, "classes: {critical: {reserve: 5}}", func(r *rig) {
			before := r.gate.Config()
			r.override(c.kind, c.target, c.conns, 10*time.Minute)
			r.wait(10*time.Minute - time.Millisecond)
			name, value, _ := strings.Cut(c.sets, "=")
			if !slices.Contains(r.Settings(), config.Setting{Name: name, Value: value, Layer: "override"}) || reflect.DeepEqual(r.gate.Config(), before) {
				r.t.Errorf("%s: %v", c.kind, r.Settings())
			}
			r.wait(time.Millisecond)
			if got := r.gate.Config(); !reflect.DeepEqual(got, before) {
				r.t.Errorf("%s left %+v", c.kind, got)
			}
			Has(r.t, r.log.String(), "override set", "for 10m0s", "override expired", `owner=on-call reason="incident 7"`)
		})
	}
}

func TestOverridesThatCannotWorkAreRefused(t *testing.T) {
	withRig(t, poolgate.Config{}, "", func(r *rig) {
		for want, change := range map[string]func(*config.Override){
			`did you mean "batch"?`:       func(o *config.Override) { o.Target = "bach" },
			`did you mean "pause_class"?`: func(o *config.Override) { o.Kind = "pause-class" },
			"needs an owner":              func(o *config.Override) { o.Owner = " " },
			"needs a reason":              func(o *config.Override) { o.Reason = "" },
			"needs an expiry":             func(o *config.Override) { o.Expires = time.Time{} },
			"would last -1s":              func(o *config.Override) { o.Expires = time.Now().Add(-time.Second) },
			"at most 168h":                func(o *config.Override) { o.Expires = time.Now().AddDate(0, 1, 0) },
			"conns is 0":                  func(o *config.Override) { o.Kind = config.CapClass },
			"takes no target":             func(o *config.Override) { o.Kind = config.Drain },
			"letters, digits":             func(o *config.Override) { o.ID = "a'b" },
		} {
			o := override(config.PauseClass, "batch", 0, time.Minute)
			change(&o)
			_, err := r.Override(o)
			Says(r.t, err, want)
		}
		Must(r.t, r.gate.SetMode(poolgate.Observe))
		_, err := r.Override(override(config.PauseClass, "batch", 0, time.Minute))
		Says(r.t, err, "would do nothing")
	})
}

func TestLayersCombineInOrderAndPeelOff(t *testing.T) {
	withRig(t, poolgate.Config{MaxConns: 5}, "{max_conns: 10, phases: {peak: {lasts: 1h, settings: {max_conns: 60}}}}", func(r *rig) {
		r.override(config.Resize, "", 40, 2*time.Minute)
		newest := r.override(config.Resize, "", 50, time.Hour)
		Must(r.t, r.EnterPhase("peak", 0, by))
		Must(r.t, r.gate.Resize(12))
		r.wantSize(50)
		(*gate.Gate)(r.gate).SetShare(45)
		r.wantSize(45)
		Must(r.t, r.Clear(r.t.Context(), newest, by))
		r.wantSize(40)
		r.wait(2 * time.Minute)
		r.wantSize(45)
		(*gate.Gate)(r.gate).SetShare(-1)
		r.wantSize(60)
		r.wait(time.Hour)
		r.wantSize(12)
	})
}

func TestOverrideThatNoLongerFitsLeavesTheOthersInForce(t *testing.T) {
	withRig(t, poolgate.Config{}, "", func(r *rig) {
		r.override(config.PauseClass, "batch", 0, time.Hour)
		r.override(config.Resize, "", 3, time.Hour)
		// That is all the classes that a config can have, so the pause cannot add batch.
		Must(r.t, r.gate.Update(func(c *poolgate.Config) {
			for i := range 64 {
				c.Classes[poolgate.Class(fmt.Sprint(i))] = poolgate.ClassConfig{}
			}
		}))
		r.wantSize(3)
		Must(r.t, r.gate.Config().Validate())
	})
}

func TestProgramAndOperatorDoNotUndoEachOthersPause(t *testing.T) {
	withRig(t, poolgate.Config{}, "", func(r *rig) {
		paused := func() bool { return r.gate.Stats().Classes[poolgate.Batch].Paused }
		r.override(config.PauseClass, "batch", 0, time.Minute)
		if Must(r.t, r.gate.Resume(poolgate.Batch)); !paused() {
			r.t.Error("Resume undid the override")
		}
		Must(r.t, r.gate.Pause(poolgate.Batch))
		if r.wait(time.Hour); !paused() {
			r.t.Error("the override's end undid Pause")
		}
	})
}

func TestCloseLeavesNoOverrideThatCouldNeverExpire(t *testing.T) {
	withRig(t, poolgate.Config{}, "max_conns: 7", func(r *rig) {
		r.override(config.Resize, "", 1, time.Hour)
		r.Close()
		r.wantSize(7)
	})
}

// store is a fleet of managers.
type store struct {
	members   []*rig
	overrides []config.Override
	err       error
}

func (s *store) Status() config.FleetStatus { return config.FleetStatus{} }

func (s *store) Publish(_ context.Context, o config.Override) error {
	return s.change(append(s.overrides, o))
}

func (s *store) Withdraw(_ context.Context, id string) error {
	return s.change(slices.DeleteFunc(slices.Clone(s.overrides), func(o config.Override) bool { return o.ID == id }))
}

func (s *store) change(overrides []config.Override) error {
	if s.err == nil {
		s.overrides = overrides
	}
	for _, m := range s.members {
		m.SetPublished(s.overrides)
	}
	return s.err
}

func TestPublishedOverridesReachEveryMemberAndEndWithoutTheStore(t *testing.T) {
	withRig(t, poolgate.Config{MaxConns: 20}, "", func(a *rig) {
		b, ctx := newRig(a.t, poolgate.Config{MaxConns: 20}, ""), a.t.Context()
		_, err := a.Publish(ctx, override(config.Resize, "", 5, time.Hour))
		Says(a.t, err, "in no fleet")
		s := &store{members: []*rig{a, b}, overrides: []config.Override{{ID: "new", Kind: "from_the_future"}}}
		a.SetFleet(s)
		b.SetFleet(s)
		first, err := a.Publish(ctx, override(config.Resize, "", 5, time.Hour))
		Must(a.t, err)
		second, err := a.Publish(ctx, override(config.Resize, "", 6, time.Hour))
		Must(a.t, err)
		b.wantSize(6)
		Must(a.t, b.Clear(ctx, second.ID, by))
		a.wantSize(5)
		s.err = errors.New("down")
		if err := b.Clear(ctx, first.ID, by); !errors.Is(err, config.ErrStore) {
			a.t.Error(err)
		}
		a.wait(time.Hour)
		b.wantSize(20)
		if log := b.log.String(); strings.Count(log, "ignored a published") != 1 || strings.Count(log, "published override set") != 2 {
			a.t.Error(log)
		}
	})
}
