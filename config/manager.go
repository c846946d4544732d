package config

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate"
)

// Options says where a [Manager] finds settings.
type Options struct {
	// File is the path of the YAML file. Empty means none.
	File string
	// EnvPrefix starts the names of environment variables. Empty means
	// "POOLGATE_"; give each call of [Manage] in a process its own.
	EnvPrefix string
}

// Manager keeps a gate's policy in step with its file, phases and overrides.
// It is safe for concurrent use.
type Manager struct {
	*process
	pool string
	gate *poolgate.Gate
	// layers is read by the gate, at every change of policy.
	layers atomic.Pointer[layers]

	// Guarded by the process's mu.
	timer        *time.Timer
	written      written
	versions     []*version // oldest first
	current      *version
	trial        *trial
	fileError    string
	fileFailures uint64
	phases       phases
	overrides    []ActiveOverride // oldest first
	badPublished map[string]bool
	fleet        Fleet
	events       []Event
}

var errClosed = errors.New("config: the manager is closed")

func (m *Manager) setOverlay(overlay func(*poolgate.Config)) bool {
	return gate.Local[gate.Layers[poolgate.Config]]((*gate.Gate)(m.gate)).SetOverlay(overlay)
}

// Gate returns the gate that m manages.
func (m *Manager) Gate() *poolgate.Gate { return m.gate }

// layers is what overrules the base config: the trial, the phase and the overrides.
// It is replaced whole, and never changed.
type layers struct {
	written   written
	trial     *version
	phase     *phase
	overrides []ActiveOverride
}

// writeTo applies each layer to c, and calls done after each. One that no longer
// fits the base, which the program may have changed, is left out.
func (l *layers) writeTo(c *poolgate.Config, done func(layer string)) {
	try := func(change func(*poolgate.Config)) bool {
		next := clone(*c)
		if change(&next); next.Validate() != nil {
			return false
		}
		*c = next
		return true
	}
	if l.trial != nil {
		try(func(c *poolgate.Config) { l.written.advance(c, l.trial.settings) })
		done("trial")
	}
	if l.phase != nil {
		try(l.phase.writeTo)
		done("phase")
	}
	if len(l.overrides) == 0 {
		return
	}
	// Checking a large config once for each override would be slow, and is seldom needed.
	allFit := try(func(c *poolgate.Config) {
		for _, a := range l.overrides {
			a.writeTo(c)
		}
	})
	if !allFit {
		for _, a := range l.overrides {
			try(a.writeTo)
		}
	}
	done("override")
}

// The timer looks at the wall clock this often, in case that has been set.
const longestSleep = time.Minute

// settleLocked ends what has expired, gives the gate the result, and sets the
// timer for the next change that time brings.
func (m *Manager) settleLocked() {
	if m.closed {
		return
	}
	if m.restackLocked() {
		_ = m.gate.Update(func(*poolgate.Config) {}) // the base is valid, and stays as it is
	}
}

// restackLocked is settleLocked without the call to the gate. It reports
// whether any layer has changed.
func (m *Manager) restackLocked() bool {
	now := time.Now()
	wake := now.Add(longestSleep)
	m.overrides = slices.DeleteFunc(m.overrides, func(a ActiveOverride) bool {
		if a.expired() {
			m.recordLocked(slog.LevelInfo, "override expired", a.String(), a.Author)
			return true
		}
		wake = earlier(wake, a.Expires)
		return false
	})
	slices.SortStableFunc(m.overrides, byAge)
	if m.trial != nil && !now.Before(m.trial.until) {
		m.recordLocked(slog.LevelWarn, "trial ran out and was rolled back", m.trial.ID, m.trial.Author)
		m.trial = nil
	}
	next := &layers{written: m.written, overrides: slices.Clone(m.overrides)}
	if m.trial != nil {
		next.trial, wake = m.trial.version, earlier(wake, m.trial.until)
	}
	wake = earlier(wake, m.followPhasesLocked(now))
	next.phase = m.definedPhasesLocked()[m.phases.current.Name]

	if m.timer == nil {
		m.timer = time.AfterFunc(wake.Sub(now), m.tick)
	} else {
		m.timer.Reset(wake.Sub(now))
	}
	old := m.layers.Swap(next)
	return old.trial != next.trial || old.phase != next.phase || !slices.EqualFunc(old.overrides, next.overrides, ActiveOverride.same)
}

func (m *Manager) tick() {
	m.mu.Lock()
	defer m.unlock()
	m.settleLocked()
}

// earlier takes a zero b as never.
func earlier(a, b time.Time) time.Time {
	if !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// Event is a line of the manager's log.
type Event struct {
	Time   time.Time `json:"time"`
	What   string    `json:"what"`
	Detail string    `json:"detail"`
	Author
}

type pendingEvent struct {
	Event
	level slog.Level
	of    *Manager
}

const eventsKept = 100

func (m *Manager) recordLocked(level slog.Level, what, detail string, by Author) {
	e := Event{Time: time.Now(), What: what, Detail: detail, Author: by}
	m.events = append(m.events[max(0, len(m.events)+1-eventsKept):], e)
	m.unlogged = append(m.unlogged, pendingEvent{e, level, m})
}

// unlock releases mu and then logs what was recorded under it.
func (p *process) unlock() {
	events := p.unlogged
	p.unlogged = nil
	p.mu.Unlock()
	for _, e := range events {
		attrs := []slog.Attr{slog.String("detail", e.Detail)}
		if len(p.managers) > 1 {
			attrs = append(attrs, slog.String("pool", e.of.pool))
		}
		if e.Owner != "" {
			attrs = append(attrs, slog.String("owner", e.Owner), slog.String("reason", e.Reason))
		}
		cmp.Or(e.of.gate.Config().Logger, slog.Default()).LogAttrs(context.Background(), e.level, "poolgate: "+e.What, attrs...)
	}
}
