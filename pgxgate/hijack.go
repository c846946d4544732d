package pgxgate

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/peek"
)

// hijacks finds the connections that holders have taken out of the pgxpool for
// good. No hook says so: they are only missing from the pool's own list.
type hijacks struct {
	count atomic.Int32 // of pinned

	mu     sync.Mutex
	pinned map[*link]*gate.Lease // held by somebody who could hijack; AcquireAllIdle gives no lease
	taken  map[*link]struct{}
	looked time.Time
}

func (h *hijacks) pin(l *link, lease *gate.Lease) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pinned == nil {
		h.pinned, h.taken = map[*link]*gate.Lease{}, map[*link]struct{}{}
	}
	l.pinned, h.pinned[l] = true, lease
	h.count.Store(int32(len(h.pinned)))
}

func (h *hijacks) unpin(l *link) {
	if !l.pinned {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	l.pinned = false
	delete(h.pinned, l)
	h.count.Store(int32(len(h.pinned)))
}

// lookEvery bounds what looking costs the callers of a full pool.
const lookEvery = time.Millisecond

// lookIfFull spares a caller the wait for upkeep to free a hijacked slot.
func (h *hijacks) lookIfFull(b *bridge) {
	if h.count.Load() > 0 && b.conns.Full() {
		h.look(b, lookEvery)
	}
}

func (h *hijacks) look(b *bridge, every time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if time.Since(h.looked) < every {
		return
	}
	if h.looked = time.Now(); len(h.pinned) > 0 {
		members, ok := peek.Members[pgx.Conn](b.pool)
		for l, lease := range h.pinned {
			if ok && !members[l.conn] || !ok && l.socketGone.Load() {
				delete(h.pinned, l)
				h.taken[l] = struct{}{}
				l.holder.Store(nil)
				l.Disown(lease)
			}
		}
		h.count.Store(int32(len(h.pinned)))
	}
	for l := range h.taken {
		if l.socketGone.Load() {
			delete(h.taken, l)
			l.Forget()
		}
	}
}
