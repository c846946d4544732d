package config

import (
	"errors"
	"maps"
	"slices"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// scope is the top of a file, or a phase's settings: a part for each pool that it names.
type scope map[string]part

// unnamed is the key of the settings that are outside "pools", and so the main pool's.
const unnamed = ""

// part is the settings of one pool in one scope.
type part struct {
	at       []string // its path in the file
	settings settings
}

func readScope(doc *strictyaml.Document, at []string, main poolgate.Config, pools map[string]poolgate.Config) (scope, error) {
	settings, err := mentioned(doc, at, main)
	s, errs := scope{unnamed: {at, settings}}, []error{err}
	for _, name := range slices.Sorted(maps.Keys(pools)) {
		at := slices.Concat(at, []string{"pools", name})
		settings, err := mentioned(doc, at, pools[name])
		if !poolName.MatchString(name) {
			err = doc.Errorf(at, "want a name of 1 to 64 letters, digits, - and _")
		}
		s[name], errs = part{at, settings}, append(errs, err)
	}
	return s, errors.Join(errs...)
}

func (s scope) partOf(pool string, main bool) part {
	if p, named := s[pool]; named {
		return p
	} else if main {
		return s[unnamed]
	}
	return part{slices.Concat(s[unnamed].at, []string{"pools", pool}), settings{}}
}

func (src *source) scopes() []scope {
	all := []scope{src.top}
	for _, name := range slices.Sorted(maps.Keys(src.phases)) {
		all = append(all, src.phases[name].scope)
	}
	return all
}

// divide returns what src says to each pool. The first is the main one.
func (src *source) divide(pools []string) ([]*content, error) {
	var errs []error
	for _, s := range src.scopes() {
		for _, name := range slices.Sorted(maps.Keys(s)) {
			switch {
			case name == unnamed:
			case !slices.Contains(pools, name):
				errs = append(errs, src.doc.Errorf(s[name].at, "unknown pool; %s", strictyaml.Suggest(name, pools)))
			case name == pools[0] && len(s[unnamed].settings) > 0:
				errs = append(errs, src.doc.Errorf(s[name].at, "is the main pool, which the keys outside pools also set; keep its keys in one place"))
			}
		}
	}
	contents := make([]*content, len(pools))
	for i, pool := range pools {
		contents[i] = &content{source: src, part: src.top.partOf(pool, i == 0), phases: map[string]*phase{}}
		for name, scoped := range src.phases {
			p := *scoped.phase
			_, named := scoped.scope[pool]
			p.part, p.warms = scoped.partOf(pool, i == 0), i == 0 || named
			contents[i].phases[name] = &p
		}
	}
	return contents, errors.Join(errs...)
}
