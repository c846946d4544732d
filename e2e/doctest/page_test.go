package doctest

import (
	"bytes"
	"fmt"
	"strings"
	"unicode"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"
)

// page is what the checks need of one Markdown file.
type page struct {
	path    string // from the repository's root, with slashes
	blocks  []block
	spans   []excerpt // inline code
	links   []excerpt
	anchors map[string]bool
}

// excerpt is a part of a page, and the line on which it starts.
type excerpt struct {
	line int
	text string
}

// block is a code block.
type block struct {
	excerpt
	language string
}

// fault describes something wrong on a line of p.
func (p *page) fault(line int, format string, args ...any) string {
	return fmt.Sprintf("%s:%d: %s", p.path, line, fmt.Sprintf(format, args...))
}

func parsePage(path string, source []byte) *page {
	p := &page{path: path, anchors: map[string]bool{}}
	lineOf := func(n ast.Node) int { return 1 + bytes.Count(source[:n.Pos()], []byte("\n")) }
	document := goldmark.New(goldmark.WithExtensions(extension.Table)).Parser().Parse(text.NewReader(source))
	walk(document, func(n ast.Node) {
		switch n := n.(type) {
		case *ast.FencedCodeBlock:
			p.blocks = append(p.blocks, block{excerpt{lineOf(n) + 1, string(n.Lines().Value(source))}, string(n.Language(source))})
		case *ast.CodeBlock: // indented, and so of no language
			p.blocks = append(p.blocks, block{excerpt: excerpt{lineOf(n) + 1, string(n.Lines().Value(source))}})
		case *ast.CodeSpan:
			p.spans = append(p.spans, excerpt{lineOf(n), plain(n, source)})
		case *ast.Link:
			p.links = append(p.links, excerpt{lineOf(n), string(n.Destination)})
		case *ast.Image:
			p.links = append(p.links, excerpt{lineOf(n), string(n.Destination)})
		case *ast.Heading:
			p.addAnchor(plain(n, source))
		}
	})
	return p
}

func walk(root ast.Node, visit func(ast.Node)) {
	visit(root)
	for n := root.FirstChild(); n != nil; n = n.NextSibling() {
		walk(n, visit)
	}
}

// plain returns the text of n without its markup.
func plain(n ast.Node, source []byte) string {
	var b strings.Builder
	walk(n, func(n ast.Node) {
		if t, ok := n.(*ast.Text); ok {
			b.Write(t.Value(source))
		}
	})
	return strings.ReplaceAll(b.String(), "\n", " ")
}

// addAnchor names a heading as GitHub does. goldmark's own names differ, as
// for an underscore.
func (p *page) addAnchor(heading string) {
	base := strings.Map(func(r rune) rune {
		switch {
		case r == ' ':
			return '-'
		case r == '-', r == '_', unicode.IsLetter(r), unicode.IsDigit(r):
			return unicode.ToLower(r)
		}
		return -1
	}, heading)
	anchor := base
	for n := 1; p.anchors[anchor]; n++ {
		anchor = fmt.Sprintf("%s-%d", base, n)
	}
	p.anchors[anchor] = true
}
