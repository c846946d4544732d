package config

import (
	"context"
	"errors"
	"log/slog"
	"slices"

	"github.com/poolgate/poolgate/internal/fleetlink"
)

type (
	fleet       = fleetlink.Fleet[Override, FleetStatus]
	fleetHandle = fleetlink.Handle[Override, FleetStatus]
)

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

func (m *Manager) joinFleet(f fleet) {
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

func (m *Manager) setPublished(overrides []Override) {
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
			m.overrides = append(m.overrides, ActiveOverride{o, true})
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
