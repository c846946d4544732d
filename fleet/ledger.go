package fleet

import (
	"maps"
	"slices"
	"time"
)

// controlConns is what each instance has outside its share.
const controlConns = 1

// ledger is a leader's count of what each instance may hold. It lives in the
// leader's memory and lasts for one term, so no write that the store loses can
// make it wrong. It is handed the time, and does no I/O.
type ledger struct {
	term     string
	accounts map[string]*account
	// longest is the longest lease that an earlier term may have renewed.
	longest time.Duration
	// swept is true once the server has been asked for everyone's connections,
	// after all leases of earlier terms had run out.
	swept bool
}

// account is one instance's entry. One that only the server knows of has an
// empty report.
type account struct {
	report
	heard   time.Duration // when this beat was first read
	granted int           // the most granted in answer to this beat
	counted bool          // its lease has run out, and shown is set
	shown   int           // its connections on the server
}

// expired reports whether every grant that answered this beat has run out.
func (a *account) expired(now time.Duration) bool {
	lease := a.Lease.duration()
	if a.Leaving {
		return now-a.heard >= outlast(lease)-lease
	}
	return now-a.heard >= outlast(lease)
}

func (a *account) active(now time.Duration) bool { return !a.Leaving && !a.expired(now) }

// charge is the most connections that the instance can hold under its cap, now or
// after any grant that it has yet to read.
func (a *account) charge() int {
	if a.counted {
		return max(a.Floor, a.shown)
	}
	return max(a.Floor, a.Held, a.granted)
}

// hear takes in a report, unless a later one was heard before.
func (l *ledger) hear(id string, r report, now time.Duration) {
	if a := l.accounts[id]; a == nil || r.Beat > a.Beat {
		l.accounts[id] = &account{report: r, heard: now}
		l.longest = max(l.longest, r.Lease.duration())
	}
}

func (l *ledger) ids() []string { return slices.Sorted(maps.Keys(l.accounts)) }

// needsCensus reports whether some charge now depends on the server's count.
func (l *ledger) needsCensus(now time.Duration) bool {
	for _, a := range l.accounts {
		if a.expired(now) {
			return true
		}
	}
	return !l.swept
}

// count takes in a census that began at the given time. It closes, and returns,
// the accounts that have neither a lease nor a connection.
func (l *ledger) count(shown map[string]int, began time.Duration) (closed []string) {
	for id := range shown {
		if l.accounts[id] == nil {
			l.accounts[id] = &account{heard: began}
		}
	}
	for _, id := range l.ids() {
		a := l.accounts[id]
		if !a.expired(began) {
			continue
		}
		if a.counted, a.shown = true, shown[id]; a.shown == 0 {
			delete(l.accounts, id)
			closed = append(closed, id)
		}
	}
	l.swept = true
	return closed
}

// complete reports whether the charges bound all that the fleet holds. A report
// that names an earlier term does not: another leader may have answered it.
func (l *ledger) complete() bool {
	for _, a := range l.accounts {
		if !a.counted && a.Term != l.term {
			return false
		}
	}
	return l.swept
}

// answer returns a grant for every active instance. Unless it may lend, these
// only renew. A share falls to its target at once, and rises only into what is
// charged to nobody.
func (l *ledger) answer(cfg Config, now time.Duration, lend bool) map[string]grant {
	grants := map[string]grant{}
	for id, a := range l.accounts {
		if a.active(now) {
			grants[id] = grant{Beat: a.Beat}
		}
	}
	if !lend || !l.complete() {
		return grants
	}
	seats := seatingOf(cfg, l.accounts)
	var active []string
	var floors []int
	var claims []claim
	lendable, lent, stranded := seats.unreserved, 0, 0
	for _, id := range l.ids() {
		a := l.accounts[id]
		floor := seats.floorOf(a, now)
		above := max(0, a.charge()-floor)
		lendable, lent = lendable-floor, lent+above
		if !a.active(now) {
			stranded += above
			continue
		}
		active, floors = append(active, id), append(floors, floor)
		claims = append(claims, claim{a.Service, a.Weight, max(0, a.Want-floor), max(0, a.Max-floor)})
	}
	targets := allocate(lendable-stranded, claims)
	raises := divide(lendable-lent, claims, func(i int) int {
		return max(0, targets[i]-max(0, l.accounts[active[i]].charge()-floors[i]))
	})
	for i, id := range active {
		a := l.accounts[id]
		most := a.charge()
		// A floor is reserved before the others have made room for it.
		if lent <= lendable {
			most = max(most, floors[i]) + raises[i]
		}
		share := min(floors[i]+targets[i], most)
		a.granted = max(a.granted, share)
		grants[id] = grant{Beat: a.Beat, Share: share, Floor: seats.grantedFloor(a)}
	}
	return grants
}

// heir returns the newest active instance other than the leader. A rollout ends
// the oldest first, so it then changes leader only once.
func (l *ledger) heir(leader string, now time.Duration) string {
	heir := ""
	for _, id := range l.ids() {
		if a := l.accounts[id]; id != leader && a.active(now) && (heir == "" || a.Uptime < l.accounts[heir].Uptime) {
			heir = id
		}
	}
	return heir
}

// active returns how many instances hold a lease.
func (l *ledger) active(now time.Duration) int {
	n := 0
	for _, a := range l.accounts {
		if a.active(now) {
			n++
		}
	}
	return n
}

// shortest returns the shortest lease that the leader has to keep alive.
func (l *ledger) shortest(own, now time.Duration) time.Duration {
	for _, a := range l.accounts {
		if a.active(now) {
			own = min(own, a.Lease.duration())
		}
	}
	return own
}
