package gate

import (
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// State is what the holder of a lease is doing.
type State int32

// The states of a lease. It starts as Held.
const (
	Held       State = iota + 1 // between statements, outside a transaction
	InSQL                       // waiting for the server
	RowsUnread                  // a result is open
	IdleInTx                    // between the statements of a transaction
	Pinned                      // kept on purpose, as a sql.Conn or pgxpool.Conn is
	Stopping                    // its caller left, and the backend has yet to stop
)

// A lease's mark packs its State into the low bits, and the time at which that began into the rest.
const stateBits = 3

func unmark(mark int64) (State, sched.Time) {
	return max(State(mark&(1<<stateBits-1)), Held), sched.Time(mark >> stateBits)
}

func (l *Lease) used() bool { return l.mark.Load() != 0 }

// state returns what the holder is doing, and since when. It needs mu.
func (l *Lease) state() (State, sched.Time) {
	state, since := unmark(l.mark.Load())
	return state, max(since, l.ticket.Granted)
}

// InSQL reports whether the holder is waiting for the server. It takes no lock.
func (l *Lease) InSQL() bool {
	state, _ := unmark(l.mark.Load())
	return state == InSQL
}

// SetState says what the holder is doing. Time in InSQL is time in SQL.
func (l *Lease) SetState(s State) {
	for {
		old := l.mark.Load()
		if state, _ := unmark(old); state == Stopping || state == s && old != 0 || l.swapMark(old, s) != 0 {
			return
		}
	}
}

// swapMark replaces the mark if it is still old, and returns the new one, or zero.
func (l *Lease) swapMark(old int64, s State) int64 {
	now := l.gate.now()
	mark := int64(now)<<stateBits | int64(s)
	if !l.mark.CompareAndSwap(old, mark) {
		return 0
	}
	if state, since := unmark(old); state == InSQL {
		l.inSQL.Add(int64(now - since))
	}
	return mark
}

const (
	noRow int32 = iota
	inRow
	afterRow
)

// SetReading says whether the holder is waiting for a row. It is too
// frequent to read the clock, so it takes effect at the next Sample.
func (l *Lease) SetReading(reading bool) {
	if reading {
		l.row.Store(inRow)
	} else {
		l.row.Store(afterRow)
	}
}

// pinnedAfter is how long a connection rests between statements before it
// counts as kept on purpose.
const pinnedAfter = 100 * time.Millisecond

// Sample works out the states that a holder does not report: a long read of
// rows, and a connection that is kept between statements. One goroutine
// calls it, ten times a second.
func (l *Lease) Sample() {
	mark := l.mark.Load()
	state, since := unmark(mark)
	hasRows := state == RowsUnread || state == InSQL && mark == l.sampled.Load()
	switch {
	case l.row.CompareAndSwap(afterRow, noRow) && hasRows:
		l.swapMark(mark, RowsUnread)
	case l.row.Load() == inRow && state == RowsUnread:
		l.sampled.Store(l.swapMark(mark, InSQL))
	case state == Held && l.gate.now()-since >= pinnedAfter:
		l.swapMark(mark, Pinned)
	}
}
