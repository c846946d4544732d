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

// notCalls can stand before a parenthesis without calling a function of the user's.
var notCalls = strings.Fields(`all and any array as between case cast coalesce count distinct else exists from greatest in join least
	limit max min not nullif offset on or row select some sum then union using values when where`)

// ShowsCall reports whether a text for PostgreSQL may name a function of the user's.
func ShowsCall(query string) bool {
	tokens := Pgx.tokens(query)
	for i, t := range tokens {
		qualified := i > 0 && tokens[i-1].is(".")
		if t.isName() && startsWithAny(tokens[i+1:], "(") && (qualified || !startsWithAny(tokens[i:], notCalls...)) {
			return true
		}
	}
	return false
}
