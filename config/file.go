package config

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// format is the version of the file's format. A file that states none is of
// version 1, in this release and every later one. testdata/format1.yml has its keys.
const format = 1

type file struct {
	Version int
	poolgate.Config
	Pools  map[string]poolgate.Config
	Phases map[string]phaseEntry
}

type phaseEntry struct {
	Lasts    time.Duration
	Schedule string
	TimeZone string
	Settings struct {
		poolgate.Config
		Pools map[string]poolgate.Config
	}
}

// source is a file that has been read. It never changes.
type source struct {
	id, text string
	doc      *strictyaml.Document
	top      scope
	phases   map[string]scopedPhase
}

type scopedPhase struct {
	*phase // with no settings
	scope
}

// content is what a source says to one pool. It never changes.
type content struct {
	*source
	part
	phases map[string]*phase
}

// Check returns what a config file sets, or every fault that it has whatever
// program reads it. The name appears in the errors.
func Check(name string, text []byte) ([]Setting, error) {
	src, err := parse(name, text)
	if err != nil {
		return nil, err
	}
	// Check against the program that would accept the most: it has the largest
	// pools, and defines the classes that the file only refers to.
	base := poolgate.Config{MaxConns: largestPool, Classes: map[poolgate.Class]poolgate.ClassConfig{}}
	all, pools := settings{}, map[string]bool{unnamed: true}
	for _, scope := range src.scopes() {
		for pool, part := range scope {
			pools[pool] = true
			for _, s := range part.settings {
				all.put(slices.Concat(part.at, s.path), s.text)
				if s.path[0] == "callers" && s.text != "" {
					base.Classes[poolgate.Class(s.text)] = poolgate.ClassConfig{}
				}
			}
		}
	}
	for name, p := range src.phases {
		all.put([]string{"phases", name, "lasts"}, p.lasts.String())
		if p.schedule != nil {
			all.put([]string{"phases", name, "schedule"}, p.scheduleText)
			all.put([]string{"phases", name, "time_zone"}, p.schedule.Location.String())
		}
	}
	contents, err := src.divide(slices.Sorted(maps.Keys(pools)))
	errs := []error{err}
	for _, c := range contents {
		cfg := clone(base)
		c.settings.writeTo(&cfg)
		errs = append(errs, c.check(base, cfg, nil))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	var list []Setting
	for _, name := range slices.Sorted(maps.Keys(all)) {
		list = append(list, Setting{name, all[name].text, "file"})
	}
	return list, nil
}

const largestPool = 1_000_000

func parse(name string, text []byte) (*source, error) {
	// An empty text is far more often a failed write than a wish to drop every setting.
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, fmt.Errorf("%s is empty; to set nothing, write {}", name)
	}
	f := file{Version: format}
	doc, err := strictyaml.Decode(name, text, &f)
	if err := cmp.Or(strictyaml.RefuseLater(name, f.Version, format), err); err != nil {
		return nil, err
	}
	if f.Version != format {
		return nil, doc.Errorf([]string{"version"}, "is %d; want %d", f.Version, format)
	}
	sum := sha256.Sum256(text)
	src := &source{id: hex.EncodeToString(sum[:4]), text: string(text), doc: doc, phases: map[string]scopedPhase{}}
	src.top, err = readScope(doc, nil, f.Config, f.Pools)
	errs := []error{err}
	if len(f.Phases) > maxPhases {
		return nil, doc.Errorf([]string{"phases"}, "has %d entries; want at most %d", len(f.Phases), maxPhases)
	}
	for _, name := range slices.Sorted(maps.Keys(f.Phases)) {
		e := f.Phases[name]
		scope, scopeErr := readScope(doc, []string{"phases", name, "settings"}, e.Settings.Config, e.Settings.Pools)
		phase, err := newPhase(doc, name, e)
		src.phases[name], errs = scopedPhase{phase, scope}, append(errs, scopeErr, err)
	}
	return src, errors.Join(errs...)
}

// mayBeZero lists the fields in which zero means none, as a reader would expect.
var mayBeZero = []string{"reserve", "margin", "max_statement", "max_hold", "min", "wait", "force"}

// zeroFault refuses a zero that the gate would read as a default or as no limit,
// when the person who typed it may mean the opposite.
func zeroFault(path []string, text string) string {
	switch key := path[len(path)-1]; {
	case isZero(text) && path[0] == "operations" && (key == "max_wait" || key == "max_statement"):
		return "cannot be zero; leave it out to get the limit of the class"
	case !isZero(text) || text == "false" || path[0] == "callers" || slices.Contains(mayBeZero, key):
		return ""
	case key == "max_conns" && len(path) > 1:
		return "cannot be zero; to stop the work, pause or block it, and to lift a cap, give the pool's size"
	}
	return "cannot be zero or empty; leave it out to get the default"
}

// mentioned returns the fields of cfg that the file sets under a prefix.
func mentioned(doc *strictyaml.Document, prefix []string, cfg poolgate.Config) (settings, error) {
	s := settings{}
	var errs []error
	strictyaml.Walk(cfg, func(path []string, text string) {
		full := slices.Concat(prefix, path)
		switch {
		case doc.Line(full...) == 0:
		case zeroFault(path, text) != "":
			errs = append(errs, doc.Errorf(full, "%s", zeroFault(path, text)))
		default:
			s.put(path, text)
		}
	})
	// Only fields are carried to the gate, so a class with none would not exist.
	named := map[string]bool{}
	for _, one := range s {
		named[one.entry()] = true
	}
	for class := range cfg.Classes {
		if !named[strictyaml.Field("classes", string(class))] && !slices.Contains(builtinClasses, class) {
			errs = append(errs, doc.Errorf(slices.Concat(prefix, []string{"classes", string(class)}), "sets nothing; give it at least a priority"))
		}
	}
	return s, errors.Join(errs...)
}

// check validates after, which is before with c written over it, and each
// phase on top of that.
func (c *content) check(before, after poolgate.Config, env environment) error {
	if err := c.checkLayer(c.at, c.settings, before, after, env); err != nil {
		return err
	}
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(c.phases)) {
		p, cfg := c.phases[name], clone(after)
		p.writeTo(&cfg)
		errs = append(errs, c.checkLayer(p.at, p.settings, after, cfg, nil))
	}
	return errors.Join(errs...)
}

func (c *content) checkLayer(prefix []string, layer settings, before, after poolgate.Config, env environment) error {
	var errs []error
	if err := after.Validate(); err != nil {
		for line := range strings.Lines(err.Error()) {
			path, message := splitFault(strings.TrimSpace(line))
			if variable, ok := env.variableFor(path); ok {
				errs = append(errs, errors.New(variable+" "+message))
			} else {
				errs = append(errs, c.doc.Errorf(slices.Concat(prefix, path), "%s", message))
			}
		}
		return errors.Join(errs...)
	}
	// A typo in a class's name would define a new class that no work is in.
	known := classNames(before)
	for _, class := range classNames(after) {
		if slices.Contains(known, class) {
			continue
		}
		_, deliberate := layer[strictyaml.Field("classes", class, "priority")]
		near := strictyaml.Nearest(class, known)
		if near != "" && (!deliberate || strings.EqualFold(near, class)) {
			errs = append(errs, c.doc.Errorf(slices.Concat(prefix, []string{"classes", class}),
				"unknown class; did you mean %q? To define a class, give it a priority and a name of its own", near))
		}
	}
	return errors.Join(errs...)
}

const stepPattern = `\.(\w+)|\[("(?:[^"\\]|\\.)*")\]`

var (
	faultPattern = regexp.MustCompile(`^poolgate: Config((?:` + stepPattern + `)+):? `)
	pathStep     = regexp.MustCompile(stepPattern)
	goName       = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|(?:Config\.)?\b[A-Z][a-z]+(?:[A-Z][a-z]+)*\b`)
)

// splitFault restates one of Config.Validate's errors in the file's words.
func splitFault(fault string) (path []string, message string) {
	match := faultPattern.FindStringSubmatch(fault)
	if match == nil {
		return nil, strings.TrimPrefix(fault, "poolgate: ")
	}
	for _, step := range pathStep.FindAllStringSubmatch(match[1], -1) {
		key, err := strconv.Unquote(step[2])
		if err != nil {
			key = strictyaml.Key(step[1])
		}
		path = append(path, key)
	}
	return path, goName.ReplaceAllStringFunc(fault[len(match[0]):], func(word string) string {
		if word[0] == '"' {
			return word
		}
		return strictyaml.Key(strings.TrimPrefix(word, "Config."))
	})
}
