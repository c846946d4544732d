package conns

import (
	"cmp"
	"slices"
	"time"
)

const (
	tick = 100 * time.Millisecond
	// Connections above the need close after this long unused, a few a second.
	shrinkAfter = 30 * time.Second
	shrinkEvery = time.Second
)

func (b *budget) run() {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	defer b.alarm.Stop()
	var shrunk time.Duration
	for {
		need := -1
		select {
		case <-b.done:
			return
		case <-b.kicks:
		case <-ticker.C:
			b.tend()
			if now := b.now(); now-shrunk >= shrinkEvery {
				shrunk, need = now, max(1, b.hooks.Sizes().Need)
			}
		}
		b.sweep(need)
	}
}

func (b *budget) tend() {
	var held []*Conn
	b.mu.Lock()
	pools := slices.Clone(b.pools)
	for _, p := range pools {
		held = append(held, p.inPhaseLocked(busy)...)
	}
	b.mu.Unlock()
	for _, c := range held {
		c.sample()
	}
	for _, p := range pools {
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

// sweep closes the idle connections that are due and verifies the doubted
// ones. With a need of zero or more, it also shrinks toward that.
func (b *budget) sweep(need int) {
	now := b.now()
	b.mu.Lock()
	b.settleLocked(now)
	plans := b.planLocked(now, need)
	b.mu.Unlock()

	for p, plan := range plans {
		doubted := map[*Conn]doubt{}
		p.source.Withdraw(func(c *Conn) bool {
			b.mu.Lock()
			defer b.mu.Unlock()
			if _, planned := plan[c]; !planned || c.phase != idle {
				return false
			}
			p.moveLocked(c, checking)
			doubted[c], c.doubt = c.doubt, trusted
			return true
		})
		for c, d := range doubted {
			if plan[c] != kept {
				c.retire(plan[c])
				continue
			}
			go func() {
				if c.verify(p.dialCtx, d) {
					c.shift(checking, idle)
					c.link.Store()
				}
			}()
		}
	}
}

// planLocked returns the idle connections to withdraw from each pool. Those
// that are kept are to be verified.
func (b *budget) planLocked(now time.Duration, need int) map[*Pool]map[*Conn]fate {
	var stored []*Conn
	live := map[*Pool]int{}
	total := 0
	for _, p := range b.pools {
		stored = append(stored, p.inPhaseLocked(idle)...)
		live[p] = p.liveLocked()
		total += live[p]
	}
	slices.SortFunc(stored, func(c, d *Conn) int { return cmp.Compare(c.since, d.since) })
	excess, spare := b.excessLocked(now), 0
	if need >= 0 && total > need {
		spare = 1 + (total-need)/10
	}

	plans := map[*Pool]map[*Conn]fate{}
	for _, c := range stored {
		p, policy, rested := c.pool, c.pool.policy.Load(), now-c.since
		aboveMin := live[p] > policy.Min && p.count[idle]-len(plans[p]) > policy.MinIdle
		verdict := c.fateLocked(now)
		switch {
		case verdict != kept:
		case excess > 0 && len(p.waiters) == 0 && (c.dialect.Remote || live[p] > 1),
			aboveMin && policy.IdleTime > 0 && rested > policy.IdleTime,
			aboveMin && spare > 0 && policy.enforce && c.dialect.Remote && rested > shrinkAfter:
			verdict = surplus
		case c.doubt == trusted:
			continue
		}
		if verdict != kept {
			excess--
			spare--
			live[p]--
		}
		if plans[p] == nil {
			plans[p] = map[*Conn]fate{}
		}
		plans[p][c] = verdict
	}
	return plans
}
