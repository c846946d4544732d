package strictyaml

import (
	"errors"
	"log/slog"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

type limits struct {
	MaxConns int
	MaxWait  time.Duration
}

type sample struct {
	limits
	Mode    string
	Paused  bool
	Share   *float64 `yaml:"part"`
	Classes map[string]limits
	Pools   []limits
	Logger  *slog.Logger
}

const clean = `max_conns: 20
max_wait: 1m30s
mode: off
paused: true
part: 0.5
classes:
  batch:
    max_conns: 10
pools:
  - max_conns: 10
`

func TestFilesAsPeopleSaveThemReadAlike(t *testing.T) {
	want := sample{
		limits: limits{20, 90 * time.Second}, Mode: "off", Paused: true, Share: new(0.5),
		Classes: map[string]limits{"batch": {MaxConns: 10}}, Pools: []limits{{MaxConns: 10}},
	}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	Must(t, err)
	for name, text := range map[string]string{
		"clean":           clean,
		"BOM":             "\ufeff" + clean,
		"UTF-16":          utf16,
		"CRLF":            strings.ReplaceAll(clean, "\n", "\r\n"),
		"comments":        "# caf\xe9\n" + strings.ReplaceAll(clean, "\n", "  # why\n"),
		"document marks":  "---\n" + clean + "---\n",
		"quotes":          strings.NewReplacer("20", `"20"`, "true", "'yes'", "0.5", `"0.5"`).Replace(clean),
		"leading zero":    strings.ReplaceAll(clean, "10", "010"),
		"spaced duration": strings.ReplaceAll(clean, "1m30s", "1 m 30 s"),
		"merge":           strings.NewReplacer("batch:", "batch: &b", "- max_conns: 10", "- <<: *b").Replace(clean),
	} {
		var got sample
		if _, err := Decode("f", []byte(text), &got); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestErrorsNameLineAndField(t *testing.T) {
	for text, want := range map[string]string{
		"\nmax_con: 1":                       `f:2: max_con: unknown key; did you mean "max_conns"?`,
		"maxConns: 1":                        `did you mean "max_conns"?`,
		"logger: x":                          "f:1: logger: unknown key; want one of max_conns, max_wait, mode",
		"classes:\n  a.b:\n    max_wait: 30": `f:3: classes."a.b".max_wait: is 30, with no unit; write 30ms or 30s`,
		"max_wait: 1 5s":                     "want a duration",
		"pools:\n- {}\n- max_conns: 1.000":   `f:3: pools.1.max_conns: is "1.000"; want a whole number`,
		"max_conns: 1\nmax_conns: 2":         "f:2: max_conns: is already set on line 1",
		"max_conns:":                         "f:1: max_conns: has no value",
		"max_conns:20":                       "a space after each colon",
		"mode: caf\xe9":                      "f:1: mode: is not valid text",
		"part: .nan":                         "want a number",
		"paused: maybe\nmode: [a]":           "want true or false\nf:2: mode: want a single value",
		"mode: a\nclasses:\n\tbatch: {}":     "f:3: not valid YAML: indent with spaces",
		"```yaml\nmode: a\n```":              "f:1: not valid YAML: remove the ```",
		"mode:\u00a0a\npaused: no":           "no-break spaces",
		"mode: a\n---\nmode: b":              "f:2: a second document",
		"part: 4.000":                        "write 4000 or 4.0000",
	} {
		_, err := Decode("f", []byte(text), new(sample))
		Says(t, err, want)
	}
}

func TestInputPastALimitIsRefused(t *testing.T) {
	blowUp := "classes:\n  a: &a {max_wait: " + strings.Repeat("0", 400) + "1s}\npools: [" + strings.Repeat("*a,", 80_000) + "]"
	for text, want := range map[string]string{
		strings.Repeat("#", maxSize+1):                  "larger than the limit of 256 KiB",
		"pools: " + strings.Repeat("[", 200_000):        "depth of 32",
		strings.Repeat("- ", 100_000):                   "depth of 32",
		"classes: &a\n  <<: [*a, *a, *a, *a]\n":         "in a circle",
		"mode: " + strings.Repeat("x", 100_000):         "mode: has 100000 bytes; the limit is 500",
		"classes:\n  ? " + strings.Repeat("x", 100_000): "a key has 100000 bytes",
		blowUp: "aliases make the file larger than the limit of 1 MiB",
	} {
		_, err := Decode("f", []byte(text), new(sample))
		if err == nil || !strings.Contains(err.Error(), want) || len(err.Error()) > 200 {
			t.Errorf("%.60q: got %.300v, want only %s", text, err, want)
		}
	}
}

func TestLaterChecksFindTheLine(t *testing.T) {
	doc, err := Decode("f", []byte(clean), new(sample))
	Must(t, err)
	if got := doc.Errorf([]string{"classes", "batch", "max_wait"}, "is missing").Error(); got != "f:7: classes.batch.max_wait: is missing" {
		t.Error(got)
	}
}

func TestSetTakesBackWhatWalkGives(t *testing.T) {
	want := sample{limits: limits{3, time.Hour}, Mode: "x", Paused: true, Classes: map[string]limits{"a": {1, time.Microsecond}}}
	var got sample
	Walk(want, func(path []string, text string) {
		if err := Set(&got, path, text); err != nil {
			t.Error(path, err)
		}
	})
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// A refusal stays within the file, and what is accepted is what gets used: each
// value that is set has a line, and comes through Walk and Set unchanged.
func FuzzDecode(f *testing.F) {
	f.Add([]byte(clean))
	f.Add([]byte("classes: &a {x: {<<: *a}}"))
	f.Add([]byte("classes: {a: &a {max_wait: 1 h}, 'b.c': {<<: [*a], max_conns: 1_0}}"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var got, again sample
		doc, err := Decode("f", data, &got)
		if err != nil {
			if e, ok := errors.AsType[*Error](err); !ok || e.Message == "" || e.Line > len(data)+1 {
				t.Fatalf("the refusal is %#v", err)
			}
			return
		}
		Walk(got, func(path []string, text string) {
			if err := Set(&again, path, text); err != nil {
				t.Fatal(path, err)
			}
			if !slices.Contains([]string{"", "0", "0s", "false"}, text) && doc.Line(path...) == 0 {
				t.Fatalf("%q is %s, from no line", path, text)
			}
		})
		if got.Share, got.Pools = nil, nil; !reflect.DeepEqual(again, got) {
			t.Fatalf("%+v came back as %+v", got, again)
		}
	})
}
