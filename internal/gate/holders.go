package gate

import (
	"log/slog"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

const (
	// HoldersNamed is the most holders that an error lists.
	HoldersNamed = 5
	// Refusals come in thousands a second, so they reuse one list of holders for this long.
	holdersFresh = 10 * time.Millisecond
)

// Holder holds what becomes a poolgate.Holder, which explains the fields.
type Holder struct {
	Site, Operation, Class, Tenant string
	Labels                         []slog.Attr
	State                          State
	Age                            time.Duration
	Leaked                         bool
	Backend                        Backend
	Cause
}

// Cause is the server's account of why a lease is stuck.
type Cause struct {
	Statement, Lock string
	Blocker         *Blocker
	Unseen          string
}

// Blocker converts to poolgate.Blocker.
type Blocker struct {
	ID                uint64
	User, Application string
	State             string
	TxAge             time.Duration
	Operation, Site   string
}

// holders keeps the live leases, oldest first.
type holders struct {
	leaseList
	count int

	named   []Holder
	namedAt sched.Time

	refusedAt sched.Time // when a caller was last refused for want of a connection
	causes    map[*Lease]explained

	// byGoroutine counts leases by their goroutine's id, modulo its length,
	// which spares nearly every call a search.
	byGoroutine [2048]int32
}

func (h *holders) counter(goroutine uint64) *int32 {
	return &h.byGoroutine[goroutine%uint64(len(h.byGoroutine))]
}

func (h *holders) add(l *Lease) {
	h.push(l)
	h.count++
	*h.counter(l.goroutine)++
}

func (h *holders) remove(l *Lease) {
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
		if state, _ := l.state(); l.goroutine == goroutine && state != Stopping && !l.abandoned.Load() {
			return true
		}
	}
	return false
}

func (h *holders) oldest(now sched.Time) []Holder {
	if now-h.namedAt > holdersFresh || len(h.named) != min(h.count, HoldersNamed) {
		h.named, h.namedAt = h.list(now, HoldersNamed), now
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

func (l *Lease) holder(now sched.Time) Holder {
	state, _ := l.state()
	var backend Backend
	if b := l.backend.Load(); b != nil {
		backend = *b
	}
	return Holder{
		Site: l.site.Long, Operation: l.name(), Class: l.class.Name, Tenant: l.tags.Tenant, Labels: l.tags.Labels,
		State: state, Age: now - l.ticket.Granted, Leaked: l.leaked, Backend: backend, Cause: l.cause(),
	}
}

// Holders lists the live leases, oldest first.
func (g *Gate) Holders() []Holder {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.holders.list(g.now(), g.holders.count)
}
