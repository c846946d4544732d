package gate

import (
	"log/slog"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// The window reaches back to the oldest of this many marks, which are this far apart.
const (
	windowMarks = 5
	markEvery   = time.Second
)

// A call that is cut short sooner than this, and before its deadline, was not held up: it is a hedge, or NOWAIT.
const briefHold = 20 * time.Millisecond

// LimitCount is the length of a table by [sched.Limit].
const LimitCount = sched.KeyLimit + 1

// Counts is what some work did in a span of time.
type Counts struct {
	// Admitted counts the leases that began.
	Admitted uint64
	// Finished counts the leases that ended, and Wait, Hold and SQL add up their times.
	Finished, Abandoned, RolledBack, Repeats uint64
	Wait, Hold, SQL                          time.Duration
	// TimedOut counts the other leases that failed: the server gave up on a statement of theirs.
	TimedOut uint64
	// HeldUp counts those of Abandoned and TimedOut that were not brief.
	HeldUp               uint64
	Refused, WouldRefuse [CodeCount]uint64
	// Bounds counts refusals by the limit that held them back.
	Bounds [LimitCount]uint64
}

// Add adds other to c.
func (c *Counts) Add(other *Counts) { c.addTimes(other, 1) }

func (c *Counts) subtract(other *Counts) { c.addTimes(other, -1) }

func (c *Counts) addTimes(other *Counts, sign int) {
	n := uint64(sign) // a product with n wraps around
	c.Admitted += n * other.Admitted
	c.Finished += n * other.Finished
	c.Abandoned += n * other.Abandoned
	c.RolledBack += n * other.RolledBack
	c.Repeats += n * other.Repeats
	c.TimedOut += n * other.TimedOut
	c.HeldUp += n * other.HeldUp
	c.Wait += time.Duration(sign) * other.Wait
	c.Hold += time.Duration(sign) * other.Hold
	c.SQL += time.Duration(sign) * other.SQL
	for i := range c.Refused {
		c.Refused[i] += n * other.Refused[i]
		c.WouldRefuse[i] += n * other.WouldRefuse[i]
	}
	for i := range c.Bounds {
		c.Bounds[i] += n * other.Bounds[i]
	}
}

// history is what the window keeps with each operation.
type history struct {
	bounds               [LimitCount]uint64
	sizes                [LimitCount]int32
	past                 [windowMarks]Counts // its counts at each mark
	heldUp, heldUpInARow uint64
	failing              bool // most of its latest leases were cut short or timed out
}

func (h *history) noteEnd(now sched.Time, l *Lease, outcome sched.Outcome) {
	if (outcome == sched.Cut || l.timedOut.Load()) && (now-l.ticket.Granted >= briefHold || now >= l.deadline) {
		h.heldUp++
		h.heldUpInARow++
	} else if outcome != sched.Unused {
		h.heldUpInARow = 0
	}
}

func (op *operation) counts() Counts {
	return Counts{
		Admitted: op.Admitted + uint64(op.Running), Finished: op.Times.Hold.Count, Abandoned: op.Abandoned, RolledBack: op.RolledBack, Repeats: op.Repeats,
		Wait: op.Times.Wait.Sum, Hold: op.Times.Hold.Sum, SQL: op.Times.SQL.Sum,
		TimedOut: op.symptoms.timedOut, HeldUp: op.heldUp, Refused: op.Refused, WouldRefuse: op.WouldRefuse, Bounds: op.bounds,
	}
}

// absorb adds the totals of an idle operation, without making them look recent.
func (op *operation) absorb(idle *operation) {
	before := op.counts()
	op.Add(&idle.Totals)
	after := op.counts()
	for i := range op.past {
		op.past[i].subtract(&before)
		op.past[i].Add(&after)
	}
}

func tally(bounds *[LimitCount]uint64, sizes *[LimitCount]int32, b sched.Bound) {
	if b.Limit != sched.NoLimit && b.InUse >= b.Size {
		bounds[b.Limit]++
		sizes[b.Limit] = b.Size
	}
}

// window tells recent counts from old ones. Its timer marks the totals each second,
// so a lease does nothing for it. The timer stops once the gate has been idle for a whole window.
type window struct {
	timer   *time.Timer
	running bool
	marks   [windowMarks]mark
	oldest  int
	watcher Watcher
	listed  int // how many operations the last vitals had

	pool, fleet string
	storeError  error
}

type mark struct {
	at         sched.Time
	dialErrors uint64
}

// Watcher is shown the vitals at each mark, one call at a time and without the gate's lock.
// It returns true to be called again even if the gate is idle. The mode off has no watcher.
type Watcher func(v *Vitals, log *slog.Logger) (again bool)

// Watch sets the gate's one watcher.
func (g *Gate) Watch(w Watcher) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.window.watcher = w
}

func (w *window) length(now sched.Time) time.Duration {
	if !w.running {
		return min(now, windowMarks*markEvery)
	}
	return now - w.marks[w.oldest].at
}

// watchLocked makes sure that the window moves.
func (g *Gate) watchLocked() {
	w := &g.window
	if w.running || g.life == closed {
		return
	}
	// Nothing has happened since the timer stopped, so the marks hold for any time.
	now := g.now()
	for i := range windowMarks {
		w.marks[(w.oldest+i)%windowMarks].at = max(0, now-time.Duration(windowMarks-1-i)*markEvery)
	}
	w.running, w.timer = true, time.AfterFunc(markEvery, g.moveWindow)
}

func (g *Gate) moveWindow() {
	v, w := g.Vitals(), &g.window
	g.mu.Lock()
	g.markLocked(v.Conns.DialErrors)
	watcher, ended := w.watcher, g.life == closed
	g.mu.Unlock()

	again := false
	if p := g.policy.Load(); watcher != nil && !ended && !p.off() {
		again = watcher(v, p.Logger())
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	if w.running = g.life != closed && (again || v.DialErrors > 0 || !g.idleLocked()); w.running {
		w.timer.Reset(markEvery)
	}
}

func (g *Gate) markLocked(dialErrors uint64) {
	w := &g.window
	g.operations.flush()
	for _, op := range g.operations.byKey {
		now, last := op.counts(), &op.past[(w.oldest+windowMarks-1)%windowMarks]
		if finished := now.Finished - last.Finished; finished > 0 {
			op.failing = 2*(now.HeldUp-last.HeldUp) > finished
		}
		op.past[w.oldest] = now
	}
	w.marks[w.oldest] = mark{g.now(), dialErrors}
	w.oldest = (w.oldest + 1) % windowMarks
}

// idleLocked reports whether nothing runs or waits, and nothing has within the window.
func (g *Gate) idleLocked() bool {
	if g.inspector.period != 0 {
		return false
	}
	g.operations.flush()
	for _, op := range g.operations.byKey {
		if op.counts() != op.past[g.window.oldest] {
			return false
		}
	}
	return true
}
