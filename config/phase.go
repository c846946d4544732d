package config

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/robfig/cron/v3"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// Normal is the name of no phase. Entering it ends the current one.
const Normal = "normal"

const maxPhases = 64

// phase is a named profile from the file.
type phase struct {
	lasts        time.Duration
	part                            // of one pool
	schedule     *cron.SpecSchedule // nil if it is only ever announced
	scheduleText string
	warms        bool // the pool is the main one, or the phase names it
}

// Phase describes a profile that the file defines.
type Phase struct {
	Name string `json:"name"`
	// LastsSeconds is how long it goes on if nothing ends it.
	LastsSeconds float64 `json:"lasts_seconds"`
	// Next is its next start by schedule, and zero if it has none.
	Next time.Time `json:"next,omitzero"`
}

// ActivePhase is a phase in force.
type ActivePhase struct {
	Name string `json:"name"`
	// Source is "api", "schedule" or "message".
	Source string    `json:"source"`
	Since  time.Time `json:"since"`
	Until  time.Time `json:"until"`
	// Author is empty unless Source is "api".
	Author
}

func newPhase(doc *strictyaml.Document, name string, e phaseEntry) (*phase, error) {
	at := func(keys ...string) []string { return append([]string{"phases", name}, keys...) }
	p := &phase{lasts: e.Lasts, scheduleText: e.Schedule}
	var errs []error
	if name == Normal || name == "" || len(name) > maxIDLength {
		errs = append(errs, doc.Errorf(at(), "want a name of at most %d bytes other than %q, which means no phase", maxIDLength, Normal))
	}
	if e.Lasts <= 0 || e.Lasts > MaxDuration {
		errs = append(errs, doc.Errorf(at("lasts"), "want the time after which the phase ends by itself, such as 2h, and at most %v", MaxDuration))
	}
	if e.Schedule == "" {
		if e.TimeZone != "" {
			errs = append(errs, doc.Errorf(at("time_zone"), "has no use without a schedule"))
		}
		return p, errors.Join(errs...)
	}
	zone, err := time.LoadLocation(e.TimeZone)
	if e.TimeZone == "" || e.TimeZone == "Local" {
		return nil, doc.Errorf(at("time_zone"), "a schedule needs one, such as Europe/Paris or UTC")
	} else if err != nil {
		return nil, doc.Errorf(at("time_zone"), "is %.60q; want a name such as Europe/Paris (an image with no zone files needs the build tag timetzdata)", e.TimeZone)
	}
	if p.schedule, err = parseSchedule(e.Schedule, zone); err != nil {
		errs = append(errs, doc.Errorf(at("schedule"), "%.200v", err))
	}
	return p, errors.Join(errs...)
}

func parseSchedule(text string, zone *time.Location) (*cron.SpecSchedule, error) {
	if strings.Contains(text, "=") { // the parser panics on some of these
		return nil, errors.New("give the zone as time_zone")
	}
	parsed, err := cron.ParseStandard(strings.TrimSpace(text))
	if err != nil {
		return nil, fmt.Errorf("want minute, hour, day, month and weekday, such as \"30 9 * * MON-FRI\": %w", err)
	}
	schedule, ok := parsed.(*cron.SpecSchedule)
	if !ok {
		return nil, errors.New("@every would differ between instances; give the times")
	}
	if schedule.Location = zone; schedule.Next(time.Now()).IsZero() {
		return nil, errors.New("never comes")
	}
	return schedule, nil
}

// writeTo applies the phase. Unless that sets conns.min, a pool that it warms is opened
// ahead of need.
func (p *phase) writeTo(c *poolgate.Config) {
	p.settings.writeTo(c)
	if _, stated := p.settings["conns.min"]; !stated && p.warms {
		c.Conns.Min = c.MaxConns
	}
}

// phases is which phase is in force, and why.
type phases struct {
	current ActivePhase // zero in no phase
	// announced is the latest start by API or message, and scheduled the latest
	// by schedule. The later of the two decides.
	announced, scheduled ActivePhase
	// scheduled is up to date for this content until nextStart.
	scheduleOf *content
	nextStart  time.Time

	messages messages
}

func (m *Manager) activeContentLocked() *content {
	if m.trial != nil {
		return m.trial.content
	}
	return m.current.content
}

func (m *Manager) definedPhasesLocked() map[string]*phase { return m.activeContentLocked().phases }

// followPhasesLocked returns when the phase may next change.
func (m *Manager) followPhasesLocked(now time.Time) time.Time {
	ps, c := &m.phases, m.activeContentLocked()
	if ps.scheduleOf != c || !ps.nextStart.IsZero() && !now.Before(ps.nextStart) {
		ps.scheduleOf = c
		ps.scheduled, ps.nextStart = latestScheduled(c.phases, now)
	}
	next := ps.announced
	if ps.scheduled.Since.After(next.Since) {
		next = ps.scheduled
	}
	if c.phases[next.Name] == nil || !now.Before(next.Until) {
		next = ActivePhase{}
	}
	switch old := ps.current; {
	case next.Name != "" && (next.Name != old.Name || !next.Since.Equal(old.Since)):
		m.recordLocked(slog.LevelInfo, "phase entered", fmt.Sprintf("%s for %v, by %s", next.Name, next.Until.Sub(now).Round(time.Second), next.Source), next.Author)
	case next.Name == "" && old.Name != "" && now.Before(old.Until):
		m.recordLocked(slog.LevelInfo, "phase ended", old.Name, ps.announced.Author)
	case next.Name == "" && old.Name != "":
		m.recordLocked(slog.LevelInfo, "phase ran out", old.Name, Author{})
	}
	if ps.current = next; next.Name == "" {
		return ps.nextStart
	}
	return earlier(next.Until, ps.nextStart)
}

// latestScheduled returns the latest start that could still matter, and the
// time of the next.
func latestScheduled(defined map[string]*phase, now time.Time) (latest ActivePhase, next time.Time) {
	var longest time.Duration
	for _, p := range defined {
		longest = max(longest, p.lasts)
	}
	for _, name := range slices.Sorted(maps.Keys(defined)) {
		p := defined[name]
		if p.schedule == nil {
			continue
		}
		// A schedule can only be walked forward, and may start every minute for a week.
		var start time.Time
		for back := time.Minute; ; back *= 8 {
			if start = p.schedule.Next(now.Add(-min(back, longest))); !start.After(now) || back >= longest {
				break
			}
		}
		for ; !start.IsZero() && !start.After(now); start = p.schedule.Next(start) {
			if start.After(latest.Since) {
				latest = ActivePhase{Name: name, Source: "schedule", Since: start, Until: start.Add(p.lasts)}
			}
		}
		if next.IsZero() {
			next = start
		}
		next = earlier(next, start)
	}
	return latest, next
}

// EnterPhase switches to a phase of the file, or to [Normal]. It lasts for d,
// or with zero for as long as the file says, unless another starts.
func (m *Manager) EnterPhase(name string, d time.Duration, by Author) error {
	if err := by.check(); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.unlock()
	lasts, err := m.lastsLocked(name)
	if err != nil {
		return err
	}
	if d != 0 {
		if err := checkDuration("the phase", d); err != nil {
			return err
		}
		lasts = d
	}
	now := time.Now()
	for _, m := range m.managers {
		m.phases.announced = ActivePhase{Name: name, Source: "api", Since: now, Until: now.Add(lasts), Author: by}
		m.settleLocked()
	}
	return nil
}

func (m *Manager) lastsLocked(name string) (time.Duration, error) {
	defined := m.definedPhasesLocked()
	switch p := defined[name]; {
	case m.closed:
		return 0, errClosed
	case p != nil:
		return p.lasts, nil
	case name == Normal:
		return 0, nil
	}
	return 0, fmt.Errorf("no phase %.70q; %s", name, strictyaml.Suggest(name, append(slices.Sorted(maps.Keys(defined)), Normal)))
}
