// Package activity reads what a server's sessions are doing, and who waits for
// whose lock. The pool uses it to explain stuck leases, and the command to sample a server.
package activity

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Querier runs a query that has no arguments.
type Querier func(ctx context.Context, query string) ([]Row, error)

// State is what a session is doing.
type State string

// The states of a session.
const (
	Running  State = "running"
	Locked   State = "lock wait"
	IdleInTx State = "idle in tx"
	Aborted  State = "aborted tx"
	Idle     State = "idle"
	Hidden   State = "hidden" // our role may not see it
)

// Values of Session.Wait.
const (
	RowWait   = "row"
	FlushWait = "table flush"
)

// UnknownBlocker stands for a holder with no session that we can see, such as
// a prepared transaction.
const UnknownBlocker = 0

// Session is one session on the server.
type Session struct {
	ID                                  uint64
	User, Database, Application, Client string
	Superuser                           bool
	// Internal names the server's own kind of worker, and is empty for a client.
	Internal string

	State State
	// Wait is the lock or event that it waits for.
	Wait          string
	InState, InTx time.Duration
	// Age is the time since its login. MySQL does not give it.
	Age time.Duration
	// InRowWait is how long InnoDB has had it waiting for a row, in whole seconds.
	InRowWait time.Duration
	// Query is the present or last statement, with its values.
	Query string
	// Login, Tx and Statement tell each of those from an earlier one with the same ID.
	Login, Tx, Statement string

	Blockers []uint64
	// WhyUnseen is the reason to give if a waiter's blockers are not known.
	WhyUnseen string
	// Barrier means that it waits for a lock which shuts reads or writes out of a table.
	Barrier bool
	// Wants is the lock that it waits for, and Holds are those of its own that may outlive a transaction.
	Wants string
	Holds []string
	// KeepsLocks is true if its transaction would survive a cancel.
	KeepsLocks bool
	// TxUnread is true if it may be in a transaction although it shows none.
	TxUnread bool
}

func (b *Session) is(states ...State) bool { return slices.Contains(states, b.State) }

// waitFor takes the blockers of a queue that the session is in.
func (b *Session) waitFor(blockers []uint64) {
	b.Blockers = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(blockers))), func(id uint64) bool { return id == b.ID })
}

// Listing is a server's sessions, without the one that asked.
type Listing struct {
	Sessions []*Session
	// Unseen says what could not be seen, and how to change that.
	Unseen []string

	// The rest is for MySQL and MariaDB.

	// UnreadWaits is how many of the Running sessions wait for a row lock, where there are too many to read.
	UnreadWaits int
	// Refresh is how long InnoDB took to list its transactions, if it was asked.
	Refresh time.Duration
	// TxUnseen is the part of Unseen that says why those are not known.
	TxUnseen string
	// TxDenied means that our user may not see them.
	TxDenied bool
}

// ByID indexes the sessions.
func (l *Listing) ByID() map[uint64]*Session {
	byID := make(map[uint64]*Session, len(l.Sessions))
	for _, s := range l.Sessions {
		byID[s.ID] = s
	}
	return byID
}

// Root follows a waiter's blockers to the nearest one that waits for nobody.
// If it finds none, it says why.
func Root(waiter *Session, byID map[uint64]*Session) (root *Session, whyUnseen string) {
	whyUnseen = "the sessions wait for each other in a circle"
	seen := map[uint64]bool{waiter.ID: true}
	for queue := []*Session{waiter}; len(queue) > 0; queue = queue[1:] {
		for _, id := range queue[0].Blockers {
			switch next := byID[id]; {
			case id == UnknownBlocker:
				whyUnseen = queue[0].WhyUnseen
			case next == nil:
				whyUnseen = MovedOn
			case len(next.Blockers) == 0:
				return next, ""
			case !seen[id]:
				seen[id], queue = true, append(queue, next)
			}
		}
	}
	return nil, whyUnseen
}

// MovedOn is why a blocker is missing from the listing that names it.
const MovedOn = "it began or ended while the sessions were read"

// Maintenance matches DDL and the like. A client may send several statements as one text.
var Maintenance = regexp.MustCompile(`(?i)(^|; ?)(alter|drop|create (\w+ ){0,2}(index|trigger)|reindex|cluster|truncate|lock|optimize|repair|rename|vacuum|refresh|flush)\b`)

// Explain puts a source's error on one line.
func Explain(err error) string {
	text := strings.Join(strings.Fields(err.Error()), " ")
	if errors.Is(err, context.DeadlineExceeded) {
		return "no answer in time: " + text
	}
	return text
}
