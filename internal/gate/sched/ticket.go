package sched

import "time"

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

// A ticket goes from Waiting to Refused, or to Running and then Done.
const (
	Waiting State = iota
	Running
	Refused
	Done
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

// Owner hears that a ticket became Running or Refused. It must not call the
// scheduler.
type Owner interface{ Decided(t *Ticket) }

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
	// Path tells apart the call stacks that lead to one Op.
	Path   uint32
	Tenant string
	// Keys are passed in order, and each position has names of its own.
	Keys     [2]Key
	Deadline Time
	// Cancellable says that the caller may leave although it has no deadline.
	Cancellable bool
	// Started says that the caller's request has already had a connection.
	Started bool
	// Unsheddable says that it has had too many to go first, but must finish.
	Unsheddable bool
	// Request is what the ticket's request has done before, from [Ticket.Progress].
	Request Request
	// Nested says that the caller holds another connection.
	Nested bool
	// Repeat marks a retry or a hedge.
	Repeat bool

	State  State
	Reason Reason
	// Would is why enforcing would have refused a ticket that was only observed.
	Would            Reason
	Arrived, Granted Time

	serial  uint64 // its place in the order of arrival
	flow    *flow
	lane    *lane   // where it waits, or is counted as running
	tenant  *tenant // set if it had to wait its turn
	in      *list   // the queue that holds it
	links   [2]link
	keys    [2]*key // the keys it has passed
	parked  *key    // the key it waits for
	cost    Time    // its expected hold, as counted in its lane and tenant
	modest  bool
	dormant bool
}

// Request links a request's later calls to its first.
type Request struct {
	first *flow
	began Time
}

// Progress returns the Request for the calls that follow a running ticket.
func (t *Ticket) Progress() Request {
	if t.Request.first != nil {
		return t.Request
	}
	return Request{t.flow, t.Granted}
}

// UsualHold returns how long leases like t are held.
func (t *Ticket) UsualHold() Time { return t.flow.mean }

// Op is the scheduler's memory of one operation. The zero value is ready.
type Op struct {
	flows  map[flowKey]*flow
	latest *flow
	first  *flow // of the latest call that began a request
}

// The two lists that a ticket can be on at once.
const (
	inQueue = iota // a lane's or key's queue, or its flow's running leases
	inClass        // its class's waiters, in arrival order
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

func (l *list) enqueue(t *Ticket) {
	t.in = l
	l.push(inQueue, t)
}
