package vetcmd_test

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/cmd/poolgate/cli"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
	"github.com/poolgate/poolgate/vet/vetrun"
)

// leaky imports nothing, so that it loads quickly. It leaks on line 10.
const leaky = `package shop

type Tx interface {
	Exec(string) error
	Commit() error
	Rollback() error
}

func Pay(db interface{ Begin() (Tx, error) }) error {
	tx, err := db.Begin()
	if err != nil {
		return err
	}
	return tx.Exec("insert")
}
`

type files map[string]string

func vet(t *testing.T, module files, args ...string) (code int, stdout, stderr string) {
	t.Helper()
	t.Chdir(t.TempDir())
	module["go.mod"] = "module example.com/shop\n\ngo 1.26\n"
	for name, text := range module {
		Must(t, os.WriteFile(name, []byte(text), 0o600))
	}
	var out, errOut strings.Builder
	code = cli.Run(t.Context(), append([]string{"vet"}, args...), nil, &out, &errOut)
	return code, out.String(), errOut.String()
}

func TestExitCodeTellsFindingsFromFailures(t *testing.T) {
	const empty = "package shop\n"
	tagged := files{"a.go": empty, "b.go": "//go:build extra\n" + leaky}
	inTest := files{"a.go": empty, "a_test.go": leaky}
	for name, c := range map[string]struct {
		module files
		args   []string
		code   int
		output string
	}{
		"leak":          {files{"a.go": leaky}, nil, 3, "a.go:10:21: transaction from Begin"},
		"CRLF and BOM":  {files{"a.go": "\ufeff" + strings.ReplaceAll(leaky, "\n", "\r\n")}, nil, 3, "a.go:10:21: "},
		"silenced":      {files{"a.go": strings.Replace(leaky, "db.Begin()", "db.Begin() //poolgate:ignore why", 1)}, nil, 0, ""},
		"clean JSON":    {files{"a.go": empty}, []string{"--json"}, 0, "[]\n"},
		"tag off":       {tagged, nil, 0, ""},
		"tag on":        {tagged, []string{"--tags", "extra"}, 3, "b.go:11:21: "},
		"tests off":     {inTest, nil, 0, ""},
		"tests on":      {inTest, []string{"--tests"}, 3, "1 finding\n"},
		"type error":    {files{"a.go": empty + "var x = y\n"}, nil, 1, "undefined: y"},
		"no packages":   {files{}, nil, 1, "no Go packages match ./..."},
		"no such place": {files{"a.go": empty}, []string{"./missing"}, 1, "missing"},
	} {
		t.Run(name, func(t *testing.T) {
			code, stdout, stderr := vet(t, c.module, c.args...)
			if all := stdout + stderr; code != c.code || !strings.Contains(all, c.output) || c.output == "" && all != "" {
				t.Errorf("exit %d with %q; want %d with %q", code, all, c.code, c.output)
			}
		})
	}
}

func TestLeakIsFoundBehindMorePathsThanCanBeFollowed(t *testing.T) {
	var params, tests string
	for i := range 30 {
		params += fmt.Sprintf("f%d bool, ", i)
		tests += fmt.Sprintf("if f%d { println() }; ", i)
	}
	source := strings.NewReplacer("Pay(", "Pay("+params, "tx, err :=", tests+tests+"tx, err :=").Replace(leaky)
	if code, stdout, stderr := vet(t, files{"a.go": source}); code != 3 {
		t.Errorf("exit %d with %q; want a finding", code, stdout+stderr)
	}
}

func TestJSONIsAllThatGoesToStandardOutput(t *testing.T) {
	_, stdout, _ := vet(t, files{"a.go": leaky}, "--json")
	var got []vetrun.Finding
	if err := json.Unmarshal([]byte(stdout), &got); err != nil {
		t.Fatalf("%v in %q", err, stdout)
	}
	if len(got) != 1 || got[0].File != "a.go" || got[0].Line != 10 || got[0].Check != "leak" {
		t.Errorf("got %+v, want a leak at a.go:10", got)
	}
}
