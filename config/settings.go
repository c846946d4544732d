package config

import (
	"maps"
	"slices"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// settings is some of the fields of a Config, by their names in a file. It is
// found by reflection, so a file can set whatever Config has.
type settings map[string]setting

type setting struct {
	path []string
	text string
}

func (s settings) put(path []string, text string) {
	s[strictyaml.Field(path...)] = setting{path, text}
}

func settingsOf(c poolgate.Config) settings {
	s := settings{}
	strictyaml.Walk(c, s.put)
	return s
}

// writeTo cannot fail: strictyaml has already read or written every setting's text.
func (s setting) writeTo(c *poolgate.Config) { _ = strictyaml.Set(c, s.path, s.text) }

func (s settings) writeTo(c *poolgate.Config) {
	for _, one := range s {
		one.writeTo(c)
	}
}

// unset returns the setting to its zero value.
func (s setting) unset(c *poolgate.Config) {
	name := s.path[1] // only an entry of a map can have had no value at all
	zero := poolgate.Config{
		Classes:    map[poolgate.Class]poolgate.ClassConfig{poolgate.Class(name): {}},
		Operations: map[string]poolgate.OperationConfig{name: {}},
	}
	s.text = settingsOf(zero)[strictyaml.Field(s.path...)].text
	s.writeTo(c)
}

// prune drops the entry that s is in if nothing is left of it, since even an
// empty one defines a class or hides another limit.
func (s setting) prune(c *poolgate.Config) {
	switch name := s.path[1]; {
	case s.path[0] == "callers":
		delete(c.Callers, name)
	case s.path[0] == "classes" && c.Classes[poolgate.Class(name)] == (poolgate.ClassConfig{}):
		delete(c.Classes, poolgate.Class(name))
	case s.path[0] == "operations" && c.Operations[name] == (poolgate.OperationConfig{}):
		delete(c.Operations, name)
	}
}

// written is the values that a version has set in the base, and those that they
// replaced, which return if a later version drops the setting. An entry of a map
// that the version made replaced nothing.
type written struct{ values, beneath settings }

// advance changes c in the fields where next differs from w. It also returns
// the names of those that the program had changed since w was written.
func (w written) advance(c *poolgate.Config, next settings) (written, []string) {
	now := settingsOf(*c)
	byProgram := func(name string) bool { return now[name].text != w.values[name].text }
	made := map[string]bool{}
	for name, old := range w.values {
		beneath, exists := w.beneath[name]
		if !exists {
			made[old.entry()] = true
		}
		switch _, stays := next[name]; {
		case stays || byProgram(name):
		case exists:
			beneath.writeTo(c)
		default:
			old.unset(c)
			old.prune(c)
		}
	}
	after := written{next, settings{}}
	var replaced []string
	for name, s := range next {
		old, had := w.values[name]
		beneath, exists := w.beneath[name]
		switch {
		case !had:
			beneath, exists = now[name]
			exists = exists && (!made[s.entry()] || !isZero(beneath.text))
			s.writeTo(c)
		case !byProgram(name):
			s.writeTo(c)
		case old.text != s.text:
			beneath, exists = now[name]
			replaced = append(replaced, name)
			s.writeTo(c)
		}
		if exists {
			after.beneath[name] = beneath
		}
	}
	slices.Sort(replaced)
	return after, replaced
}

func (s setting) entry() string { return strictyaml.Field(s.path[:min(2, len(s.path))]...) }

func isZero(text string) bool { return text == "" || text == "0" || text == "0s" || text == "false" }

// clone copies c with its maps. An empty map stays writable, and does not become nil.
func clone(c poolgate.Config) poolgate.Config {
	c.Classes, c.Callers, c.Operations = maps.Clone(c.Classes), maps.Clone(c.Callers), maps.Clone(c.Operations)
	return c
}

var builtinClasses = []poolgate.Class{poolgate.Admin, poolgate.Critical, poolgate.Default, poolgate.Monitor, poolgate.Batch}

func classNames(c poolgate.Config) []string {
	var names []string
	for _, class := range slices.Concat(builtinClasses, slices.Sorted(maps.Keys(c.Classes))) {
		if !slices.Contains(names, string(class)) {
			names = append(names, string(class))
		}
	}
	return names
}
