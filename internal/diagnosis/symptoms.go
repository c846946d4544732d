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
	// Calls that are cut short sooner than this were not held up: they are hedges, or NOWAIT.
	briefHold = 20 * time.Millisecond
	// One stuck or lost call can be anything.
	several = 2
)

// exam is a snapshot and its symptoms. They leave out what an operator chose to pause, block or drain.
type exam struct {
	*gate.Vitals
	pool string
	// all adds up every operation, an operator's refusals too, as the figures beside a diagnosis do.
	all gate.Counts

	waiting               int
	longestWait           time.Duration
	stuck, locked, leaked int
	reasons               [gate.CodeCount]uint64
	bounds                [gate.LimitCount]uint64
	// pressed is true if calls queue noticeably or are refused, and harmed if that or anything else is trouble.
	pressed, harmed bool
}

func examine(v *gate.Vitals, pool string) *exam {
	e, stuck, locked := &exam{Vitals: v, pool: pool}, 0, 0
	for i := range v.Operations {
		op := &v.Operations[i]
		e.all.Add(&op.Recent)
		e.stuck += op.Stuck.Count
		e.locked += op.Stuck.Locked
		e.leaked += op.Leaked.Count
		e.longestWait = max(e.longestWait, op.LongestWait)
		harmed := e.examineQueue(op)
		// Batch and monitor work is meant to give way.
		if op.Class != "batch" && op.Class != "monitor" {
			stuck, locked = stuck+op.Stuck.Count, locked+op.Stuck.Locked
			e.harmed = e.harmed || harmed || failing(op) && failed(&op.Recent) >= several && op.Recent.Hold >= time.Duration(failed(&op.Recent))*briefHold
		}
	}
	e.harmed = e.harmed || locked >= several || stuck >= min(several, v.Limit) && e.crowds(stuck)
	return e
}

// examineQueue reports whether the operation's callers wait long or are refused often.
func (e *exam) examineQueue(op *gate.OperationVitals) (harmed bool) {
	if e.paused(op) {
		return false
	}
	var refused, unadmitted uint64
	for code := range gate.CodeCount {
		if code != sched.Paused && code != gate.CodeBlocked && code != gate.CodeDraining && code != gate.CodeClosed {
			n := op.Recent.Refused[code] + op.Recent.WouldRefuse[code]
			e.reasons[code], refused, unadmitted = e.reasons[code]+n, refused+n, unadmitted+op.Recent.Refused[code]
		}
	}
	for limit, n := range op.Recent.Bounds {
		e.bounds[limit] += n
	}
	e.waiting += op.Waiting
	wait := mean(op.Recent.Wait, &op.Recent)
	e.pressed = e.pressed || refused > 0 || wait >= longMean || op.LongestWait >= noticeableWait || op.Waiting > 0 && wait > noticeableMean
	return op.LongestWait >= longWait || op.Waiting > 0 && wait >= longMean || refused >= several && failsOneIn*refused >= op.Recent.Finished+unadmitted
}

func (e *exam) paused(op *gate.OperationVitals) bool { return slices.Contains(e.Paused, op.Class) }

func (e *exam) refused() uint64 { return sum(e.reasons[:]) }

// crowds reports whether so many leases are a quarter of the pool.
func (e *exam) crowds(leases int) bool { return leases > 0 && 4*leases >= e.Limit }

func (e *exam) cutOff() bool {
	c := &e.Conns
	return c.LastDialError != nil && c.Open <= c.Connecting+c.Stopping
}

// failed counts the calls that got a connection and then ran out of time, or lost their caller.
func failed(c *gate.Counts) uint64 { return c.Abandoned + c.TimedOut }

func failing(op *gate.OperationVitals) bool {
	n := failed(&op.Recent)
	return n > 0 && failsOneIn*n >= op.Recent.Finished
}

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
