package diagnosis_test

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/health"
	"github.com/poolgate/poolgate/internal/diagnosis"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/breaker"
	"github.com/poolgate/poolgate/internal/gate/sched"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/metrics"
)

func (s *service) samples() string {
	var text strings.Builder
	for _, sample := range metrics.NewReader(s.Gate, metrics.Config{}).Read().Samples {
		fmt.Fprintln(&text, sample.Name, sample.Labels, sample.Value)
	}
	return text.String()
}

func TestALockedOperationIsNamedEverywhere(t *testing.T) {
	for kind, patience := range map[diagnosis.Kind]time.Duration{diagnosis.Timeouts: 300 * ms, diagnosis.Stuck: 20 * time.Second} {
		withService(t, poolgate.Config{MaxConns: 8}, func(s *service) {
			checks := Got(health.New(s.Gate, health.Config{}))
			s.offer("read", 50*ms, ms, time.Second)
			s.offer("write", 100*ms, 2*ms, patience)
			Equal(t, "at first", s.after(5*time.Second).Level, diagnosis.OK)

			s.takes("write", time.Hour)
			d := s.after(9 * time.Second)
			Equal(t, "diagnosis", fmt.Sprint(d.Level, " ", d.Kind, " ", d.Operation), "trouble "+string(kind)+" write")
			Has(t, s.samples(), "\ndiagnosis [trouble "+string(kind)+" write] 1\n", "\ntrouble [] 1\n")
			Has(t, strings.Join(s.logged(), ""), "WARN", "kind="+string(kind)+" operation=write")
			Equal(t, "health", checks.Check(t.Context()).Status, health.Busy)
			Must(t, checks.Ready())

			s.takes("write", 2*ms)
			Equal(t, "at last", s.after(time.Minute).Level, diagnosis.OK)
			Has(t, s.logged()[len(s.logged())-1], "INFO", "the trouble is over")
			if len(s.logged()) > 4 {
				t.Errorf("too many lines: %q", s.logged())
			}
		})
	}
}

func TestLongTimeoutsDoNotBecomeTheUsualHold(t *testing.T) {
	withService(t, poolgate.Config{MaxConns: 8}, func(s *service) {
		s.call("write", time.Second)
		s.takes("write", time.Hour)
		for range 4 {
			for range 4 {
				s.calls.Go(func() { s.call("write", 50*time.Second) })
			}
			Equal(t, "between two timeouts", s.after(25*time.Second).Level, diagnosis.Trouble)
			time.Sleep(25 * time.Second)
		}
	})
}

func TestAQuietServiceWhoseCallsAllFailIsInTrouble(t *testing.T) {
	for name, start := range map[string]func(*service){
		"one rare operation": func(s *service) { s.offer("pay", 6*time.Second, time.Hour, 500*ms) },
		"many, each called once": func(s *service) {
			for i := range 5 {
				time.Sleep(time.Second)
				s.offer(string(rune('a'+i)), time.Hour, time.Hour, 500*ms)
			}
		},
	} {
		withService(t, poolgate.Config{MaxConns: 8}, func(s *service) {
			start(s)
			s.after(10 * time.Second)
			Has(t, name+strings.Join(s.logged(), ""), "WARN", "kind=timeouts")
		})
	}
}

func TestWorkThatIsAlwaysLongIsNotStuck(t *testing.T) {
	withService(t, poolgate.Config{MaxConns: 8}, func(s *service) {
		s.offer("report", 3*time.Second, 10*time.Second, time.Hour)
		Equal(t, "level", s.after(time.Minute).Level, diagnosis.OK)
	})
}

func TestTheLogIsBoundedWhileTroubleComesAndGoes(t *testing.T) {
	withService(t, poolgate.Config{MaxConns: 8}, func(s *service) {
		s.offer("write", 500*ms, ms, 300*ms)
		for range 30 {
			s.takes("write", time.Hour)
			s.after(5 * time.Second)
			s.takes("write", ms)
			s.after(15 * time.Second)
		}
		text := strings.Join(s.logged(), "")
		if began, ended := strings.Count(text, "WARN"), strings.Count(text, "INFO"); began < 10 || began > 13 || ended != began {
			t.Errorf("%d starts and %d ends in ten minutes", began, ended)
		}
	})
}

func TestRefusalsAloneAreLoggedAndAnIdleOrClosedGateIsLeftAlone(t *testing.T) {
	withService(t, poolgate.Config{Breaker: poolgate.BreakerConfig{Force: poolgate.BreakerOpen}}, func(s *service) {
		s.call("read", time.Second)
		s.after(3 * time.Second)
		Has(t, strings.Join(s.logged(), ""), "kind=breaker")

		looks := 0
		s.engine.Watch(func(*gate.Vitals, *slog.Logger) bool { s.locked(func() { looks++ }); return false })
		s.after(time.Hour)
		idle := looks
		s.call("read", time.Second)
		s.after(1500 * ms)
		s.Close()
		if s.after(time.Hour); idle > 5 || looks != idle+1 {
			t.Errorf("%d looks in an idle hour, and %d in all", idle, looks)
		}
	})
}

func TestALostStoreIsNamedAndNoResizeAdvised(t *testing.T) {
	withService(t, poolgate.Config{MaxConns: 20}, func(s *service) {
		s.engine.SetShare(2)
		s.engine.SetStoreError("shop", errors.New("no answer"))
		for _, level := range []diagnosis.Level{diagnosis.Notice, diagnosis.Trouble} {
			d := s.after(10 * time.Second)
			Equal(t, "diagnosis", fmt.Sprint(d.Level, " ", d.Kind), string(level)+" fleet_store")
			Has(t, d.Sentence+d.Next, `fleet "shop" is lost`, "no answer", "Bring the store back")
			Has(t, s.samples(), "fleet_store_lost [] 1")
			s.offer("web", 5*ms, 20*ms, 500*ms)
		}
		s.engine.SetStoreError("shop", nil)
		Has(t, s.after(time.Second).Next, "the fleet's budget")
	})
}

func TestTheHeadlineFollowsASurgeAndAPause(t *testing.T) {
	withService(t, poolgate.Config{MaxConns: 4}, func(s *service) {
		s.takes("web", 20*ms)
		for range 400 {
			s.calls.Go(func() { s.call("web", time.Second) })
		}
		Has(t, s.after(500*ms).Sentence, "The pool is full")
		Has(t, s.after(time.Second).Sentence, "ran short", "0 of 4 connections in use")
		Equal(t, "later", s.after(10*time.Second).Sentence, "No bottleneck: 0 of 4 connections in use.")
		Must(t, s.Pause(poolgate.Default))
		s.offer("web", 10*ms, ms, time.Second)
		Has(t, s.after(10*time.Second).Sentence, "paused work (default); nothing else has finished")
	})
}

// These causes need a pool, which a bare gate cannot stand in for.
func TestCausesThatOnlyAPoolShows(t *testing.T) {
	locked := func(b *gate.Blocker) func(*gate.Vitals) {
		return func(v *gate.Vitals) {
			v.Operations[0].Cause = gate.Cause{Statement: "update t set n = ?", Lock: "row", Blocker: b}
			v.Operations[0].Stuck = gate.Suspects{Count: 2, Abnormal: 2, Locked: 2, Longest: 5 * time.Second, Worst: &gate.Holder{}}
		}
	}
	for want, change := range map[string]func(*gate.Vitals){
		"The pool is full":            func(*gate.Vitals) {},
		"beyond 10 connections":       func(v *gate.Vitals) { v.MaxConns, v.Operations[0].Recent.Bounds[sched.LearnedLimit] = 80, 40 },
		"90% of that time outside":    func(v *gate.Vitals) { v.Operations[0].Recent.SQL /= 10 },
		"Connections are slow to":     func(v *gate.Vitals) { v.Conns.Connecting = 8 },
		"taking connections: refused": func(v *gate.Vitals) { v.Conns.Breaker, v.Conns.LastDialError = breaker.Open, errors.New("refused") },
		"taking connections: denied":  func(v *gate.Vitals) { v.DialErrors, v.Conns.LastDialError = 1, errors.New("denied") },

		`is "update t set n = ?". It waits for a lock (row), behind session 7 (ops, idle)`: locked(&gate.Blocker{ID: 7, User: "ops", State: "idle"}),
		"`poolgate ctl cancel -m incident --pool audit -- '-it'\\''s $(x)'`":               locked(&gate.Blocker{Operation: "-it's $(x)"}),
	} {
		web := gate.OperationVitals{Name: "web", Running: 10, Waiting: 40, Recent: gate.Counts{Finished: 500, Wait: 10 * time.Second, Hold: 10 * time.Second, SQL: 10 * time.Second}}
		v := &gate.Vitals{Load: gate.Load{MaxConns: 10, Limit: 10, Running: 10, Waiting: 40}, Pool: "audit", Enforce: true, Window: time.Second, Operations: []gate.OperationVitals{web}}
		change(v)
		d := diagnosis.Of(v)
		Has(t, d.Sentence+d.Next, want)
	}
}
