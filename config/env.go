package config

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/strictyaml"
)

// modeVariable holds for every gate in the process, whatever its prefix.
const modeVariable = "POOLGATE_MODE"

// environment is the settings that variables make, by the variable's name.
type environment map[string]setting

var nameSeparators = strings.NewReplacer("-", "_", ".", "_", " ", "_")

// readEnvironment looks for a variable for each field of cfg and of its
// classes. It also returns a warning for each variable that nearly names one.
func readEnvironment(prefix string, cfg poolgate.Config) (environment, []string, error) {
	all := cfg
	all.Classes, all.Operations, all.Callers = map[poolgate.Class]poolgate.ClassConfig{}, nil, nil
	for _, class := range classNames(cfg) {
		all.Classes[poolgate.Class(class)] = poolgate.ClassConfig{}
	}
	paths := map[string][]string{}
	for _, s := range settingsOf(all) {
		paths[prefix+strings.ToUpper(nameSeparators.Replace(strings.Join(s.path, "_")))] = s.path
	}
	if os.Getenv(prefix+"MODE") == "" {
		paths[modeVariable] = []string{"mode"}
	}
	names := slices.Sorted(maps.Keys(paths))

	env := environment{}
	var warnings []string
	var errs []error
	for _, pair := range os.Environ() {
		name, text, _ := strings.Cut(pair, "=")
		text = strings.ToLower(strings.TrimSpace(text))
		switch path := paths[name]; {
		case text == "" || name == modeVariable && path == nil:
		case path != nil:
			var one poolgate.Config
			if err := strictyaml.Set(&one, path, text); err != nil {
				errs = append(errs, fmt.Errorf("%s %w", name, err))
			} else if env[name] = settingsOf(one)[strictyaml.Field(path...)]; isZero(env[name].text) && slices.Contains(neverZero, path[0]) {
				errs = append(errs, fmt.Errorf("%s %s", name, zeroMessage))
			}
		case strings.HasPrefix(name, prefix):
			if near := strictyaml.Nearest(name[len(prefix):], trimPrefixes(names, prefix)); near != "" {
				warnings = append(warnings, fmt.Sprintf("%s sets nothing; did you mean %s%s?", name, prefix, near))
			}
		}
	}
	return env, warnings, errors.Join(errs...)
}

func trimPrefixes(names []string, prefix string) []string {
	trimmed := make([]string, len(names))
	for i, name := range names {
		trimmed[i] = strings.TrimPrefix(name, prefix)
	}
	return trimmed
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
