package sched

import (
	"slices"
	"time"
)

// Time is a moment, counted from any fixed start.
type Time = time.Duration

// Never is the deadline of a caller that has none.
const Never Time = 1<<62 - 1

// Reason says why a ticket was refused.
type Reason uint8

// The reasons that the scheduler gives. Its owner may pass others to Leave.
const (
	None Reason = iota
	QueueFull
	Stalled
	Doomed
	Shed
	Paused
	// Expired and MaxWait are for Leave: the caller's context ended, or its
	// time to wait ran out.
	Expired
	MaxWait
	// Other is the first value that the scheduler does not interpret.
	Other
)

// State is where a ticket stands.
type State uint8

// A ticket goes from Waiting to Refused, to Running and then Done, or to Carried if
// its work is done on another's connection.
const (
	Waiting State = iota
	Running
	Refused
	Done
	Carried
)

// Outcome is how a lease ended.
type Outcome uint8

// The outcomes of a lease.
const (
	Finished Outcome = iota
	Outlived         // its deadline covered only the wait
	Cut              // its context or a limit stopped it
	Unused           // it never got a connection, and teaches nothing
)

// Owner is the caller behind a ticket. Its methods must not call the scheduler.
type Owner interface {
	// Decided says that the ticket became Running or Refused.
	Decided(t *Ticket)
	// Statement returns the latest statement of a running ticket, or the zero one.
	Statement() Statement
	// InSQL reports whether a running ticket waits for the database.
	InSQL() bool
}

// Key limits how many tickets with the same name run at once. A zero Limit
// means no limit.
type Key struct {
	Name  string
	Limit int
}

// Ticket is one call for a connection. The owner fills in the first group of
// fields before Arrive and reads the second.
type Ticket struct {
	Owner Owner
	Op    *Op
	Class *Class
	Group *Group
	// Statement is set if the ticket comes back after [Scheduler.Declare] told it to wait.
	Statement *Statement
	Tenant    string
	// Keys are passed in order, and each position has names of its own.
	Keys     [2]Key
	Deadline Time
	// MaxWait is the owner's to enforce. No stall ends a wait before it.
	MaxWait Time
	// Request is what the ticket's request has done before, from [Ticket.Progress].
	Request Request
	// Path tells apart the call stacks that lead to one Op.
	Path uint32
	// Cancellable says that the caller may leave although it has no deadline.
	Cancellable bool
	// Started says that the caller's request has already had a connection.
	Started bool
	// Unsheddable says the same, but stays set when it has had too many to go first.
	Unsheddable bool
	// Nested says that the caller holds another connection.
	Nested bool
	// Repeat marks a retry or a hedge.
	Repeat bool

	State  State
	Reason Reason
	// Would is why enforcing would have refused a ticket that was only observed.
	Would            Reason
	Arrived, Granted Time
	// Why is set if the ticket had to wait, or was refused.
	Why Why

	serial  uint64 // its place in the order of arrival
	flow    *flow
	account *account
	payer   *account // that of its request's first call, if that pays for it too
	queue   *queue   // where it waits, once past its keys
	lane    *lane    // through which it was let in
	links   [3]link
	keys    [2]*key // the keys it has passed
	behind  *key    // the key it waits for
	cost    Time    // the expected hold that its account was charged
	band    uint8
	parked  bool
}

func (t *Ticket) keyed() bool { return t.Keys[0].Limit > 0 || t.Keys[1].Limit > 0 }

// UsualHold returns how long leases like t are held.
func (t *Ticket) UsualHold() Time { return t.flow.mean }

// Op is the scheduler's memory of one operation. The zero value is ready.
type Op struct {
	sites  map[siteKey]*site
	latest *site
	first  *site // of the latest call that began a request
}

// HeldBack reports whether some of the operation's work is held to the limit on slow work.
func (op *Op) HeldBack() bool {
	for _, at := range op.sites {
		if at.class.slowCap > 0 && slices.ContainsFunc(at.flows, func(f *flow) bool { return f.active && f.tier != quick }) {
			return true
		}
	}
	return false
}

// The lists that a ticket can be on at once.
const (
	inQueue = iota // a queue, a key's waiters, or its flow's running leases
	inClass        // its class's waiters, in arrival order
	inBand         // those of them that are past their keys and about as patient
)

type link struct{ prev, next *Ticket }

// list is intrusive, so that waiting allocates nothing.
type list struct {
	head, tail *Ticket
	len        int
}

func (l *list) push(by int, t *Ticket) {
	l.join(by, l.tail, t)
	l.join(by, t, nil)
	l.len++
}

func (l *list) remove(by int, t *Ticket) {
	l.join(by, t.links[by].prev, t.links[by].next)
	t.links[by] = link{}
	l.len--
}

func (l *list) join(by int, a, b *Ticket) {
	if a == nil {
		l.head = b
	} else {
		a.links[by].next = b
	}
	if b == nil {
		l.tail = a
	} else {
		b.links[by].prev = a
	}
}
