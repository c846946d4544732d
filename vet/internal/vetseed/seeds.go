package main

import (
	"go/ast"
	"go/token"
	"go/types"
	"regexp"
	"slices"
	"strings"
)

// The rules here go by syntax and types alone. They share no code with the
// analyzer, so that a site which it overlooks is still seeded.

// declarations are what the seeds refer to.
const declarations = "\nvar seededFailure bool\nfunc seededNothing() error { return nil }\n"

// seed is an edit that makes a resource leak. It keeps line numbers as they are.
type seed struct {
	source
	rule, kind  string
	site        fileLine // where the resource is opened
	from, to    int
	replacement string
}

// site is a statement that opens a resource and assigns it to a variable.
type site struct {
	source
	kind     string
	variable types.Object
	call     *ast.CallExpr
	opened   token.Pos // the end of the statement and of its error check
	fn       *ast.FuncType
	body     *ast.BlockStmt
}

var (
	resourceType = regexp.MustCompile(`^\*?(?:database/sql|github.com/jmoiron/sqlx|github.com/jackc/pgx/v5)\.(Rows?|Stmt|Tx|BatchResults)$` +
		`|^\*(?:database/sql|github.com/jmoiron/sqlx|github.com/jackc/pgx/v5/pgxpool)\.(Conn)$`)
	openingName = regexp.MustCompile(`(?i)begin|prepare|acquire|^conn|sendbatch`)
	cleanUpName = regexp.MustCompile(`^(Close|Rollback|Release)$`)
)

// seeds returns every seed for a declaration, and the number of deletions left
// out because they would leak nothing.
func (src source) seeds(decl ast.Decl) (seeds []seed, harmless int) {
	for _, s := range src.sites(decl) {
		seeds = append(seeds, s.seed("early return", s.opened, s.opened, "; if seededFailure { return "+s.zeroResults()+" }"))
		cleanUps := s.cleanUps()
		for _, c := range cleanUps {
			switch _, deferred := c.(*ast.DeferStmt); {
			case !s.leaksWithout(c, cleanUps):
				harmless++
			case deferred:
				seeds = append(seeds, s.seed("deleted defer", c.Pos(), c.End(), ""))
			default:
				seeds = append(seeds, s.seed("deleted call", c.Pos(), c.End(), "seededNothing()"))
			}
		}
	}
	return seeds, harmless
}

func (s site) seed(rule string, from, to token.Pos, replacement string) seed {
	at := s.file.Position(s.call.Lparen)
	return seed{
		source: s.source, rule: rule, kind: s.kind, site: fileLine{at.Filename, at.Line},
		from: s.file.Offset(from), to: s.file.Offset(to),
		replacement: replacement + strings.Repeat("\n", strings.Count(s.between(from, to), "\n")),
	}
}

func (src source) between(from, to token.Pos) string {
	return string(src.text[src.file.Offset(from):src.file.Offset(to)])
}

func (src source) sites(decl ast.Decl) []site {
	var sites []site
	ast.PreorderStack(decl, nil, func(n ast.Node, stack []ast.Node) bool {
		assign, ok := n.(*ast.AssignStmt)
		if !ok || len(assign.Rhs) != 1 {
			return true
		}
		call, isCall := assign.Rhs[0].(*ast.CallExpr)
		name, isName := assign.Lhs[0].(*ast.Ident)
		if !isCall || !isName || name.Name == "_" {
			return true
		}
		s := site{source: src, variable: src.pkg.TypesInfo.ObjectOf(name), call: call}
		for _, outer := range stack {
			switch outer := outer.(type) {
			case *ast.FuncDecl:
				s.fn, s.body = outer.Type, outer.Body
			case *ast.FuncLit:
				s.fn, s.body = outer.Type, outer.Body
			}
		}
		// A variable of an enclosing function is that function's to clean up.
		if s.kind = s.kindOf(s.variable.Type()); s.kind != "" && s.opensOne() && s.variable.Pos() > s.fn.Pos() && s.variable.Pos() < s.body.End() {
			s.opened = s.afterErrorCheck(assign, stack)
			sites = append(sites, s)
		}
		return true
	})
	return sites
}

func (src source) kindOf(t types.Type) string {
	if t == nil {
		return ""
	}
	if m := resourceType.FindStringSubmatch(types.Unalias(t).String()); m != nil {
		return m[1] + m[2]
	}
	has := func(method string) bool { return types.NewMethodSet(t).Lookup(nil, method) != nil }
	if has("Commit") && has("Rollback") && (has("Exec") || has("ExecContext")) {
		return "Tx"
	}
	return ""
}

// opensOne leaves out getters, and the savepoints and statements that end with
// their transaction.
func (s site) opensOne() bool {
	if strings.HasPrefix(s.kind, "Row") {
		return true
	}
	if method, ok := s.call.Fun.(*ast.SelectorExpr); ok {
		inTx := s.kindOf(s.pkg.TypesInfo.TypeOf(method.X)) == "Tx"
		return openingName.MatchString(method.Sel.Name) && (!inTx || s.kind == "BatchResults")
	}
	return openingName.MatchString(types.ExprString(s.call.Fun))
}

// afterErrorCheck returns the end of the first statement that reads the error
// of assign, or the end of assign if it has none.
func (s site) afterErrorCheck(assign *ast.AssignStmt, stack []ast.Node) token.Pos {
	name, ok := assign.Lhs[len(assign.Lhs)-1].(*ast.Ident)
	if len(assign.Lhs) == 1 || !ok || name.Name == "_" {
		return assign.End()
	}
	err := s.pkg.TypesInfo.ObjectOf(name)
	for _, outer := range slices.Backward(stack) {
		var list []ast.Stmt
		switch outer := outer.(type) {
		case *ast.IfStmt:
			if outer.Init == assign {
				return outer.End()
			}
		case *ast.BlockStmt:
			list = outer.List
		case *ast.CaseClause:
			list = outer.Body
		}
		for _, stmt := range list {
			if stmt.Pos() > assign.Pos() && s.mentions(stmt, err) {
				if _, returns := stmt.(*ast.ReturnStmt); returns {
					return assign.End()
				}
				return stmt.End()
			}
		}
	}
	return assign.End()
}

func (s site) mentions(n ast.Node, obj types.Object) bool {
	for n := range ast.Preorder(n) {
		if name, ok := n.(*ast.Ident); ok && s.pkg.TypesInfo.Uses[name] == obj {
			return true
		}
	}
	return false
}

// method returns the name of the resource's method that n calls, or "".
func (s site) method(n ast.Node) string {
	if call, ok := n.(*ast.CallExpr); ok {
		if sel, ok := call.Fun.(*ast.SelectorExpr); ok {
			if x, ok := sel.X.(*ast.Ident); ok && s.pkg.TypesInfo.Uses[x] == s.variable {
				return sel.Sel.Name
			}
		}
	}
	return ""
}

func (s site) zeroResults() string {
	var zeros []string
	if s.fn.Results != nil {
		for _, field := range s.fn.Results.List {
			zero := "*new(" + types.ExprString(field.Type) + ")"
			switch s.pkg.TypesInfo.TypeOf(field.Type).Underlying().(type) {
			case *types.Pointer, *types.Slice, *types.Map: // their names are often shadowed
				zero = "nil"
			}
			zeros = append(zeros, slices.Repeat([]string{zero}, max(1, len(field.Names)))...)
		}
	}
	return strings.Join(zeros, ", ")
}

// inspect visits the function's own code from the opening call up to the next
// assignment to the variable that follows a use of it.
func (s site) inspect(visit func(ast.Node) bool) {
	done := false
	ast.Inspect(s.body, func(n ast.Node) bool {
		if _, literal := n.(*ast.FuncLit); n == nil || literal || done || n.End() <= s.call.End() {
			return false
		}
		if assign, ok := n.(*ast.AssignStmt); ok && n.Pos() > s.opened {
			name, ok := assign.Lhs[0].(*ast.Ident)
			done = ok && s.pkg.TypesInfo.Uses[name] == s.variable
		}
		return n.Pos() < s.call.End() || visit(n)
	})
}

// cleanUps returns the defer statements that mention the resource, and the
// other calls that close it, roll it back or release it.
func (s site) cleanUps() []ast.Node {
	var found []ast.Node
	s.inspect(func(n ast.Node) bool {
		_, deferred := n.(*ast.DeferStmt)
		if deferred && s.mentions(n, s.variable) || cleanUpName.MatchString(s.method(n)) {
			found = append(found, n)
		}
		return !deferred
	})
	return found
}

// leaksWithout reports whether deleting one clean-up can leak the resource. It
// cannot if another is deferred, or if no way out is left before the Commit or
// inside the loop over Next, whose end closes rows.
func (s site) leaksWithout(deleted ast.Node, cleanUps []ast.Node) bool {
	if slices.ContainsFunc(cleanUps, func(c ast.Node) bool {
		_, deferred := c.(*ast.DeferStmt)
		return deferred && c != deleted
	}) {
		return false
	}
	var natural token.Pos // where the resource ends with no clean-up
	s.inspect(func(n ast.Node) bool {
		if loop, ok := n.(*ast.ForStmt); ok && s.method(loop.Cond) == "Next" || s.method(n) == "Commit" {
			natural = n.End()
		}
		return true
	})
	wayOut := !natural.IsValid()
	s.inspect(func(n ast.Node) bool {
		if check, ok := n.(*ast.IfStmt); ok && s.failedPgxScan(check) {
			return false
		}
		branch, _ := n.(*ast.BranchStmt)
		if _, returns := n.(*ast.ReturnStmt); returns || branch != nil && branch.Tok == token.BREAK && s.kind == "Rows" {
			wayOut = wayOut || n.Pos() > s.opened && n.End() < natural
		}
		return true
	})
	return wayOut
}

// failedPgxScan recognizes "if err := rows.Scan(...); err != nil" on rows of
// pgx, which a failed Scan closes.
func (s site) failedPgxScan(check *ast.IfStmt) bool {
	init, ok := check.Init.(*ast.AssignStmt)
	return ok && s.method(init.Rhs[0]) == "Scan" && s.variable.Type().String() == "github.com/jackc/pgx/v5.Rows"
}
