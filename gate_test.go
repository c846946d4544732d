package poolgate_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
)

func TestBadConfigNamesTheField(t *testing.T) {
	for want, cfg := range map[string]poolgate.Config{
		"Config.MaxConns is -1":                    {MaxConns: -1},
		"Config.MaxQueue is 2000000; want at most": {MaxQueue: 2_000_000},
		"Config.MaxWait is -2s":                    {MaxWait: -2 * time.Second},
		`Config.Mode is "loud"`:                    {Mode: "loud"},
		`Config.Classes["batch"].Margin is -1ms`:   {Classes: classes{poolgate.Batch: {Margin: -ms}}},
		`Config.Classes["x"].Reserve is 3`:         {Classes: classes{"x": {Reserve: 3, MaxConns: 2}}},
		"Reserve adds up to 5":                     {MaxConns: 4, Classes: classes{poolgate.Admin: {Reserve: 2}, poolgate.Critical: {Reserve: 3}}},
		`Config.Callers["river"] is "crit"`:        {Callers: map[string]poolgate.Class{"river": "crit"}},
		`Config.Operations["x"].MaxConns is -1`:    {Operations: map[string]poolgate.OperationConfig{"x": {MaxConns: -1}}},
	} {
		if _, err := poolgate.New(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v; want an error that says %q", err, want)
		}
	}
}

func TestTheEnvironmentSetsTheMode(t *testing.T) {
	t.Setenv("POOLGATE_MODE", " Observe\n")
	withGate(t, poolgate.Config{Mode: poolgate.Enforce}, func(t *testing.T, r *rig) {
		if mode := r.Stats().Mode; mode != poolgate.Observe {
			t.Errorf("mode is %s", mode)
		}
	})
	t.Setenv("POOLGATE_MODE", "on")
	if _, err := poolgate.New(poolgate.Config{}); err == nil || !strings.Contains(err.Error(), `POOLGATE_MODE is "on"`) {
		t.Errorf("got %v; want an error that names the variable", err)
	}
}

func TestResizeTakesNothingBackAndWakesWaiters(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 3}, func(t *testing.T, r *rig) {
		held := r.hold(background, 3)
		r.must(r.Resize(1))
		a, b := r.start(background), r.start(background)
		held[0].Release()
		if held[1].Release(); !a.waiting() {
			t.Fatal("a lease was granted above the new size")
		}
		if r.must(r.Resize(3)); !a.granted() || !b.granted() {
			t.Error("growth did not wake both waiters")
		}
		if r.Resize(0) == nil || r.Update(func(c *poolgate.Config) { c.MaxConns, c.MaxWait = 9, -1 }) == nil || r.Config().MaxConns != 3 {
			t.Error("a bad update changed something")
		}
	})
}

func TestObserveAndOffOnlyKeepTheCap(t *testing.T) {
	for _, mode := range []poolgate.Mode{poolgate.Observe, poolgate.Off} {
		cfg := poolgate.Config{
			MaxConns: 1, MaxQueue: 2, MaxWait: 10 * ms, Mode: mode,
			Classes: classes{poolgate.Batch: {Paused: true}, poolgate.Default: {MaxStatement: ms}},
		}
		withGate(t, cfg, func(t *testing.T, r *rig) {
			lease := r.hold(background, 1)[0]
			if !lease.StatementBy(background, false).IsZero() {
				t.Errorf("%s limits a statement", mode)
			}
			var calls []*call
			for _, class := range []poolgate.Class{poolgate.Batch, poolgate.Default, poolgate.Admin} {
				calls = append(calls, r.start(as(class)))
			}
			time.Sleep(time.Second)
			for i, c := range calls {
				if lease.Release(); !c.granted() {
					t.Fatalf("%s: caller %d was not served in arrival order: %v", mode, i, c.err)
				}
				lease = c.lease
			}
			would := r.Stats().WouldRefuse
			counted := would[poolgate.ReasonPaused] == 1 && would[poolgate.ReasonMaxWait] == 1 && would[poolgate.ReasonQueueFull] == 1
			if mode == poolgate.Observe && !counted || mode == poolgate.Off && len(would) > 0 {
				t.Errorf("%s would refuse %v", mode, would)
			}
		})
	}
}

func TestSwitchingToObserveFreesThoseWhoWait(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 3, MaxWait: time.Second, Classes: classes{poolgate.Batch: {Paused: true}}}, func(t *testing.T, r *rig) {
		hot := poolgate.WithKey(background, "row", 1)
		held := r.hold(hot, 1)
		paused, keyed := r.start(as(poolgate.Batch)), r.start(hot)
		last := r.start(hot)
		if r.must(r.SetMode(poolgate.Observe)); !paused.granted() || !keyed.granted() {
			t.Fatal("observe mode holds callers back beside free connections")
		}
		time.Sleep(2 * time.Second)
		if held[0].Release(); !last.granted() {
			t.Errorf("observe mode refused a waiter: %v", last.err)
		}
	})
}

func TestOperationsCanBeCappedAndBlocked(t *testing.T) {
	cfg := poolgate.Config{Operations: map[string]poolgate.OperationConfig{"export": {MaxConns: 1}, "purge": {Blocked: true}}}
	withGate(t, cfg, func(t *testing.T, r *rig) {
		r.refused(r.start(named("purge")), poolgate.ReasonBlocked, 0)
		r.hold(named("export"), 1)
		second := r.start(named("export"))
		if !second.waiting() {
			t.Fatal("a capped operation got a second connection")
		}
		r.must(r.Update(func(c *poolgate.Config) { clear(c.Operations) }))
		if !second.granted() {
			t.Error("lifting the cap did not free its waiter")
		}
	})
}

func TestShutdownDrains(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		request := poolgate.WithRequest(background)
		held := r.hold(request, 1)
		waiter := r.start(background)
		done := make(chan error)
		go func() { done <- r.Shutdown(background) }()
		time.Sleep(ms)
		r.refused(r.start(background), poolgate.ReasonDraining, 0)
		started := r.start(request)
		for _, c := range []*call{started, waiter} {
			if held[0].Release(); !c.granted() {
				t.Fatalf("work from before the shutdown did not go on: %v", c.err)
			}
			held[0] = c.lease
		}
		held[0].Release()
		r.must(<-done)
		r.refused(r.start(request), poolgate.ReasonClosed, 0)
	})
}

func TestShutdownReturnsOnTimeAndNamesTheHolder(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		r.hold(background, 1)[0].SetState(gate.IdleInTx)
		waiter := r.start(background)
		err := r.Shutdown(r.within(background, time.Second))
		if !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "rig_test.go") || !strings.Contains(err.Error(), "idle_in_tx for 1s") {
			t.Errorf("got %v; want the holder and its state", err)
		}
		r.refused(waiter, poolgate.ReasonClosed, time.Second)
	})
}
