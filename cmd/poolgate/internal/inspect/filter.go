package inspect

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/poolgate/poolgate/internal/diagnosis"
)

// Filter chooses backends by who they are. A nil list allows any name, and an
// empty name stands for none.
type Filter struct{ Databases, Users, Applications, Clients []string }

func allows(names []string, name string) bool { return names == nil || slices.Contains(names, name) }

// InDatabase reports whether the backend is in one of the databases.
func (f Filter) InDatabase(b *Backend) bool { return allows(f.Databases, b.Database) }

// FromSource reports whether the backend's user, application and client's host are allowed.
func (f Filter) FromSource(b *Backend) bool {
	return allows(f.Users, b.User) && allows(f.Applications, b.Application) && allows(f.Clients, Host(b.Client))
}

// The choices of poolgate incident that go by idleness.
const (
	ChooseIdle     = "idle"
	ChooseIdleInTx = "idle-in-tx"
)

// LeastIdle is the shortest idleness to go by. MySQL counts the ticks of a clock
// of whole seconds, so a session at work can show one.
const LeastIdle Seconds = 2

var listens = regexp.MustCompile(`(?i)^listen\b`)

// IdleAs reports whether the backend has been idle for so long, in the way that
// the choice names. One that is outside a transaction but holds a session lock
// or a lease, or listens, is at work.
func (b *Backend) IdleAs(choice string, atLeast Seconds) bool {
	if b.InState < atLeast || !b.Stoppable() {
		return false
	}
	if choice == ChooseIdleInTx {
		return b.Is(IdleInTx, Aborted)
	}
	return b.Is(Idle) && !b.txUnread && len(b.holds) == 0 && b.Holder == nil && !listens.MatchString(b.Query)
}

// Idlers finds the program that has most of the backends that are idle in that
// way. It returns their number, and the flags of poolgate incident that end them.
func (s *Server) Idlers(backends []*Backend, choice string, atLeast Seconds) (n int, flags string) {
	type program struct{ database, user, application string }
	var most []*Backend
	byProgram := map[program][]*Backend{}
	for _, b := range backends {
		if key := (program{b.Database, b.User, b.Application}); b.IdleAs(choice, atLeast) {
			if byProgram[key] = append(byProgram[key], b); len(byProgram[key]) > len(most) {
				most = byProgram[key]
			}
		}
	}
	if len(most) == 0 {
		return 0, ""
	}
	flags = fmt.Sprintf("--terminate %s --idle-for %v --database=%s --user=%s", choice, atLeast.Duration(), diagnosis.ShellWord(most[0].Database), diagnosis.ShellWord(most[0].User))
	if s.IsPostgres() {
		flags += " --application=" + diagnosis.ShellWord(most[0].Application)
	}
	// Where one host has most of them, the program's other hosts are spared.
	hosts := map[string]int{}
	for _, b := range most {
		hosts[Host(b.Client)]++
	}
	for host, n := range hosts {
		if 2*n > len(most) {
			return n, flags + " --client=" + diagnosis.ShellWord(host)
		}
	}
	return len(most), flags
}
