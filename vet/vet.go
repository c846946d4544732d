// Package vet is a go/analysis analyzer that finds code which holds a database
// connection for too long: for ever, because rows or a transaction are never
// ended, or needlessly, because a transaction waits for something else.
//
// It knows database/sql, sqlx and pgx v5, and needs no other part of poolgate.
// The command "poolgate vet" runs it; [Analyzer] also fits any analysis driver.
//
// A comment that starts with //poolgate:ignore silences the findings on its
// line or, if it stands alone, on the next line.
package vet

import (
	"go/ast"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/analysis/passes/ctrlflow"
	"golang.org/x/tools/go/ssa"
)

// The checks, which are the categories of the diagnostics.
const (
	leakCheck   = "leak"
	nestedCheck = "nested"
	waitCheck   = "wait"
)

// Analyzer reports leaked database resources and waits inside transactions.
// Where it cannot tell who owns a resource, it stays silent.
//
// A diagnostic's Category is "leak" for a resource that some path does not end,
// "nested" for a use of a pool while a transaction from it is open, or "wait"
// for a network call or a sleep while a transaction is open.
var Analyzer = &analysis.Analyzer{
	Name: "poolgate",
	Doc: `find code that holds a database connection for too long

Reports rows, prepared statements, transactions, connections and batch results
that are not ended on every path; use of a pool inside its own transaction; and
network calls or sleeps inside a transaction.`,
	Requires:  []*analysis.Analyzer{ctrlflow.Analyzer},
	FactTypes: []analysis.Fact{new(summary)},
	Run:       run,
}

// checker holds the analysis of one package.
type checker struct {
	pass      *analysis.Pass
	summaries map[*ssa.Function]*summary
	reporter
}

func run(pass *analysis.Pass) (any, error) {
	if !worthReading(pass) {
		return nil, nil
	}
	c := &checker{pass: pass, summaries: map[*ssa.Function]*summary{}, reporter: newReporter(pass)}
	for _, fn := range buildFunctions(pass) {
		c.check(fn)
		if obj := fn.Object(); obj != nil && obj.Exported() {
			if s := c.summarize(fn); s.matters() {
				pass.ExportObjectFact(obj, s)
			}
		}
	}
	return nil, nil
}

func (c *checker) check(fn *ssa.Function) {
	for _, res := range c.acquisitions(fn) {
		c.checkLeak(res)
		if res.kind == txKind {
			c.checkInside(res)
		}
	}
	for _, p := range txParams(fn) {
		c.checkInside(resource{kind: txKind, fn: fn, given: p, source: callbackSource(fn)})
	}
	for _, inner := range fn.AnonFuncs {
		c.check(inner)
	}
}

// worthReading leaves out the standard library and the drivers, whose behavior
// is built in, and dependencies that have nothing to do with databases. That
// is why the analyzer builds its own SSA: buildssa would do it for them all.
func worthReading(pass *analysis.Pass) bool {
	path := pass.Pkg.Path()
	if isDriver(path) {
		return false
	}
	if m := pass.Module; m != nil && m.Path != "" && m.Path != "std" {
		return m.Version == "" || usesDatabase(pass)
	}
	first, _, _ := strings.Cut(path, "/")
	return strings.Contains(first, ".") || path == "command-line-arguments"
}

func usesDatabase(pass *analysis.Pass) bool {
	for _, sel := range pass.TypesInfo.Selections {
		if slices.Contains(txKind.enders, sel.Obj().Name()) && kindOf(sel.Recv()) != nil {
			return true
		}
	}
	return slices.ContainsFunc(pass.Pkg.Imports(), func(p *types.Package) bool { return isDriver(p.Path()) })
}

// buildFunctions returns the package's declared functions in SSA form.
func buildFunctions(pass *analysis.Pass) []*ssa.Function {
	prog := ssa.NewProgram(pass.Fset, 0)
	prog.SetNoReturn(pass.ResultOf[ctrlflow.Analyzer].(*ctrlflow.CFGs).NoReturn)
	for _, p := range pass.Pkg.Imports() {
		prog.CreatePackage(p, nil, nil, true)
	}
	pkg := prog.CreatePackage(pass.Pkg, pass.Files, pass.TypesInfo, false)
	pkg.Build()
	fns := []*ssa.Function{pkg.Func("init")} // it holds the literals of package-level variables
	for _, file := range pass.Files {
		for _, decl := range file.Decls {
			if decl, ok := decl.(*ast.FuncDecl); ok && decl.Body != nil {
				fns = append(fns, prog.FuncValue(pass.TypesInfo.Defs[decl.Name].(*types.Func)))
			}
		}
	}
	return fns
}
