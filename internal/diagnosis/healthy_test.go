package diagnosis_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/admin"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/diagnosis"
	"github.com/poolgate/poolgate/internal/gate"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// workers keeps n calls going.
func (s *service) workers(n int, name string, hold time.Duration) {
	s.takes(name, hold)
	for range n {
		s.calls.Go(func() {
			for s.ctx.Err() == nil {
				s.call(name, 24*time.Hour)
			}
		})
	}
}

// cutEvery starts calls of the operation that their caller drops after so long.
func (s *service) cutEvery(name string, every, after time.Duration) {
	s.takes("dropped", time.Hour)
	s.calls.Go(func() {
		for ; s.ctx.Err() == nil; time.Sleep(every) {
			ctx, drop := context.WithCancel(poolgate.WithOperation(s.ctx, name))
			time.AfterFunc(after, drop)
			s.callWith(ctx, "dropped")
		}
	})
}

// healthyWork is what a service may do by design.
var healthyWork = map[string]func(*service){
	"batch workers that queue": func(s *service) { s.workers(100, "batch", 300*ms) },
	"new long reports":         func(s *service) { s.workers(3, "report", 12*time.Second) },
	"a client that hangs up on each of two rare calls": func(s *service) {
		s.offer("web", 20*ms, ms, time.Second)
		s.after(3 * time.Second)
		s.cutEvery("help", time.Hour, 50*ms)
		s.cutEvery("about", time.Hour, 50*ms)
	},
	"hedges among other calls": func(s *service) {
		s.offer("search", 20*ms, 15*ms, time.Second)
		s.cutEvery("search", 50*ms, 2*ms)
	},
}

func TestHealthyWorkRaisesNoAlarm(t *testing.T) {
	for name, start := range healthyWork {
		withService(t, poolgate.Config{MaxConns: 8}, func(s *service) {
			start(s)
			for range 15 {
				if d := s.after(1001 * ms); d.Alarming() || len(s.logged()) > 0 {
					t.Fatalf("%s: %+v, %q", name, d, s.logged())
				}
			}
		})
	}
}

func TestHealthyWorkIsNotBlamedForAnothersTimeouts(t *testing.T) {
	for name, start := range healthyWork {
		cfg := poolgate.Config{MaxConns: 12, Classes: map[poolgate.Class]poolgate.ClassConfig{poolgate.Batch: {MaxConns: 2}}}
		withService(t, cfg, func(s *service) {
			start(s)
			s.offer("pay", 50*ms, ms, time.Second)
			s.cutEvery("pay", 100*ms, 150*ms)
			d := s.after(10 * time.Second)
			Equal(t, name, fmt.Sprint(d.Level, " ", d.Kind, " ", d.Operation), "trouble timeouts pay")
		})
	}
}

func TestABatchQueueDoesNotHideTheLimitThatHarms(t *testing.T) {
	withService(t, poolgate.Config{
		MaxConns: 12, Classes: map[poolgate.Class]poolgate.ClassConfig{poolgate.Batch: {MaxConns: 2}},
		Operations: map[string]poolgate.OperationConfig{"pay": {MaxConns: 1}},
	}, func(s *service) {
		s.workers(100, "batch", 100*ms)
		s.workers(10, "pay", 100*ms)
		Has(t, s.after(10*time.Second).Sentence, `"pay" has been held to its cap of 1.`)
	})
}

func TestRareLongWorkIsNoTrouble(t *testing.T) {
	withService(t, poolgate.Config{MaxConns: 4}, func(s *service) {
		s.takes("report", 20*time.Second)
		for range 3 {
			for range 4 {
				s.calls.Go(func() { s.call("report", time.Hour) })
			}
			s.after(time.Hour)
		}
		Equal(t, "log", strings.Join(s.logged(), ""), "")
	})
}

func TestStandbysAreNoTroubleButWaitersForARowAre(t *testing.T) {
	for lock, want := range map[string]bool{"advisory": false, "User lock": false, "row": true} {
		withService(t, poolgate.Config{MaxConns: 20}, func(s *service) {
			causes := map[gate.Stuck]gate.Cause{}
			s.workers(5, "wait", time.Hour)
			s.after(3 * time.Second)
			// A refusal has the pool ask its server.
			s.group.SetLimit(5)
			s.call("other", 10*ms)
			for _, stuck := range s.engine.Stuck() {
				causes[stuck] = gate.Cause{Lock: lock}
			}
			Equal(t, "leases asked about", len(causes), 5)
			s.engine.Explain(causes)
			Equal(t, lock, s.after(time.Minute).Alarming(), want)
		})
	}
}

func TestCallsThatMissAShortDeadlineAreTrouble(t *testing.T) {
	withService(t, poolgate.Config{MaxConns: 8, Mode: poolgate.Observe}, func(s *service) {
		s.offer("quote", 50*ms, time.Hour, 10*ms)
		Equal(t, "level", s.after(5*time.Second).Level, diagnosis.Trouble)
	})
}

func TestALimitThatIsOnlyObservedIsNoTrouble(t *testing.T) {
	withService(t, poolgate.Config{Mode: poolgate.Observe}, func(s *service) {
		for range 10 {
			Must(t, s.engine.Crowded(s.ctx))
			s.call("web", time.Second)
		}
		d := s.after(time.Second)
		Equal(t, "level", d.Level, diagnosis.Notice)
		Has(t, d.Sentence, "would be refused")
	})
}

func TestLoggedCommandsNameTheirPoolAndWorkInItsMode(t *testing.T) {
	withService(t, poolgate.Config{MaxConns: 2, Mode: poolgate.Observe}, func(s *service) {
		main := Got(poolgate.New(poolgate.Config{}))
		defer main.Close()
		m := Got(config.ManageAll(config.Options{}, config.Pool{Name: "shop", Gate: main}, config.Pool{Name: "audit", Gate: s.Gate}))
		defer m.Close()
		defer Got(admin.New(m, admin.Config{Token: strings.Repeat("t", 32)})).Close()
		s.call("write", time.Second)
		s.workers(2, "write", time.Hour)
		s.after(10 * time.Second)
		Has(t, strings.Join(s.logged(), ""), "`poolgate ctl mode -m incident --pool audit enforce`, then `poolgate ctl cap-operation -m incident --pool audit write 1`")
	})
}
