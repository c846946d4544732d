package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/cmd/poolgate/internal/plan"
	"github.com/poolgate/poolgate/internal/diagnosis"
)

type severity string

const (
	critical severity = "critical" // work waits or fails because of it
	warning  severity = "warning"  // it will do harm under more load
	notice   severity = "notice"   // unusual, but it harms nothing now
)

type kind string

const (
	lockChain       kind = "lock_chain"
	leak            kind = "leak"
	idleInTx        kind = "idle_in_transaction"
	slowOperation   kind = "slow_operation"
	preparedInTx    kind = "prepared_statements"
	connectionStorm kind = "connection_storm"
	retries         kind = "retry_amplification"
	overPlan        kind = "over_plan"
	poolerFull      kind = "pgbouncer_pool_full"
	noHeadroom      kind = "no_admin_headroom"
	instanceTrouble kind = "instance_in_trouble"
)

// tier orders findings of one severity: causes, what multiplies a load, and
// then what runs out as a result.
func (k kind) tier() int {
	switch k {
	case connectionStorm, retries, overPlan:
		return 1
	case poolerFull, noHeadroom, instanceTrouble:
		return 2
	}
	return 0
}

type finding struct {
	Kind     kind     `json:"kind"`
	Severity severity `json:"severity"`
	Summary  string   `json:"summary"`
	Evidence []string `json:"evidence"`
	Next     string   `json:"next"`

	// weight is about how many sessions and callers it affects.
	weight float64
	// backends are those that a cause occupies, or that a shortage is of.
	backends []*inspect.Backend
	// shortage names what has run out, if that is the finding.
	shortage string
	// relief is the part of Next that frees what an idle cause occupies.
	relief string
	// diagnosis is set if the finding passes on that of some instances.
	diagnosis *diagnosis.Diagnosis
}

// tier ranks an instance's diagnosis as a result, since the server sees further.
func (f *finding) tier() int {
	if f.diagnosis != nil {
		return instanceTrouble.tier()
	}
	return f.Kind.tier()
}

func (f *finding) because(format string, args ...any) {
	f.Evidence = append(f.Evidence, fmt.Sprintf(format, args...))
}

const examples = 3

// show gives the first few backends as evidence.
func (f *finding) show(backends []*inspect.Backend) {
	for _, b := range backends[:min(len(backends), examples)] {
		f.because("%v", b)
	}
}

// exam is a sample, with its last snapshot and the figures that checks share.
type exam struct {
	*inspect.Snapshot
	window  inspect.Window
	rates   inspect.Totals
	seconds float64
	flow    inspect.Flow
	tooLong inspect.Seconds
	plan    *plan.Report
	// doubts are what a check could not settle.
	doubts []string
}

func newExam(w inspect.Window, tooLong time.Duration) *exam {
	e := &exam{Snapshot: w.Last(), window: w, flow: w.Flow(inspect.AllClasses), tooLong: inspect.Seconds(tooLong.Seconds())}
	e.rates, e.seconds = w.Rates()
	return e
}

func (e *exam) sources() []string {
	sources := []string{}
	if s := e.Server; s != nil {
		sources = append(sources, fmt.Sprintf("%s %s at %s (%d of %d connections)", s.Product, s.Version, s.Addr, s.Connections, s.Slots()))
	}
	for _, p := range e.Poolers {
		sources = append(sources, "PgBouncer at "+p.Addr)
	}
	if n := len(e.Instances); n > 0 {
		sources = append(sources, inspect.Count(n, "poolgate instance"))
	}
	return sources
}

// where returns the last snapshot's backends that match, longest in their state first.
func (e *exam) where(match func(*inspect.Backend) bool) []*inspect.Backend {
	found := slices.DeleteFunc(slices.Clone(e.Backends()), func(b *inspect.Backend) bool { return !match(b) })
	slices.SortStableFunc(found, func(a, b *inspect.Backend) int { return cmp.Compare(b.InState, a.InState) })
	return found
}

// ifGated returns advice that only a service with poolgate can follow, if one was seen.
func (e *exam) ifGated(advice string) string {
	if len(e.Instances) == 0 {
		return ""
	}
	return advice
}

// endIdlers returns the advice to end one program's idle sessions, if they are a
// third or more of the backends.
func (e *exam) endIdlers(backends []*inspect.Backend, choice string) string {
	n, flags := e.Server.Idlers(backends, choice, max(inspect.LeastIdle, e.tooLong))
	if n == 0 || 3*n < len(backends) {
		return ""
	}
	loss := "which loses no transaction"
	if choice == inspect.ChooseIdleInTx {
		loss = "if their uncommitted work may be lost"
	}
	return fmt.Sprintf("End %s of one program, %s: `poolgate incident %s`. ", inspect.Count(n, "idle session"), loss, flags)
}

// findings runs every check, and ranks the results.
func (e *exam) findings() []*finding {
	prepared := e.prepared()
	all := []*finding{e.lockChain(), e.unreadLocks(), e.leak(), e.pileUp(), e.idleInTx(), prepared, e.storm(), e.redials(), e.retries(prepared), e.overPlan(), e.headroom()}
	all = slices.Concat(all, e.slowStatements(), e.fullPoolers(), e.troubledInstances())
	all = slices.DeleteFunc(all, func(f *finding) bool { return f == nil })
	ranked := []*finding{}
	for _, f := range all {
		// The operation that an instance blames gives way to a cause on the server.
		if explained := f.shortage != "" && e.blame(f, all); !explained || f.Kind != slowOperation {
			ranked = append(ranked, f)
		}
	}
	order := []severity{critical, warning, notice}
	slices.SortStableFunc(ranked, func(a, b *finding) int {
		return cmp.Or(
			cmp.Compare(slices.Index(order, a.Severity), slices.Index(order, b.Severity)),
			cmp.Compare(a.tier(), b.tier()), cmp.Compare(b.weight, a.weight))
	})
	return ranked
}

// blame passes the gravity of a shortage on to each cause that occupies a third
// or more of what has run out. Only then are idle sessions worth ending.
func (e *exam) blame(shortage *finding, all []*finding) (explained bool) {
	for _, cause := range all {
		held := slices.DeleteFunc(slices.Clone(cause.backends), func(b *inspect.Backend) bool { return !slices.Contains(shortage.backends, b) })
		if cause.shortage != "" || len(held) == 0 || 3*len(held) < len(shortage.backends) {
			continue
		}
		if d := shortage.diagnosis; d != nil && d.Operation != "" {
			cause.Evidence = append(cause.Evidence, shortage.Evidence...)
			// The instance can keep the work from coming back, but cannot free another's lock.
			if cause.relief == "" && cause.Kind != lockChain && d.Kind != diagnosis.Timeouts {
				cause.relief, cause.Next = d.Next, d.Next
			}
		}
		if cause.relief == "" && (cause.Kind == idleInTx || cause.Kind == leak) {
			cause.relief = cmp.Or(e.endIdlers(held, inspect.ChooseIdleInTx), e.endIdlers(held, inspect.ChooseIdle))
			cause.Next = cause.relief + cause.Next
		}
		if explained = true; cause.Severity != critical && shortage.Severity != notice {
			cause.Severity = shortage.Severity
		}
		cause.weight += shortage.weight
		cause.because("It occupies %d of the %d connections in use of %s.", len(held), len(shortage.backends), shortage.shortage)
	}
	return explained
}

// group is the items that share a key.
type group[T any] struct {
	key   string
	items []T
}

// groupBy returns the largest groups first.
func groupBy[T any](items []T, key func(T) string) (groups []group[T]) {
	byKey := map[string][]T{}
	for _, item := range items {
		byKey[key(item)] = append(byKey[key(item)], item)
	}
	for _, k := range slices.Sorted(maps.Keys(byKey)) {
		groups = append(groups, group[T]{k, byKey[k]})
	}
	slices.SortStableFunc(groups, func(a, b group[T]) int { return cmp.Compare(len(b.items), len(a.items)) })
	return groups
}

// showSources gives the programs that have most of the backends as evidence.
func (f *finding) showSources(backends []*inspect.Backend, what string) {
	groups := groupBy(backends, (*inspect.Backend).Source)
	for _, g := range groups[:min(len(groups), examples)] {
		f.because("%d %s from %s", len(g.items), what, g.key)
	}
}
