package doctest

import (
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/scanner"
	"go/token"
	"go/types"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// compiler type-checks the Go blocks of pages.
//
// A block with a package clause is a whole file, and gets no help. Any other
// has imports, and then declarations, statements or one value. The statements
// of a page run on from block to block, in a function that returns an error.
// They may use what testdata/given.go imports and declares, and leave variables
// unused.
type compiler struct {
	fset     *token.FileSet
	importer types.Importer
	given    *ast.File
	// packages holds those that given imports, by name.
	packages map[string]*types.Package
}

func newCompiler(pages []*page) (*compiler, error) {
	c := &compiler{fset: token.NewFileSet(), packages: map[string]*types.Package{}}
	var err error
	if c.given, err = parser.ParseFile(c.fset, "testdata/given.go", nil, 0); err != nil {
		return nil, err
	}
	needed := importsOf(c.given)
	for _, p := range pages {
		for _, b := range p.blocks {
			if b.language == "go" {
				imports, _ := cutImports(b.text)
				maps.Copy(needed, imports)
			}
		}
	}
	if c.importer, err = newImporter(c.fset, slices.Sorted(maps.Keys(needed))); err != nil {
		return nil, err
	}
	for name := range importsOf(c.given) {
		pkg, err := c.importer.Import(name)
		if err != nil {
			return nil, err
		}
		c.packages[pkg.Name()] = pkg
	}
	return c, nil
}

func importsOf(file *ast.File) map[string]bool {
	imports := map[string]bool{}
	for _, spec := range file.Imports {
		imports[strings.Trim(spec.Path.Value, `"`)] = true
	}
	return imports
}

const packageClause = "package snippet;"

var wholeFile = regexp.MustCompile(`(?m)^package \w+$`)

// cutImports returns the paths that a block imports, and the offset at which
// its imports end.
func cutImports(code string) (imports map[string]bool, end int) {
	prefix := packageClause
	if wholeFile.MatchString(code) {
		prefix = ""
	}
	// A fault in the syntax is reported when the block is checked.
	file, _ := parser.ParseFile(token.NewFileSet(), "", prefix+code, parser.ImportsOnly)
	if n := len(file.Decls); n > 0 {
		end = int(file.Decls[n-1].End()-file.FileStart) - len(prefix)
	}
	return importsOf(file), end
}

func (c *compiler) checkSnippets(p *page) (faults []string) {
	at := func(line int, code string) string { return fmt.Sprintf("\n//line %s:%d\n%s\n", p.path, line, code) }
	var imports, declarations, statements, braces string
	given := importsOf(c.given)
	for _, b := range p.blocks {
		if b.language != "go" {
			continue
		}
		if wholeFile.MatchString(b.text) {
			faults = append(faults, c.compile(at(b.line, b.text), true)...)
			continue
		}
		own, end := cutImports(b.text)
		maps.DeleteFunc(given, func(name string, _ bool) bool { return own[name] })
		imports += at(b.line, b.text[:end])

		line, code := b.line+strings.Count(b.text[:end], "\n"), b.text[end:]
		if _, err := c.parse(packageClause + code); err == nil {
			declarations += at(line, code)
			continue
		}
		if value, _ := parser.ParseExpr(code); isLiteral(value) {
			code = "_ = " + code
		}
		// Parsed alone, a block with a brace too few cannot lay the blame on the next.
		if _, err := c.parse(packageClause + "func _() {" + at(line, strings.TrimRight(code, "\n")+"\n}")); err != nil {
			faults = append(faults, err.Error())
			continue
		}
		statements, braces = statements+"{"+at(line, code), braces+"}"
	}
	for name := range given {
		imports = fmt.Sprintf("import %q;", name) + imports
	}
	return append(faults, c.compile(packageClause+imports+declarations+"func _() error {"+statements+braces+"; return nil }", false)...)
}

func isLiteral(value ast.Expr) bool {
	_, ok := value.(*ast.CompositeLit)
	return ok
}

// parse returns only the first fault, from which the others tend to follow.
func (c *compiler) parse(source string) (*ast.File, error) {
	file, err := parser.ParseFile(c.fset, "", source, 0)
	if list, ok := errors.AsType[scanner.ErrorList](err); ok {
		return nil, list[0]
	}
	return file, err
}

var unused = regexp.MustCompile(`^declared and not used|imported (as \w+ )?and not used$`)

func (c *compiler) compile(source string, whole bool) (faults []string) {
	file, err := c.parse(source)
	if err != nil {
		return []string{err.Error()}
	}
	files := []*ast.File{file}
	if !whole {
		files = []*ast.File{c.given, file}
	}
	config := types.Config{Importer: c.importer, Error: func(err error) {
		if fault, _ := errors.AsType[types.Error](err); whole || !unused.MatchString(fault.Msg) {
			faults = append(faults, err.Error())
		}
	}}
	_, _ = config.Check("snippet", c.fset, files, nil) // Error has had each fault
	return faults
}
