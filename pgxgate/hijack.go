package pgxgate

import (
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"
)

// disowned is the value of link.lent for a connection taken for hijacked.
const disowned = -1

// hijacks finds the connections that holders have taken out of the pgxpool for
// good. No hook says so, nor which: the pool only has fewer than it was given.
//
// So the count is exact and the choice is a guess. A wrong one shows when that
// connection is released after all, and is then made again among the rest.
type hijacks struct {
	clock atomic.Int64 // rounds of upkeep, from 1

	mu      sync.Mutex
	links   map[*link]struct{}
	missing int   // at the last round
	since   int64 // the round at which some first went missing
}

func (h *hijacks) add(l *link) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.links == nil {
		h.links = map[*link]struct{}{}
	}
	h.links[l] = struct{}{}
	h.clock.CompareAndSwap(0, 1)
}

func (h *hijacks) remove(l *link) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.links, l)
}

func (h *hijacks) look(pool *pgxpool.Pool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.clock.Add(1)
	stat := pool.Stat()
	missing := -int(stat.IdleConns() + stat.AcquiredConns())
	for l := range h.links {
		if l.lent.Load() != disowned {
			missing++
		} else if l.socketGone.Load() {
			delete(h.links, l)
			l.Forget()
		}
	}
	// Reset makes connections go missing too, but only for a moment.
	sure := min(missing, h.missing)
	if h.missing <= 0 {
		h.since = now
	}
	for ; sure > 0; sure-- {
		l, lent := h.likeliestLocked()
		if l == nil || !l.lent.CompareAndSwap(lent, disowned) {
			break
		}
		l.Disown(func() bool { return l.lent.Load() == disowned })
		missing--
	}
	h.missing = missing
}

// likeliestLocked prefers a connection whose holder closed it, then one outside
// a transaction, then the one lent last before the loss was seen.
func (h *hijacks) likeliestLocked() (best *link, bestLent int64) {
	var bestScore int64
	for l := range h.links {
		lent := l.lent.Load()
		if lent <= 0 || lent >= h.clock.Load()-1 {
			continue
		}
		score := lent
		for i, likely := range []bool{lent < h.since, !l.inSQL.Load(), !l.inTx.Load(), l.socketGone.Load()} {
			if likely {
				score += 1 << (48 + i)
			}
		}
		if score > bestScore {
			best, bestLent, bestScore = l, lent, score
		}
	}
	return best, bestLent
}
