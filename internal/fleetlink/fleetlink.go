// Package fleetlink ties a config.Manager to a fleet.Member, without that being
// part of either's API. It is generic because config imports it.
package fleetlink

import "context"

// Fleet carries overrides to every instance. The manager calls it with no lock held.
type Fleet[Override, Status any] interface {
	// Publish stores a valid override until it expires, replacing any with its
	// ID. It has called SetPublished when it returns nil.
	Publish(ctx context.Context, o Override) error
	// Withdraw removes an override, and succeeds if there is none. It has called
	// SetPublished when it returns nil.
	Withdraw(ctx context.Context, id string) error
	// Status returns within a moment, and uses no connection of the pool.
	Status() Status
}

// Manager is what a fleet sees of a config.Manager.
type Manager[Override, Status any] struct {
	// Join names the fleet to publish through. Nil leaves it.
	Join func(Fleet[Override, Status])
	// SetPublished replaces the overrides that come from the fleet. They are in
	// force when it returns. Each ends at its Expires even if the store is never
	// heard from again. One that is not valid is logged and left out.
	SetPublished func([]Override)
}

// Handle is embedded in config.Manager, and has no exported field or method.
type Handle[Override, Status any] struct{ manager Manager[Override, Status] }

// NewHandle returns a Handle that leads to m.
func NewHandle[Override, Status any](m Manager[Override, Status]) Handle[Override, Status] {
	return Handle[Override, Status]{m}
}

func (h *Handle[Override, Status]) link() Manager[Override, Status] { return h.manager }

// Of returns the fleet's side of a *config.Manager.
func Of[Override, Status any](m interface {
	link() Manager[Override, Status]
}) Manager[Override, Status] {
	return m.link()
}
