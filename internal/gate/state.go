package poolgate

import (
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/hook"
)

// A lease's mark holds what its holder is doing, and above that since when.
const stateBits = 3

func unmark(mark int64) (hook.State, sched.Time) {
	return hook.State(mark & (1<<stateBits - 1)), sched.Time(mark >> stateBits)
}

// state returns what the holder is doing, and since when. It needs mu.
func (l *lease) state() (hook.State, sched.Time) {
	state, since := unmark(l.mark.Load())
	return state, max(since, l.ticket.Granted)
}

func (l *lease) SetState(s hook.State) {
	for {
		old := l.mark.Load()
		if state, _ := unmark(old); state == hook.Stopping || state == s && old != 0 || l.remark(old, s) != 0 {
			return
		}
	}
}

// remark replaces the mark if it is still old, and returns the new one, or zero.
func (l *lease) remark(old int64, s hook.State) int64 {
	now := max(l.gate.now(), 1)
	mark := int64(now)<<stateBits | int64(s)
	if !l.mark.CompareAndSwap(old, mark) {
		return 0
	}
	if state, since := unmark(old); state == hook.InSQL {
		l.inSQL.Add(int64(now - since))
	}
	if !l.used.Load() {
		l.used.Store(true)
	}
	return mark
}

const (
	noRow int32 = iota
	inRow
	afterRow
)

func (l *lease) SetReading(reading bool) {
	if reading {
		l.row.Store(inRow)
	} else {
		l.row.Store(afterRow)
	}
}

// pinnedAfter is how long a connection rests between statements before it
// counts as kept on purpose.
const pinnedAfter = 100 * time.Millisecond

func (l *lease) Sample() {
	mark := l.mark.Load()
	state, since := unmark(mark)
	hasRows := state == hook.RowsUnread || state == hook.InSQL && mark == l.sampled.Load()
	switch {
	case l.row.CompareAndSwap(afterRow, noRow) && hasRows:
		l.remark(mark, hook.RowsUnread)
	case l.row.Load() == inRow && state == hook.RowsUnread:
		l.sampled.Store(l.remark(mark, hook.InSQL))
	case state == hook.Held && l.gate.now()-since >= pinnedAfter:
		l.remark(mark, hook.Pinned)
	}
}
