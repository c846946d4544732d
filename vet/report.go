package vet

import (
	"fmt"
	"go/ast"
	"go/token"
	"strings"
	"sync"

	"golang.org/x/tools/go/analysis"
)

const ignoreDirective = "//poolgate:ignore"

// reporter reports each finding once, unless a comment silences it.
type reporter struct {
	pass     *analysis.Pass
	silenced map[line]bool
	reported map[token.Pos]bool
}

type line struct {
	file   *token.File
	number int
}

func newReporter(pass *analysis.Pass) reporter {
	r := reporter{pass: pass, silenced: map[line]bool{}, reported: map[token.Pos]bool{}}
	for _, file := range pass.Files {
		hasCode := sync.OnceValue(func() map[line]bool { return r.codeLines(file) })
		for _, group := range file.Comments {
			for _, comment := range group.List {
				if strings.Fields(comment.Text)[0] != ignoreDirective {
					continue
				}
				at := r.lineOf(comment.Pos())
				if !hasCode()[at] {
					at = r.lineOf(group.End())
					at.number++
				}
				r.silenced[at] = true
			}
		}
	}
	return r
}

func (r reporter) lineOf(pos token.Pos) line {
	file := r.pass.Fset.File(pos)
	return line{file, file.PositionFor(pos, false).Line}
}

// codeLines returns the lines on which a piece of code starts or ends.
func (r reporter) codeLines(file *ast.File) map[line]bool {
	lines := map[line]bool{}
	for n := range ast.Preorder(file) {
		switch n.(type) {
		case *ast.Comment, *ast.CommentGroup:
		default:
			lines[r.lineOf(n.Pos())], lines[r.lineOf(n.End())] = true, true
		}
	}
	return lines
}

// report records a finding at pos. related, if valid, is the other place that
// the reader needs, and note says what is there.
func (r reporter) report(category string, pos token.Pos, message string, related token.Pos, note string) {
	if !pos.IsValid() || r.reported[pos] || r.silenced[r.lineOf(pos)] {
		return
	}
	r.reported[pos] = true
	d := analysis.Diagnostic{Pos: pos, Category: category, Message: message}
	if related.IsValid() {
		d.Related = []analysis.RelatedInformation{{Pos: related, Message: note}}
	}
	r.pass.Report(d)
}

func (r reporter) atLine(pos token.Pos) string {
	return fmt.Sprintf("at line %d", r.pass.Fset.Position(pos).Line)
}
