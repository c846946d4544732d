package strictyaml

import (
	"cmp"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/agnivade/levenshtein"
)

var wordBreak = regexp.MustCompile(`([a-z0-9])([A-Z])`)

// Key returns the key of an untagged field: max_conns for MaxConns.
func Key(fieldName string) string {
	return strings.ToLower(wordBreak.ReplaceAllString(fieldName, "${1}_$2"))
}

type field struct {
	key   string
	index []int
}

var fieldsByType sync.Map

// fields leaves out what a file cannot express, such as functions and loggers,
// and what is kept out of JSON, such as secrets.
func fields(t reflect.Type) []field {
	if known, ok := fieldsByType.Load(t); ok {
		return known.([]field)
	}
	var all []field
	for _, f := range reflect.VisibleFields(t) {
		tag, _, _ := strings.Cut(f.Tag.Get("yaml"), ",")
		if f.IsExported() && !f.Anonymous && tag != "-" && f.Tag.Get("json") != "-" && expressible(f.Type) {
			all = append(all, field{cmp.Or(tag, Key(f.Name)), f.Index})
		}
	}
	fieldsByType.Store(t, all)
	return all
}

func expressible(t reflect.Type) bool {
	switch kind := t.Kind(); {
	case isScalar(t):
		return true
	case kind == reflect.Pointer, kind == reflect.Slice, kind == reflect.Map && t.Key().Kind() == reflect.String:
		return expressible(t.Elem())
	case kind == reflect.Struct:
		return slices.ContainsFunc(reflect.VisibleFields(t), reflect.StructField.IsExported)
	}
	return false
}

func keys(t reflect.Type) []string {
	var names []string
	for _, f := range fields(t) {
		names = append(names, f.key)
	}
	return names
}

// edit calls change on the child of a struct or map, and reports whether the
// key can exist.
func edit(v reflect.Value, key string, change func(reflect.Value)) bool {
	if v.Kind() == reflect.Struct {
		for _, f := range fields(v.Type()) {
			if f.key == key {
				change(v.FieldByIndex(f.index))
				return true
			}
		}
	}
	if v.Kind() != reflect.Map {
		return false
	}
	if v.IsNil() {
		v.Set(reflect.MakeMap(v.Type()))
	}
	k, child := reflect.ValueOf(key).Convert(v.Type().Key()), reflect.New(v.Type().Elem()).Elem()
	if old := v.MapIndex(k); old.IsValid() {
		child.Set(old)
	}
	change(child)
	v.SetMapIndex(k, child)
	return true
}

// Set gives the scalar at path the value that text would have in a file. The
// error reads on from the field's name.
func Set[T any](out *T, path []string, text string) error {
	return set(reflect.ValueOf(out).Elem(), path, text)
}

func set(v reflect.Value, path []string, text string) error {
	if len(path) == 0 && isScalar(v.Type()) {
		return parseScalar(text, v)
	}
	var err error
	if len(path) == 0 || !edit(v, path[0], func(child reflect.Value) { err = set(child, path[1:], text) }) {
		return fmt.Errorf("is not a single value of %v", v.Type())
	}
	return err
}

// Walk calls visit with the path and text of each scalar that value holds
// directly or in its structs and maps. [Set] takes that text back.
func Walk[T any](value T, visit func(path []string, text string)) {
	walk(reflect.ValueOf(value), nil, visit)
}

func walk(v reflect.Value, path []string, visit func([]string, string)) {
	path = slices.Clip(path)
	switch {
	case isScalar(v.Type()):
		visit(path, fmt.Sprint(v))
	case v.Kind() == reflect.Struct:
		for _, f := range fields(v.Type()) {
			walk(v.FieldByIndex(f.index), append(path, f.key), visit)
		}
	case v.Kind() == reflect.Map:
		for key, child := range v.Seq2() {
			walk(child, append(path, key.String()), visit)
		}
	}
}

// Nearest returns the candidate that word is most likely a slip for, or "".
func Nearest(word string, candidates []string) string {
	best, least := "", 0
	for _, c := range candidates {
		limit := max(2, len(c)/3)
		if len(word) > len(c)+limit {
			continue
		}
		if d := levenshtein.ComputeDistance(strings.ToLower(word), strings.ToLower(c)); d <= limit && (best == "" || d < least) {
			best, least = c, d
		}
	}
	return best
}

// Suggest ends an error about an unknown word, with the nearest candidate or
// else with all of them.
func Suggest(word string, candidates []string) string {
	if nearest := Nearest(word, candidates); nearest != "" {
		return fmt.Sprintf("did you mean %q?", nearest)
	}
	return "want one of " + strings.Join(candidates, ", ")
}
