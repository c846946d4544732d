package vet_test

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"

	"github.com/poolgate/poolgate/vet/vetrun"
)

// The cases are a module that imports the real drivers, which analysistest
// would refuse to download. A line with "// want CHECK: TEXT" must have that
// finding, and no other line may have one.
func TestFindsTheMarkedLinesAndNoOthers(t *testing.T) {
	t.Setenv("GOWORK", "off") // testdata is a module outside the workspace
	pkgs, err := vetrun.Load(packages.Config{Dir: "testdata"}, "./...")
	if err != nil {
		t.Fatal(err)
	}
	want := map[string]string{}
	for _, pkg := range pkgs {
		for _, file := range pkg.Syntax {
			for _, group := range file.Comments {
				if text, ok := strings.CutPrefix(group.List[0].Text, "// want "); ok {
					at := pkg.Fset.Position(group.Pos())
					want[fmt.Sprintf("%s:%d", at.Filename, at.Line)] = text
				}
			}
		}
	}
	if len(want) == 0 {
		t.Fatal("no line is marked")
	}
	findings, err := vetrun.Analyze(pkgs)
	if err != nil {
		t.Fatal(err)
	}
	for _, f := range findings {
		at := fmt.Sprintf("%s:%d", f.File, f.Line)
		if check, text, _ := strings.Cut(want[at], ": "); f.Check != check || !strings.Contains(f.Message, text) {
			t.Errorf("%s: got %s: %s; want %q", at, f.Check, f.Message, want[at])
		}
		delete(want, at)
	}
	for at, text := range want {
		t.Errorf("%s: no finding; want %q", at, text)
	}
}
