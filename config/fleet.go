package config

import (
	"context"
	"errors"
	"log/slog"
	"slices"
)

// Fleet carries overrides to every instance of a service. The fleet package
// provides one. The manager calls it with no lock held.
type Fleet interface {
	// Publish stores a valid override until it expires, replacing any with its
	// ID. It has called [Manager.SetPublished] when it returns nil.
	Publish(ctx context.Context, o Override) error
	// Withdraw removes an override, and succeeds if there is none. It has called
	// [Manager.SetPublished] when it returns nil.
	Withdraw(ctx context.Context, id string) error
	// Status returns within a moment, and uses no connection of the pool.
	Status() FleetStatus
}

// FleetStatus is what an instance last saw of its fleet.
type FleetStatus struct {
	Name string `json:"name"`
	// Budget is the connections that all members may have together.
	Budget  int           `json:"budget"`
	Members []FleetMember `json:"members"`
	// Error is why the store cannot be reached, with no password in it.
	Error string `json:"error,omitempty"`
}

// FleetMember is one instance in a fleet.
type FleetMember struct {
	Instance string `json:"instance"`
	Service  string `json:"service,omitempty"`
	// Share, Demand and Open are the connections that it may have, wants and has.
	Share  int     `json:"share"`
	Demand float64 `json:"demand"`
	Open   int     `json:"open"`
	// State is empty, "leader", "leaving", "silent" if it holds no lease, or
	// "unreadable" if its record is damaged or of a later format.
	State string `json:"state,omitempty"`
	// Self marks the instance that reports.
	Self bool `json:"self,omitempty"`
}

// SetFleet names the fleet to publish through, or with nil leaves it. fleet.Join calls it for you.
func (m *Manager) SetFleet(f Fleet) {
	m.mu.Lock()
	defer m.unlock()
	m.fleet = f
}

// FleetStatus returns nil outside a fleet. It may wait a moment for the store.
func (m *Manager) FleetStatus() *FleetStatus {
	m.mu.Lock()
	fleet := m.fleet
	m.unlock()
	if fleet == nil {
		return nil
	}
	return new(fleet.Status())
}

// SetPublished is how a [Fleet] replaces the overrides that come from it. They
// are in force when it returns. Each ends at its Expires even if the fleet is
// never heard from again. One that is not valid is logged and left out.
func (m *Manager) SetPublished(overrides []Override) {
	m.mu.Lock()
	defer m.unlock()
	if m.closed {
		return
	}
	old, oldBad := m.overrides, m.badPublished
	m.overrides = slices.DeleteFunc(slices.Clone(old), func(a ActiveOverride) bool { return a.Published })
	m.badPublished = map[string]bool{}
	for _, o := range overrides {
		if err := o.Validate(); err != nil {
			if m.badPublished[o.ID] = true; !oldBad[o.ID] {
				m.recordLocked(slog.LevelWarn, "ignored a published override", err.Error(), o.Author)
			}
		} else if !o.expired() {
			m.overrides = append(m.overrides, ActiveOverride{Override: o, Published: true})
		}
	}
	slices.SortFunc(m.overrides, byAge)
	for _, a := range old {
		if a.Published && !slices.ContainsFunc(m.overrides, a.same) {
			m.recordLocked(slog.LevelInfo, "published override ended", a.String(), a.Author)
		}
	}
	for _, a := range m.overrides {
		if !slices.ContainsFunc(old, a.same) {
			m.recordLocked(slog.LevelWarn, "published override set", describe(a.Override), a.Author)
		}
	}
	m.settleLocked()
}

// Publish is [Manager.Override] for every instance of the fleet, including
// those that start before it expires.
func (m *Manager) Publish(ctx context.Context, o Override) (Override, error) {
	m.mu.Lock()
	fleet := m.fleet
	o, err := m.prepareLocked(o)
	m.unlock()
	switch {
	case err != nil:
		return o, err
	case fleet == nil:
		return o, errors.New("this instance is in no fleet, so there is no store to publish through")
	}
	return o, storeError(fleet.Publish(ctx, o))
}
