package fleet

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/poolgate/poolgate/config"
)

// Status reads the members from the store, with their shares and demand.
func (m *Member) Status(ctx context.Context) (config.FleetStatus, error) {
	n := m.node
	status := config.FleetStatus{Name: n.cfg.Name, Budget: n.cfg.Budget}
	records, err := n.store.List(ctx, string(n.keys))
	if err != nil {
		return status, err
	}
	h, _ := decode[head](valueOf(records, n.keys.head()))
	answered := map[string]bool{}
	for _, record := range under(records, n.keys.pages()) {
		p, _ := decode[page](record.Value)
		for id := range p.Grants {
			answered[id] = true
		}
	}
	for _, record := range under(records, n.keys.members()) {
		id := strings.TrimPrefix(record.Key, n.keys.members())
		r, ok := decode[report](record.Value)
		member := config.FleetMember{Instance: r.Instance, Service: r.Service, Share: r.Share, Demand: r.Demand, Open: r.Open, Self: id == n.id}
		switch {
		case !ok:
			member.Instance, member.State = id, "unreadable"
		case r.Leaving:
			member.State = "leaving"
		case id == h.Leader:
			member.State = "leader"
		case !answered[id] && r.Uptime > r.Lease:
			member.State, member.Share = "silent", r.Floor
		}
		if ok && answered[id] {
			status.Budget = min(status.Budget, r.Budget)
		}
		status.Members = append(status.Members, member)
	}
	slices.SortStableFunc(status.Members, func(a, b config.FleetMember) int {
		return cmp.Or(cmp.Compare(a.Service, b.Service), cmp.Compare(a.Instance, b.Instance))
	})
	return status, nil
}

// statusCache serves the admin page. It is refreshed only while someone asks,
// or a fleet's reads would grow with the square of its size.
type statusCache struct {
	mu         sync.Mutex
	status     config.FleetStatus
	read       time.Time
	refreshing chan struct{} // closed when the refresh under way ends; nil if none
}

const (
	statusFresh = 500 * time.Millisecond
	// A status older than statusStale is worth waiting statusWait to replace.
	statusStale, statusWait = 2 * time.Second, 250 * time.Millisecond
)

func (f *managed) Status() config.FleetStatus {
	c := &f.status
	if refreshed := f.refreshStatus(); refreshed != nil {
		select {
		case <-refreshed:
		case <-time.After(statusWait):
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	status := c.status
	status.Name, status.Budget = f.node.cfg.Name, cmp.Or(status.Budget, f.node.cfg.Budget)
	status.Members = slices.Clone(status.Members)
	if status.Error == "" && time.Since(c.read) > statusStale {
		status.Error = "the store is slow to answer"
	}
	return status
}

// refreshStatus returns a channel to wait on if the cache is stale.
func (f *managed) refreshStatus() <-chan struct{} {
	m, c := (*Member)(f), &f.status
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.refreshing == nil && time.Since(c.read) > statusFresh && m.life.Err() == nil {
		c.refreshing = make(chan struct{})
		m.tasks.Go(func() {
			ctx, cancel := m.background()
			defer cancel()
			status, err := m.Status(ctx)
			c.mu.Lock()
			defer c.mu.Unlock()
			if err != nil {
				status.Members, status.Error = c.status.Members, err.Error()
			}
			close(c.refreshing)
			c.status, c.read, c.refreshing = status, time.Now(), nil
		})
	}
	if time.Since(c.read) > statusStale {
		return c.refreshing
	}
	return nil
}
