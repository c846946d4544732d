package conns

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/hook"
)

// Link is the driver's side of one connection.
type Link interface {
	// Stale reports whether a connection that sat idle this long needs a ping.
	Stale(ctx context.Context, idle time.Duration) bool
	// Ping makes one round trip.
	Ping(ctx context.Context) error
	// ReadOnly runs the dialect's ReadOnlyQuery.
	ReadOnly(ctx context.Context) (bool, error)
	// Store puts a new, withdrawn or returned connection among the idle ones.
	Store()
	// Sever takes back a seized connection that is not Cuttable.
	Sever()
	// Close closes the connection and waits, for as long as ctx allows, until
	// its backend is gone.
	Close(ctx context.Context)
}

// StaleAfter is the idle time past which a connection is pinged before use.
const StaleAfter = time.Second

// The errors of a connection that was taken from its holder.
var (
	ErrHoldLimit = errors.New("poolgate: connection taken back: it was held past its class's MaxHold")
	ErrClosed    = errors.New("poolgate: pool is closed")
)

type phase uint8

const (
	gone phase = iota
	dialing
	idle
	busy
	checking
	closing
	hijacked
	writtenOff
	phases
)

func (ph phase) capped() bool { return ph >= dialing && ph <= closing }

// doubt is what must be verified before a connection is used again.
type doubt uint8

const (
	trusted doubt = iota
	maybeDead
	maybeDemoted
)

// fate is why a connection closes.
type fate uint8

const (
	kept fate = iota
	surplus
	aged
	broken
)

// Conn is one real connection, from the start of its dial until its backend is gone.
type Conn struct {
	pool       *Pool
	link       Link
	dialect    *dialect.Dialect
	socket     net.Conn        // nil unless the connection can be cut
	raw        syscall.RawConn // nil unless socket has a file descriptor
	ownWatch   bool            // the driver watches contexts itself
	ownCancels bool            // and may send a cancel request when one ends
	backend    hook.Backend
	cancelKey  []byte // of PostgreSQL's cancel requests, if it is known
	jitter     float64
	closed     chan struct{}

	// Guarded by budget.mu.
	phase       phase
	born, since time.Duration
	used        bool
	doubt       doubt
	fate        fate

	// Used by the holder alone.
	settings   map[string]bool
	cancelsOut int // cancel requests that may have been sent, and were not seen to land

	cause atomic.Pointer[error] // why it was cut or seized
	rows  atomic.Int32          // noRow, inRow or afterRow

	mu         sync.Mutex
	lease      hook.Lease
	state      hook.State
	resting    bool // state has not changed since the last round of upkeep
	sampled    bool // state is a guess of upkeep
	seized     bool
	cancelling bool            // cut in mid-statement
	halt       context.Context // ends when the connection is cut
	endHalt    context.CancelFunc
	watches    *Watch // the open ones, as a list
	tap        tap
}

// Identify notes the id of the session on the server. It comes before Attach.
func (c *Conn) Identify(id uint64) { c.backend.ID = id }

// Attach completes a dial. The socket may be nil.
func (c *Conn) Attach(link Link, d *dialect.Dialect, socket net.Conn) {
	c.link, c.dialect = link, d
	if d.Remote && socket != nil {
		c.socket, c.raw = socket, rawConn(socket)
		if addr, ok := socket.LocalAddr().(*net.TCPAddr); ok {
			c.backend.ClientAddr = addr.String()
		}
		c.halt, c.endHalt = context.WithCancel(context.Background())
	}
}

// Dialect returns the dialect given to Attach.
func (c *Conn) Dialect() *dialect.Dialect { return c.dialect }

// Link returns the link given to Attach.
func (c *Conn) Link() Link { return c.link }

// Pool returns the pool that c belongs to.
func (c *Conn) Pool() *Pool { return c.pool }

func (p *Pool) moveLocked(c *Conn, to phase) {
	from := c.phase
	c.phase = to
	p.count[from]--
	p.count[to]++
	p.stored.Store(int32(p.count[idle]))
	if from.capped() {
		p.open--
	}
	if to.capped() {
		p.open++
	}
	if to == gone {
		delete(p.conns, c)
	}
	if p.closed {
		p.finishLocked()
	}
}

// Lend gives a connection that passed Take to the ticket's holder.
func (c *Conn) Lend(t *Ticket, s hook.State) {
	if t.waited {
		t.Lease.Connected()
	}
	t.Lease.SetBackend(&c.backend)
	c.mu.Lock()
	c.lease, c.state, c.resting, c.sampled = t.Lease, s, false, false
	t.Lease.SetState(s)
	c.mu.Unlock()
	if c.pool.policy.Load().holdLimited {
		t.Lease.OnHoldLimit(reclaimer{c, t.Lease})
	}
}

// Lease returns the holder's lease, or nil.
func (c *Conn) Lease() hook.Lease {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lease
}

// SetState says what the holder is doing.
func (c *Conn) SetState(s hook.State) {
	c.mu.Lock()
	c.setStateLocked(s)
	c.mu.Unlock()
}

func (c *Conn) setStateLocked(s hook.State) {
	if c.lease != nil && (c.state != s || c.sampled) && c.state != hook.Stopping {
		c.state, c.resting, c.sampled = s, false, false
		c.lease.SetState(s)
	}
}

const (
	noRow int32 = iota
	inRow
	afterRow
)

// EnterRow and LeaveRow bracket the read of one row. They cost too little to
// read the clock: upkeep samples them.
func (c *Conn) EnterRow() { c.rows.Store(inRow) }

// LeaveRow follows EnterRow.
func (c *Conn) LeaveRow() { c.rows.Store(afterRow) }

// sample works out the states that a handle cannot report: a long read of
// rows, and a connection that is kept between statements.
func (c *Conn) sample() {
	c.mu.Lock()
	defer c.mu.Unlock()
	reading := c.sampled || c.state == hook.RowsUnread
	switch {
	case c.rows.CompareAndSwap(afterRow, noRow) && reading:
		c.sampled = true // so that the same state counts as new
		c.setStateLocked(hook.RowsUnread)
	case c.rows.Load() == inRow && reading:
		c.setStateLocked(hook.InSQL)
		c.sampled = true
	case c.resting && c.state == hook.Held:
		c.setStateLocked(hook.Pinned)
	}
	c.resting = true
}

func (c *Conn) releaseLease() {
	c.mu.Lock()
	lease := c.lease
	c.lease = nil
	c.mu.Unlock()
	if lease != nil {
		lease.Release()
	}
}

// Put takes back a sound connection, stores it and releases its lease. If the
// connection was cut meanwhile, it is retired and Put returns false.
func (c *Conn) Put() bool {
	p := c.pool
	if c.settings != nil {
		c.reviewSettings()
	}
	c.mu.Lock()
	if c.socket != nil && c.Cause() != nil {
		c.mu.Unlock()
		c.Retire()
		return false
	}
	// A panic in a driver or a Valuer leaves a watch that would cut the next holder.
	for c.watches != nil {
		c.watches.endLocked()
	}
	if c.seized {
		c.seized = false
		c.cause.Store(nil)
	}
	lease := c.lease
	c.lease = nil
	c.mu.Unlock()

	now := p.now()
	p.mu.Lock()
	if c.phase == busy || c.phase == hijacked {
		p.moveLocked(c, idle)
		c.since = now
	}
	if c.cancelsOut > 0 {
		c.fate = surplus
	}
	c.cancelsOut = 0
	if p.waiting > 0 {
		p.settleLocked(now)
	}
	needsUpkeep := p.open > p.cap || c.fate != kept || c.doubt != trusted
	p.mu.Unlock()

	c.link.Store()
	if lease != nil {
		lease.Release()
	}
	if needsUpkeep {
		p.kick()
	}
	return true
}

// Disown moves a connection that its holder took for good outside the cap,
// unless stillHeld says that it has been released meanwhile. Put undoes that.
func (c *Conn) Disown(stillHeld func() bool) {
	c.mu.Lock()
	lease := c.lease
	if lease == nil || !stillHeld() {
		c.mu.Unlock()
		return
	}
	c.lease = nil
	c.shift(busy, hijacked)
	c.mu.Unlock()
	lease.Release()
}

// Forget notes that a disowned connection was closed.
func (c *Conn) Forget() {
	if c.shift(hijacked, gone) {
		close(c.closed)
	}
}

// Borrow notes that a connection left the store with no lease. Put returns it.
func (c *Conn) Borrow() { c.shift(idle, busy) }

func (c *Conn) shift(from, to phase) bool {
	p := c.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.phase != from {
		return false
	}
	p.moveLocked(c, to)
	p.settleLocked(p.now())
	return true
}

type reclaimer struct {
	conn  *Conn
	lease hook.Lease
}

func (r reclaimer) Reclaim() { r.conn.seize(r.lease, ErrHoldLimit) }

// seize takes the connection from its holder, if that is still lease.
func (c *Conn) seize(lease hook.Lease, cause error) {
	c.mu.Lock()
	if c.lease != lease || c.seized || c.state == hook.Stopping {
		c.mu.Unlock()
		return
	}
	c.seized = true
	c.cutLocked(cause)
	c.mu.Unlock()
	if c.Cuttable() {
		c.Retire()
	} else {
		c.link.Sever()
	}
}

// Seized reports whether the connection is being taken from its holder.
func (c *Conn) Seized() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.seized
}

// Cause returns why the connection was cut or seized, or nil.
func (c *Conn) Cause() error {
	if cause := c.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}
