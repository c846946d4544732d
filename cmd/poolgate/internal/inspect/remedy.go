package inspect

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/poolgate/poolgate/internal/pool/activity"
)

// Signal is a way to stop a backend.
type Signal string

// The signals.
const (
	Cancel    Signal = "cancel"    // stops the statement
	Terminate Signal = "terminate" // ends the session, and rolls its transaction back
)

// Stop is a signal for a backend, to be sent only while Ref holds.
type Stop struct {
	Backend *Backend
	How     Signal
	Ref     string
	// WhileIdle also spares a backend that has run anything since it was sampled.
	WhileIdle bool
	// Why says what makes this the right backend and signal.
	Why string
}

// Stop returns a signal for the backend as it was sampled.
func (b *Backend) Stop(how Signal) Stop { return Stop{Backend: b, How: how, Ref: b.Ref} }

// Flags returns the flags of poolgate incident that send the signals.
func Flags(stops []Stop) string {
	var flags []string
	for _, how := range []Signal{Cancel, Terminate} {
		var refs []string
		for _, s := range stops {
			if s.How == how && !slices.Contains(refs, s.Ref) {
				refs = append(refs, s.Ref)
			}
		}
		if len(refs) > 0 {
			flags = append(flags, fmt.Sprintf("--%s %s", how, strings.Join(refs, ",")))
		}
	}
	return strings.Join(flags, " ")
}

// Migrates reports whether the backend is busy with DDL or maintenance. A
// function or a long script shows that only by the lock that it asks for.
func (b *Backend) Migrates() bool {
	return b.Is(Running, Locked) && (b.barrier || activity.Maintenance.MatchString(b.Query))
}

// IsBarrier reports whether the backend is a barrier: it waits for a lock that shuts reads or
// writes out of a table, so that those queue behind its request.
func (b *Backend) IsBarrier() bool { return b.barrier }

// HoldsSessionLock reports whether others wait for a lock of the backend's that
// may outlive its transaction, as an elected leader's does.
func (b *Backend) HoldsSessionLock() bool { return b.contested != "" }

// Stoppable reports whether the backend is a client whose identity can be checked.
func (b *Backend) Stoppable() bool { return b.Ref != "" }

const (
	// More barriers than this are an application's routine: others would take their place.
	mostBarriers = 3
	// More waiters than this for an advisory or named lock are work that queues, and no standbys.
	mostStandbys = 2
	// A statement or a pause that is shorter than this will be over before anyone can act.
	settled Seconds = 0.5
)

// Remedies returns the remedy of each root, with one signal to a backend.
func Remedies(roots []Root) (stops []Stop) {
	for _, root := range roots {
		for _, stop := range root.Remedy() {
			if !slices.ContainsFunc(stops, func(s Stop) bool { return s.Backend.ID == stop.Backend.ID }) {
				stops = append(stops, stop)
			}
		}
	}
	return stops
}

// Remedy returns the least destructive signals that free those behind the root.
// It leaves out a root that cannot be stopped.
//
// A migration that is cancelled while it waits loses little but its place in the
// queue, so it goes before a root that may have worked for hours.
func (r Root) Remedy() (stops []Stop) {
	var barriers []*Backend
	rootNeeded, onlyMigrations := false, len(r.Behind) > 0
	for _, b := range r.Behind {
		if b.barrier {
			barriers = append(barriers, b)
		}
		// Once a flush has begun, its tables stay shut until their old users end.
		flush := b.Wait == activity.FlushWait
		rootNeeded = rootNeeded || (!b.barrier || flush) && slices.Contains(b.blockers, r.ID)
		onlyMigrations = onlyMigrations && b.Migrates() && !flush && (len(r.Behind) == 1 || !locksTable.MatchString(b.Query))
	}
	cancel := func(waiters []*Backend, why string) bool {
		// A standby's replay is a barrier too, and nobody can cancel that.
		if len(waiters) > mostBarriers || slices.ContainsFunc(waiters, func(b *Backend) bool { return !b.Stoppable() }) {
			return false
		}
		for _, b := range waiters {
			stop := b.Stop(Cancel)
			// MySQL lets a cancelled flush go on to take its lock.
			if stop.Why = why; b.Wait == activity.FlushWait {
				stop.How = Terminate
			}
			stops = append(stops, stop)
		}
		return true
	}
	working := r.Is(Running) || r.State != Hidden && r.InState < settled
	switch {
	case onlyMigrations && working && cancel(r.Behind, "only migrations wait, and the work ahead of them goes on"):
		return stops
	case r.Queued:
		cancel(barriers, "other work queues behind its request for a lock")
	}
	if rootNeeded || len(stops) == 0 {
		stops = append(stops, r.release())
	}
	return slices.DeleteFunc(stops, func(s Stop) bool { return !s.Backend.Stoppable() })
}

// Several sessions that wait to lock a table are an application, and no migration.
var locksTable = regexp.MustCompile(`(?i)(^|; ?)lock\b`)

// Leads reports whether the root looks like an elected leader: only standbys wait for it,
// and it has not been idle in a transaction for tooLong.
func (l *Lock) Leads(tooLong Seconds) bool {
	return len(l.Behind) <= mostStandbys && !slices.ContainsFunc(l.Behind, func(b *Backend) bool { return !b.WaitsForName() }) &&
		(!l.Is(IdleInTx) || l.InState < tooLong)
}

// release returns the gentlest signal that is sure to free the root's own locks.
func (r Root) release() Stop {
	stop := r.Stop(Terminate)
	stop.Ref = r.ref
	switch {
	case !r.Is(Running, Locked):
		stop.Why = "it runs no statement to cancel"
	case r.sessionLock:
		stop.Why = "its lock belongs to the session, and would outlast a cancel"
	case r.keepsLocks && !r.Migrates():
		stop.Why = "its transaction would keep its locks after a cancel"
	case r.movesOn || r.InState < settled:
		stop.Why = "it goes from one statement to the next, so a cancel would miss"
	default:
		stop.How, stop.Why = Cancel, "its locks end with its statement"
	}
	return stop
}

// Standbys returns the backends that wait for a leader.
func (s *Server) Standbys() (standbys []*Backend) {
	for _, root := range s.Locks {
		if root.Leads(LeastIdle) {
			standbys = append(standbys, root.Behind...)
		}
	}
	return standbys
}
