package conns

import (
	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
)

// Cancel implements gate.Pool. It seizes each connection as a hold limit does,
// so a request to stop a statement can never reach a later holder's.
func (p *Pool) Cancel(leases map[*gate.Lease]bool, count *gate.Cancellation) {
	p.source.Tend() // a connection that has just been hijacked is not ours to take
	for c, lease := range p.held() {
		if !leases[lease] {
			continue
		}
		p.mu.Lock()
		committing := c.committer.Load() == lease
		claimed := !committing && c.claimLocked(lease, poolgate.ErrCancelled)
		p.mu.Unlock()
		switch {
		case committing:
			count.Committing++
		case !claimed:
		case c.Cuttable():
			count.Stopped++
			c.takeFrom(lease)
		default:
			if lease.InSQL() {
				count.Unstoppable++
			} else {
				count.Stopped++
			}
			go c.takeFrom(lease) // it waits for the call
		}
	}
}

// BeginCommit keeps Cancel away from the holder until EndCommit. If the
// connection has been seized, it returns the cause, and no COMMIT may be sent.
func (c *Conn) BeginCommit(lease *gate.Lease) error {
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	cause := c.Cause()
	if cause == nil {
		c.committer.Store(lease)
	}
	return cause
}

// EndCommit follows BeginCommit once the outcome is known.
func (c *Conn) EndCommit(lease *gate.Lease) { c.committer.CompareAndSwap(lease, nil) }
