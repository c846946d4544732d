package diagnosis

import (
	"fmt"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/sched"
)

// Holds this many times longer than those of the other work are slow.
const farSlower = 4

// queue explains waits and refusals by the limit that the scheduler gave for most of them.
func (e *exam) queue() *Diagnosis {
	if !e.pressed {
		return nil
	}
	switch reason, c := sched.Reason(commonest(e.reasons[:])), &e.Conns; {
	case reason == gate.CodeConnecting || c.Connecting > 0 && 2*c.Connecting >= e.Running:
		if d := e.failedDials(); d != nil {
			return d
		}
		return finding(Connecting, "Open connections ahead of need with conns.min or a phase.", "Connections are slow to open.")
	case reason == gate.CodeUnavailable:
		return finding(BreakerOpen, "It lets work back in gradually.", "The circuit breaker has been refusing work, and is no longer open.")
	case reason == gate.CodeInFlight:
		return finding(Capped, "Raise MaxInFlight if this work should go faster.", "The middleware's bound on requests in flight turns work away.")
	}
	limit := sched.Limit(commonest(e.bounds[:]))
	if limit == sched.NoLimit {
		return e.fullPool()
	}
	op := e.most(func(op *gate.OperationVitals) float64 {
		if e.aside(op) {
			return 0
		}
		return float64(op.Recent.Bounds[limit])
	})
	const raise = "Raise that limit if this work should go faster."
	switch size := op.Sizes[limit]; limit {
	case sched.OperationLimit:
		return finding(Capped, raise, "%q has been held to its cap of %d.", op.Name, size)
	case sched.KeyLimit:
		return finding(Capped, raise, "%q has been held to the limit of %d on one key.", op.Name, size)
	case sched.GroupLimit:
		return finding(Capped, raise, "%q has been held to the size of its handle, which is %d.", op.Name, size)
	case sched.ClassLimit:
		if size == 0 {
			return finding(Capped, "", "The class %s is catching up after a pause.", op.Class)
		}
		return finding(Capped, raise, "The class %s has been held to its cap of %d.", op.Class, size)
	case sched.ReserveLimit:
		if d := e.culprit(); d != nil {
			return d
		}
		return finding(Capped, "Lower the reserves, or resize the pool if the database has room.",
			"The class %s has been held to the %s that reserves leave.", op.Class, count(int(size), "connection", "connections"))
	case sched.SlowLimit:
		return e.slowWork(op)
	case sched.LearnedLimit:
		if e.Limit < e.MaxConns {
			return finding(Database, "A larger pool will not help. Cut the load or make the queries cheaper.",
				"The database is the bottleneck: beyond %s it only gets slower.", count(e.Limit, "connection", "connections"))
		}
	case sched.StuckLimit:
		if holder := e.most(e.held); holder != nil {
			return e.slowWork(holder)
		}
	case sched.NoLimit, sched.PoolLimit:
	}
	return e.fullPool()
}

func (e *exam) held(op *gate.OperationVitals) float64 { return Held(op.Running, &op.Recent, e.Window) }

func (e *exam) fullPool() *Diagnosis {
	shared := e.MaxConns < e.Configured
	if shared && e.StoreError != nil {
		return e.lostStore()
	}
	if d := e.culprit(); d != nil {
		return d
	}
	next := "Pause work that can wait, or resize the pool if the database has room."
	if shared {
		next = "Pause work that can wait, or raise the fleet's budget if the database has room. No resize can lift this instance's share."
	}
	if e.harmed && e.refused+failed(&e.all) == 0 {
		next += " Workers that are meant to queue belong in the class batch, whose waits are no trouble."
	}
	switch {
	case e.Running < e.Limit:
		return finding(PoolFull, "If that goes on: "+next, "The pool ran short in the last %s, and has %s now.", Round(e.Window), e.inUse())
	case e.Demand < float64(e.Limit+1):
		return finding(PoolFull, next, "The pool is full, with %s.", e.inUse())
	}
	return finding(PoolFull, next, "The pool is full: the work arriving would keep %.0f connections busy, and there are %d.", e.Demand, e.Limit)
}

// culprit finds an operation that holds much of the pool because of how it
// works, and not only because it is common.
func (e *exam) culprit() *Diagnosis {
	op := e.most(e.held)
	if op == nil || !e.crowds(op.Running) {
		return nil
	}
	r, others := &op.Recent, e.all.Finished-op.Recent.Finished
	slow := others > 0 && mean(r.Hold, r).Seconds() > farSlower*(e.all.Hold-r.Hold).Seconds()/float64(others)
	if slow || outsideSQL(r) || r.Finished == 0 && e.longestWait >= longWait {
		return e.slowWork(op)
	}
	return nil
}

// outsideSQL is false on a gate with no pool, which sees no SQL at all.
func outsideSQL(c *gate.Counts) bool {
	return c.SQL > 0 && c.SQL < c.Hold/2 && mean(c.Hold, c) > noticeableMean
}

func (e *exam) slowWork(op *gate.OperationVitals) *Diagnosis {
	r, holds := &op.Recent, fmt.Sprintf("%q holds %d of %d connections", op.Name, op.Running, e.Limit)
	switch {
	case outsideSQL(r):
		return finding(Application, "Cap it for now, and move the other work out of its transaction: "+e.capCommand(op)+".",
			"%s and spends %.0f%% of that time outside SQL.", holds, 100*(1-r.SQL.Seconds()/r.Hold.Seconds())).blaming(op)
	case r.Finished == 0:
		return finding(SlowWork, unlessLocked+e.contain(op), "%s and has finished nothing in %s.", holds, Round(e.Window)).blaming(op)
	}
	return finding(SlowWork, unlessLocked+"cap it for now: "+e.capCommand(op)+".",
		"%s, and is slow: %s each time.", holds, Round(mean(r.Hold, r))).blaming(op)
}
