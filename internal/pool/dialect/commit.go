package dialect

import "strings"

// Commits reports whether a text starts with a statement that makes a transaction last.
func (d *Dialect) Commits(query string) bool {
	rest := d.skipBlank(query)
	take := func(word string) bool {
		if len(rest) < len(word) || !strings.EqualFold(rest[:len(word)], word) || wordLength(rest) != len(word) {
			return false
		}
		rest = d.skipBlank(rest[len(word):])
		return true
	}
	if take("xa") {
		return take("commit") || take("prepare")
	}
	return take("commit") || take("end") || take("prepare") && take("transaction")
}
