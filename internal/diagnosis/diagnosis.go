// Package diagnosis says what holds a gate's work up, from one snapshot. The admin
// page, ctl, doctor, the health checks, the metrics and the log all report what [Of] returns.
package diagnosis

import (
	"fmt"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/breaker"
)

// Level is how bad things are.
type Level string

// The levels.
const (
	OK      Level = "ok"
	Notice  Level = "notice"  // work is held up, but only a little, or only work that may wait
	Trouble Level = "trouble" // important work waits long, is stuck or fails
)

// Kind is a cause.
type Kind string

// The kinds.
const (
	None        Kind = "none"
	Unreachable Kind = "unreachable" // dials fail
	BreakerOpen Kind = "breaker"     // the breaker refuses work
	Draining    Kind = "draining"
	Leak        Kind = "leak"        // connections are taken and left unused
	Connecting  Kind = "connecting"  // callers wait for dials
	Stuck       Kind = "stuck"       // statements run far past their usual time
	Timeouts    Kind = "timeouts"    // calls get a connection, and then run out of time
	FleetStore  Kind = "fleet_store" // the fleet's store is lost
	Operator    Kind = "operator"    // only paused or blocked work waits or is refused
	Capped      Kind = "capped"      // a limit other than the pool's size holds callers back
	Database    Kind = "database"    // more connections would only slow it down
	Application Kind = "application" // connections are held outside SQL
	SlowWork    Kind = "slow_work"   // one operation's long holds crowd the pool
	PoolFull    Kind = "pool_full"   // plain demand exceeds the pool
)

// Diagnosis says what holds the work up now. Its JSON is a stable format.
type Diagnosis struct {
	Level    Level  `json:"level"`
	Kind     Kind   `json:"kind"`
	Sentence string `json:"sentence"`
	// Next is what to do about it, if anything.
	Next string `json:"next,omitempty"`
	// Operation is the one to blame, if there is one.
	Operation string `json:"operation,omitempty"`

	// Busy says how work is held up, if it is, in words that name no host, query or operation.
	Busy string `json:"-"`
	// Full is true if one more call would have to wait.
	Full bool `json:"-"`
	// CutOff is true if dials fail and no connection is left. A server that only turns away
	// further connections is not cut off.
	CutOff bool `json:"-"`
}

// Alarming reports whether someone should hear of d. Every shutdown drains, so that is no news.
func (d Diagnosis) Alarming() bool { return d.Level == Trouble && d.Kind != Draining }

// Of diagnoses a snapshot.
//
// The level comes from the symptoms alone, so that no choice of cause can hide them.
func Of(v *gate.Vitals) Diagnosis {
	e := examine(v)
	d := e.cause()
	if e.harmed {
		d.Level = Trouble
	}
	if d.Kind != Operator {
		d.Sentence += e.cost()
	}
	d.Full, d.CutOff = e.waiting > 0 || v.Running >= v.Limit, e.cutOff()
	d.Busy = e.busy(d)
	return d
}

func (e *exam) busy(d Diagnosis) string {
	switch {
	case e.Conns.Breaker == breaker.Open:
		return "the circuit breaker is open"
	case e.Conns.Breaker == breaker.HalfOpen:
		return "the circuit breaker is half_open"
	case e.waiting > 0:
		return "callers are waiting for connections"
	case e.Enforce && e.refused > 0:
		return "calls are being refused"
	case d.Full:
		return "every connection is in use"
	case e.harmed:
		return "calls are stuck or failing"
	}
	return ""
}

func finding(kind Kind, next, format string, args ...any) *Diagnosis {
	return &Diagnosis{Level: Notice, Kind: kind, Sentence: fmt.Sprintf(format, args...), Next: next}
}

func (d *Diagnosis) blaming(op *gate.OperationVitals) *Diagnosis {
	d.Operation = op.Name
	return d
}

func (d *Diagnosis) grave() *Diagnosis {
	d.Level = Trouble
	return d
}
