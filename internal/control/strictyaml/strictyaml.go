// Package strictyaml reads a YAML file that a person wrote into a struct, and
// names the line and field of everything that is wrong with it.
//
// A field's key is its yaml tag, or else its name in snake case; an embedded
// struct lends its fields. Fields may be strings, integers, floats, booleans,
// durations and encoding.TextUnmarshalers, and pointers, slices, structs and
// string-keyed maps of those. What the file does not mention keeps its value.
package strictyaml

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"
	"go.yaml.in/yaml/v4/plugin/loaderlimits"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxSize is the largest file that is read, in bytes.
const maxSize = 256 << 10

// Error is one fault in a file. Line is zero and Field empty where none applies.
type Error struct {
	File    string
	Line    int
	Field   string
	Message string
}

func (e *Error) Error() string {
	s := e.File
	if e.Line > 0 {
		s += ":" + strconv.Itoa(e.Line)
	}
	if e.Field != "" {
		s += ": " + e.Field
	}
	return s + ": " + e.Message
}

// ReadFile is [Read] for a path.
func ReadFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return Read(path, f)
}

// Read returns a file's text as UTF-8 with no byte order mark. It refuses one
// that is too large without reading it all.
func Read(name string, r io.Reader) ([]byte, error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(unicode.UTF8.NewDecoder())), maxSize+1))
	if err == nil && len(text) > maxSize {
		return nil, &Error{File: name, Message: fmt.Sprintf("larger than the limit of %d KiB", maxSize>>10)}
	}
	return text, err
}

// Document remembers where each field of a decoded file was.
type Document struct {
	name  string
	lines map[string]int
}

// Decode reads data into the struct that out points to. The name appears in
// errors, which are [*Error] values, joined if there are several.
func Decode[T any](name string, data []byte, out *T) (*Document, error) {
	text, err := Read(name, bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	d := &decoder{Document: &Document{name: name, lines: map[string]int{}}, bytesLeft: maxExpanded}
	root, err := d.parse(text)
	if err != nil {
		return nil, err
	}
	if root != nil {
		d.decode(root, reflect.ValueOf(out).Elem(), nil)
	}
	if len(d.errs) > 0 {
		return nil, errors.Join(d.errs...)
	}
	return d.Document, nil
}

// RefuseLater returns an error if a file states a version of its format that
// this release does not read. Check it before Decode's error, since the keys of
// a later format would only distract from that.
func RefuseLater(name string, version, latest int) error {
	if version <= latest {
		return nil
	}
	return &Error{File: name, Field: "version", Message: fmt.Sprintf("is %d, and this poolgate reads up to %d; upgrade it", version, latest)}
}

// parse returns the one document that holds anything, or nil.
func (d *Document) parse(text []byte) (*yaml.Node, error) {
	loader, err := yaml.NewLoader(bytes.NewReader(text), yaml.WithPlugin(loaderlimits.New(loaderlimits.DepthValue(maxDepth))))
	if err != nil {
		return nil, err
	}
	var root *yaml.Node
	for {
		var doc yaml.Node
		switch err := loader.Load(&doc); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, d.syntaxError(err, string(text))
		case len(doc.Content) == 0 || isNull(doc.Content[0]):
		case root != nil:
			return nil, &Error{File: d.name, Line: doc.Line, Message: "a second document starts here; want one"}
		default:
			root = doc.Content[0]
		}
	}
}

func (d *Document) syntaxError(err error, text string) error {
	e := &Error{File: d.name, Message: err.Error()}
	if load, ok := errors.AsType[*yaml.LoadError](err); ok {
		e.Line, e.Message = load.Mark.Line, load.Message
		if from := load.ContextMark.Line; from > 0 && from != e.Line {
			e.Message += fmt.Sprintf(" (%s that starts on line %d)", load.ContextMsg, from)
		}
	}
	e.Message = "not valid YAML: " + cmp.Or(hiddenCause(text, e.Line), e.Message)
	return e
}

// hiddenCause names what is hard to see in the line of an error or the one
// before it, and comes of pasting from a page or a chat.
func hiddenCause(text string, number int) string {
	lines := strings.Split(text, "\n")
	for _, line := range lines[min(max(number-2, 0), len(lines)):min(number, len(lines))] {
		switch content := strings.TrimLeft(line, " "); {
		case strings.HasPrefix(content, "\t"):
			return "indent with spaces, not tabs"
		case strings.HasPrefix(content, "```"):
			return "remove the ``` lines around the text"
		case strings.Contains(content, "\u00a0"):
			return "replace no-break spaces with plain ones"
		}
	}
	return ""
}

// Line returns the line of a field, or zero if the file does not mention it.
// An element of a list goes by its index.
func (d *Document) Line(path ...string) int { return d.lines[Field(path...)] }

// Errorf describes a fault in a field, at the line of the field or else of
// its nearest parent.
func (d *Document) Errorf(path []string, format string, args ...any) error {
	e := &Error{File: d.name, Field: Field(path...), Message: fmt.Sprintf(format, args...)}
	for ; e.Line == 0 && len(path) > 0; path = path[:len(path)-1] {
		e.Line = d.Line(path...)
	}
	return e
}

// Field writes a path as errors show it: classes.batch.max_wait. A key that
// is not a plain word is quoted.
func Field(path ...string) string {
	parts := make([]string, len(path))
	for i, key := range path {
		parts[i] = key
		if key == "" || strings.ContainsFunc(key, notInWord) {
			parts[i] = strconv.Quote(key)
		}
	}
	return strings.Join(parts, ".")
}

func notInWord(r rune) bool {
	return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '_' && r != '-'
}
