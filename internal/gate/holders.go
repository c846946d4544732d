package poolgate

import (
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/hook"
)

const (
	holdersNamed = 5
	// Refusals come in thousands a second, and share one list for this long.
	holdersFresh = 10 * time.Millisecond
)

var leaseStates = [...]LeaseState{
	hook.Held: StateHeld, hook.InSQL: StateInSQL, hook.RowsUnread: StateRowsUnread,
	hook.IdleInTx: StateIdleInTx, hook.Pinned: StatePinned, hook.Stopping: StateStopping,
}

// holders keeps the live leases, oldest first.
type holders struct {
	leaseList
	count int

	named   []Holder
	namedAt sched.Time

	// byGoroutine counts leases by their goroutine's id, modulo its length,
	// which spares nearly every call a search.
	byGoroutine [2048]int32
}

func (h *holders) counter(goroutine uint64) *int32 {
	return &h.byGoroutine[goroutine%uint64(len(h.byGoroutine))]
}

func (h *holders) add(l *lease) {
	h.push(l)
	h.count++
	*h.counter(l.goroutine)++
}

func (h *holders) remove(l *lease) {
	h.leaseList.remove(l)
	h.count--
	*h.counter(l.goroutine)--
}

// heldBy reports whether a goroutine is in the middle of using a lease.
func (h *holders) heldBy(goroutine uint64) bool {
	if *h.counter(goroutine) == 0 {
		return false
	}
	for l := h.tail; l != nil; l = l.prev {
		if state, _ := l.state(); l.goroutine == goroutine && state != hook.Stopping && !l.abandoned.Load() {
			return true
		}
	}
	return false
}

func (h *holders) of(goroutine uint64) []*lease {
	var held []*lease
	for l := h.head; l != nil; l = l.next {
		if l.goroutine == goroutine {
			held = append(held, l)
		}
	}
	return held
}

func (h *holders) oldest(now sched.Time) []Holder {
	if now-h.namedAt > holdersFresh || len(h.named) != min(h.count, holdersNamed) {
		h.named, h.namedAt = h.list(now, holdersNamed), now
	}
	return h.named
}

func (h *holders) list(now sched.Time, most int) []Holder {
	list := make([]Holder, 0, min(most, h.count))
	for l := h.head; len(list) < cap(list); l = l.next {
		list = append(list, l.holder(now))
	}
	return list
}

func (l *lease) holder(now sched.Time) Holder {
	state, _ := l.state()
	var backend Backend
	if b := l.backend.Load(); b != nil {
		backend = Backend(*b)
	}
	return Holder{
		Site: l.site.Long, Operation: l.name(), Class: l.class.name, Tenant: l.tags.Tenant, Labels: l.tags.Labels,
		State: leaseStates[state], Age: now - l.ticket.Granted, Leaked: l.leaked, Backend: backend,
	}
}

// Holders lists the live leases, oldest first.
func (g *Gate) Holders() []Holder {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.holders.list(g.now(), g.holders.count)
}
