package conns

import (
	"context"
	"slices"
	"sync"

	"github.com/poolgate/poolgate/internal/hook"
)

// Stack stores the idle connections of a [Source]. The newest is lent first,
// so that those above the need stay unused. The zero value is ready.
//
// A caller that had to wait gets the very connection whose release let it in.
// It runs next on the core that released it, so the socket, its buffers and a
// local server's process all stay there. The newest may be another core's.
type Stack struct {
	mu     sync.Mutex
	idle   []*Conn
	closed bool
}

// Push reports false if the stack is closed.
func (s *Stack) Push(c *Conn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.idle = append(s.idle, c)
	}
	return !s.closed
}

// Take waits for a connection that is fit to lend. On an error the lease is released.
func (s *Stack) Take(ctx context.Context, p *Pool, t *Ticket) (*Conn, error) {
	var c *Conn
	pop := func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		if c = s.claimLocked(t.Lease); c == nil && len(s.idle) > 0 {
			c = s.removeLocked(len(s.idle) - 1)
		}
		return c != nil
	}
	for {
		if err := p.Await(ctx, t, pop); err != nil {
			return nil, err
		}
		if c.Take(ctx, t) {
			return c, nil
		}
	}
}

// Claim returns the connection that the lease inherited, if it is here and
// nobody else waits for one. The caller must pass it to [Conn.Take] or store it.
func (s *Stack) Claim(p *Pool, lease hook.Lease) *Conn {
	if lease.Inherited() == nil || p.queued.Load() > 0 {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.claimLocked(lease)
}

func (s *Stack) claimLocked(lease hook.Lease) *Conn {
	inherited := lease.Inherited()
	for i := len(s.idle) - 1; inherited != nil && i >= 0; i-- {
		if &s.idle[i].backend == inherited {
			return s.removeLocked(i)
		}
	}
	return nil
}

func (s *Stack) removeLocked(i int) *Conn {
	c := s.idle[i]
	s.idle = slices.Delete(s.idle, i, i+1)
	return c
}

// Withdraw takes out the connections that pick accepts.
func (s *Stack) Withdraw(pick func(*Conn) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.idle = slices.DeleteFunc(s.idle, pick)
}

// Close empties the stack for good, and returns what it held, oldest first.
func (s *Stack) Close() []*Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	idle := s.idle
	s.idle, s.closed = nil, true
	return idle
}
