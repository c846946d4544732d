package config

import (
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// Override is a temporary change of policy. It reverts by itself.
type Override struct {
	// ID names it when it is cleared. Adding the same ID again replaces it.
	// Empty means a random one.
	ID   string `json:"id"`
	Kind Kind   `json:"kind"`
	// Target, Conns and LimitSeconds have the meaning that Kind gives them.
	Target       string  `json:"target,omitempty"`
	Conns        int     `json:"conns,omitempty"`
	LimitSeconds float64 `json:"limit_seconds,omitempty"`
	Author
	// Created orders overrides of the same setting. The manager sets it.
	Created time.Time `json:"created"`
	// Expires is read on this process's clock, and is at most [MaxDuration] away.
	Expires time.Time `json:"expires"`
}

// Kind is what an override does.
type Kind string

// The kinds of override.
const (
	Resize         Kind = "resize"          // sets MaxConns to Conns
	CapClass       Kind = "cap_class"       // caps the class Target at Conns
	PauseClass     Kind = "pause_class"     // pauses the class Target
	CapOperation   Kind = "cap_operation"   // caps the operation Target at Conns
	BlockOperation Kind = "block_operation" // refuses the operation Target
	LimitWait      Kind = "limit_wait"      // sets MaxWait of the operation Target to LimitSeconds
	LimitStatement Kind = "limit_statement" // does the same for its MaxStatement
	FreezeRetries  Kind = "freeze_retries"  // sets RetriesFrozen
	ForceBreaker   Kind = "force_breaker"   // holds the breaker at Target, "open" or "closed"
	Drain          Kind = "drain"           // sets Draining
	SetMode        Kind = "set_mode"        // sets Mode to Target
)

// MaxDuration is the longest that an override, a phase or a trial may last.
const MaxDuration = 7 * 24 * time.Hour

const (
	maxOverrides  = 256
	maxText       = 500
	maxIDLength   = 64
	shortestLimit = time.Millisecond
)

type kindRule struct {
	kind Kind
	// target says what Target names, and is empty if it names nothing.
	target       string
	choices      []string
	conns, limit bool
	apply        func(*poolgate.Config, Override)
}

var kindRules = []kindRule{
	{kind: Resize, conns: true, apply: func(c *poolgate.Config, o Override) { resize(c, o.Conns) }},
	{kind: CapClass, target: "class", conns: true, apply: func(c *poolgate.Config, o Override) {
		class := c.Classes[poolgate.Class(o.Target)]
		class.MaxConns, class.Reserve = o.Conns, min(class.Reserve, o.Conns)
		c.Classes[poolgate.Class(o.Target)] = class
	}},
	{kind: PauseClass, target: "class", apply: func(c *poolgate.Config, o Override) {
		class := c.Classes[poolgate.Class(o.Target)]
		class.Paused = true
		c.Classes[poolgate.Class(o.Target)] = class
	}},
	{kind: CapOperation, target: "operation", conns: true, apply: onOperation(func(op *poolgate.OperationConfig, o Override) { op.MaxConns = o.Conns })},
	{kind: BlockOperation, target: "operation", apply: onOperation(func(op *poolgate.OperationConfig, _ Override) { op.Blocked = true })},
	{kind: LimitWait, target: "operation", limit: true, apply: onOperation(func(op *poolgate.OperationConfig, o Override) { op.MaxWait = o.limit() })},
	{kind: LimitStatement, target: "operation", limit: true, apply: onOperation(func(op *poolgate.OperationConfig, o Override) { op.MaxStatement = o.limit() })},
	{kind: FreezeRetries, apply: func(c *poolgate.Config, _ Override) { c.RetriesFrozen = true }},
	{kind: ForceBreaker, target: "state", choices: []string{"open", "closed"}, apply: func(c *poolgate.Config, o Override) {
		c.Breaker.Force = poolgate.BreakerState(o.Target)
	}},
	{kind: Drain, apply: func(c *poolgate.Config, _ Override) { c.Draining = true }},
	{kind: SetMode, target: "mode", choices: []string{"enforce", "observe", "off"}, apply: func(c *poolgate.Config, o Override) {
		c.Mode = poolgate.Mode(o.Target)
	}},
}

func onOperation(change func(*poolgate.OperationConfig, Override)) func(*poolgate.Config, Override) {
	return func(c *poolgate.Config, o Override) {
		op := c.Operations[o.Target]
		change(&op, o)
		c.Operations[o.Target] = op
	}
}

func (o Override) limit() time.Duration { return time.Duration(math.Round(o.LimitSeconds * 1e9)) }

func (o Override) rule() (kindRule, error) {
	var kinds []string
	for _, r := range kindRules {
		if r.kind == o.Kind {
			return r, nil
		}
		kinds = append(kinds, string(r.kind))
	}
	return kindRule{}, fmt.Errorf("kind is %.40q; %s", o.Kind, strictyaml.Suggest(string(o.Kind), kinds))
}

func (o Override) writeTo(c *poolgate.Config) {
	if rule, err := o.rule(); err == nil {
		rule.apply(c, o)
	}
}

// resize shrinks reserves in step with the pool, which they would otherwise
// take over.
func resize(c *poolgate.Config, conns int) {
	if conns < c.MaxConns {
		reserved := 0
		for _, class := range c.Classes {
			reserved += class.Reserve
		}
		for name, class := range c.Classes {
			if reserved >= conns {
				class.Reserve = int(int64(class.Reserve) * int64(conns) / int64(c.MaxConns))
				c.Classes[name] = class
			}
		}
	}
	c.MaxConns, c.Conns.Min = conns, min(c.Conns.Min, conns)
}

// Validate reports what is wrong with o whatever gate it is meant for.
func (o Override) Validate() error {
	r, err := o.rule()
	switch {
	case err != nil:
		return err
	case len(o.ID) > maxIDLength || strings.Trim(strings.ToLower(o.ID), "abcdefghijklmnopqrstuvwxyz0123456789-_") != "":
		return fmt.Errorf("id is %.70q; want at most %d letters, digits, - and _", o.ID, maxIDLength)
	case r.target == "" && o.Target != "":
		return fmt.Errorf("%s takes no target", o.Kind)
	case r.target != "" && o.Target == "":
		return fmt.Errorf("%s needs the %s as its target", o.Kind, r.target)
	case len(o.Target) > maxText:
		return fmt.Errorf("target is longer than %d bytes", maxText)
	case r.choices != nil && !slices.Contains(r.choices, o.Target):
		return fmt.Errorf("the %s is %.40q; %s", r.target, o.Target, strictyaml.Suggest(o.Target, r.choices))
	case !r.conns && o.Conns != 0:
		return fmt.Errorf("%s takes no conns", o.Kind)
	case r.conns && (o.Conns < 1 || o.Conns > largestPool):
		return fmt.Errorf("conns is %d; want from 1 to a million (to stop work, pause or block it)", o.Conns)
	case !r.limit && o.LimitSeconds != 0:
		return fmt.Errorf("%s takes no limit_seconds", o.Kind)
	case r.limit && (o.limit() < shortestLimit || o.limit() > MaxDuration):
		return fmt.Errorf("the limit is %g seconds; want from %v to %v", o.LimitSeconds, shortestLimit, MaxDuration)
	case o.Expires.IsZero():
		return errors.New("an override needs an expiry")
	}
	return o.check()
}

// String says what it does, such as "cap class batch at 2".
func (o Override) String() string {
	s := strings.TrimSpace(strings.ReplaceAll(string(o.Kind), "_", " ") + " " + o.Target)
	switch o.Kind {
	case Resize:
		return fmt.Sprintf("%s to %d", s, o.Conns)
	case CapClass, CapOperation:
		return fmt.Sprintf("%s at %d", s, o.Conns)
	case LimitWait, LimitStatement:
		return fmt.Sprintf("%s to %v", s, o.limit())
	}
	return s
}

// NewID returns a random ID. Give one override the same ID on every instance,
// and it can be cleared everywhere by that name.
func NewID() string { return strings.ToLower(rand.Text()[:8]) }

// Author says who makes a change and why. Both are required, and logged.
type Author struct {
	Owner  string `json:"owner"`
	Reason string `json:"reason"`
}

func (a Author) check() error {
	switch {
	case strings.TrimSpace(a.Owner) == "":
		return errors.New("a change needs an owner")
	case strings.TrimSpace(a.Reason) == "":
		return errors.New("a change needs a reason")
	case len(a.Owner) > maxText || len(a.Reason) > maxText:
		return fmt.Errorf("the owner and the reason may have %d bytes each", maxText)
	}
	return nil
}
