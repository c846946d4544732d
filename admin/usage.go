package admin

import (
	"maps"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/gate"
)

// activity is what some work is doing, and did within the gate's window.
type activity struct {
	running, waiting int
	counts           gate.Counts
}

type operationKey struct {
	name  string
	class poolgate.Class
}

// activities is a gate's vitals, added up in each way that the status shows them.
type activities struct {
	window     time.Duration
	leaks      int
	all        activity
	classes    map[poolgate.Class]activity
	operations map[operationKey]activity
}

func activityOf(v *gate.Vitals) *activities {
	a := &activities{window: v.Window, classes: map[poolgate.Class]activity{}, operations: make(map[operationKey]activity, len(v.Operations))}
	for i := range v.Operations {
		op := &v.Operations[i]
		class := poolgate.Class(op.Class)
		a.leaks += op.Leaked.Count
		a.all, a.classes[class], a.operations[operationKey{op.Name, class}] = a.all.with(op), a.classes[class].with(op), activity{}.with(op)
	}
	return a
}

func (a activity) with(op *gate.OperationVitals) activity {
	a.running, a.waiting = a.running+op.Running, a.waiting+op.Waiting
	a.counts.Add(&op.Recent)
	return a
}

func (a activity) usage(totals *poolgate.Usage, window time.Duration) adminapi.Usage {
	c, seconds := &a.counts, max(window, time.Millisecond).Seconds()
	rate := func(n uint64) float64 { return float64(n) / seconds }
	rates := func(counts []uint64) adminapi.Counts[float64] {
		out := adminapi.Counts[float64]{}
		for code, n := range counts {
			if n > 0 {
				out[poolgate.Reason(gate.Reasons[code])] = rate(n)
			}
		}
		return out
	}
	mean := func(sum time.Duration) adminapi.Times { return adminapi.Times{Mean: meanOf(sum, c.Finished)} }
	return adminapi.Usage{Running: a.running, Waiting: a.waiting, Total: totalOf(totals), Recent: adminapi.Recent{
		Admitted: rate(c.Admitted), Goodput: max(0, rate(c.Finished)-rate(c.Abandoned+c.TimedOut)), Abandoned: rate(c.Abandoned),
		RolledBack: rate(c.RolledBack), Repeats: rate(c.Repeats), Refused: rates(c.Refused[:]), WouldRefuse: rates(c.WouldRefuse[:]),
		Busy: c.Hold.Seconds() / seconds, Wait: mean(c.Wait), Hold: mean(c.Hold), SQL: mean(c.SQL),
	}}
}

func meanOf(sum time.Duration, n uint64) adminapi.Seconds {
	if n == 0 {
		return 0
	}
	return adminapi.SecondsOf(sum) / adminapi.Seconds(n)
}

func totalOf(u *poolgate.Usage) adminapi.Total {
	refused, would := adminapi.Counts[uint64]{}, adminapi.Counts[uint64]{}
	if maps.Copy(refused, u.Refused); u.Expired > 0 {
		refused[poolgate.ReasonExpired] = u.Expired
	}
	maps.Copy(would, u.WouldRefuse)
	return adminapi.Total{
		Admitted: u.Admitted, Finished: u.Hold.Count, Abandoned: u.Abandoned, RolledBack: u.RolledBack, Repeats: u.Repeats,
		Refused: refused, WouldRefuse: would,
	}
}
