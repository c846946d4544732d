package fleet

import (
	"maps"
	"sync"
	"time"
)

// holder is an instance's own side of its lease. It numbers the instance's reports,
// and each number is a beat. It has a lock because the lease must be able to run
// out while a round is stuck on the store.
type holder struct {
	host       host
	firstFloor int
	lease      time.Duration

	mu       sync.Mutex
	floor    int
	share    int
	until    time.Duration
	beat     uint64
	made     map[uint64]time.Duration // when each recent beat was made
	answered uint64                   // the latest beat that a grant has answered
	allotted bool                     // a grant has set the share
}

// lapse drops to the floor if the lease has run out.
func (h *holder) lapse() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lapseLocked(h.host.now())
}

func (h *holder) lapseLocked(now time.Duration) {
	if now >= h.until {
		h.setLocked(h.floor)
	}
}

func (h *holder) setLocked(share int) {
	if share = max(share, h.floor); share != h.share {
		h.share = share
		h.host.setShare(share)
	}
}

// accept takes a grant, however old and whoever wrote it. Only an answer to the
// latest beat can raise the share, because each report promises the leader that
// no earlier grant will.
func (h *holder) accept(g grant) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.host.now()
	h.lapseLocked(now)
	made, known := h.made[g.Beat]
	if !known || g.Beat < h.answered || now >= made+h.lease {
		return
	}
	h.answered, h.until = g.Beat, made+h.lease
	h.host.lapseIn(h.until - now)
	if g.Share > 0 && (g.Beat == h.beat || g.Share < h.share) {
		h.allotted, h.floor = true, max(h.firstFloor, min(g.Floor, g.Share))
		h.setLocked(g.Share)
	}
}

// nextBeat returns a new beat, the share that no grant for an earlier one can
// raise, and the floor.
func (h *holder) nextBeat() (beat uint64, share, floor int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := h.host.now()
	maps.DeleteFunc(h.made, func(_ uint64, made time.Duration) bool { return now >= made+h.lease })
	h.beat++
	h.made[h.beat] = now
	return h.beat, h.share, h.floor
}

// surrender drops to the first floor, and voids the grants that are on their way.
func (h *holder) surrender() {
	h.mu.Lock()
	defer h.mu.Unlock()
	clear(h.made)
	h.until, h.floor = 0, h.firstFloor
	h.setLocked(h.floor)
}

// holding is a holder's state at one moment.
type holding struct {
	share, floor int
	// answered is about the latest beat, and allotted about any so far.
	leased, answered, allotted bool
}

func (h *holder) state() holding {
	h.mu.Lock()
	defer h.mu.Unlock()
	return holding{h.share, h.floor, h.host.now() < h.until, h.answered == h.beat, h.allotted}
}
