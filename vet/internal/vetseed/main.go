// Command vetseed measures how many leaks "poolgate vet" finds. It plants
// leaks, in memory, at every site of a code base that a fixed rule selects,
// and counts those that are reported. docs/vet.md gives the rules.
//
//	go run ./vet/internal/vetseed DIRECTORY [packages]
package main

import (
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"slices"

	"golang.org/x/tools/go/packages"

	"github.com/poolgate/poolgate/vet/vetrun"
)

func main() {
	if len(os.Args) < 2 {
		fmt.Fprintln(os.Stderr, "usage: vetseed DIRECTORY [packages]")
		os.Exit(2)
	}
	if err := run(os.Stdout, os.Args[1], os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, "vetseed:", err)
		os.Exit(1)
	}
}

type fileLine struct {
	file string
	line int
}

type score struct{ found, seeded int }

func run(out io.Writer, dir string, patterns []string) error {
	if len(patterns) == 0 {
		patterns = []string{"./..."}
	}
	pkgs, err := vetrun.Load(packages.Config{Dir: dir}, patterns...)
	if err != nil {
		return err
	}
	before, err := vetrun.Analyze(pkgs)
	if err != nil {
		return err
	}
	for _, f := range before {
		fmt.Fprintf(out, "finding before seeding: %s:%d: %s\n", f.File, f.Line, f.Message)
	}
	rounds, lines, harmless, err := plan(pkgs, leaks(before))
	if err != nil {
		return err
	}
	scores := map[string]score{}
	var total score
	for _, round := range rounds {
		reported, err := try(round)
		if err != nil {
			return err
		}
		for _, s := range round {
			name := s.rule + ", " + s.kind
			found := 1
			if !reported[s.site] {
				found = 0
				fmt.Fprintf(out, "missed: %s:%d: %s\n", s.site.file, s.site.line, name)
			}
			scores[name] = score{scores[name].found + found, scores[name].seeded + 1}
			total = score{total.found + found, total.seeded + 1}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(scores)) {
		fmt.Fprintf(out, "%-28s %4d of %4d\n", name, scores[name].found, scores[name].seeded)
	}
	fmt.Fprintf(out, "%d lines, %d findings before seeding, %d harmless deletions left out, %d of %d seeded leaks found\n",
		lines, len(before), harmless, total.found, total.seeded)
	return nil
}

// plan deals the seeds into rounds, so that no function has two at once.
func plan(pkgs []*packages.Package, leaking map[fileLine]bool) (rounds [][]seed, lines, harmless int, err error) {
	for _, pkg := range pkgs {
		for _, file := range pkg.Syntax {
			tok := pkg.Fset.File(file.FileStart)
			lines += tok.LineCount()
			text, err := os.ReadFile(tok.Name())
			if err != nil {
				return nil, 0, 0, err
			}
			for _, decl := range file.Decls {
				seeds, skipped := source{pkg, tok, text}.seeds(decl)
				harmless += skipped
				for i, s := range slices.DeleteFunc(seeds, func(s seed) bool { return leaking[s.site] }) {
					if i == len(rounds) {
						rounds = append(rounds, nil)
					}
					rounds[i] = append(rounds[i], s)
				}
			}
		}
	}
	return rounds, lines, harmless, nil
}

// try applies seeds and returns the lines on which leaks are reported.
func try(seeds []seed) (map[fileLine]bool, error) {
	byPackage := map[*packages.Package][]seed{}
	for _, s := range seeds {
		byPackage[s.pkg] = append(byPackage[s.pkg], s)
	}
	var seeded []*packages.Package
	for pkg, seeds := range byPackage {
		p, err := rewrite(pkg, seeds)
		if err != nil {
			return nil, fmt.Errorf("seeding %s: %w", pkg.PkgPath, err)
		}
		seeded = append(seeded, p)
	}
	findings, err := vetrun.Analyze(seeded)
	return leaks(findings), err
}

func leaks(findings []vetrun.Finding) map[fileLine]bool {
	lines := map[fileLine]bool{}
	for _, f := range findings {
		if f.Check == "leak" {
			lines[fileLine{f.File, f.Line}] = true
		}
	}
	return lines
}

// rewrite returns a copy of pkg with the seeds, which are in source order, applied.
func rewrite(pkg *packages.Package, seeds []seed) (*packages.Package, error) {
	p := *pkg
	p.Syntax = nil
	for i, file := range pkg.Syntax {
		name := pkg.Fset.File(file.FileStart).Name()
		text, err := os.ReadFile(name)
		if err != nil {
			return nil, err
		}
		for _, s := range slices.Backward(seeds) {
			if s.file.Name() == name {
				text = slices.Replace(text, s.from, s.to, []byte(s.replacement)...)
			}
		}
		if i == 0 {
			text = append(text, declarations...)
		}
		if file, err = parser.ParseFile(pkg.Fset, name, text, parser.ParseComments); err != nil {
			return nil, err
		}
		p.Syntax = append(p.Syntax, file)
	}
	return &p, typeCheck(&p)
}

func typeCheck(p *packages.Package) error {
	p.TypesInfo = &types.Info{
		Types:        map[ast.Expr]types.TypeAndValue{},
		Instances:    map[*ast.Ident]types.Instance{},
		Defs:         map[*ast.Ident]types.Object{},
		Uses:         map[*ast.Ident]types.Object{},
		Implicits:    map[ast.Node]types.Object{},
		Selections:   map[*ast.SelectorExpr]*types.Selection{},
		Scopes:       map[ast.Node]*types.Scope{},
		FileVersions: map[*ast.File]string{},
	}
	var errs []error
	cfg := types.Config{Importer: imports(p.Imports), GoVersion: p.Types.GoVersion(), Sizes: p.TypesSizes, Error: func(err error) {
		// A deletion can leave an import or a variable unused.
		if e, ok := errors.AsType[types.Error](err); !ok || !e.Soft {
			errs = append(errs, err)
		}
	}}
	p.Types, _ = cfg.Check(p.PkgPath, p.Fset, p.Syntax, p.TypesInfo) // errors went to cfg.Error
	return errors.Join(errs...)
}

type imports map[string]*packages.Package

func (m imports) Import(path string) (*types.Package, error) { return m[path].Types, nil }

// source is one file of a package.
type source struct {
	pkg  *packages.Package
	file *token.File
	text []byte
}
