package admin

import (
	"fmt"
	"math"
	"strings"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

// Waits shorter than this are no bottleneck, however short the holds.
const noticeableWait = adminapi.Seconds(0.005)

// pressure is what the pool's load costs, leaving out what an operator chose.
type pressure struct {
	refused adminapi.Counts[float64]
	waiting int
	queuing bool
	// harmful is false while only Batch and Monitor are affected, or nothing fails.
	harmful bool
	paused  []string
}

func pressureOf(s *adminapi.Status) pressure {
	p := pressure{refused: adminapi.Counts[float64]{}}
	for _, c := range s.Classes {
		if c.Paused {
			p.paused = append(p.paused, string(c.Name))
			continue
		}
		refused := 0.0
		for _, counts := range []adminapi.Counts[float64]{c.Recent.Refused, c.Recent.WouldRefuse} {
			for reason, n := range counts {
				if reason != poolgate.ReasonBlocked && reason != poolgate.ReasonPaused {
					p.refused[reason] += n
					refused += n
				}
			}
		}
		stuck := c.Waiting > 0 && c.Recent.Goodput == 0
		p.waiting += c.Waiting
		p.queuing = p.queuing || stuck || c.Waiting > 0 && c.Recent.Wait.Mean > noticeableWait
		p.harmful = p.harmful || (refused > 0 || stuck) && c.Name != poolgate.Batch && c.Name != poolgate.Monitor
	}
	return p
}

// diagnose names the first cause that fits, from the database inwards.
func diagnose(s *adminapi.Status) adminapi.Bottleneck {
	p := pressureOf(s)
	b, found := outage(s)
	switch {
	case found:
		b.Level = "trouble"
	case p.queuing || p.refused.Sum() > 0:
		if b = crowding(s, p); p.harmful {
			b.Level = "trouble"
		}
		b.Sentence += " " + cost(s, p)
	default:
		b = calm(s, p)
	}
	return b
}

func finding(kind, next, format string, args ...any) adminapi.Bottleneck {
	return adminapi.Bottleneck{Level: "notice", Kind: kind, Sentence: fmt.Sprintf(format, args...), Next: next}
}

func outage(s *adminapi.Status) (adminapi.Bottleneck, bool) {
	tripped := s.Conns.Breaker == poolgate.BreakerOpen
	switch {
	case s.Conns.LastDialError != "" && (tripped || s.Recent.Refused[poolgate.ReasonUnavailable] > 0):
		return finding(adminapi.Unreachable, "Check the server and the network. The pool keeps probing and recovers by itself.",
			"The database is not taking connections: %s.", s.Conns.LastDialError), true
	case tripped:
		return finding(adminapi.BreakerOpen, "Unless an override holds it open, it lets work back in gradually.",
			"The circuit breaker is open, so work is refused at once."), true
	case s.Draining:
		return finding(adminapi.Draining, "", "This instance is draining: new work is refused, and %s still in use.", count(s.Running, "connection is", "connections are")), true
	}
	return adminapi.Bottleneck{}, false
}

func leak(s *adminapi.Status) adminapi.Bottleneck {
	h := s.Holders[0]
	b := finding(adminapi.Leak, "Look there for rows that are not closed or a transaction that is not ended. A class's max_hold takes such connections back.",
		"%d of %d connections look leaked; the oldest was taken %s ago by %s.", s.Leaks, s.Limit, h.Age, h.Site)
	b.Operation = h.Operation
	return b
}

func crowding(s *adminapi.Status, p pressure) adminapi.Bottleneck {
	switch top := p.refused.Top(); {
	case s.Leaks > 0 && 4*s.Leaks >= s.Limit:
		return leak(s)
	case top == poolgate.ReasonConnecting || s.Conns.Connecting > 0 && 2*s.Conns.Connecting >= s.Running:
		return finding(adminapi.Connecting, "Open connections ahead of need with conns.min or a phase.", "Connections are slow to open.")
	case top == poolgate.ReasonDeadlock:
		return finding(adminapi.Application, "The refusal's error names both call sites. Pass the transaction down instead.",
			"Code asks for a second connection while it holds one.")
	case top == poolgate.ReasonInFlight:
		return finding(adminapi.Capped, "", "The middleware's bound on requests in flight is reached.")
	}
	if b, ok := capped(s); ok {
		return b
	}
	if b, ok := culprit(s); ok {
		return b
	}
	if s.Limit < s.MaxConns {
		return finding(adminapi.Database, "A larger pool will not help. Cut the load or make the queries cheaper.",
			"The database is the bottleneck: beyond %d connections it only gets slower.", s.Limit)
	}
	if s.Running < s.Limit && 2*held(&s.Usage) < float64(s.Limit) {
		return finding(adminapi.Capped, "See which class and operation wait or are refused.",
			"The pool has room: a burst has passed, or work is held back by a reserve or a limit of its own.")
	}
	return finding(adminapi.PoolFull, "Pause work that can wait, or resize the pool if the database has room.",
		"The pool is full: the work arriving would keep %.0f connections busy, and there are %d.", max(s.Demand, float64(s.Limit)), s.Limit)
}

// capped finds a cap that most of the waiters are behind while the pool has room.
func capped(s *adminapi.Status) (adminapi.Bottleneck, bool) {
	binds := func(u *adminapi.Usage, limit int) bool {
		return limit > 0 && u.Running >= limit && s.Running < s.Limit &&
			2*u.Waiting >= s.Waiting && 2*u.Recent.Refused.Sum() >= s.Recent.Refused.Sum()
	}
	const next = "Raise the cap if this work should go faster."
	for _, op := range s.Operations {
		if binds(&op.Usage, op.MaxConns) {
			return finding(adminapi.Capped, next, "The pool has room, but %q is at its cap of %d.", op.Name, op.MaxConns), true
		}
	}
	for _, c := range s.Classes {
		if !c.Paused && binds(&c.Usage, c.MaxConns) {
			return finding(adminapi.Capped, next, "The pool has room, but the class %s is at its cap of %d.", c.Name, c.MaxConns), true
		}
	}
	return adminapi.Bottleneck{}, false
}

// culprit finds an operation that holds much of the pool because of how it
// works, and not only because it is common.
func culprit(s *adminapi.Status) (adminapi.Bottleneck, bool) {
	for _, op := range s.Operations {
		conns, hold := min(held(&op.Usage), float64(s.Limit)), op.Recent.Hold.Mean
		// The gate may already keep it small, by refusing it.
		if 4*conns < float64(s.Limit) && (op.Running == 0 || 2*op.Recent.Refused.Sum() <= s.Recent.Refused.Sum()) {
			continue
		}
		var b adminapi.Bottleneck
		holds := fmt.Sprintf("%q has been holding %.0f of %d connections", op.Name, math.Ceil(conns-0.5), s.Limit)
		switch {
		// A gate with no pool sees no SQL at all.
		case op.Recent.SQL.Mean > 0 && op.Recent.SQL.Mean < hold/2 && hold > noticeableWait:
			b = finding(adminapi.Application, "Cap it for now, and move the other work out of its transaction.",
				"%s and spends %.0f%% of that time outside SQL.", holds, 100*(1-op.Recent.SQL.Mean/hold))
		case hold == 0:
			b = finding(adminapi.SlowWork, "Look for a lock or a slow plan with poolgate top, or block the operation.",
				"%s and has finished nothing in %s.", holds, s.Window)
		case hold > 4*s.Recent.Hold.P50:
			b = finding(adminapi.SlowWork, "Cap or block it, or look for a lock or a slow plan with poolgate top.",
				"%s, for %s each time where most work takes %s.", holds, hold, s.Recent.Hold.P50)
		default:
			continue
		}
		b.Operation = op.Name
		return b, true
	}
	return adminapi.Bottleneck{}, false
}

func cost(s *adminapi.Status, p pressure) string {
	verb := "refused"
	if s.Mode != poolgate.Enforce {
		verb = "timing out or would be refused"
	}
	switch refused := p.refused.Sum(); {
	case refused >= 1.5:
		return fmt.Sprintf("Each second, %.0f calls are %s.", refused, verb)
	case refused > 0:
		return fmt.Sprintf("A few calls are %s.", verb)
	}
	return "Now " + count(p.waiting, "call is", "calls are") + " waiting."
}

func calm(s *adminapi.Status, p pressure) adminapi.Bottleneck {
	inUse := fmt.Sprintf("%.0f of %d connections in use", min(math.Ceil(held(&s.Usage)), float64(s.Limit)), s.Limit)
	switch {
	case s.Leaks > 0:
		return leak(s)
	case len(p.paused) > 0:
		return finding(adminapi.Operator, "", "Only paused work (%s) is held back; the rest flows, with %s.", strings.Join(p.paused, ", "), inUse)
	case s.Recent.Refused[poolgate.ReasonBlocked] > 0:
		return finding(adminapi.Operator, "", "Only blocked work is refused; the rest flows, with %s.", inUse)
	}
	b := finding(adminapi.None, "", "No bottleneck: %s, and nothing is refused.", inUse)
	b.Level = "ok"
	return b
}

func count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprintf("%d %s", n, many)
}
