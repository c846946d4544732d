package doctor

import (
	"fmt"
	"slices"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/internal/diagnosis"
)

const (
	// several sessions doing the same are no longer one person's report.
	several = 3
	// crowd is the mean number of sessions at which brief waits add up to a fault.
	crowd = 5
	// mostNamed sessions still make a command that can be read.
	mostNamed = 20
)

// crowded reports whether many of the busy sessions were in the states, all
// through the sample.
func (e *exam) crowded(states ...inspect.State) (mean float64, ok bool) {
	mean = e.window.Mean(func(s *inspect.Server) int { return s.Count(states...) })
	busy := e.window.Mean(func(s *inspect.Server) int { return len(s.Backends) - s.Count(inspect.Idle, inspect.Hidden) })
	return mean, mean >= crowd && 2*mean >= busy
}

func (e *exam) lockChain() *finding {
	mean, hot := e.crowded(inspect.Locked)
	// MySQL counts whole seconds, so a wait that has only just reached the limit may be a second short of it.
	roots := slices.DeleteFunc(e.window.Roots(), func(root inspect.Root) bool { return !hot && root.Lasted <= e.tooLong })
	// The last sample of a hot lock may fall between two of its brief holders.
	for n := len(e.window) - 1; hot && len(roots) == 0 && n > 0; n-- {
		if roots = e.window[:n].Roots(); len(roots) > 0 && roots[0].Watched >= e.tooLong/4 {
			return nil // a long hold that has ended
		}
	}
	if len(roots) == 0 {
		return nil
	}
	// A leader is named only if nothing else blocks.
	others := slices.DeleteFunc(slices.Clone(roots), func(root inspect.Root) bool { return root.Leads(e.tooLong) })
	leaders := len(others) == 0
	if !leaders {
		roots = others
	}
	f := &finding{Kind: lockChain, Severity: critical}
	waiters := map[*inspect.Backend]bool{}
	for i, root := range roots {
		for _, b := range root.Behind {
			waiters[b] = true
		}
		if i < examples {
			f.because("Root blocker: %v", root.Backend)
			f.because("%d behind it; it has blocked others for %v. One is %v", root.Blocks, root.Lasted, root.Behind[0])
		}
	}
	f.backends = e.where(func(b *inspect.Backend) bool {
		return waiters[b] || slices.ContainsFunc(roots, func(root inspect.Root) bool { return root.Backend == b })
	})
	f.weight = float64(max(len(f.backends), len(waiters)))
	f.Summary = fmt.Sprintf("A lock chain: %s behind %s.", inspect.Count(len(waiters), "session"), inspect.Count(len(roots), "root blocker"))
	if hot && roots[0].Stoppable() && roots[0].Watched < e.tooLong/4 {
		f.Summary = fmt.Sprintf("A hot lock: %s sessions wait their turn on average.", inspect.Rate(mean))
		f.Next = "The holder keeps changing, so cancelling will not help. Take the lock last in its transaction, and let fewer callers ask for it at once" +
			e.ifGated(" (poolgate ctl cap-operation)") + "."
		return f
	}
	f.Next = e.unblock(f, roots)
	// Many waiters behind busy holders are more likely work that locks by key.
	if leaders && (len(waiters) < several || !slices.ContainsFunc(roots, func(root inspect.Root) bool { return !root.Is(inspect.Idle) })) {
		f.Severity, f.Next = notice, "Do nothing if these are leaders and their standbys. "+f.Next
	}
	return f
}

// unblock returns the advice that frees the worst root's waiters, from that root
// and from any other that they also wait for.
func (e *exam) unblock(f *finding, roots []inspect.Root) string {
	worst := map[uint64]bool{}
	for _, b := range roots[0].Behind {
		worst[b.ID] = true
	}
	stops := inspect.Remedies(slices.DeleteFunc(slices.Clone(roots), func(root inspect.Root) bool {
		return !slices.ContainsFunc(root.Behind, func(b *inspect.Backend) bool { return worst[b.ID] })
	}))
	for _, stop := range stops[:min(len(stops), examples)] {
		f.because("To %s, since %s: %v", stop.How, stop.Why, stop.Backend)
	}
	switch root := roots[0]; {
	case len(stops) > 0:
		return fmt.Sprintf("If that work may be lost: `poolgate incident %s`. Then give the waiters a lock timeout, migrations above all.", inspect.Flags(stops))
	case root.Unseen != "":
		suspects := e.where(func(b *inspect.Backend) bool { return b.State != inspect.Locked && b.InTx >= root.LongestWait })
		for _, b := range suspects[:min(len(suspects), examples)] {
			f.because("Its transaction is old enough to be the holder: %v", b)
		}
		return "The holder cannot be seen: " + root.Unseen + "."
	case root.Internal != "":
		return "The holder is the server's own " + root.Internal + ". Wait for it to end."
	}
	return "This role cannot see what the holder does. Run this again as one that has pg_monitor."
}

// unreadLocks is lockChain where the server's queues are too long to read.
func (e *exam) unreadLocks() *finding {
	if e.Server == nil || e.Server.UnreadWaits == 0 {
		return nil
	}
	f := &finding{
		Kind: lockChain, Severity: critical, weight: float64(e.Server.UnreadWaits),
		Summary: fmt.Sprintf("A lock chain: %d sessions wait for row locks.", e.Server.UnreadWaits),
		Next:    "Shrink the pools or lower innodb_lock_wait_timeout; with a shorter queue this names the root blocker. SHOW ENGINE INNODB STATUS lists the open transactions.",
	}
	f.show(e.where(func(b *inspect.Backend) bool { return b.State == inspect.Running }))
	return f
}

func leaked(b *inspect.Backend) bool { return b.Holder != nil && b.Holder.Leaked }

func (e *exam) idleInTx() *finding {
	mean, crowded := e.crowded(inspect.IdleInTx, inspect.Aborted)
	idle := e.where(func(b *inspect.Backend) bool {
		return b.Is(inspect.IdleInTx, inspect.Aborted) && !leaked(b) && (crowded || b.InState >= e.tooLong)
	})
	if len(idle) == 0 {
		return nil
	}
	f := &finding{
		Kind: idleInTx, Severity: notice, backends: idle, weight: float64(len(idle)),
		Summary: fmt.Sprintf("Idle in transaction: %s, the longest for %v.", inspect.Count(len(idle), "session"), idle[0].InState),
	}
	bound := "idle_in_transaction_session_timeout"
	if !e.Server.IsPostgres() {
		bound = "wait_timeout or, on MariaDB, idle_transaction_timeout"
	}
	f.Next = "Make the code end its transaction before it waits for anything else, and bound it with " + bound + e.ifGated(", or with a class's max_hold") + "."
	const minute = 60 // by then it holds up vacuum or purge
	blocks := slices.ContainsFunc(e.Locks(), func(root *inspect.Lock) bool { return slices.Contains(idle, root.Backend) })
	if blocks || len(idle) >= several || idle[0].InState >= minute {
		f.Severity = warning
	}
	if f.show(idle); crowded {
		f.because("%s sessions were in that state on average, half or more of the busy ones.", inspect.Rate(mean))
	}
	return f
}

func (e *exam) leak() *finding {
	var holders []inspect.Holder
	total, waiting, relief := 0, 0, ""
	for _, i := range e.Instances {
		for _, h := range i.Holders {
			if h.Leaked {
				holders = append(holders, inspect.Holder{Instance: i.Name(), Holder: h})
			}
		}
		if total += i.Leaks; i.Bottleneck.Kind == diagnosis.Leak && severityOf(i.Bottleneck) == critical {
			waiting, relief = waiting+max(1, i.Waiting), i.Bottleneck.Next
		}
	}
	if len(holders) == 0 {
		return nil
	}
	f := &finding{
		Kind: leak, Severity: warning, backends: e.where(leaked), weight: float64(total + waiting),
		Summary: fmt.Sprintf("A leak: %s taken from a pool and left unused.", inspect.Count(total, "connection")),
		Next:    "Close the rows or end the transaction at that call site; poolgate vet finds such paths. Until then a class's max_hold takes the connections back.",
	}
	if waiting > 0 {
		f.Severity, f.relief, f.Next = critical, relief, relief+" poolgate vet finds such paths."
	}
	groups := groupBy(holders, func(h inspect.Holder) string { return h.Site })
	for _, g := range groups[:min(len(groups), examples)] {
		f.because("%d taken by %s, such as on %s: %s for %v", len(g.items), g.key, g.items[0].Instance, g.items[0].State, g.items[0].Age)
	}
	return f
}

// pileUp is a leak as the server sees it: all through the sample one program
// opens connections, and never comes back to the earlier ones.
func (e *exam) pileUp() *finding {
	servers := e.window.Servers()
	if e.Server == nil || len(servers) < 4 {
		return nil
	}
	arrived := map[uint64]int{} // in which third of the sample, or -1 for before it
	for i, s := range slices.Backward(servers) {
		for _, b := range s.Backends {
			if arrived[b.ID] = -1; i > 0 {
				arrived[b.ID] = 3 * (i - 1) / (len(servers) - 1)
			}
		}
	}
	unused := e.where(func(b *inspect.Backend) bool {
		third := arrived[b.ID]
		return third >= 0 && b.Holder == nil && !b.Pooled && b.Is(inspect.Idle, inspect.IdleInTx) && float64(b.InState) >= e.seconds*float64(2-third)/3-0.5
	})
	for _, g := range groupBy(unused, (*inspect.Backend).Source) {
		var thirds [3]int
		for _, b := range g.items {
			thirds[arrived[b.ID]]++
		}
		if len(g.items) < crowd || slices.Min(thirds[:]) == 0 {
			continue
		}
		f := &finding{
			Kind: leak, Severity: warning, Summary: "A likely leak: " + g.key + " keeps opening connections that it does not use again.",
			backends: e.where(func(b *inspect.Backend) bool { return b.Source() == g.key && b.Is(inspect.Idle, inspect.IdleInTx) }),
			Next:     "Look where that program runs this statement for rows, a transaction or a whole pool that is never closed, and cap its pool.",
		}
		f.weight = float64(len(f.backends))
		f.because("%d opened at a steady pace in %.1fs and went idle; it now has %d idle.", len(g.items), e.seconds, len(f.backends))
		f.show(g.items)
		return f
	}
	return nil
}

// slowStatements finds statements that run long, and ones that take a tenth of
// that but keep a crowd of sessions busy.
func (e *exam) slowStatements() (found []*finding) {
	// The same text is often quick with other values, or from another program.
	slow := func(b *inspect.Backend) bool {
		return b.State == inspect.Running && b.Query != "" && b.InState >= e.tooLong/10
	}
	operation := func(b *inspect.Backend) string { return b.Query + "\x00" + b.User + "\x00" + b.Application }
	var seen []*inspect.Backend
	servers := e.window.Servers()
	for _, s := range servers {
		for _, b := range s.Backends {
			if slow(b) && s.UnreadWaits == 0 {
				seen = append(seen, b)
			}
		}
	}
	for _, g := range groupBy(seen, operation) {
		var longest inspect.Seconds
		for _, b := range g.items {
			longest = max(longest, b.InState)
		}
		copies := float64(len(g.items)) / float64(len(servers))
		if longest < e.tooLong && copies < crowd || len(found) == examples {
			continue
		}
		f := &finding{
			Kind: slowOperation, Severity: notice, weight: copies, Summary: "A slow operation: " + g.items[0].Query,
			backends: e.where(func(b *inspect.Backend) bool { return slow(b) && operation(b) == g.key }),
			Next:     "Read its plan. Meanwhile " + e.ifGated("cap it (poolgate ctl cap-operation), ") + "give it a statement timeout, or stop it with poolgate incident --cancel.",
		}
		var stops []inspect.Stop
		for _, b := range f.backends {
			if b.Stoppable() {
				stops = append(stops, b.Stop(inspect.Cancel))
			}
		}
		// Brief statements are over before anyone can name them.
		if len(stops) > 0 && len(stops) <= mostNamed && f.backends[0].InState >= e.tooLong {
			f.Next = "If that work may be lost: `poolgate incident " + inspect.Flags(stops) + "`. Then read its plan, and give it a statement timeout" +
				e.ifGated(" or a cap (poolgate ctl cap-operation)") + "."
		}
		if max(copies, float64(len(f.backends))) >= several {
			f.Severity = warning
		}
		f.because("%s running at once on average, for up to %v.", inspect.Rate(copies), longest)
		if f.show(f.backends); len(f.backends) == 0 {
			f.show(g.items[len(g.items)-1:])
		}
		found = append(found, f)
	}
	return found
}
