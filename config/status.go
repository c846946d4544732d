package config

import (
	"maps"
	"slices"
	"time"
)

// Status is a snapshot of a manager.
type Status struct {
	// Version is the one in force, beneath any trial.
	Version Version `json:"version"`
	// Versions is those that are kept, newest first.
	Versions []Version `json:"versions"`
	Trial    *Trial    `json:"trial,omitempty"`
	// FileError is why the file as it now stands was refused.
	FileError    string `json:"file_error,omitempty"`
	FileFailures uint64 `json:"file_failures"`

	// Phase is nil when none is in force.
	Phase    *ActivePhase  `json:"phase,omitempty"`
	Phases   []Phase       `json:"phases"`
	Messages MessageCounts `json:"messages"`

	// Overrides is oldest first, and Events newest first.
	Overrides []ActiveOverride `json:"overrides"`
	Events    []Event          `json:"events"`
}

// Trial is a version that rolls back at Until unless it is adopted.
type Trial struct {
	Version
	Until time.Time `json:"until"`
}

// Status returns a snapshot. It uses no connection.
func (m *Manager) Status() Status {
	m.mu.Lock()
	s := Status{
		Version: m.current.Version, FileError: m.fileError, FileFailures: m.fileFailures, Messages: m.phases.messages.counts,
		Phases: []Phase{}, Overrides: append([]ActiveOverride{}, m.overrides...), Events: append([]Event{}, m.events...),
	}
	for _, v := range slices.Backward(m.versions) {
		s.Versions = append(s.Versions, v.Version)
	}
	if m.trial != nil {
		s.Trial = &Trial{m.trial.Version, m.trial.until}
	}
	if m.phases.current.Name != "" {
		s.Phase = new(m.phases.current)
	}
	if len(s.Overrides) > 0 {
		markDormant(s.Overrides, m.gate.Config())
	}
	defined := m.definedPhasesLocked()
	m.unlock()

	slices.Reverse(s.Events)
	for _, name := range slices.Sorted(maps.Keys(defined)) {
		p := Phase{Name: name, LastsSeconds: defined[name].lasts.Seconds()}
		if schedule := defined[name].schedule; schedule != nil {
			p.Next = schedule.Next(time.Now())
		}
		s.Phases = append(s.Phases, p)
	}
	return s
}

// Setting is the value of one field in force, by its name in the file.
type Setting struct {
	Name  string `json:"name"`
	Value string `json:"value"`
	// Layer is where the value comes from: "program" (or a default), "file",
	// "environment", "trial", "phase" or "override".
	Layer string `json:"layer"`
}

// Settings returns the fields that are not zero or that a layer sets, by name.
func (m *Manager) Settings() []Setting {
	m.mu.Lock()
	defer m.unlock()
	cfg, layerOf := m.base(), map[string]string{}
	now := settingsOf(cfg)
	for name, s := range m.written.values {
		if now[name].text != s.text {
			continue
		}
		layerOf[name] = "file"
		if _, ok := m.current.env.variableFor(s.path); ok {
			layerOf[name] = "environment"
		}
	}
	m.layers.Load().writeTo(&cfg, func(layer string) {
		before := now
		now = settingsOf(cfg)
		for name, s := range now {
			if old := before[name].text; s.text != old && (!isZero(s.text) || !isZero(old)) {
				layerOf[name] = layer
			}
		}
	})
	var all []Setting
	for _, name := range slices.Sorted(maps.Keys(now)) {
		if layer, set := layerOf[name]; set {
			all = append(all, Setting{name, now[name].text, layer})
		} else if !isZero(now[name].text) {
			all = append(all, Setting{name, now[name].text, "program"})
		}
	}
	return all
}
