package sim

import (
	"cmp"
	"slices"
	"time"

	"github.com/poolgate/poolgate/lab/scenario"
)

// statement is work on the modelled server.
type statement struct {
	hold    time.Duration
	done    func()
	stopped bool
	row     int
	finish  float64 // on the cores' clock
}

// database models sleeping, a table's lock, rows' locks, and cores that statements share.
type database struct {
	*clock
	opts   Options
	freeze scenario.Span
	lock   scenario.Span

	rows map[int][]*statement // the first of each holds its lock

	onCores  []*statement // by finish
	progress float64      // the work that each of them has had, in nanoseconds
	updated  time.Duration
	version  int
}

func (db *database) start(work scenario.Work, row int, hold time.Duration, done func()) *statement {
	st := &statement{hold: hold, row: row}
	st.done = func() {
		finish := db.now + db.opts.RoundTrip.At(db.now)
		if db.freeze.Contains(finish) {
			finish = db.freeze.Until
		}
		db.at(finish, func() {
			if !st.stopped {
				done()
			}
		})
	}
	switch work {
	case scenario.HotRow:
		if db.rows[row] = append(db.rows[row], st); len(db.rows[row]) == 1 {
			db.holdLock(row)
		}
	case scenario.Locked:
		if db.lock.Contains(db.now) {
			hold += db.lock.Until - db.now
		}
		db.after(hold, st.done)
	case scenario.CPU:
		db.advance()
		st.finish = db.progress + float64(hold)
		i, _ := slices.BinarySearchFunc(db.onCores, st, func(a, b *statement) int { return cmp.Compare(a.finish, b.finish) })
		db.onCores = slices.Insert(db.onCores, i, st)
		db.reschedule()
	default:
		db.after(hold, st.done)
	}
	return st
}

func (db *database) stop(st *statement) {
	st.stopped = true
	if i := slices.Index(db.rows[st.row], st); i >= 0 {
		if db.rows[st.row] = slices.Delete(db.rows[st.row], i, i+1); i == 0 {
			db.holdLock(st.row)
		}
	}
	if i := slices.Index(db.onCores, st); i >= 0 {
		db.advance()
		db.onCores = slices.Delete(db.onCores, i, i+1)
		db.reschedule()
	}
}

func (db *database) holdLock(row int) {
	if len(db.rows[row]) == 0 {
		delete(db.rows, row)
		return
	}
	st := db.rows[row][0]
	db.after(st.hold, func() {
		if !st.stopped {
			db.rows[row] = db.rows[row][1:]
			st.done()
			db.holdLock(row)
		}
	})
}

func (db *database) speed() float64 {
	return min(1, db.opts.Cores.At(db.updated)/(float64(max(1, len(db.onCores)))+db.opts.Neighbours.At(db.updated)))
}

func (db *database) advance() {
	db.progress += db.speed() * float64(db.now-db.updated)
	db.updated = db.now
}

func (db *database) reschedule() {
	db.version++
	if len(db.onCores) == 0 {
		return
	}
	version := db.version
	db.after(time.Duration((db.onCores[0].finish-db.progress)/db.speed()), func() {
		if version == db.version {
			db.advance()
			db.onCores[0].done()
			db.onCores = db.onCores[1:]
			db.reschedule()
		}
	})
}
