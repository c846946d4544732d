package gate

import (
	"cmp"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/stack"
)

// A goroutine may have handed its lease to another that will release it,
// so a deadlock must last this long. One that recurs is broken at once.
const deadlockAfter, deadlockRecurs = time.Second, 10 * time.Second

// deadlocks finds waiters whose callers hold the very connections that they wait for.
type deadlocks struct {
	nested int // waiters that hold a lease
	broken sched.Time
	// nextLook is when a pool that stays frozen may next cost a look at all goroutines.
	nextLook sched.Time
}

type family = map[uint64]stack.Relative

func (d *deadlocks) minAge(now sched.Time) time.Duration {
	if d.broken > 0 && now-d.broken < deadlockRecurs {
		return inspectEvery / 2
	}
	return deadlockAfter
}

// frozenLocked reports whether callers wait while no holder does anything, and it
// is time to see whether the holders wait for those callers.
func (g *Gate) frozenLocked(now sched.Time) bool {
	d := &g.inspector.deadlocks
	frozenFor := now - g.waiters.head.ticket.Arrived
	for l := g.holders.head; l != nil; l = l.next {
		frozenFor = min(frozenFor, l.unusedFor(now))
	}
	if g.holders.count == 0 || frozenFor < d.minAge(now) || now < d.nextLook {
		return false
	}
	d.nextLook = now + min(max(frozenFor/2, deadlockAfter/4), sched.StallLimit/6)
	return true
}

// origin is a call stack on one goroutine.
type origin struct {
	goroutine uint64
	site      *site
}

func (l *Lease) origin() origin { return origin{l.goroutine, l.site} }

// blockersLocked maps each goroutine that cannot go on to the waiters that it waits for:
// itself, or those that it started. A goroutine that waits for its children counts
// once all of them are blocked too, since it may be waiting for any one.
func (g *Gate) blockersLocked(all family, leaked map[uint64]bool) map[uint64][]*Lease {
	blockers, free := map[uint64][]*Lease{}, map[uint64]int{}
	for _, r := range all {
		if !r.Helper {
			free[r.Parent]++
		}
	}
	var blocked []uint64
	for w := g.waiters.head; w != nil; w = w.next {
		if w.ticket.Nested || all != nil {
			blockers[w.goroutine], blocked = []*Lease{w}, append(blocked, w.goroutine)
		}
	}
	children := map[uint64][]*Lease{}
	for i := 0; i < len(blocked) && all != nil; i++ {
		id := all[blocked[i]].Parent
		children[id] = append(children[id], blockers[blocked[i]]...)
		free[id]--
		// A channel may be a timer's, so that wait counts only once the lease looks leaked.
		switch wait := all[id].Wait; {
		case wait == stack.OtherWait, !leaked[id] && (wait == stack.ChannelWait || free[id] > 0):
		case blockers[id] == nil:
			blocked = append(blocked, id)
			fallthrough
		default:
			blockers[id] = children[id]
		}
	}
	return blockers
}

// breakDeadlockLocked looks for waiters that each keep a holder from going on, and
// wait for another such holder's connection. It refuses the newest, and any that
// keep the same holder waiting, which lets the rest finish. all may be nil.
func (g *Gate) breakDeadlockLocked(now sched.Time, all family) {
	d := &g.inspector.deadlocks
	minAge := d.minAge(now)
	taken, leaked := map[origin]int{}, map[uint64]bool{}
	for l := g.holders.head; l != nil; l = l.next {
		taken[l.origin()]++
		leaked[l.goroutine] = leaked[l.goroutine] || l.leaked
	}
	for w := g.waiters.head; w != nil; w = w.next {
		if w.ticket.Nested {
			taken[w.origin()]++
		}
	}
	blockers := g.blockersLocked(all, leaked)
	holding, held := map[*sched.Ticket][]*sched.Ticket{}, map[*sched.Ticket][]*Lease{}
	var lost []*sched.Ticket
	for l := g.holders.head; l != nil; l = l.next {
		// A loop that takes one lease after another is likely handing them to workers.
		handedOn := l.direct() || taken[l.origin()] > 1
		if ws := blockers[l.goroutine]; ws != nil && min(now-ws[0].ticket.Arrived, l.unusedFor(now)) >= minAge && (l.leaked || !handedOn) {
			w := &ws[0].ticket
			holding[w], held[w] = append(holding[w], &l.ticket), append(held[w], l)
		} else if l.leaked {
			lost = append(lost, &l.ticket)
		}
	}
	stuck := g.sched.Deadlocked(holding, lost)
	if len(stuck) == 0 {
		return
	}
	d.broken = now
	victim := held[slices.MaxFunc(stuck, func(a, b *sched.Ticket) int { return cmp.Compare(a.Arrived, b.Arrived) })]
	var holders []Holder
	for _, l := range victim {
		holders = append(holders, l.holder(now))
	}
	for _, w := range slices.Backward(blockers[victim[0].goroutine]) {
		if w.ticket.State == sched.Waiting {
			g.sched.Leave(now, &w.ticket, CodeDeadlock)
			w.refusal.Holders = holders
		}
	}
}
