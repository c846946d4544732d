package doctest

import (
	"go/types"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/poolgate/poolgate/cmd/poolgate/cli"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

const root = "../.."

var repository = os.DirFS(root)

func readPage(path string) (*page, error) {
	source, err := fs.ReadFile(repository, path)
	if err != nil {
		return nil, err
	}
	return parsePage(path, source), nil
}

// faulty is a page on which each line that says "wrong" must be reported.
const faulty = "e2e/doctest/testdata/faulty.md"

type manual struct {
	*compiler
	pages map[string]*page
}

var loadManual = sync.OnceValues(func() (m manual, err error) {
	paths := []string{faulty}
	for _, pattern := range []string{"*.md", "docs/*.md"} {
		found, _ := fs.Glob(repository, pattern) // the patterns are sound
		paths = append(paths, found...)
	}
	m.pages = map[string]*page{}
	var pages []*page
	for _, path := range paths {
		if m.pages[path], err = readPage(path); err != nil {
			return m, err
		}
		pages = append(pages, m.pages[path])
	}
	m.compiler, err = newCompiler(pages)
	return m, err
})

func load(t *testing.T) manual {
	t.Helper()
	m, err := loadManual()
	Must(t, err)
	return m
}

func (m manual) check(p *page) []string {
	return slices.Concat(checkLanguages(p), m.checkSnippets(p), m.checkNames(p), checkYAML(p), checkCommands(p), checkLinks(p))
}

// checkLanguages keeps a block from going unchecked for want of its label.
func checkLanguages(p *page) (faults []string) {
	known := []string{"go", "yaml", "sh", "console", "sql", "json", "text"}
	for _, b := range p.blocks {
		if !slices.Contains(known, b.language) {
			faults = append(faults, p.fault(b.line-1, "the block's language is %q; want one of %v", b.language, known))
		}
	}
	return faults
}

func TestPagesAgreeWithTheCode(t *testing.T) {
	m := load(t)
	for path, p := range m.pages {
		if path == faulty {
			continue
		}
		for _, fault := range m.check(p) {
			t.Error(fault)
		}
	}
}

// released is the commit of the last release.
const released = "954aeb2"

func TestReleasedProgramsStillCompile(t *testing.T) {
	git := func(args ...string) []byte {
		out, err := exec.CommandContext(t.Context(), "git", append([]string{"-C", root}, args...)...).CombinedOutput()
		if err != nil {
			t.Fatalf("git %v: %v; this test needs a clone with its history\n%s", args, err, out)
		}
		return out
	}
	var pages []*page
	for path := range strings.FieldsSeq(string(git("ls-tree", "--name-only", released, "README.md", "docs/"))) {
		// The page on testing is about the project's own helpers.
		if strings.HasSuffix(path, ".md") && path != "docs/testing.md" {
			pages = append(pages, parsePage(released+"/"+path, git("show", released+":"+path)))
		}
	}
	c, err := newCompiler(pages)
	if err != nil || len(pages) == 0 {
		t.Fatalf("read %d pages: %v", len(pages), err)
	}
	for _, p := range pages {
		for _, fault := range c.checkSnippets(p) {
			t.Error(fault)
		}
	}
}

func TestFaultsAreReportedByPageAndLine(t *testing.T) {
	m := load(t)
	source, err := fs.ReadFile(repository, faulty)
	Must(t, err)
	p := m.pages[faulty]
	faults := m.check(p)
	for i, line := range strings.Split(string(source), "\n") {
		if !strings.Contains(line, "wrong") {
			continue
		}
		before, prefix := len(faults), strings.TrimSpace(p.fault(i+1, ""))
		if faults = slices.DeleteFunc(faults, func(f string) bool { return strings.HasPrefix(f, prefix) }); len(faults) == before {
			t.Errorf("%s not reported: %s", prefix, line)
		}
	}
	for _, fault := range faults {
		t.Errorf("false alarm: %s", fault)
	}
}

func TestReadmeLinksToEveryPage(t *testing.T) {
	m := load(t)
	for path := range m.pages {
		linked := slices.ContainsFunc(m.pages["README.md"].links, func(link excerpt) bool { return link.text == path })
		if strings.HasPrefix(path, "docs/") && !linked {
			t.Errorf("README.md has no link to %s", path)
		}
	}
}

func TestReferenceIsComplete(t *testing.T) {
	m := load(t)
	listed, word := map[string]bool{}, regexp.MustCompile(`\w+`)
	for _, span := range m.pages["docs/reference.md"].spans {
		for _, name := range word.FindAllString(span.text, -1) {
			listed[name] = true
		}
	}
	var want []string
	for _, cmd := range cli.Command().Commands() {
		want = append(want, cmd.Name())
	}
	for _, pkg := range m.packages {
		if !isPublic(pkg) {
			continue
		}
		want = append(want, pkg.Name())
		for _, name := range pkg.Scope().Names() {
			want = append(want, referenceNames(pkg.Scope().Lookup(name))...)
		}
	}
	for _, name := range want {
		if !listed[name] {
			t.Errorf("docs/reference.md does not list %s", name)
		}
	}
}

// referenceNames returns what the reference must say of an object: every
// package's errors, and the root's functions, reasons and settings.
func referenceNames(object types.Object) (names []string) {
	name := object.Name()
	if strings.HasPrefix(name, "Err") && name != "Error" {
		return []string{name}
	}
	if !object.Exported() || object.Pkg().Name() != "poolgate" {
		return nil
	}
	switch object := object.(type) {
	case *types.Func:
		return []string{name}
	case *types.Const:
		if strings.HasPrefix(name, "Reason") {
			return []string{strings.Trim(object.Val().ExactString(), `"`)}
		}
	case *types.TypeName:
		if fields, ok := object.Type().Underlying().(*types.Struct); ok && strings.HasSuffix(name, "Config") {
			for field := range fields.Fields() {
				names = append(names, field.Name())
			}
		}
	}
	return names
}
