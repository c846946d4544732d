package conns

import (
	"cmp"
	"slices"
	"time"
)

const tick = 100 * time.Millisecond

func (s *shared) run() {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	defer s.alarm.Stop()
	for {
		select {
		case <-s.done:
			return
		case <-s.kicks:
		case <-ticker.C:
			s.tend()
		}
		s.sweep()
	}
}

func (s *shared) tend() {
	s.mu.Lock()
	pools := slices.Clone(s.pools)
	s.mu.Unlock()
	stuck := s.engine.Stuck()
	for _, p := range pools {
		held := p.held()
		for _, lease := range held {
			lease.Sample()
		}
		p.inquire(stuck, held)
		p.findOverdue()
		p.source.Tend()
	}
}

func (p *Pool) inPhaseLocked(ph phase) []*Conn {
	var found []*Conn
	for c := range p.conns {
		if c.phase == ph {
			found = append(found, c)
		}
	}
	return found
}

// Withdraw takes the idle connections that pick accepts into the pool's own
// hands. pick runs under the pool's lock. Each must be stored or closed.
func (p *Pool) Withdraw(pick func(*Conn) bool) []*Conn {
	taken := p.WithdrawKept(pick)
	if p.shelved.Load() > 0 {
		p.source.Withdraw(func(c *Conn) bool {
			p.mu.Lock()
			defer p.mu.Unlock()
			if c.phase != idle || !pick(c) {
				return false
			}
			p.shelved.Add(-1)
			p.moveLocked(c, checking)
			taken = append(taken, c)
			return true
		})
	}
	return taken
}

// WithdrawKept is Withdraw for the connections that the pool keeps itself, oldest first.
func (p *Pool) WithdrawKept(pick func(*Conn) bool) (taken []*Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = slices.DeleteFunc(p.idle, func(c *Conn) bool {
		if !pick(c) {
			return false
		}
		p.moveLocked(c, checking)
		taken = append(taken, c)
		return true
	})
	return taken
}

// Visit runs f on each idle connection that the pool keeps itself and that pick
// accepts, and leaves it in its place.
func (p *Pool) Visit(pick func(*Conn) bool, f func(*Conn)) {
	for _, c := range p.WithdrawKept(pick) {
		f(c)
		p.mu.Lock()
		closed := p.closed
		if !closed {
			i, _ := slices.BinarySearchFunc(p.idle, c, func(a, b *Conn) int { return cmp.Compare(a.since, b.since) })
			p.idle = slices.Insert(p.idle, i, c)
			p.moveLocked(c, idle)
			p.settleLocked(p.now())
		}
		p.mu.Unlock()
		if closed {
			c.Dismiss()
		}
	}
}

// Trim closes the newest of the idle connections that the pool keeps itself,
// until at most that many connections are idle or in use. One that is being
// checked does not count, since it may be about to close.
func (p *Pool) Trim(most int) {
	var extra []*Conn
	p.mu.Lock()
	for live := p.count[idle] + p.count[busy]; live > max(most, p.policy.Load().Min) && len(p.idle) > 0; live-- {
		c := p.idle[len(p.idle)-1]
		p.idle, extra = p.idle[:len(p.idle)-1], append(extra, c)
		p.moveLocked(c, checking)
	}
	p.mu.Unlock()
	for _, c := range extra {
		c.Dismiss()
	}
}

// sweep closes the idle connections that are due, and verifies the doubted
// ones if that has been asked for.
func (s *shared) sweep() {
	now := s.now()
	s.mu.Lock()
	s.settleLocked(now)
	plans := s.planLocked(now)
	s.mu.Unlock()

	for p, plan := range plans {
		doubts := map[*Conn]doubt{}
		for _, c := range p.Withdraw(func(c *Conn) bool {
			_, planned := plan[c]
			if planned {
				doubts[c], c.doubt = c.doubt, trusted
			}
			return planned
		}) {
			if plan[c] != kept {
				c.beginClose(plan[c])
				go c.closeDriver()
				continue
			}
			go func() {
				if c.verify(p.dialCtx, doubts[c]) {
					c.link.Store()
				}
			}()
		}
	}
}

// planLocked returns the idle connections to withdraw from each pool. Those
// that are kept are to be verified.
func (s *shared) planLocked(now time.Duration) map[*Pool]map[*Conn]fate {
	type status struct {
		live, idle           int
		checking, suspicious bool
	}
	var stored []*Conn
	pools := map[*Pool]*status{}
	for _, p := range s.pools {
		stored = append(stored, p.inPhaseLocked(idle)...)
		st := &status{p.liveLocked(), p.count[idle], now >= p.lastCheck+p.policy.Load().CheckEvery, p.suspicious.Swap(false)}
		if pools[p] = st; st.checking {
			p.lastCheck = now
		}
	}
	slices.SortFunc(stored, func(c, d *Conn) int { return cmp.Compare(c.since, d.since) })
	excess := s.excessLocked(now)

	plans := map[*Pool]map[*Conn]fate{}
	for _, c := range stored {
		p, policy, st := c.pool, c.pool.policy.Load(), pools[c.pool]
		verdict := c.fate
		if st.checking {
			verdict = c.fateLocked(now)
		}
		switch {
		case verdict != kept:
		case excess > 0 && len(p.waiters) == 0 && (c.Dialect().Remote || st.live > 1),
			st.checking && st.live > policy.Min && st.idle > policy.MinIdle && policy.IdleTime > 0 && now-c.since > policy.IdleTime:
			verdict = surplus
		case c.doubt == trusted || !st.suspicious:
			continue
		}
		if verdict != kept {
			excess--
			st.live--
			st.idle--
		}
		if plans[p] == nil {
			plans[p] = map[*Conn]fate{}
		}
		plans[p][c] = verdict
	}
	return plans
}
