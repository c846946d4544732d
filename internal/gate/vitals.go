package gate

import (
	"slices"
	"time"
)

// A lease is stuck once its holder has done one thing for this many of its usual
// holds, or has waited for a lock, and for stuckFor at least.
// The scheduler reacts far sooner, to delays that nobody need hear of.
const (
	stuckFor   = 2 * time.Second
	stuckHolds = 4
)

// Vitals is the snapshot that a diagnosis is made from: what the gate is doing,
// and what it did within Window.
type Vitals struct {
	Load
	// Pool is the name that poolgate ctl needs to reach the gate, if it needs one.
	Pool              string
	Window            time.Duration
	Enforce, Draining bool
	// Paused is the paused classes, by name.
	Paused []string
	// Operations leaves out those that are idle and were so all through the window.
	Operations []OperationVitals
	// DialErrors counts the dials that failed within the window.
	DialErrors uint64
	// StoreError is nil unless the store of the gate's Fleet is lost.
	Fleet      string
	StoreError error
}

// OperationVitals is one operation in one class.
type OperationVitals struct {
	Name, Class      string
	Running, Waiting int
	LongestWait      time.Duration
	Stuck, Leaked    Suspects
	// Cause is the fullest account that the server has given of any of its leases.
	Cause Cause
	// Recent covers the window. Its Bounds also count the present waiters.
	Recent Counts
	// HeldUpInARow counts its latest leases that were all held up, however long ago.
	HeldUpInARow uint64
	// Sizes is the size of each limit when it last held one of the calls back.
	Sizes [LimitCount]int32
}

// Suspects is some leases. Worst has been in its state for the longest.
type Suspects struct {
	// Abnormal counts those that cannot simply be long work, and Locked those of
	// them that the server says wait for a lock.
	Count, Abnormal, Locked int
	Longest                 time.Duration
	Worst                   *Holder
}

func (s *Suspects) add(l *Lease, now, lasted time.Duration) {
	if s.Count++; s.Worst == nil || lasted > s.Longest {
		s.Worst, s.Longest = new(l.holder(now)), lasted
	}
}

// NamedLock reports whether a lock, as [Cause] names it, is an advisory or named one.
// A standby waits for such a lock for as long as its leader is well.
func NamedLock(lock string) bool { return lock == "advisory" || lock == "User lock" }

// SetPoolName sets the Pool of the vitals.
func (g *Gate) SetPoolName(name string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.window.pool = name
}

// SetStoreError says that the store of the gate's fleet is lost, or with nil that it is not.
func (g *Gate) SetStoreError(fleet string, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.window.fleet, g.window.storeError = fleet, err; err != nil {
		g.watchLocked()
	}
}

// Vitals copies every count in one step, so that they agree.
func (g *Gate) Vitals() *Vitals {
	g.mu.Lock()
	v, pools, dialErrors := g.vitalsLocked(), slices.Clone(g.pools), g.window.marks[g.window.oldest].dialErrors
	g.unlock()
	v.Conns = v.Conns.with(pools)
	v.DialErrors = v.Conns.DialErrors - min(dialErrors, v.Conns.DialErrors)
	return v
}

func (g *Gate) vitalsLocked() *Vitals {
	p, w := g.policy.Load(), &g.window
	v := &Vitals{Load: g.loadLocked(), Pool: w.pool, Enforce: p.Enforce, Draining: p.Draining || g.life != open, Fleet: w.fleet, StoreError: w.storeError}
	now := g.now()
	v.Window, v.Conns.Breaker = w.length(now), g.breakerStateLocked()
	for name, c := range p.classes {
		if c.Paused && p.Enforce {
			v.Paused = append(v.Paused, name)
		}
	}
	slices.Sort(v.Paused)

	g.operations.flush()
	v.Operations = make([]OperationVitals, 0, w.listed)
	listed := make(map[*operation]int, w.listed)
	for _, op := range g.operations.byKey {
		recent := op.counts()
		// A lease that is taken back unused was admitted only for a while.
		recent.Admitted = max(recent.Admitted, op.past[w.oldest].Admitted)
		if recent.subtract(&op.past[w.oldest]); op.Running+op.Waiting > 0 || recent != (Counts{}) {
			v.Operations = append(v.Operations, OperationVitals{Name: op.name, Class: op.class, Running: op.Running, Waiting: op.Waiting, Recent: recent, HeldUpInARow: op.heldUpInARow, Sizes: op.sizes})
			listed[op] = len(v.Operations) - 1
		}
	}
	w.listed = len(v.Operations)
	for l := g.waiters.head; l != nil; l = l.next {
		op := &v.Operations[listed[l.op]]
		op.LongestWait = max(op.LongestWait, now-l.ticket.Arrived)
		tally(&op.Recent.Bounds, &op.Sizes, l.ticket.Why.Bound)
	}
	for l := g.holders.head; l != nil; l = l.next {
		v.Operations[listed[l.op]].addHolder(now, l)
	}
	return v
}

func (op *OperationVitals) addHolder(now time.Duration, l *Lease) {
	cause := l.cause()
	if op.Cause == (Cause{}) || op.Cause.Blocker == nil && cause.Lock != "" {
		op.Cause = cause
	}
	switch state, since := l.state(); {
	case l.leaked:
		op.Leaked.add(l, now, now-since)
	case !l.used() || state == Pinned || now-since < stuckFor:
	// Holds that end in a timeout are not what the work usually takes.
	case cause.Lock != "" || l.op.failing || now-since >= stuckHolds*l.ticket.UsualHold():
		op.Stuck.add(l, now, now-since)
		if l.op.failing || cause.Lock != "" && !NamedLock(cause.Lock) || l.outlasts(now-since) {
			if op.Stuck.Abnormal++; cause.Lock != "" {
				op.Stuck.Locked++
			}
		}
	}
}

// outlasts reports whether the lease's work has been seen to end far sooner. The scheduler's
// usual hold is only a guess for work that is new, or that it has forgotten.
func (l *Lease) outlasts(lasted time.Duration) bool {
	holds := &l.op.Times.Hold
	return l.op.symptoms.known&l.statementBit() != 0 && lasted/stuckHolds >= holds.Sum/time.Duration(max(1, holds.Count))
}
