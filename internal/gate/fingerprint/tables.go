package fingerprint

import "strings"

// tables follows the tokens of a statement, and sets a bit for each table that it
// names. The bit also depends on the statement's first word, since a lock that
// stops writes may let reads through.
type tables struct {
	bits, verb uint64
	expects    bool // the next word is a table
	depth      int  // of parentheses
	fromDepth  int
	inFrom     bool
}

func isOneOf(word string, words ...string) bool {
	for _, w := range words {
		if len(word) == len(w) && strings.EqualFold(word, w) {
			return true
		}
	}
	return false
}

func (t *tables) word(word string, hash uint64, rest string) {
	if t.verb == 0 {
		t.verb = hash
	}
	rest = strings.TrimLeft(rest, "\"`")
	switch {
	case isOneOf(word, "from", "join"):
		t.expects, t.inFrom, t.fromDepth = true, true, t.depth
	case isOneOf(word, "into", "update", "call"):
		t.expects, t.inFrom = true, false
	case isOneOf(word, "select", "where", "group", "order", "limit", "set", "returning"):
		t.expects, t.inFrom = false, false
	case !t.expects, strings.HasPrefix(rest, "."): // a schema's table is yet to come
	case t.inFrom && strings.HasPrefix(rest, "("): // a function
		t.expects = false
	default:
		t.expects, t.bits = false, t.bits|1<<(mix(hash, t.verb)%64)
	}
}

func (t *tables) punctuation(token string) {
	switch token {
	case "(":
		t.depth++
	case ")":
		t.depth--
	case ",":
		t.expects = t.inFrom && t.depth == t.fromDepth
	}
}
