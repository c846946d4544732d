package poolgate

import (
	"cmp"
	"strings"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// policy is a Config made ready for use. It never changes.
type policy struct {
	Config
	maxConns int  // Config.MaxConns, or a fleet's share if that is less
	objects  bool // it refuses some work whatever the load
	breaks   bool // the gate has a part in the breaker
	classes  map[Class]*classPolicy
	sched    sched.Policy
}

type classPolicy struct {
	ClassConfig
	name  Class
	state *sched.Class // passed on from one policy to the next
}

func newPolicy(cfg Config, share int, previous *policy) *policy {
	p := &policy{Config: cfg.withDefaults(), classes: map[Class]*classPolicy{}}
	if p.maxConns = p.MaxConns; share >= 0 {
		p.maxConns = min(p.maxConns, share)
	}
	p.objects = p.Draining || p.RetriesFrozen || len(p.Operations) > 0
	p.breaks = p.Breaker.active() && p.Mode != Off
	p.sched = sched.Policy{
		Limit: p.maxConns, MaxQueue: p.MaxQueue, Passive: !p.enforcing(),
		Classes: map[*sched.Class]sched.ClassPolicy{}, FirstKeys: map[string]int{},
	}
	for name, op := range p.Operations {
		p.sched.FirstKeys[name] = op.MaxConns
	}
	for name := range builtinPriority {
		p.addClass(name, previous)
	}
	for name := range p.Classes {
		p.addClass(name, previous)
	}
	return p
}

func (p *policy) addClass(name Class, previous *policy) {
	if p.classes[name] != nil {
		return
	}
	c := &classPolicy{ClassConfig: p.Classes[name], name: name, state: &sched.Class{Name: string(name)}}
	if previous != nil && previous.classes[name] != nil {
		c.state = previous.classes[name].state
	}
	c.Priority = cmp.Or(c.Priority, builtinPriority[name], builtinPriority[Default])
	c.MaxWait = cmp.Or(c.MaxWait, p.MaxWait)
	if name == Monitor && c.MaxConns == 0 {
		c.MaxConns = max(1, p.maxConns/10, c.Reserve)
	}
	p.classes[name] = c
	p.sched.Classes[c.state] = sched.ClassPolicy{Priority: c.Priority, Reserve: c.Reserve, Cap: c.MaxConns, Paused: c.Paused, MaxWait: c.MaxWait}
}

func (p *policy) enforcing() bool { return p.Mode == Enforce }

func (p *policy) class(name Class) *classPolicy {
	if c := p.classes[name]; c != nil {
		return c
	}
	return p.classes[Default]
}

// classOfStack applies Config.Callers to the functions of a call stack.
func (p *policy) classOfStack(functions []string) *classPolicy {
	for _, function := range functions {
		longest, class := -1, Default
		for prefix, c := range p.Callers {
			if len(prefix) > longest && strings.HasPrefix(function, prefix) {
				longest, class = len(prefix), c
			}
		}
		if longest >= 0 {
			return p.class(class)
		}
	}
	return p.classes[Default]
}
