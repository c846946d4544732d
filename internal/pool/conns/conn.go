package conns

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// Link is the driver's side of one connection.
type Link interface {
	dialect.Session
	// Ping makes one round trip.
	Ping(ctx context.Context) error
	// Store calls Put for a connection that the pool has opened or checked by itself.
	Store()
	// Sever takes back a seized connection that is not Cuttable.
	Sever()
	// Close closes the driver's connection. Nobody is using it.
	Close()
}

// Traits is what a dial has learned of its connection. All but Dialect may be zero.
type Traits struct {
	Dialect *dialect.Dialect
	Socket  net.Conn
	// ID is that of the session on the server.
	ID uint64
	// Client is our address as the server showed it at the dial.
	Client string
	// Cancel or Kill stops a statement that its caller has left.
	Cancel func(context.Context)
	Kill   dialect.Killer
	// Uncommitted reports whether the session's next statement would not be committed.
	Uncommitted func() bool
	// Hooked means that the user's code may have prepared the session.
	Hooked bool
	// NoGrace leaves the end of a context to a handler that the user gave the driver.
	NoGrace bool
}

type phase uint8

const (
	gone phase = iota
	dialing
	idle
	busy
	checking // the pool is checking or storing it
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
	pool    *Pool
	link    Link
	traits  Traits
	raw     syscall.RawConn // nil unless the socket has a file descriptor
	backend gate.Backend
	jitter  float64
	closer  sync.Once
	closed  chan struct{} // closed with the driver's side
	dialed  time.Duration // when its dial began; set with born, and then never again

	// Guarded by shared.mu.
	phase       phase
	attempt     *attempt // while it is dialing
	lease       *gate.Lease
	born, since time.Duration
	used        bool
	doubt       doubt
	fate        fate

	session session // used by the holder alone

	cause     atomic.Pointer[error]      // why it was seized
	committer atomic.Pointer[gate.Lease] // see BeginCommit
	abandoned atomic.Bool                // a statement may still be running
	tapped    atomic.Bool

	mu        sync.Mutex
	graces    *Grace // the open ones, as a list
	tap       tap
	statement statement
	ending    bool // endTap has run, so no new tap may open
}

// Attach completes a dial.
func (c *Conn) Attach(link Link, t Traits) {
	if !t.Dialect.Remote {
		t.Socket = nil
	}
	c.link, c.traits, c.backend.ID = link, t, t.ID
	// A MySQL session is left unidentified only behind a proxy that shares sessions.
	if t.Dialect.Pooled(t.ID) || t.Dialect.Database == dialect.MySQL && t.ID == 0 && t.Kill == nil {
		stateOf(c.pool.gate).sawPooler.Store(true)
	}
	c.session.manual = t.Uncommitted != nil && t.Uncommitted()
	if t.Socket != nil {
		c.raw = rawConn(t.Socket)
		if addr, ok := t.Socket.LocalAddr().(*net.TCPAddr); ok {
			c.backend.ClientAddr = addr.String()
		}
	}
}

// Dialect returns the dialect given to Attach.
func (c *Conn) Dialect() *dialect.Dialect { return c.traits.Dialect }

// Link returns the link given to Attach.
func (c *Conn) Link() Link { return c.link }

// Pool returns the pool that c belongs to.
func (c *Conn) Pool() *Pool { return c.pool }

// Cuttable reports whether the pool can end a call on c by closing its socket.
func (c *Conn) Cuttable() bool { return c.traits.Socket != nil }

func (p *Pool) moveLocked(c *Conn, to phase) {
	from := c.phase
	c.phase = to
	p.count[from]--
	p.count[to]++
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

// Lend gives a connection that passed Vet to the ticket's holder.
func (c *Conn) Lend(t *Ticket) {
	if t.Waited {
		t.Lease.Connected()
	}
	t.Lease.SetBackend(&c.backend)
	if t.Lease.Entry() == stack.Pin {
		t.Lease.SetState(gate.Held)
	} else {
		t.Lease.SetState(gate.InSQL)
	}
	if c.pool.policy.Load().holdLimited {
		lease := t.Lease
		lease.OnHoldLimit(func() { c.seize(lease, poolgate.ErrHoldLimit) })
	}
}

// Put takes back a sound connection and releases its lease. The pool keeps it
// if shelve is nil; otherwise shelve hands it to the source's own store. If the
// connection may not be used again, Put closes it and returns false.
func (c *Conn) Put(shelve func()) bool {
	p := c.pool
	if c.tapped.Load() {
		c.untap()
	}
	now := p.now()
	p.mu.Lock()
	if f := c.fateLocked(now); f != kept {
		p.mu.Unlock()
		if c.lifetimeLifted(f) {
			return c.Put(shelve)
		}
		c.retire(f)
		return false
	}
	if c.Cause() != nil { // it is not Cuttable, and its holder has cleaned up
		c.cause.Store(nil)
	}
	lease := c.lease
	c.lease, c.since = nil, now
	p.moveLocked(c, idle)
	if shelve == nil {
		p.idle = append(p.idle, c)
	} else {
		p.shelved.Add(1)
	}
	if p.waiting > 0 {
		p.settleLocked(now)
	}
	over := p.open > p.cap
	p.mu.Unlock()

	if shelve != nil {
		shelve()
	}
	if lease != nil {
		lease.Release()
	}
	if over {
		p.kick()
	}
	return true
}

// lifetimeLifted reports whether a setter has just lifted the lifetime that c is past.
func (c *Conn) lifetimeLifted(f fate) bool {
	if f != aged {
		return false
	}
	c.pool.source.Tend()
	return !c.Spent()
}

// Spent reports whether Put would close the connection.
func (c *Conn) Spent() bool {
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	return c.fateLocked(c.pool.now()) != kept
}

// fateLocked returns why c must not be lent again, or kept.
func (c *Conn) fateLocked(now time.Duration) fate {
	limits := &c.pool.policy.Load().Limits
	switch {
	case c.fate != kept:
		return c.fate
	case c.pool.closed:
		return surplus
	case limits.Lifetime <= 0, !c.used && now-c.born < time.Second: // whoever waited for the dial gets a turn
	case now-c.born > limits.Lifetime+time.Duration(c.jitter*float64(limits.Jitter)):
		return aged
	}
	return kept
}

// Disown moves a connection that its holder took for good outside the cap, if
// that holder is still lease.
func (c *Conn) Disown(lease *gate.Lease) {
	p := c.pool
	p.mu.Lock()
	held := c.lease == lease && c.phase == busy
	if held {
		c.lease = nil
		p.moveLocked(c, hijacked)
		p.settleLocked(p.now())
	}
	p.mu.Unlock()
	if held && lease != nil {
		lease.Release()
	}
}

// Forget notes that a disowned connection was closed.
func (c *Conn) Forget() {
	c.endTap().close()
	c.shift(hijacked, gone)
}

// seize takes the connection from its holder, if that is still lease.
func (c *Conn) seize(lease *gate.Lease, cause error) {
	c.pool.mu.Lock()
	claimed := c.claimLocked(lease, cause)
	c.pool.mu.Unlock()
	if claimed {
		c.takeFrom(lease)
	}
}

// claimLocked is the first half of seize. If it returns true, takeFrom must follow.
func (c *Conn) claimLocked(lease *gate.Lease, cause error) bool {
	held := c.lease == lease && c.phase == busy && c.cause.CompareAndSwap(nil, &cause)
	if held && c.Cuttable() {
		c.fate = broken // so that a Put from now on does not store it
	}
	return held
}

func (c *Conn) takeFrom(lease *gate.Lease) {
	lease.Abandon()
	if !c.Cuttable() {
		c.link.Sever()
		return
	}
	c.abandoned.Store(true)
	c.Tap()
	_ = innermost(c.traits.Socket).Close() // an error means that it is closed
	c.beginClose(broken)
}

// SeizeAt takes the connection from its holder at the given time, unless stop
// is called first. It is for a call that takes no context. A zero time is never.
func (c *Conn) SeizeAt(lease *gate.Lease, by time.Time) (stop func() bool) {
	if by.IsZero() || !c.Cuttable() {
		return func() bool { return false }
	}
	return time.AfterFunc(time.Until(by), func() { c.seize(lease, poolgate.ErrStatementLimit) }).Stop
}

// Cause returns why the connection was taken from its holder, or nil.
func (c *Conn) Cause() error {
	if cause := c.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}
