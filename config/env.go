package config

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// modeVariable holds for every gate in the process, whatever its prefix.
const modeVariable = "POOLGATE_MODE"

// environment is the settings that variables make, by the variable's name.
type environment map[string]setting

var nameSeparators = strings.NewReplacer("-", "_", ".", "_", " ", "_")

func variableName(path ...string) string {
	return strings.ToUpper(nameSeparators.Replace(strings.Join(path, "_")))
}

// readEnvironment reads the variables that name m's pool, over those that name
// none if it is the main one.
func (m *Manager) readEnvironment(cfg poolgate.Config) (environment, []string, error) {
	prefixOf := func(pool string) string { return m.options.EnvPrefix + variableName("pools", pool) + "_" }
	// The variables of the pool db_ro also start with the prefix of db.
	read := func(prefix string) (environment, []string, error) {
		env, warnings, err := readVariables(prefix, cfg)
		return env, slices.DeleteFunc(warnings, func(warning string) bool {
			return slices.ContainsFunc(m.names(), func(pool string) bool {
				return len(prefixOf(pool)) > len(prefix) && strings.HasPrefix(warning, prefixOf(pool))
			})
		}), err
	}
	env, warnings, err := read(prefixOf(m.pool))
	if err != nil || !m.isMain() {
		return env, warnings, err
	}
	plain, more, err := read(m.options.EnvPrefix)
	for name, s := range plain {
		// The mode for every gate yields to one for this gate.
		if other, ok := env.variableFor(s.path); !ok {
			env[name] = s
		} else if other == modeVariable {
			delete(env, other)
			env[name] = s
		}
	}
	for _, pair := range os.Environ() {
		name, _, _ := strings.Cut(pair, "=")
		known := slices.ContainsFunc(m.names(), func(pool string) bool { return strings.HasPrefix(name, prefixOf(pool)) })
		if !known && strings.HasPrefix(name, m.options.EnvPrefix+"POOLS_") {
			more = append(more, fmt.Sprintf("%s sets nothing; the pools are %s.", name, strings.Join(m.names(), ", ")))
		}
	}
	return env, append(warnings, more...), err
}

// readVariables looks for a variable for each field of cfg and of its
// classes. For each variable that seems meant to name one it also returns a
// warning, which starts with that variable.
func readVariables(prefix string, cfg poolgate.Config) (environment, []string, error) {
	all := cfg
	all.Classes, all.Operations, all.Callers = map[poolgate.Class]poolgate.ClassConfig{}, nil, nil
	for _, class := range classNames(cfg) {
		all.Classes[poolgate.Class(class)] = poolgate.ClassConfig{}
	}
	paths := map[string][][]string{}
	var keys []string
	for _, s := range settingsOf(all) {
		key := variableName(s.path...)
		paths[prefix+key], keys = append(paths[prefix+key], s.path), append(keys, key)
	}
	slices.Sort(keys)
	if os.Getenv(prefix+"MODE") == "" {
		paths[modeVariable] = [][]string{{"mode"}}
	}

	env := environment{}
	var warnings []string
	var errs []error
	for _, pair := range os.Environ() {
		name, text, _ := strings.Cut(pair, "=")
		text = strings.ToLower(strings.TrimSpace(text))
		key, ours := strings.CutPrefix(name, prefix)
		section, _, _ := strings.Cut(key, "_")
		switch found := paths[name]; {
		case text == "" || name == modeVariable && found == nil:
		case len(found) > 1:
			errs = append(errs, fmt.Errorf("%s could set any of %d classes; rename them to differ in more than case and punctuation", name, len(found)))
		case found != nil:
			var one poolgate.Config
			if err := strictyaml.Set(&one, found[0], text); err != nil {
				errs = append(errs, fmt.Errorf("%s %w", name, err))
				continue
			}
			env[name] = settingsOf(one)[strictyaml.Field(found[0]...)]
			if fault := zeroFault(found[0], env[name].text); fault != "" {
				errs = append(errs, errors.New(name+" "+fault))
			}
		case !ours:
		case slices.Contains([]string{"OPERATIONS", "CALLERS", "PHASES"}, section):
			warnings = append(warnings, fmt.Sprintf("%s sets nothing; only the file has %s.", name, strings.ToLower(section)))
		case strictyaml.Nearest(key, keys) != "":
			warnings = append(warnings, fmt.Sprintf("%s sets nothing; did you mean %s%s?", name, prefix, strictyaml.Nearest(key, keys)))
		case slices.Contains([]string{"CLASSES", "CONNS", "BREAKER"}, section):
			warnings = append(warnings, name+" sets nothing; no such class or key is defined.")
		}
	}
	return env, warnings, errors.Join(errs...)
}

func (e environment) variableFor(path []string) (string, bool) {
	for name, s := range e {
		if slices.Equal(s.path, path) {
			return name, true
		}
	}
	return "", false
}

// over returns s with the environment written over it.
func (e environment) over(s settings) settings {
	s = maps.Clone(s)
	for _, one := range e {
		s.put(one.path, one.text)
	}
	return s
}
