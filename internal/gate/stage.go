package gate

import (
	"slices"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// Staged is a refusal that a test has asked for.
type Staged struct {
	// Operation is matched as an entry of Config.Operations is. Empty means the next call, and only that one.
	Operation string
	Reason    sched.Reason

	refused int // guarded by the gate's mu
}

// Stage refuses calls until undo is called, which returns how many it refused.
func (g *Gate) Stage(s *Staged) (undo func() int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.staged = append(g.staged, s)
	return func() int {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.staged = slices.DeleteFunc(g.staged, func(other *Staged) bool { return other == s })
		return s.refused
	}
}

func (g *Gate) stagedLocked(l *Lease) sched.Reason {
	for _, s := range g.staged {
		if s.Operation == "" && s.refused == 0 || slices.Contains(l.site.names(l.name()), s.Operation) {
			s.refused++
			return s.Reason
		}
	}
	return sched.None
}

// CodeOf returns the reason whose error matches.
func (g *Gate) CodeOf(matches func(error) bool) (sched.Reason, bool) {
	for code := sched.None + 1; code < CodeCount; code++ {
		if matches(g.policy.Load().Error(&Refusal{Reason: code})) {
			return code, true
		}
	}
	return sched.None, false
}
