package doctor

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
)

// raise answers "may I raise max_connections?".
type raise struct {
	// Answer is "yes", "no", "not_needed" or "unknown".
	Answer  string `json:"answer"`
	Summary string `json:"summary"`
	// To is the new max_connections, with a yes.
	To      int      `json:"to,omitempty"`
	Reasons []string `json:"reasons"`
	Lacking []string `json:"lacking"`

	objection string
}

func (r *raise) because(format string, args ...any) {
	r.Reasons = append(r.Reasons, fmt.Sprintf(format, args...))
}

func (r *raise) lack(fact string) { r.Lacking = append(r.Lacking, fact) }

// object keeps the first reason for a no.
func (r *raise) object(why string) {
	if r.objection == "" {
		r.objection = why
	}
}

func (e *exam) mayRaise(findings []*finding, memory inspect.Memory) raise {
	r := raise{Answer: "unknown", Summary: "That cannot be told from what was seen.", Reasons: []string{}, Lacking: []string{}}
	s := e.Server
	if s == nil {
		r.lack("everything about the server, which needs --dsn and a free connection")
		return r
	}
	r.because("Headroom: up to %d of %d connections were open, %d of them now idle.", e.peak(), s.Slots(), s.Count(inspect.Idle))
	for _, f := range findings {
		if f.Kind.tier() == 0 && f.Kind != preparedInTx && f.Severity == critical || f.Kind == connectionStorm {
			r.object("more connections would only feed this: " + f.Summary)
		}
	}
	if s.Count(inspect.Hidden) > 0 {
		r.lack("what the other roles' sessions do with their connections")
	}
	e.weighDuplicates(&r)
	ceiling := e.weighPools(&r)
	// Beyond what the pools can open, a tenth stays free for people and rollouts.
	wanted := max(ceiling, e.peak())
	extra := max(0, wanted+max(wanted/10, several)-s.Slots())
	weighMemory(&r, memory, max(0, ceiling-s.Connections)+max(wanted/10, several), ceiling > 0)

	switch pressed := 5*e.peak() >= 4*s.Slots() || e.rates.Refused > 0 || ceiling > s.Slots(); {
	case !pressed || ceiling > 0 && extra == 0 && e.rates.Refused == 0:
		r.Answer, r.Summary = "not_needed", "There is no need: the limit is not what holds work up."
	case r.objection != "":
		r.Answer, r.Summary = "no", "No: "+r.objection
	case len(r.Lacking) == 0 && extra > 0:
		r.Answer, r.To = "yes", s.MaxConnections+extra
		if r.Summary = fmt.Sprintf("Yes, to %d.", r.To); s.IsPostgres() {
			r.Summary += " It takes a restart, of the standbys first."
		}
	}
	return r
}

func (e *exam) weighDuplicates(r *raise) {
	running := e.window.Mean(func(s *inspect.Server) int { return s.Count(inspect.Running, inspect.Locked) })
	copies := e.window.Mean(func(s *inspect.Server) (n int) {
		seen := map[uint64]bool{}
		for _, b := range s.Backends {
			if b.Digest != 0 && b.Is(inspect.Running, inspect.Locked) && len(b.Query) > len("start transaction") {
				if seen[b.Digest] {
					n++
				}
				seen[b.Digest] = true
			}
		}
		return n
	})
	text := fmt.Sprintf("Duplicate work: of %s statements running on average, %s repeat another's text and values", inspect.Rate(running), inspect.Rate(copies))
	if len(e.Instances) > 0 {
		text += fmt.Sprintf("; %.0f%% of the instances' calls are retries", 100*e.repeatShare())
	} else {
		text += " (bound values and retries do not show without --admin)"
	}
	if r.because("%s.", text); copies >= 2 && 4*copies >= running || e.repeatShare() >= 0.25 {
		r.object("much of the work is duplicate. Stop the repeats, or cache the result, first.")
	}
}

// weighPools returns the most connections that clients would open, or 0 if
// nothing is known to stop them.
func (e *exam) weighPools(r *raise) (ceiling int) {
	s := e.Server
	more, open := e.unopened()
	switch {
	case e.plan != nil && s.Connections > planned(e.plan).Needed:
		r.object("clients already have more than the plan, so nothing known would stop them from taking the new slots too.")
		return 0
	case e.plan != nil:
		ceiling = planned(e.plan).Needed
	case open > 0 && 5*open >= 4*s.Connections:
		ceiling = s.Connections + more
	default:
		r.lack("how many connections the clients' pools would open, and so whether they would just refill it; give --plan, --admin or --pgbouncer")
		return 0
	}
	r.because("Refill: the pools stop at %d connections in all, and would fill any limit below that.", ceiling)
	for _, i := range e.Instances {
		if i.Limit < i.MaxConns {
			r.object(fmt.Sprintf("%s has measured that the database does no more work beyond %d of its connections.", i.Name(), i.Limit))
		}
	}
	return ceiling
}

// weighMemory leaves half of the free memory to the page cache.
func weighMemory(r *raise, m inspect.Memory, added int, bounded bool) {
	if m.PerBackend == 0 {
		r.lack("a backend's memory; give --backend-memory")
	}
	if m.Free == 0 {
		r.lack("the free memory on the server's machine; give --free-memory")
	}
	if m.PerBackend == 0 {
		return
	}
	text := fmt.Sprintf("Memory: a backend takes %s, and %s more for a sort or join", humanize.IBytes(m.PerBackend), humanize.IBytes(m.PerStatement))
	if m.Free > 0 {
		room := m.Free / 2 / (m.PerBackend + m.PerStatement)
		text += fmt.Sprintf("; half of the %s free holds %d more", humanize.IBytes(m.Free), room)
		if uint64(added) > room && bounded {
			r.object(fmt.Sprintf("the pools would just refill it: %d more are needed, and the memory holds %d. Shrink the pools instead.", added, room))
		} else if uint64(added) > room {
			r.object("the memory would not hold more backends.")
		}
	}
	r.because("%s.", text)
}
