package reads

import (
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/gate/fingerprint"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

const (
	// A read is slow if the server needs this long for it. Much less, and a busy
	// machine would make every read look slow.
	slowAfter = 10 * time.Millisecond
	// It is large if its rows take this many bytes. A group buffers no more for each read.
	largeAfter = 64 << 10
	// What a statement is taken to cost until it has been measured.
	firstCost = 100 * time.Microsecond

	// A statement that was slow or large must then run alone, quick and small, this many
	// times. So one that is slow for one argument in a hundred stays out of the groups,
	// and one that met a pause of the machine is soon back.
	provedRuns, mostRuns = 256, 2048
	// The same for one that was in a group that stalled, which may be another's fault.
	suspectRuns = 64

	recentTexts, mostRecords = 1024, 8192
)

// record is how the statements that differ only in their values have behaved.
type record struct {
	cost atomic.Int64 // the server's mean time, as a time.Duration
	owed atomic.Int32 // good runs alone, before it may be grouped again
	// running is when the run that is being followed began, since the epoch, or zero.
	running atomic.Int64
	// again counts the reads that a group has handed back, until they have their answer.
	again atomic.Int32
}

// profile is what is known of one text.
type profile struct {
	sql   string
	plain bool
	*record
}

func (p *profile) mayRide() bool { return p.plain && p.owed.Load() <= 0 && p.again.Load() == 0 }

func (r *record) expected() time.Duration { return time.Duration(r.cost.Load()) }

// took adds a sample to the mean. Losing one to a race does no harm.
func (r *record) took(work time.Duration) {
	mean := r.expected()
	r.cost.Store(int64(mean + (min(max(work, 0), slowAfter)-mean)/8))
}

// watch follows a run alone that begins now, unless another is being followed.
func (r *record) watch(now time.Time) (watched bool) {
	return r.running.Load() == 0 && r.running.CompareAndSwap(0, int64(now.Sub(epoch)))
}

// overdue reports whether a run that has not ended is slow already, as when a table is locked.
func (r *record) overdue(trip time.Duration) bool {
	since := time.Duration(r.running.Load())
	return since > 0 && time.Since(epoch)-since > slowAfter+trip
}

// ranAlone judges the time until the first row of a run that no neighbour had a part in.
func (r *record) ranAlone(work time.Duration, watched bool) {
	r.took(work)
	if work > slowAfter {
		r.proved()
	} else if r.owed.Load() > 0 {
		r.owed.Add(-1)
	}
	if watched {
		r.running.Store(0)
	}
}

func (r *record) proved()  { r.owed.Store(min(r.owed.Load()+provedRuns, mostRuns)) }
func (r *record) suspect() { r.owed.Store(max(r.owed.Load(), suspectRuns)) }

// profiles is bounded, since the texts are the user's to make.
type profiles struct {
	recent  [recentTexts]atomic.Pointer[profile]
	records sync.Map // by fingerprint
	count   atomic.Int32
}

var seed = maphash.MakeSeed()

func (ps *profiles) of(sql string) *profile {
	slot := &ps.recent[maphash.String(seed, sql)%recentTexts]
	if p := slot.Load(); p != nil && p.sql == sql {
		return p
	}
	fresh := new(record)
	fresh.cost.Store(int64(firstCost))
	known, found := ps.records.LoadOrStore(fingerprint.Of(sql).ID, fresh)
	if !found && ps.count.Add(1)%mostRecords == 0 {
		ps.records.Clear()
	}
	// A text that is itself large is not worth keeping, or sending beside others.
	if len(sql) > largeAfter/4 {
		return &profile{record: known.(*record)}
	}
	p := &profile{sql, dialect.IsPlainQuery(sql), known.(*record)}
	slot.Store(p)
	return p
}
