// Package relay is a loopback TCP proxy that injects network faults between a
// database client and its server.
//
// It reads plain traffic, so connect without TLS. All methods are safe for
// concurrent use and take effect before they return.
package relay

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// Conn records one accepted connection.
type Conn struct {
	At      time.Time
	Target  string // where it was sent
	Refused bool   // reset because of Refuse
	Cancel  bool   // a PostgreSQL cancel request, not a session
}

// Relay forwards connections to a target until it is closed.
type Relay struct {
	listener net.Listener
	wg       sync.WaitGroup

	mu             sync.Mutex
	changed        sync.Cond // a stream was thawed or ended
	target         string
	streams        map[*stream]struct{}
	accepted       []Conn
	traps          []*trap
	delay          time.Duration
	requestDelay   time.Duration
	handshakeDelay time.Duration
	cancelDelay    time.Duration
	refusing       bool
	silent         bool
	closed         bool
}

// Start listens on a free loopback port and forwards to target, which must be
// a loopback ip:port. The caller must Close the relay.
func Start(target string) (*Relay, error) {
	r := &Relay{streams: map[*stream]struct{}{}}
	r.changed.L = &r.mu
	err := r.Redirect(target)
	if err != nil {
		return nil, err
	}
	if r.listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
		return nil, fmt.Errorf("relay: %w", err)
	}
	r.wg.Go(r.accept)
	return r, nil
}

// Addr returns the ip:port that clients connect to.
func (r *Relay) Addr() string { return r.listener.Addr().String() }

// Close cuts every stream and waits for the relay's goroutines.
func (r *Relay) Close() {
	r.locked(func() { r.closed = true })
	_ = r.listener.Close() // fails only when called twice
	r.Cut()
	r.wg.Wait()
}

// Redirect sends new connections to target. Open streams stay where they are.
func (r *Relay) Redirect(target string) error {
	if addr, err := netip.ParseAddrPort(target); err != nil || !addr.Addr().IsLoopback() {
		return fmt.Errorf("relay: target %q is not a loopback ip:port", target)
	}
	r.locked(func() { r.target = target })
	return nil
}

// Delay holds back each piece of data by d, in both directions. Zero ends it.
func (r *Relay) Delay(d time.Duration) { r.locked(func() { r.delay = d }) }

// RoundTrip holds back each request by d, and no reply. Timers are no finer than a
// millisecond, so this gives a shorter round trip than Delay can. Zero ends it.
func (r *Relay) RoundTrip(d time.Duration) { r.locked(func() { r.requestDelay = d }) }

// SlowHandshakes makes each new session's login take d longer. Zero ends it.
func (r *Relay) SlowHandshakes(d time.Duration) { r.locked(func() { r.handshakeDelay = d }) }

// DelayCancels delivers PostgreSQL cancel requests d late, even if their
// sender has left by then. Zero ends it.
func (r *Relay) DelayCancels(d time.Duration) { r.locked(func() { r.cancelDelay = d }) }

// Refuse, while on, resets each new connection. It accepts them first so that
// they can be counted; for a true ECONNREFUSED, stop the server and dial that.
func (r *Relay) Refuse(on bool) { r.locked(func() { r.refusing = on }) }

// Freeze silences the open streams until Thaw: neither data nor a close gets
// through, and nothing is lost. New connections work.
func (r *Relay) Freeze() { r.locked(func() { r.setFrozenLocked(true) }) }

// FreezeAll is Freeze for new connections too: they connect and hear nothing.
func (r *Relay) FreezeAll() {
	r.locked(func() {
		r.silent = true
		r.setFrozenLocked(true)
	})
}

// Thaw ends every freeze and delivers what was held back.
func (r *Relay) Thaw() {
	r.locked(func() {
		r.silent = false
		r.setFrozenLocked(false)
	})
}

// Cut resets the open streams at both ends and drops what was held back.
func (r *Relay) Cut() {
	r.locked(func() {
		for s := range r.streams {
			s.cutLocked()
		}
	})
}

// Accepted returns every connection so far, in order of arrival.
func (r *Relay) Accepted() []Conn {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.accepted)
}

// Dials returns the arrival times of all connections but cancel requests.
func (r *Relay) Dials() []time.Time {
	var times []time.Time
	for _, c := range r.Accepted() {
		if !c.Cancel {
			times = append(times, c.At)
		}
	}
	return times
}

// Open returns the number of open streams.
func (r *Relay) Open() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.streams)
}

func (r *Relay) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func (r *Relay) setFrozenLocked(frozen bool) {
	for s := range r.streams {
		s.frozen = frozen
	}
	r.changed.Broadcast()
}

func (r *Relay) accept() {
	for {
		client, err := r.listener.Accept()
		if err != nil {
			return
		}
		r.locked(func() {
			r.accepted = append(r.accepted, Conn{At: time.Now(), Target: r.target, Refused: r.refusing})
			if r.refusing || r.closed {
				reset(client)
				return
			}
			s := &stream{relay: r, index: len(r.accepted) - 1, client: client, frozen: r.silent, done: make(chan struct{})}
			r.streams[s] = struct{}{}
			target := r.target
			r.wg.Go(func() { s.run(target) })
		})
	}
}
