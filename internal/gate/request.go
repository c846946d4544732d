package gate

import (
	"hash/maphash"
	"sync/atomic"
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

// requests remembers how far recent requests have come. A slot is written when
// a lease ends and read at the request's next call, so few are overwritten in
// between, and none needs cleaning up.
type requests struct {
	slots atomic.Pointer[[requestSlots]requestSlot] // made at first use; the gate's mu guards each slot
}

// requestID is the mark from poolgate.WithRequest, or else a context's Done
// channel. It is zero for a call that belongs to no request.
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

func (l *Lease) requestID() requestID {
	if mark := l.tags.Request; mark != nil {
		return requestID{mark: mark}
	}
	return requestID{done: l.done}
}

// slotOf returns nil for the zero id.
func (r *requests) slotOf(id requestID) *requestSlot {
	if id == (requestID{}) {
		return nil
	}
	if r.slots.Load() == nil {
		r.slots.CompareAndSwap(nil, new([requestSlots]requestSlot))
	}
	return &r.slots.Load()[maphash.Comparable(requestSeed, id)%requestSlots]
}

// noteRequestLocked counts l as a finished call of its request.
func (l *Lease) noteRequestLocked(now sched.Time) {
	if l.request == nil {
		return
	}
	if id := l.requestID(); l.request.id != id {
		*l.request = requestSlot{id: id, first: now}
	}
	l.request.calls++
	l.request.progress = l.ticket.Progress()
}

// recallRequestLocked tells the scheduler how far the request of l has come.
func (l *Lease) recallRequestLocked(now sched.Time) {
	t, slot, calls := &l.ticket, l.request, 0
	if slot != nil && slot.id == l.requestID() &&
		(t.Deadline != sched.Never || slot.calls < callsFirst && now-slot.first < requestLasts) {
		calls, t.Request = slot.calls, slot.progress
	}
	if mark := l.tags.Request; mark != nil {
		calls, t.Repeat = mark.Leases(), mark.Repeat
	}
	t.Started, t.Unsheddable = calls > 0 && calls < callsFirst, calls > 0
}
