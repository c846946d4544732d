package conns

import (
	"context"
	"slices"
	"time"
)

const (
	// Past this idle time, a look at the socket shows whether the server hung
	// up. Busier connections are spared the system call.
	peekAfter = 5 * time.Millisecond
	// A connection that is in doubt has this long to answer.
	verifyTimeout = time.Second
)

// Vet checks a connection from Obtain or Take. If it is unfit, Vet closes it,
// and the caller must Obtain another.
func (c *Conn) Vet(ctx context.Context, t *Ticket) bool {
	switch {
	case t.fate != kept && !c.lifetimeLifted(t.fate):
		c.reject(t.fate)
		return false
	case t.doubt != trusted:
	// The plain pool hides a dead connection by resending, which we do not.
	case t.New, t.Rested < peekAfter && !c.Dialect().Resends, !readable(c.raw):
		return true
	}
	if ctx.Err() != nil { // the check would fail, and so will the caller's statement
		c.suspect(max(t.doubt, maybeDead))
		return true
	}
	t.Waited = true
	return c.verify(ctx, t.doubt)
}

func (c *Conn) suspect(d doubt) {
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	c.doubt = max(c.doubt, d)
}

// Reject closes a connection from Obtain or Take that a hook has turned down.
// Its ticket keeps the lease.
func (c *Conn) Reject() { c.reject(surplus) }

// RejectDead is Reject for one that does not work, which casts doubt on the others.
func (c *Conn) RejectDead() {
	c.reject(broken)
	c.pool.doubtAll(maybeDead)
}

func (c *Conn) reject(f fate) {
	c.pool.mu.Lock()
	c.lease = nil
	c.pool.mu.Unlock()
	c.retire(f)
}

// verify asks the server whether the connection is dead or read-only, and closes it if so.
func (c *Conn) verify(ctx context.Context, d doubt) bool {
	driverCtx, grace := c.WithGrace(ctx, time.Now().Add(verifyTimeout))
	var answer []string
	var err error
	if d == maybeDemoted {
		answer, err = c.link.Ask(driverCtx, c.Dialect().ReadOnlyQuery)
	} else {
		err = c.link.Ping(driverCtx)
	}
	grace.End()
	switch {
	case err != nil:
		d = maybeDead
	case !slices.Contains(answer, "1"):
		return true
	default:
		c.pool.Warn("demoted", "poolgate: closing connections to a server that takes no writes")
	}
	c.reject(broken)
	c.pool.doubtAll(d)
	c.pool.verifyIdle()
	return false
}

// doubtAll has every connection verified before its next use, since a
// fault that hit one has often hit all.
func (p *Pool) doubtAll(d doubt) {
	now := p.now()
	p.mu.Lock()
	defer p.mu.Unlock()
	// A pool that is meant to be on a replica must not be emptied by each stray write.
	if d == maybeDemoted {
		if p.lastDemoted != 0 && now-p.lastDemoted < time.Second {
			return
		}
		p.lastDemoted = now
	}
	for c := range p.conns {
		if (c.phase == idle || c.phase == busy) && c.Dialect().Remote {
			c.doubt = max(c.doubt, d)
		}
	}
}

// verifyIdle has upkeep verify the doubted idle connections all at once, so
// that no caller waits for each in turn.
func (p *Pool) verifyIdle() {
	p.suspicious.Store(true)
	p.kick()
}
