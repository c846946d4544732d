package conns

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// session keeps one holder's settings and transaction from reaching the next.
type session struct {
	plain  string          // the latest statement that had no effects
	known  map[string]bool // settings that the server has been seen to know
	manual bool            // it has been without autocommit since its dial

	// These last until Tidy.
	touched bool
	saved   []dialect.Saved
	local   []string // set until the transaction ends, which hides their value
	left    []string // changed for good
	spoiled bool     // only closing the connection undoes what was done

	unsure bool // whether a transaction is open
	inTx   bool // for SQLite
}

// tidyTimeout limits the statements that follow a holder's last.
const tidyTimeout = 5 * time.Second

// MayAffect is a quick test of whether a statement needs Before.
func (c *Conn) MayAffect(query string) bool {
	if query == c.session.plain {
		return false
	}
	if c.Dialect().MayAffect(query) {
		return true
	}
	c.session.plain = query
	return false
}

// Before saves the settings that a statement is about to change. lone says that
// it was sent to the pool, whose user then means the change to last.
func (c *Conn) Before(ctx context.Context, query string, args []any, lone bool) dialect.Effects {
	s, policy := &c.session, c.pool.policy.Load()
	effects := c.Dialect().EffectsOf(query, args)
	s.unsure = s.unsure || effects.Transacts
	s.touched = s.touched || len(effects.Sets)+len(effects.SetsLocally) > 0
	// PostgreSQL does not list what a hook has set, so the hook must run again.
	if effects.ResetsAll && c.traits.Hooked && !lone && !policy.single {
		s.touched, s.spoiled = true, true
	}
	for _, name := range effects.Sets {
		switch {
		case policy.discardChanged, lone:
			s.left = append(s.left, name)
		case policy.single, s.spoiled, s.hasSaved(name):
		case effects.ReadsLast, s.hides(name):
			s.spoiled = true
		default:
			c.save(ctx, name)
		}
	}
	for _, name := range effects.SetsLocally {
		if !slices.Contains(s.local, name) {
			s.local = append(s.local, name)
		}
	}
	return effects
}

func (s *session) hasSaved(name string) bool {
	return slices.ContainsFunc(s.saved, func(saved dialect.Saved) bool { return saved.Name == name })
}

func (s *session) hides(name string) bool {
	return slices.Contains(s.local, name) || slices.Contains(s.local, dialect.Unnamed)
}

// The names come from the user's statements, so their number needs a bound.
const maxKnown = 1000

func (c *Conn) save(ctx context.Context, name string) {
	s := &c.session
	inTx := c.traits.Uncommitted == nil || c.traits.Uncommitted()
	saved, err := c.Dialect().Save(ctx, c.link, name, len(s.saved), inTx && !s.known[name])
	if err != nil {
		s.spoiled = true
		return
	}
	s.saved = append(s.saved, saved)
	if s.known == nil || len(s.known) >= maxKnown {
		s.known = map[string]bool{}
	}
	s.known[name] = saved.Exists
}

// Changed notes a change of a setting that the server has announced.
func (c *Conn) Changed(name string) {
	c.session.touched, c.session.left = true, append(c.session.left, name)
}

// Failed notes that a statement outside a transaction has failed. MySQL's error
// does not say whether a part of it has begun one.
func (c *Conn) Failed(query string) {
	c.session.unsure = c.session.unsure || c.Dialect().Database == dialect.MySQL && c.Dialect().IsCompound(query)
}

// WillUndo reports whether the holder has changed a setting that Tidy will put back.
func (c *Conn) WillUndo() bool { return len(c.session.saved) > 0 }

// DiscardsChanged reports whether Config.Conns.DiscardChanged is in force.
func (p *Pool) DiscardsChanged() bool { return p.policy.Load().discardChanged }

// Single reports whether the pool is meant to have one connection.
func (p *Pool) Single() bool { return p.policy.Load().single }

// LeftOpen reports whether the session is in a transaction, or has had
// autocommit turned off. pgx deals with that itself, by closing the connection.
func (c *Conn) LeftOpen() bool {
	s := &c.session
	if s.unsure {
		ctx, grace := c.WithGrace(context.Background(), time.Now().Add(tidyTimeout))
		if s.unsure = false; c.Dialect().Database == dialect.SQLite { // which refuses a second BEGIN
			s.inTx = c.link.Exec(ctx, "begin") != nil || c.link.Exec(ctx, "rollback") != nil
		} else if c.link.Exec(ctx, "DO 0") != nil {
			c.Discard()
		}
		grace.End()
	}
	return s.inTx || c.traits.Uncommitted != nil && !s.manual && c.Dialect() != dialect.Pgx && c.traits.Uncommitted()
}

// Tidy undoes what the holder of a sound connection has left in its session.
// If it cannot, it discards the connection. lease may be nil.
func (c *Conn) Tidy(lease *gate.Lease) {
	if c.session.unsure && c.Spent() { // it may be in the middle of something
		return
	}
	if open := c.LeftOpen(); (open || c.session.touched) && !c.Spent() && !c.undo(lease, open) {
		c.Discard()
	}
}

func (c *Conn) undo(lease *gate.Lease, open bool) bool {
	s := &c.session
	left, saved, sound := s.left, s.saved, !s.spoiled
	*s = session{plain: s.plain, known: s.known, manual: s.manual}
	if len(left) > 0 && lease != nil {
		discard := c.pool.DiscardsChanged()
		sound = sound && !discard
		slices.Sort(left)
		c.pool.Warn("setting "+lease.Site(), "poolgate: a connection came back with changed session settings; use SET LOCAL, or a connect hook",
			slog.String("settings", strings.Join(slices.Compact(left), ",")), slog.String("site", lease.Site()), slog.Bool("discarded", discard))
	}
	var undo []string
	if open {
		undo = []string{"rollback"}
	}
	if len(saved) > 0 {
		undo = append(undo, c.Dialect().Undo(saved)...)
	}
	if len(undo) == 0 || !sound {
		return sound
	}
	if c.Dialect() == dialect.Pgx && c.traits.Uncommitted != nil && c.traits.Uncommitted() {
		return false // as pgx would
	}
	ctx, grace := c.WithGrace(context.Background(), time.Now().Add(tidyTimeout))
	defer grace.End()
	for _, statement := range undo {
		if c.link.Exec(ctx, statement) != nil {
			return false
		}
	}
	return !c.LeftOpen() // autocommit may still be off
}
