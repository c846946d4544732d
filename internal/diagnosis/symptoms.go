package diagnosis

import (
	"cmp"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/sched"
)

const (
	// A queue is worth a word from these waits on: the mean, and that of the oldest caller.
	noticeableMean, noticeableWait = 5 * time.Millisecond, 100 * time.Millisecond
	// From these on it is trouble.
	longMean, longWait = 250 * time.Millisecond, time.Second
	// An operation fails when it loses one call in this many. Clients hang up on fewer when all is well.
	failsOneIn = 50
	// One stuck or lost call can be anything.
	several = 2
)

// exam is a snapshot and its symptoms. They leave out what an operator chose to pause, block or drain.
type exam struct {
	*gate.Vitals
	// all adds up every operation, an operator's refusals too, as the figures beside a diagnosis do.
	all gate.Counts

	waiting, stuck, leaked int
	longestWait            time.Duration
	refused                uint64
	// queued is true if any calls queue noticeably or are refused, and harmed if that or
	// anything else is trouble. jammed is true if stuck leases are trouble by themselves.
	queued, harmed, jammed bool
	// pressure is that of the work whose trouble it is or, with no trouble, of all work.
	pressure
}

// pressure is what holds some callers back.
type pressure struct {
	reasons    [gate.CodeCount]uint64
	bounds     [gate.LimitCount]uint64
	contending int  // the callers that wait
	pressed    bool // they queue noticeably or are refused
	long       bool // some wait long
}

func examine(v *gate.Vitals) *exam {
	e := &exam{Vitals: v}
	var important pressure
	var stuck gate.Suspects
	var lost, calls uint64
	for i := range v.Operations {
		op := &v.Operations[i]
		e.all.Add(&op.Recent)
		e.stuck += op.Stuck.Count
		e.leaked += op.Leaked.Count
		e.longestWait = max(e.longestWait, op.LongestWait)
		if !e.paused(op) {
			e.add(op)
		}
		if givesWay(op) {
			continue
		}
		stuck.Count, stuck.Abnormal, stuck.Locked = stuck.Count+op.Stuck.Count, stuck.Abnormal+op.Stuck.Abnormal, stuck.Locked+op.Stuck.Locked
		r, refused := &op.Recent, uint64(0)
		if !e.paused(op) {
			refused = important.add(op)
		}
		lost, calls = lost+r.HeldUp+refused, calls+r.Finished+refused
		e.harmed = e.harmed || failing(r.HeldUp+refused, r.Finished+refused) || r.HeldUp > 0 && op.HeldUpInARow >= several
	}
	e.waiting, e.queued, e.refused = e.contending, e.pressed, sum(e.reasons[:])
	fill := func(leases int) bool { return leases >= min(several, v.Limit) && e.crowds(leases) }
	e.jammed = stuck.Locked >= several || fill(stuck.Abnormal) || fill(stuck.Count) && important.pressed
	if e.harmed = e.harmed || e.jammed || important.long || failing(lost, calls); e.harmed {
		e.pressure = important
	}
	return e
}

// add returns the operation's refusals. A call that only would be refused has lost nothing by that.
func (p *pressure) add(op *gate.OperationVitals) (refused uint64) {
	var spared uint64
	r := &op.Recent
	for code := range gate.CodeCount {
		if code != sched.Paused && code != gate.CodeBlocked && code != gate.CodeDraining && code != gate.CodeClosed {
			p.reasons[code] += r.Refused[code] + r.WouldRefuse[code]
			refused, spared = refused+r.Refused[code], spared+r.WouldRefuse[code]
		}
	}
	for limit, n := range r.Bounds {
		p.bounds[limit] += n
	}
	p.contending += op.Waiting
	wait := mean(r.Wait, r)
	p.pressed = p.pressed || refused+spared > 0 || wait >= longMean || op.LongestWait >= noticeableWait || op.Waiting > 0 && wait > noticeableMean
	p.long = p.long || op.LongestWait >= longWait || op.Waiting > 0 && wait >= longMean
	return refused
}

// givesWay reports whether the work is meant to wait for the rest.
func givesWay(op *gate.OperationVitals) bool { return op.Class == "batch" || op.Class == "monitor" }

func (e *exam) paused(op *gate.OperationVitals) bool { return slices.Contains(e.Paused, op.Class) }

// aside reports whether what holds the operation's callers back is beside the point.
func (e *exam) aside(op *gate.OperationVitals) bool { return e.paused(op) || e.harmed && givesWay(op) }

// crowds reports whether so many leases are a quarter of the pool.
func (e *exam) crowds(leases int) bool { return leases > 0 && 4*leases >= e.Limit }

func (e *exam) cutOff() bool {
	c := &e.Conns
	return c.LastDialError != nil && c.Open <= c.Connecting+c.Stopping
}

// failed counts the calls that got a connection and then ran out of time, or lost their caller.
func failed(c *gate.Counts) uint64 { return c.Abandoned + c.TimedOut }

func often(lost, calls uint64) bool { return lost > 0 && failsOneIn*lost >= calls }

func failing(lost, calls uint64) bool { return lost >= several && often(lost, calls) }

// most returns the operation with the highest score, or nil if none is above zero.
func (e *exam) most(score func(*gate.OperationVitals) float64) (top *gate.OperationVitals) {
	highest := 0.0
	for i := range e.Operations {
		op := &e.Operations[i]
		// The operations come in no order, so ties go by name.
		if s := score(op); s > highest || s == highest && top != nil && cmp.Or(cmp.Compare(op.Name, top.Name), cmp.Compare(op.Class, top.Class)) < 0 {
			top, highest = op, s
		}
	}
	return top
}

// Held estimates the connections that some work holds. A lease's time is recorded
// only when it ends, so for slow work it is the number held now.
func Held(running int, recent *gate.Counts, window time.Duration) float64 {
	if seconds := max(window, time.Millisecond).Seconds(); float64(recent.Finished)/seconds >= float64(running) {
		return recent.Hold.Seconds() / seconds
	}
	return float64(running)
}

func mean(total time.Duration, c *gate.Counts) time.Duration {
	if c.Finished == 0 {
		return 0
	}
	return total / time.Duration(c.Finished)
}

func sum(counts []uint64) (total uint64) {
	for _, n := range counts {
		total += n
	}
	return total
}

// commonest returns the index of the highest count, which is zero if all are zero.
func commonest(counts []uint64) int { return slices.Index(counts, slices.Max(counts)) }
