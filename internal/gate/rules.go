package gate

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// Rule converts to poolgate.Rule.
type Rule struct{ Section, Name string }

const operationsSection, callersSection = "operations", "callers"

// ruleUse says what a rule has done since it was set. It passes from one policy
// to the next, and the gate's mu guards it.
type ruleUse struct {
	since           sched.Time // when the inspector first saw it
	matched, warned bool
}

// A rule is logged once the gate has worked for this long without a call that it
// matches. Much sooner, and every rule for an hourly page would be logged at each start.
const unmatchedAfter = 5 * time.Minute

func (p *policy) addRule(rule Rule, previous *policy) {
	if p.rules[rule] = new(ruleUse); previous != nil && previous.rules[rule] != nil {
		p.rules[rule] = previous.rules[rule]
	}
}

// limits is what Config.Operations says of the calls from one site that have one name and class.
type limits struct {
	name  string
	under *Class // belongs to one policy

	cap     sched.Key
	blocked bool
	class   *Class // under, with the operation's time limits in place of its own
}

// names lists what a rule may call a call from s that has this name.
func (s *site) names(name string) []string {
	return []string{name, s.Short, s.Function, path.Base(s.Function), s.Outer, s.Name}
}

// limitsUnder needs mu. Each limit comes from the rule with the name that the
// work was given, or else is the tightest among the spellings of its function,
// so that neither a broader rule nor an older spelling hides one.
func (s *site) limitsUnder(p *policy, name string, class *Class) *limits {
	l := &s.limits
	if l.under == class && l.name == name {
		return l
	}
	*l = limits{name: name, under: class, class: class}
	var wait, statement time.Duration
	var given OperationConfig
	for _, key := range s.names(name) {
		rule, ok := p.Operations[key]
		if !ok {
			continue
		}
		p.rules[Rule{operationsSection, key}].matched = true
		if key == name && name != clip(s.Name) {
			given = rule
		}
		if limit := cmp.Or(given.MaxConns, tighter(l.cap.Limit, rule.MaxConns)); l.cap.Limit == 0 || limit != l.cap.Limit {
			l.cap = sched.Key{Name: key, Limit: limit}
		}
		l.blocked = l.blocked || rule.Blocked
		wait = cmp.Or(given.MaxWait, tighter(wait, rule.MaxWait))
		statement = cmp.Or(given.MaxStatement, tighter(statement, rule.MaxStatement))
	}
	if wait > 0 || statement > 0 {
		l.class = new(*class)
		l.class.MaxWait, l.class.MaxStatement = cmp.Or(wait, class.MaxWait), cmp.Or(statement, class.MaxStatement)
	}
	return l
}

// tighter takes zero as no limit.
func tighter[T int | time.Duration](a, b T) T { return min(cmp.Or(a, b), cmp.Or(b, a)) }

// unmatchedLocked returns the rules that have matched no call.
func (p *policy) unmatchedLocked() []Rule {
	rules := slices.DeleteFunc(slices.Collect(maps.Keys(p.rules)), func(r Rule) bool { return p.rules[r].matched })
	slices.SortFunc(rules, func(a, b Rule) int { return cmp.Or(cmp.Compare(a.Section, b.Section), cmp.Compare(a.Name, b.Name)) })
	return rules
}

// warnUnmatchedLocked logs each rule that has long matched nothing, once.
func (g *Gate) warnUnmatchedLocked(now sched.Time) {
	p := g.policy.Load()
	for rule, use := range p.rules {
		use.since = cmp.Or(use.since, now)
		if !use.matched && !use.warned && now-use.since >= unmatchedAfter && !p.off() && g.inspector.mayReport(now) {
			use.warned = true
			go p.Logger().Warn("poolgate: a rule has matched no call; check its name against the operations in the stats",
				"section", rule.Section, "name", rule.Name)
		}
	}
}
