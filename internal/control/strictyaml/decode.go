package strictyaml

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"
)

const (
	// Aliases let a small file stand for a huge or endless one.
	maxExpanded = 1 << 20
	maxDepth    = 32
	// maxText is the longest key or value, in bytes.
	maxText   = 500
	maxErrors = 20
)

type decoder struct {
	*Document
	errs      []error
	bytesLeft int
}

func (d *decoder) fail(n *yaml.Node, path []string, format string, args ...any) {
	if len(d.errs) < maxErrors {
		d.errs = append(d.errs, &Error{File: d.name, Line: n.Line, Field: Field(path...), Message: fmt.Sprintf(format, args...)})
	}
}

// visit follows an alias, and returns nil once the work should stop.
func (d *decoder) visit(n *yaml.Node, path []string) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	if d.bytesLeft < 0 || len(d.errs) >= maxErrors {
		return nil
	}
	if d.bytesLeft -= len(n.Value) + 1; d.bytesLeft < 0 {
		d.fail(n, path, "aliases make the file larger than the limit of %d MiB", maxExpanded>>20)
		return nil
	}
	return n
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

func (d *decoder) decode(n *yaml.Node, v reflect.Value, path []string) {
	if n = d.visit(n, path); n == nil {
		return
	}
	for v.Kind() == reflect.Pointer {
		if v.IsNil() {
			v.Set(reflect.New(v.Type().Elem()))
		}
		v = v.Elem()
	}
	switch {
	case isScalar(v.Type()):
		d.scalar(n, v, path)
	case isNull(n):
	case v.Kind() == reflect.Slice:
		d.list(n, v, path)
	default:
		for _, e := range d.entries(n, path, 0) {
			d.entry(e, v, append(slices.Clip(path), e.key.Value))
		}
	}
}

func (d *decoder) scalar(n *yaml.Node, v reflect.Value, path []string) {
	switch {
	case n.Kind != yaml.ScalarNode:
		d.fail(n, path, "want a single value, not a list or a mapping")
	case isNull(n):
		d.fail(n, path, "has no value; give it one or remove the line")
	case strings.ContainsRune(n.Value, utf8.RuneError):
		d.fail(n, path, notUTF8)
	default:
		if err := parseScalar(n.Value, v); err != nil {
			d.fail(n, path, "%v", err)
		}
	}
}

const notUTF8 = "is not valid text; save the file as UTF-8"

func (d *decoder) list(n *yaml.Node, v reflect.Value, path []string) {
	if n.Kind != yaml.SequenceNode {
		d.fail(n, path, `want a list, with "- " before each item`)
		return
	}
	v.Set(reflect.MakeSlice(v.Type(), len(n.Content), len(n.Content)))
	for i, item := range n.Content {
		path := append(slices.Clip(path), strconv.Itoa(i))
		d.lines[Field(path...)] = item.Line
		d.decode(item, v.Index(i), path)
	}
}

type entry struct{ key, value *yaml.Node }

func (d *decoder) entry(e entry, v reflect.Value, path []string) {
	d.lines[Field(path...)] = e.key.Line
	if !edit(v, e.key.Value, func(child reflect.Value) { d.decode(e.value, child, path) }) {
		d.fail(e.key, path, "unknown key; %s", Suggest(e.key.Value, keys(v.Type())))
	}
}

// entries returns the keys of a mapping, and then those that it merges in with "<<".
func (d *decoder) entries(n *yaml.Node, path []string, depth int) []entry {
	if depth > maxDepth {
		d.fail(n, path, "merges go more than %d deep, or in a circle", maxDepth)
		d.bytesLeft = -1
		return nil
	}
	if n.Kind != yaml.MappingNode {
		d.fail(n, path, `want "key: value" lines, with a space after each colon`)
		return nil
	}
	var all []entry
	var merges []*yaml.Node
	seen := map[string]int{}
	for pair := range slices.Chunk(n.Content, 2) {
		key, value := d.visit(pair[0], path), pair[1]
		switch {
		case key == nil:
			return nil
		case key.Kind != yaml.ScalarNode:
			d.fail(key, path, "want a name as the key")
		case len(key.Value) > maxText:
			d.fail(key, path, "a key has %d bytes; the limit is %d", len(key.Value), maxText)
		case strings.ContainsRune(key.Value, utf8.RuneError):
			d.fail(key, append(slices.Clip(path), key.Value), notUTF8)
		case seen[key.Value] > 0:
			d.fail(key, append(slices.Clip(path), key.Value), "is already set on line %d", seen[key.Value])
		case key.ShortTag() != "!!merge":
			seen[key.Value] = key.Line
			all = append(all, entry{key, value})
		case value.Kind == yaml.SequenceNode:
			merges = append(merges, value.Content...)
		default:
			merges = append(merges, value)
		}
	}
	for _, merge := range merges {
		if merge = d.visit(merge, path); merge == nil {
			return nil
		}
		for _, e := range d.entries(merge, path, depth+1) {
			if seen[e.key.Value] == 0 {
				seen[e.key.Value] = e.key.Line
				all = append(all, e)
			}
		}
	}
	return all
}
