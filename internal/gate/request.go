package poolgate

import (
	"hash/maphash"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

const (
	// A request goes first for this many calls. A context that makes more is
	// likely a job's or a worker's, and would starve new requests.
	callsFirst = 32
	// A context with no deadline counts as one request for this long.
	requestLasts = 10 * time.Second
	requestSlots = 4096
)

// requests remembers how far recent requests have come. One with no mark is
// recognised by its context's Done channel. A slot is written when a lease ends
// and read at the next call, so few are overwritten in between, and none needs
// cleaning up.
type requests struct {
	slots *[requestSlots]requestSlot
}

type requestID struct {
	mark *tags.Request
	done <-chan struct{}
}

type requestSlot struct {
	id       requestID
	first    sched.Time
	calls    int
	progress sched.Request
}

var requestSeed = maphash.MakeSeed()

// slot returns nil for a call that belongs to no request.
func (r *requests) slot(l *lease) (*requestSlot, requestID) {
	id := requestID{mark: l.tags.Request}
	if id.mark == nil {
		if id.done = l.done; id.done == nil {
			return nil, id
		}
	}
	if r.slots == nil {
		r.slots = new([requestSlots]requestSlot)
	}
	return &r.slots[maphash.Comparable(requestSeed, id)%requestSlots], id
}

func (r *requests) finished(now sched.Time, l *lease) {
	slot, id := r.slot(l)
	if slot == nil {
		return
	}
	if slot.id != id {
		*slot = requestSlot{id: id, first: now, progress: l.ticket.Progress()}
	}
	slot.calls++
}

// mark tells the scheduler how far the request of l has come.
func (r *requests) mark(now sched.Time, l *lease) {
	t := &l.ticket
	calls := 0
	slot, id := r.slot(l)
	if slot != nil && slot.id == id &&
		(t.Deadline != sched.Never || slot.calls < callsFirst && now-slot.first < requestLasts) {
		calls, t.Request = slot.calls, slot.progress
	}
	if id.mark != nil {
		calls, t.Repeat = id.mark.Leases(), id.mark.Repeat
	}
	t.Started, t.Unsheddable = calls > 0 && calls < callsFirst, calls > 0
}
