package top

import (
	"fmt"
	"regexp"
	"unicode/utf8"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
)

// A terminal that is narrower than this has no room for a statement beside its
// backend, and gives it the next line.
const roomy = 140

const statementIndent = "    "

// An ORM's statements begin with a long list of columns, which says less than
// the table and the condition that follow it.
var columnList = regexp.MustCompile(`(?i)^(select) .+? (from .*)|^(update \S+ set) .+? (where .*)`)

// fit shortens a statement that is too long for the width. The end is left for
// the terminal to cut, so that scrolling shows it.
func fit(statement string, width int) string {
	if utf8.RuneCountInString(statement) <= width {
		return statement
	}
	return columnList.ReplaceAllString(statement, "$1$3 … $2$4")
}

// briefly describes a backend in a narrow lock tree. The list of backends has
// the waiters' owners.
func briefly(width int) func(*inspect.Backend, int) string {
	return func(b *inspect.Backend, indent int) string {
		if indent == 0 {
			return b.Heading()
		}
		start := fmt.Sprintf("%d %v: ", b.ID, b.InState)
		return start + fit(b.Query, width-indent-len(start))
	}
}
