package dialect

import (
	"slices"
	"strings"
)

// IsPlainQuery reports whether a text for PostgreSQL is one query that shows no
// write, no change of a setting and no lock. It cannot see into functions.
func IsPlainQuery(query string) bool {
	tokens := Pgx.tokens(query)
	if !startsWithAny(tokens, "select", "with", "values", "table", "(") {
		return false
	}
	for i, t := range tokens {
		name := strings.ToLower(t.text)
		switch {
		case t.is(";") && i < len(tokens)-1:
			return false
		case t.is("for") && startsWithAny(tokens[i+1:], "share", "key"):
			return false
		case t.kind == word && slices.Contains([]string{"insert", "update", "delete", "merge", "into"}, name):
			return false
		case t.isName() && (name == "set_config" || name == "setseed" || strings.HasPrefix(name, "pg_") && strings.Contains(name, "advisory")):
			return false
		}
	}
	return true
}
