package config

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

var (
	// ErrNotFound matches the error for an override or version that is not there.
	ErrNotFound = errors.New("not found")
	// ErrStore matches the error of a fleet's store.
	ErrStore = errors.New("the fleet's store failed")
)

func storeError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrStore, err)
}

// ActiveOverride is an override that has not ended.
type ActiveOverride struct {
	Override
	// Published is true if it came through a fleet's store.
	Published bool `json:"published"`
	// Dormant is why it does nothing at present, such as "the mode is observe". It is
	// empty for one that is in force. A dormant one acts again once the cause has gone.
	Dormant string `json:"dormant,omitempty"`
}

// same leaves out the times, which a store works out anew at each reading.
func (a ActiveOverride) same(b ActiveOverride) bool {
	return a.Published == b.Published && a.ID == b.ID && a.Kind == b.Kind && a.Target == b.Target && a.Conns == b.Conns && a.LimitSeconds == b.LimitSeconds
}

func byAge(a, b ActiveOverride) int {
	return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.ID, b.ID))
}

func describe(o Override) string {
	return fmt.Sprintf("%v for %v (%s)", o, time.Until(o.Expires).Round(time.Second), o.ID)
}

func (o Override) expired() bool { return !time.Now().Before(o.Expires) }

// Override puts o in force on this instance, and returns it with its ID. It
// refuses one that would do nothing because its class is unknown or the gate
// is not enforcing.
func (m *Manager) Override(o Override) (Override, error) {
	m.mu.Lock()
	defer m.unlock()
	o, err := m.prepareLocked(o)
	if err != nil {
		return o, err
	}
	m.removeLocked(o.ID)
	m.overrides = append(m.overrides, ActiveOverride{Override: o})
	m.recordLocked(slog.LevelWarn, "override set", describe(o), o.Author)
	m.settleLocked()
	return o, nil
}

func (m *Manager) prepareLocked(o Override) (Override, error) {
	if m.closed {
		return o, errClosed
	}
	if err := o.Validate(); err != nil {
		return o, err
	}
	if err := checkDuration("an override", time.Until(o.Expires)); err != nil {
		return o, err
	}
	o.ID = cmp.Or(o.ID, NewID())
	o.Created = time.Now()
	// Keep the order of overrides made within one tick, or on a clock that is behind.
	if n := len(m.overrides); n > 0 && !o.Created.After(m.overrides[n-1].Created) {
		o.Created = m.overrides[n-1].Created.Add(time.Microsecond)
	}
	cfg := m.gate.Config()
	replaces := slices.ContainsFunc(m.overrides, func(a ActiveOverride) bool { return a.ID == o.ID })
	switch classes := classNames(cfg); {
	case len(m.overrides) >= maxOverrides && !replaces:
		return o, fmt.Errorf("%d overrides are in force, which is the limit; clear some", maxOverrides)
	case (o.Kind == CapClass || o.Kind == PauseClass) && !slices.Contains(classes, o.Target):
		return o, fmt.Errorf("no class %.40q; %s", o.Target, strictyaml.Suggest(o.Target, classes))
	case !o.actsIn(cfg.Mode):
		return o, fmt.Errorf("the mode is %s, in which %q would do nothing; override the mode to enforce first", cfg.Mode, o)
	}
	return o, nil
}

func checkDuration(what string, d time.Duration) error {
	if d <= 0 || d > MaxDuration {
		return fmt.Errorf("%s would last %v; want more than zero and at most %v", what, d.Round(time.Second), MaxDuration)
	}
	return nil
}

func (m *Manager) removeLocked(id string) {
	m.overrides = slices.DeleteFunc(m.overrides, func(a ActiveOverride) bool { return !a.Published && a.ID == id })
}

// Clear ends an override early. One that was published ends on every instance.
func (m *Manager) Clear(ctx context.Context, id string, by Author) error {
	if err := by.check(); err != nil {
		return err
	}
	fleet, err := m.clearLocal(id, by)
	if fleet == nil {
		return err
	}
	if err := fleet.Withdraw(ctx, id); err != nil {
		return storeError(err)
	}
	m.mu.Lock()
	defer m.unlock()
	m.recordLocked(slog.LevelInfo, "override withdrawn from the fleet", id, by)
	return nil
}

// clearLocal returns the fleet if the override has yet to be withdrawn from it.
func (m *Manager) clearLocal(id string, by Author) (Fleet, error) {
	m.mu.Lock()
	defer m.unlock()
	var found, published bool
	for _, a := range m.overrides {
		if a.ID != id {
			continue
		}
		found, published = true, published || a.Published
		if !a.Published {
			m.recordLocked(slog.LevelInfo, "override cleared", a.String(), by)
		}
	}
	m.removeLocked(id)
	m.settleLocked()
	switch {
	case !found:
		return nil, fmt.Errorf("override %.70q: %w", id, ErrNotFound)
	case !published:
		return nil, nil
	case m.fleet == nil:
		return nil, storeError(errors.New("this instance has left the fleet"))
	}
	return m.fleet, nil
}
