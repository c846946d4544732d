// Package vetrun loads Go packages and runs the vet analyzer on them.
package vetrun

import (
	"cmp"
	"errors"
	"fmt"
	"go/token"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/analysis/checker"
	"golang.org/x/tools/go/packages"

	"github.com/poolgate/poolgate/vet"
)

// Finding is one diagnostic.
type Finding struct {
	File    string `json:"file"`
	Line    int    `json:"line"`
	Column  int    `json:"column"`
	Check   string `json:"check"`
	Message string `json:"message"`
}

// Load type-checks the packages that match patterns, with all that they
// import. cfg.Mode is ignored. Code that does not compile is an error, and so
// is a match of nothing: neither may pass for a clean result.
func Load(cfg packages.Config, patterns ...string) ([]*packages.Package, error) {
	cfg.Mode = packages.LoadAllSyntax | packages.NeedModule
	pkgs, err := packages.Load(&cfg, patterns...)
	if err != nil {
		return nil, err
	}
	if len(pkgs) == 0 {
		return nil, fmt.Errorf("no Go packages match %s", strings.Join(patterns, " "))
	}
	const shown = 10
	var errs []error
	for p := range packages.Postorder(pkgs) {
		for _, e := range p.Errors {
			if e.Pos == "" {
				errs = append(errs, errors.New(e.Msg))
			} else {
				errs = append(errs, e)
			}
		}
	}
	if len(errs) > shown {
		errs = append(errs[:shown], fmt.Errorf("and %d more errors", len(errs)-shown))
	}
	if len(errs) > 0 {
		return nil, fmt.Errorf("the packages do not compile:\n%w", errors.Join(errs...))
	}
	return pkgs, nil
}

// Analyze returns the findings in pkgs, in order of file and position.
func Analyze(pkgs []*packages.Package) ([]Finding, error) {
	graph, err := checker.Analyze([]*analysis.Analyzer{vet.Analyzer}, pkgs, nil)
	if err != nil {
		return nil, err
	}
	findings := []Finding{}
	for _, act := range graph.Roots {
		if act.Err != nil {
			return nil, fmt.Errorf("%s: %w", act.Package.PkgPath, act.Err)
		}
		for _, d := range act.Diagnostics {
			findings = append(findings, newFinding(act.Package.Fset, d))
		}
	}
	slices.SortFunc(findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line), cmp.Compare(a.Column, b.Column))
	})
	// With tests, a file is analyzed once for its package and once for them.
	return slices.Compact(findings), nil
}

func newFinding(fset *token.FileSet, d analysis.Diagnostic) Finding {
	at := fset.Position(d.Pos)
	return Finding{File: at.Filename, Line: at.Line, Column: at.Column, Check: d.Category, Message: d.Message}
}
