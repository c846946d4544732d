package poolgate_test

import (
	"context"
	"testing"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/fingerprint"
	"github.com/poolgate/poolgate/internal/gate/sched"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func (r *rig) send(query string) *gate.Lease {
	c := r.start(r.t.Context())
	Must(r.t, c.err)
	_, err := c.lease.Declare(r.t.Context(), fingerprint.Of(query), sched.Run)
	Must(r.t, err)
	return c.lease
}

func (r *rig) finish(query string, times int, hold time.Duration) {
	for range times {
		lease := r.send(query)
		time.Sleep(hold)
		lease.Release()
	}
}

func (r *rig) stuckAfter(d time.Duration) []gate.Stuck {
	time.Sleep(d)
	return (*gate.Gate)(r.Gate).Stuck()
}

func TestLongStatementsAreNotStuckByAgeAlone(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 2}, func(t *testing.T, r *rig) {
		r.finish("select a", 10, ms)
		defer r.send("select report").Release()
		defer r.send("select report").Release()
		Equal(t, "new statements that nobody waits for", len(r.stuckAfter(time.Minute)), 0)
		r.start(t.Context())
		Equal(t, "once a caller waits", len(r.stuckAfter(ms)), 2)
		r.Close()
	})
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		r.finish("select report", 3, 5*time.Second)
		defer r.send("select report").Release()
		r.start(t.Context())
		Equal(t, "at its usual hold, with a queue", len(r.stuckAfter(6*time.Second)), 0)
		r.Close()
	})
}

func TestQuickStatementThatHangsIsStuckAndShowsItsCauseWhileItWaits(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 8}, func(t *testing.T, r *rig) {
		r.finish("update a", 10, ms)
		first := r.send("update a")
		defer first.Release()
		Equal(t, "alone for 9 s", len(r.stuckAfter(9*time.Second)), 0)
		stuck := r.stuckAfter(time.Second)
		Equal(t, "alone for 10 s", len(stuck), 1)
		(*gate.Gate)(r.Gate).Explain(map[gate.Stuck]gate.Cause{stuck[0]: {Lock: "row"}})
		Equal(t, "its lock", r.Holders()[0].Lock, "row")
		first.SetState(gate.IdleInTx)
		first.SetState(gate.InSQL)
		Equal(t, "the lock of its next statement", r.Holders()[0].Lock, "")
	})
}

func TestOperationThatTimesOutIsStuckAtOnce(t *testing.T) {
	for name, timeOut := range map[string]func(*gate.Lease){"context": (*gate.Lease).Abandon, "server": (*gate.Lease).TimedOut} {
		withGate(t, poolgate.Config{MaxConns: 8}, func(t *testing.T, r *rig) {
			for earlier := range 4 {
				lease := r.send("update a")
				Equal(t, name+": stuck", len(r.stuckAfter(200*ms)), earlier/3)
				timeOut(lease)
				lease.Release()
			}
			time.Sleep(10 * time.Second)
			defer r.send("update a").Release()
			Equal(t, name+": stuck once that is over", len(r.stuckAfter(200*ms)), 0)
		})
	}
}

func TestLeaseThatShowsALockIsAskedAboutUntilItShowsNone(t *testing.T) {
	withGate(t, poolgate.Config{MaxConns: 1}, func(t *testing.T, r *rig) {
		defer r.send("select report").Release()
		ctx, leave := context.WithCancel(t.Context())
		r.start(ctx)
		stuck := r.stuckAfter(5 * time.Second)[0]
		(*gate.Gate)(r.Gate).Explain(map[gate.Stuck]gate.Cause{stuck: {Lock: "row"}})
		leave()
		Equal(t, "once nobody waits", len(r.stuckAfter(time.Minute)), 1)
		(*gate.Gate)(r.Gate).Explain(map[gate.Stuck]gate.Cause{stuck: {Statement: "select report"}})
		Equal(t, "once it runs", len(r.stuckAfter(time.Minute)), 0)
	})
}

func TestCallersWhoHangUpAreASignOnlyFarPastTheUsualHold(t *testing.T) {
	for usual, want := range map[time.Duration]int{500 * ms: 0, 10 * ms: 1} {
		withGate(t, poolgate.Config{MaxConns: 8}, func(t *testing.T, r *rig) {
			r.finish("select a", 50, usual)
			var leaving []*gate.Lease
			for range 3 {
				leaving = append(leaving, r.send("select a"))
			}
			time.Sleep(300 * ms)
			for _, lease := range leaving {
				lease.Abandon()
				lease.Release()
			}
			defer r.send("select a").Release()
			Equal(t, "stuck, where it usually takes "+usual.String(), len(r.stuckAfter(200*ms)), want)
		})
	}
}
