package gate

import (
	"slices"

	"github.com/poolgate/poolgate/internal/gate/breaker"
)

// Pool is a set of real connections behind a gate. The gate calls it without
// holding its own lock.
type Pool interface {
	// Changed says that the config or Gate.Cap has changed. It must not block.
	Changed()
	// Status must not block or use a connection.
	Status() PoolStatus
	// Cancel takes back the connections of those of the leases that it has
	// lent, and adds them to count. It must not wait for a server or a holder.
	Cancel(leases map[*Lease]bool, count *Cancellation)
}

// PoolStatus is a pool's part of poolgate.ConnStats, which explains the fields.
type PoolStatus struct {
	Open, Idle, Connecting, Stopping int
	Control, Hijacked, WrittenOff    int
	Dials, DialErrors                uint64
	ClosedIdle, ClosedLifetime       uint64
	ClosedBroken                     uint64
	Breaker                          breaker.State
	LastDialError                    error
}

// Attach makes p part of the gate's stats, and tells it of changes, until detach is called.
func (g *Gate) Attach(p Pool) (detach func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.pools = append(g.pools, p)
	return func() {
		last := p.Status()
		g.mu.Lock()
		defer g.mu.Unlock()
		if i := slices.Index(g.pools, p); i >= 0 {
			g.pools = slices.Delete(g.pools, i, i+1)
			g.closedPools.addTotals(last)
		}
	}
}

func (c PoolStatus) with(pools []Pool) PoolStatus {
	for _, pool := range pools {
		s := pool.Status()
		c.Open += s.Open
		c.Idle += s.Idle
		c.Connecting += s.Connecting
		c.Stopping += s.Stopping
		c.Control += s.Control
		c.Hijacked += s.Hijacked
		c.WrittenOff += s.WrittenOff
		c.addTotals(s)
		c.Breaker = max(c.Breaker, s.Breaker)
		if s.LastDialError != nil {
			c.LastDialError = s.LastDialError
		}
	}
	return c
}

func (c *PoolStatus) addTotals(s PoolStatus) {
	c.Dials += s.Dials
	c.DialErrors += s.DialErrors
	c.ClosedIdle += s.ClosedIdle
	c.ClosedLifetime += s.ClosedLifetime
	c.ClosedBroken += s.ClosedBroken
}
