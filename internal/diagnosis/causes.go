package diagnosis

import (
	"fmt"
	"strings"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/breaker"
	"github.com/poolgate/poolgate/internal/gate/sched"
)

// cause names the first cause that fits, from the database inwards. Faults that explain
// a queue come before the limit that the queue is behind, and lesser ones after it.
func (e *exam) cause() Diagnosis {
	for _, check := range []func() *Diagnosis{e.outage, e.blockage, e.queue, e.timeouts, e.stuckWork, e.leak, e.lostStore, e.failedDials, e.operator} {
		if d := check(); d != nil {
			return *d
		}
	}
	return Diagnosis{Level: OK, Kind: None, Sentence: "No bottleneck: " + e.inUse() + "."}
}

func (e *exam) outage() *Diagnosis {
	tripped, dialErr := e.Conns.Breaker == breaker.Open, e.Conns.LastDialError
	switch {
	case dialErr != nil && (tripped || e.all.Refused[gate.CodeUnavailable] > 0 || e.cutOff() && e.DialErrors > 0):
		return finding(Unreachable, "Check the server, the network and the login. The pool recovers by itself.",
			"The database is not taking connections: %v.", dialErr).grave()
	case tripped:
		return finding(BreakerOpen, "Unless an override holds it open, it lets work back in gradually.",
			"The circuit breaker is open, so work is refused at once.").grave()
	case e.Draining:
		return finding(Draining, "", "This instance is draining: new work is refused, with %s.", e.inUse()).grave()
	}
	return nil
}

// blockage finds leases that do not come back, or not in time, if they are enough to explain a queue.
func (e *exam) blockage() *Diagnosis {
	// Under overload calls also run out of time, having spent it in the queue.
	hopeless := e.most(func(op *gate.OperationVitals) float64 {
		if r := &op.Recent; !e.aside(op) && r.HeldUp >= several && 2*failed(r) >= r.Finished && r.Hold >= r.Wait/4 {
			return r.Hold.Seconds()
		}
		return 0
	})
	ownLimit := e.most(func(op *gate.OperationVitals) float64 {
		if !e.aside(op) && 2*op.Stuck.Count >= op.Running && 2*op.Waiting > e.contending {
			return float64(op.Stuck.Count)
		}
		return 0
	})
	switch {
	case e.crowds(e.leaked) && e.leaked >= e.stuck && e.pressed:
		return e.leak()
	case e.reasons[gate.CodeDeadlock] > 0 && sched.Reason(commonest(e.reasons[:])) == gate.CodeDeadlock:
		return finding(Application, "The refusal's error names both call sites. Pass the transaction down instead.",
			"Code asks for a second connection while it holds one.")
	case e.crowds(e.stuck) && e.pressed, e.jammed, ownLimit != nil:
		return e.stuckWork()
	case hopeless != nil:
		return e.timeoutsOf(hopeless)
	}
	return nil
}

func (e *exam) leak() *Diagnosis {
	op := e.most(func(op *gate.OperationVitals) float64 { return op.Leaked.Longest.Seconds() })
	if op == nil {
		return nil
	}
	h := op.Leaked.Worst
	next := "Look there for rows that are not closed or a transaction that is not ended. A class's max_hold takes such connections back."
	if e.pressed {
		next = "Take them back, if all that operation's open work may be lost: " + e.cancelCommand(op.Name) + ". " + next
	}
	return finding(Leak, next,
		"%d of %d connections look leaked; one was taken %s ago by %s.", e.leaked, e.Limit, Round(h.Age), h.Site).blaming(op)
}

func (e *exam) stuckWork() *Diagnosis {
	// A known wait for a lock counts for more than a guess, and long work for least.
	op := e.most(func(op *gate.OperationVitals) float64 {
		return float64(op.Stuck.Count + (op.Stuck.Abnormal+op.Stuck.Locked*e.stuck)*e.stuck)
	})
	if op == nil {
		return nil
	}
	d := finding(Stuck, unlessLocked+e.contain(op),
		"%q is stuck on %d of %d connections, for up to %s.", op.Name, op.Stuck.Count, e.Limit, Round(op.Stuck.Longest)).blaming(op)
	if h := op.Stuck.Worst; op.Cause.Lock == "" && (h.State == gate.IdleInTx || h.State == gate.RowsUnread) {
		d.Kind, d.Next = Application, "For now, "+e.contain(op)+" Then look at what that code waits for."
		d.Sentence += " It runs no statement: see " + h.Site + "."
		return d
	}
	return e.explained(d, op.Cause)
}

// explained adds what the server has said. Only freeing a lock helps those who wait for it.
func (e *exam) explained(d *Diagnosis, c gate.Cause) *Diagnosis {
	if c.Statement != "" {
		d.Sentence += fmt.Sprintf(" Its statement is %.*q.", statementShown, c.Statement)
	}
	switch b := c.Blocker; {
	case c.Lock == "":
	case b == nil:
		d.Sentence += fmt.Sprintf(" It waits for a lock (%s).", c.Lock)
		d.Next = "Run poolgate doctor as a monitoring role, to find who holds the lock."
	case b.Operation != "":
		d.Sentence += fmt.Sprintf(" It waits for a lock (%s), behind %q of this pool: see %s.", c.Lock, b.Operation, b.Site)
		d.Next = "Free the lock, if the holder's work may be lost: " + e.cancelCommand(b.Operation) + "."
	default:
		d.Sentence += fmt.Sprintf(" It waits for a lock (%s), behind %s.", c.Lock, session(b))
		d.Next = "Free the lock: `poolgate incident` finds the least destructive way, and asks first. Cancelling the waiters frees no lock."
	}
	return d
}

func (e *exam) timeouts() *Diagnosis {
	op := e.most(func(op *gate.OperationVitals) float64 {
		if r := &op.Recent; often(failed(r), r.Finished) && (!e.harmed || r.HeldUp > 0 && !givesWay(op)) {
			return float64(failed(r))
		}
		return 0
	})
	if op == nil {
		return nil
	}
	return e.timeoutsOf(op)
}

func (e *exam) timeoutsOf(op *gate.OperationVitals) *Diagnosis {
	share := 100 * min(1, float64(failed(&op.Recent))/float64(op.Recent.Finished))
	d := finding(Timeouts, "Run poolgate doctor, which finds the lock or the slow statement. A larger pool will not help.",
		"%q gets connections, but %.0f%% of its calls then time out or are cut short.", op.Name, share).blaming(op)
	return e.explained(d, op.Cause)
}

func (e *exam) lostStore() *Diagnosis {
	if e.StoreError == nil {
		return nil
	}
	return finding(FleetStore, "Bring the store back. Until then no resize can lift the share.",
		"The store of the fleet %q is lost, so this instance is held to %s: %v.", e.Fleet, count(e.MaxConns, "connection", "connections"), e.StoreError)
}

func (e *exam) failedDials() *Diagnosis {
	if e.Conns.LastDialError == nil || e.DialErrors == 0 && !e.cutOff() {
		return nil
	}
	return finding(Unreachable, "Check the server's limit on connections, the network and the login.",
		"The last attempt to connect failed: %v.", e.Conns.LastDialError)
}

func (e *exam) operator() *Diagnosis {
	var held []string
	if len(e.Paused) > 0 {
		held = append(held, fmt.Sprintf("paused work (%s)", strings.Join(e.Paused, ", ")))
	} else if e.all.Refused[sched.Paused] > 0 {
		held = append(held, "work that was paused")
	}
	if e.all.Refused[gate.CodeBlocked]+e.all.Refused[gate.CodeDraining] > 0 {
		held = append(held, "blocked work")
	}
	if len(held) == 0 {
		return nil
	}
	rest := "nothing else has finished lately"
	if e.most(func(op *gate.OperationVitals) float64 {
		if e.paused(op) {
			return 0
		}
		return float64(op.Recent.Finished)
	}) != nil {
		rest = "the rest flows"
	}
	return finding(Operator, "", "An operator holds back %s; %s, with %s.", strings.Join(held, " and "), rest, e.inUse())
}
