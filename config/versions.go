package config

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// Version is one text of the config file that has been in force.
type Version struct {
	// ID comes from the text alone, so it is the same on every instance.
	ID string `json:"id"`
	// Previous is the version that it replaced, and that a rollback returns to.
	Previous string    `json:"previous,omitempty"`
	Applied  time.Time `json:"applied"`
	// Author is empty for a version that came from the file.
	Author
}

type version struct {
	Version
	content *content
	// settings is the content's, with the environment's over them.
	settings settings
	env      environment
	// These are logged when it is put in force.
	envWarnings, replaced []string
}

type trial struct {
	*version
	until time.Time
}

const (
	versionsKept = 32
	// Reading the file, rather than waiting for events, also sees a symlink
	// swapped anywhere on its path, as Kubernetes does.
	pollEvery = time.Second
	// A changed file must read the same again after this long, so that one caught
	// half written is not taken even where its writer cannot be seen.
	settleFor = 200 * time.Millisecond
)

// poll reloads the file whenever it differs from taken, the text last loaded.
func (p *process) poll(ctx context.Context, taken []byte) {
	writers := newWriters(p.options.File)
	defer writers.close()
	last, lastFault, takenFault := taken, "", ""
	for delay := pollEvery; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
		}
		text, err := strictyaml.ReadFile(p.options.File)
		if writers.active() && err == nil && !bytes.Equal(text, taken) {
			text, err = nil, fmt.Errorf("%s is still being written; it is read once its writer closes it", p.options.File)
		}
		fault := ""
		if err != nil {
			fault = err.Error()
		}
		if !bytes.Equal(text, last) || fault != lastFault {
			last, lastFault, delay = text, fault, settleFor
			continue
		}
		if delay = pollEvery; !bytes.Equal(text, taken) || fault != takenFault {
			taken, takenFault = text, fault
			_ = p.reload(text, err, Author{}) // logged, and shown in the status
		}
	}
}

// Reload reads the file now, and puts it in force even if it has not changed
// since a rollback or an Apply.
func (m *Manager) Reload(by Author) error {
	if err := by.check(); err != nil {
		return err
	}
	if m.options.File == "" {
		return errors.New("this instance has no config file")
	}
	text, err := strictyaml.ReadFile(m.options.File)
	return m.reload(text, err, by)
}

func (p *process) reload(text []byte, err error, by Author) error {
	p.mu.Lock()
	defer p.unlock()
	if err == nil {
		err = p.loadLocked(text, by)
	}
	for _, m := range p.managers {
		if m.fileError = ""; err != nil {
			m.fileError = err.Error()
			m.fileFailures++
			m.recordLocked(slog.LevelError, "config file refused, nothing changed", m.fileError, by)
		}
	}
	return err
}

func (p *process) loadLocked(text []byte, by Author) error {
	src, err := parse(cmp.Or(p.options.File, "config"), text)
	if err != nil {
		return err
	}
	return p.adoptAllLocked(src, by, false)
}

func (p *process) divideLocked(src *source) ([]*content, error) {
	if p.closed {
		return nil, errClosed
	}
	return src.divide(p.names())
}

// fitEachLocked returns the version that each content would be for its manager. It changes nothing.
func fitEachLocked(managers []*Manager, contents []*content, by Author) ([]*version, error) {
	versions, errs := make([]*version, len(contents)), make([]error, len(contents))
	for i, m := range managers {
		base := m.base()
		versions[i], _, errs[i] = m.fitLocked(contents[i], &base, by)
	}
	return versions, errors.Join(errs...)
}

// adoptAllLocked changes no pool unless src fits them all.
func (p *process) adoptAllLocked(src *source, by Author, rollback bool) error {
	contents, err := p.divideLocked(src)
	if err != nil {
		return err
	}
	// The main pool needs no check in advance: it goes first, and changes nothing if it fails.
	if _, err := fitEachLocked(p.managers[1:], contents[1:], by); err != nil {
		return err
	}
	for i, m := range p.managers {
		if err := m.adoptLocked(contents[i], by, rollback); err != nil {
			return err
		}
	}
	return nil
}

// fitLocked writes c over base, with the environment, and checks the result.
func (m *Manager) fitLocked(c *content, base *poolgate.Config, by Author) (*version, written, error) {
	before := clone(*base)
	m.written.advance(&before, nil)
	named := clone(before)
	c.settings.writeTo(&named)
	env, warnings, err := m.readEnvironment(named)
	if err != nil {
		return nil, written{}, err
	}
	v := &version{Version: Version{ID: c.id, Applied: time.Now(), Author: by}, content: c, settings: env.over(c.settings), env: env}
	after, replaced := m.written.advance(base, v.settings)
	if err := c.check(before, *base, env); err != nil {
		return nil, written{}, err
	}
	v.envWarnings, v.replaced = warnings, replaced
	return v, after, nil
}

func (m *Manager) warnLocked(v *version) {
	if m.current == nil && len(v.envWarnings) > 0 {
		m.recordLocked(slog.LevelWarn, "unknown environment variable", strings.Join(v.envWarnings, " "), Author{})
	}
	if len(v.replaced) > 0 {
		m.recordLocked(slog.LevelWarn, "config replaces what the program had set", strings.Join(v.replaced, ", "), v.Author)
	}
}

// adoptLocked makes c the current version, in one step of the gate.
func (m *Manager) adoptLocked(c *content, by Author, rollback bool) error {
	var err error
	updateErr := m.gate.Update(func(base *poolgate.Config) {
		next := clone(*base)
		var v *version
		var after written
		if v, after, err = m.fitLocked(c, &next, by); err != nil {
			return
		}
		*base, m.written = next, after
		m.warnLocked(v)
		m.keepLocked(v, rollback)
		m.restackLocked()
	})
	return errors.Join(err, updateErr)
}

func (m *Manager) keepLocked(v *version, rollback bool) {
	if m.trial != nil && m.trial.ID != v.ID {
		m.recordLocked(slog.LevelWarn, "trial ended by another version", m.trial.ID, v.Author)
	}
	m.trial = nil
	if m.current != nil {
		if m.current.ID == v.ID {
			return
		}
		v.Previous = m.current.ID
	}
	what := "config applied"
	if old := m.versionLocked(v.ID); rollback {
		// A second rollback goes further back, not forward again.
		what, v.Previous = "config rolled back", old.Previous
	}
	if m.current != nil || m.options.File != "" {
		m.recordLocked(slog.LevelInfo, what, "version "+v.ID, v.Author)
	}
	m.versions = slices.DeleteFunc(m.versions, func(old *version) bool { return old.ID == v.ID })
	m.versions = append(m.versions[max(0, len(m.versions)+1-versionsKept):], v)
	m.current = v
}

func (m *Manager) versionLocked(id string) *version {
	for _, v := range m.versions {
		if v.ID == id {
			return v
		}
	}
	return nil
}

func parseSent(text []byte, by Author) (*source, error) {
	if err := by.check(); err != nil {
		return nil, err
	}
	return parse("config", text)
}

// Apply puts a text in force in place of the file's, until the file changes or
// the process ends. If it has a fault, nothing changes.
func (m *Manager) Apply(text []byte, by Author) error {
	src, err := parseSent(text, by)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.unlock()
	return m.adoptAllLocked(src, by, false)
}

// Try puts a text in force for d. Unless Apply adopts it in that time, it rolls
// back by itself. Trying the same text again sets a new end.
func (m *Manager) Try(text []byte, d time.Duration, by Author) error {
	src, err := parseSent(text, by)
	if err := errors.Join(err, checkDuration("the trial", d)); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.unlock()
	if m.trial != nil && m.trial.ID != src.id {
		return fmt.Errorf("version %s is on trial for %s; roll it back first", m.trial.ID, m.trial.Owner)
	}
	contents, err := m.divideLocked(src)
	if err != nil {
		return err
	}
	versions, err := fitEachLocked(m.managers, contents, by)
	if err != nil {
		return err
	}
	until := time.Now().Add(d)
	for i, m := range m.managers {
		if m.trial == nil || m.trial.ID != src.id {
			m.trial = &trial{version: versions[i]}
			m.warnLocked(versions[i])
			m.recordLocked(slog.LevelInfo, "trial started", "version "+src.id, by)
		}
		m.trial.until = until
		m.settleLocked()
	}
	return nil
}

// base returns the first layer, which only Update shows.
func (m *Manager) base() poolgate.Config {
	var base poolgate.Config
	_ = m.gate.Update(func(c *poolgate.Config) { base = clone(*c) }) // nothing changes
	return base
}

// EndTrial rolls back the version on trial, if there is one.
func (m *Manager) EndTrial(by Author) error {
	if err := by.check(); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.unlock()
	for _, m := range m.managers {
		if m.trial != nil {
			m.recordLocked(slog.LevelWarn, "trial rolled back", "version "+m.trial.ID, by)
			m.trial = nil
			m.settleLocked()
		}
	}
	return nil
}

// Rollback returns to one of the last 32 versions, or with an empty id to the
// one before the present. It holds until the file changes or the process ends.
func (m *Manager) Rollback(id string, by Author) error {
	if err := by.check(); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.unlock()
	if id == "" {
		if id = m.current.Previous; m.trial != nil {
			id = m.current.ID
		}
	}
	v := m.versionLocked(id)
	switch {
	case id == "":
		return fmt.Errorf("a version before %s: %w", m.current.ID, ErrNotFound)
	case v == nil:
		return fmt.Errorf("version %.40q: %w", id, ErrNotFound)
	}
	return m.adoptAllLocked(v.content.source, by, true)
}

// Text returns a kept version as it was written.
func (m *Manager) Text(id string) (string, error) {
	m.mu.Lock()
	defer m.unlock()
	if v := m.versionLocked(id); v != nil {
		return v.content.text, nil
	}
	return "", fmt.Errorf("version %.40q: %w", id, ErrNotFound)
}
