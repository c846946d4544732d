package gate

import (
	"context"
	"log/slog"
	"strings"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

// Config is the engine's part of a valid poolgate.Config, which explains the
// fields. Every default is filled in, except the cap of the monitor class.
type Config struct {
	MaxConns, MaxQueue      int
	Enforce, Observe        bool // neither is set in the mode off
	Classes                 map[string]ClassConfig
	Callers                 map[string]string
	Operations              map[string]OperationConfig
	Draining, RetriesFrozen bool
	LeakAfter               time.Duration
	Breaker                 BreakerConfig

	// These are called without the gate's lock. Only OnWait may be nil.
	Logger func() *slog.Logger
	Report func(message string, h Holder)
	Error  func(*Refusal) error // makes the error that a refused caller gets
	OnWait func(ctx context.Context, class, operation string, waited time.Duration, why sched.Why, refusal error)
}

// ClassConfig converts to and from poolgate.ClassConfig.
type ClassConfig struct {
	Priority, Reserve, MaxConns            int
	MaxWait, MaxStatement, MaxHold, Margin time.Duration
	Paused                                 bool
}

// OperationConfig converts to and from poolgate.OperationConfig.
type OperationConfig struct {
	MaxConns              int
	Blocked               bool
	MaxWait, MaxStatement time.Duration
}

// The built-in classes that have rules of their own.
const adminClass, defaultClass, monitorClass = "admin", "default", "monitor"

// policy is a Config made ready for use. It never changes.
type policy struct {
	Config
	maxConns  int  // Config.MaxConns, or a fleet's share if that is less
	restricts bool // it refuses some work whatever the load
	breaks    bool // the breaker on waits is in use, or forced open
	classes   map[string]*Class
	rules     map[Rule]*ruleUse
	sched     sched.Policy
}

// Class is a class under one policy. It never changes.
type Class struct {
	ClassConfig
	Name  string
	state *sched.Class // passed on from one policy to the next
}

// Class returns the class that work with this name falls in. It takes no lock.
func (g *Gate) Class(name string) *Class { return g.policy.Load().class(name) }

// Cap returns the most real connections that the gate's pools may have together.
func (g *Gate) Cap() int { return g.policy.Load().maxConns }

func newPolicy(cfg Config, share int, previous *policy) *policy {
	p := &policy{Config: cfg, classes: map[string]*Class{}, rules: map[Rule]*ruleUse{}}
	if p.maxConns = p.MaxConns; share >= 0 {
		p.maxConns = min(p.maxConns, share)
	}
	p.restricts = p.Draining || p.RetriesFrozen || len(p.Operations) > 0
	p.breaks = (p.Breaker.ForcedOpen || p.Breaker.Wait > 0) && !p.off()
	p.sched = sched.Policy{
		Limit: p.maxConns, MaxQueue: p.MaxQueue, Passive: !p.Enforce,
		Classes: map[*sched.Class]sched.ClassPolicy{}, FirstKeys: map[string]int{},
	}
	for name, op := range p.Operations {
		p.sched.FirstKeys[name] = op.MaxConns
		p.addRule(Rule{operationsSection, name}, previous)
	}
	for prefix := range p.Callers {
		p.addRule(Rule{callersSection, prefix}, previous)
	}
	for name, config := range p.Classes {
		c := &Class{ClassConfig: config, Name: name, state: &sched.Class{Name: name}}
		if previous != nil && previous.classes[name] != nil {
			c.state = previous.classes[name].state
		}
		if name == monitorClass && c.MaxConns == 0 {
			c.MaxConns = max(1, p.maxConns/10, c.Reserve)
		}
		p.classes[name] = c
		p.sched.Classes[c.state] = sched.ClassPolicy{Priority: c.Priority, Reserve: c.Reserve, Cap: c.MaxConns, Paused: c.Paused}
	}
	return p
}

func (p *policy) off() bool { return !p.Enforce && !p.Observe }

func (p *policy) class(name string) *Class {
	if c := p.classes[name]; c != nil {
		return c
	}
	return p.classes[defaultClass]
}

// classOfStack applies Config.Callers to the functions of a call stack. It needs mu.
func (p *policy) classOfStack(functions []string) *Class {
	for _, function := range functions {
		longest, found := "", false
		for prefix := range p.Callers {
			if len(prefix) >= len(longest) && strings.HasPrefix(function, prefix) {
				longest, found = prefix, true
			}
		}
		if found {
			p.rules[Rule{callersSection, longest}].matched = true
			return p.class(p.Callers[longest])
		}
	}
	return p.classes[defaultClass]
}
