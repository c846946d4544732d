package dialect

import (
	"slices"
	"strings"
)

type tokenKind uint8

const (
	symbol tokenKind = iota // one byte of punctuation
	word                    // a keyword, a number, or a name without quotes
	quoted                  // a name in quotes
	text                    // a string
	param                   // PostgreSQL's $1, without the $
)

type token struct {
	kind tokenKind
	text string // without its quotes
}

func (t token) is(s string) bool { return t.kind <= word && strings.EqualFold(t.text, s) }

func (t token) isName() bool { return t.kind == word || t.kind == quoted }

// tokens splits SQL as its server would, and drops the comments.
func (d *Dialect) tokens(s string) []token {
	var out []token
	for s = d.skipBlank(s); s != ""; s = d.skipBlank(s) {
		var t token
		t, s = d.next(s)
		out = append(out, t)
	}
	return out
}

func (d *Dialect) skipBlank(s string) string {
	for more := true; more && s != "" && s[0] <= '/'; {
		if s[0] <= ' ' {
			s = s[1:]
		} else {
			s, more = d.skipComment(s)
		}
	}
	return s
}

// skipComment returns what follows the comment with which s starts, if it starts with one.
func (d *Dialect) skipComment(s string) (rest string, ok bool) {
	switch my := d.Database == MySQL; {
	case strings.HasPrefix(s, "--") && (!my || len(s) == 2 || s[2] <= ' '), my && s[0] == '#':
		ends := "\n"
		if d.Database == PostgreSQL {
			ends = "\r\n"
		}
		if end := strings.IndexAny(s, ends); end >= 0 {
			rest = s[end+1:]
		}
		return rest, true
	case my && (strings.HasPrefix(s, "/*!") || strings.HasPrefix(s, "/*M!")): // the server runs these
		return strings.TrimLeft(s[3:], "!0123456789"), true
	case strings.HasPrefix(s, "/*"):
		return afterComment(s[2:], d.Database == PostgreSQL), true
	}
	return s, false
}

func afterComment(s string, nests bool) string {
	for depth := 1; depth > 0; {
		end := strings.Index(s, "*/")
		if end < 0 {
			return ""
		}
		if start := strings.Index(s[:end+1], "/*"); nests && start >= 0 {
			s, depth = s[start+2:], depth+1
		} else {
			s, depth = s[end+2:], depth-1
		}
	}
	return s
}

func wordLength(s string) int {
	for i := range len(s) {
		if c := s[i]; c != '_' && c != '$' && c < 0x80 && (c < '0' || c > '9') && (c|' ' < 'a' || c|' ' > 'z') {
			return i
		}
	}
	return len(s)
}

// next reads the token with which s starts.
func (d *Dialect) next(s string) (_ token, rest string) {
	my, n := d.Database == MySQL, wordLength(s)
	switch c := s[0]; {
	case c == '\'', c == '"' && my:
		return unquote(text, s, my)
	case c == '"', c == '`':
		return unquote(quoted, s, false)
	case n == 0:
		return token{symbol, s[:1]}, s[1:]
	case d.Database != PostgreSQL:
	case n == 1 && c|' ' == 'e' && strings.HasPrefix(s[1:], "'"):
		return unquote(text, s[1:], true)
	case c == '$':
		if end := strings.IndexByte(s[1:n], '$'); end >= 0 {
			body, rest, _ := strings.Cut(s[end+2:], s[:end+2])
			return token{text, body}, rest
		}
		return token{param, s[1:n]}, s[n:]
	}
	return token{word, s[:n]}, s[n:]
}

func unquote(kind tokenKind, s string, backslashes bool) (_ token, rest string) {
	quote := s[:1]
	for i := 1; i < len(s); i++ {
		switch {
		case s[i] == '\\' && backslashes, s[i] == s[0] && strings.HasPrefix(s[i+1:], quote):
			i++
		case s[i] == s[0]:
			return token{kind, strings.ReplaceAll(s[1:i], quote+quote, quote)}, s[i+1:]
		}
	}
	return token{kind, s[1:]}, ""
}

// split cuts tokens at each separator that is outside parentheses and brackets. It stops at
// a closing parenthesis that it did not see opened.
func split(tokens []token, separator string) [][]token {
	var parts [][]token
	start, depth := 0, 0
	for i, t := range tokens {
		switch {
		case t.kind != symbol:
		case t.text == "(", t.text == "[":
			depth++
		case t.text == ")" && depth == 0:
			return append(parts, tokens[start:i])
		case t.text == ")", t.text == "]" && depth > 0:
			depth--
		case t.text == separator && depth == 0:
			parts, start = append(parts, tokens[start:i]), i+1
		}
	}
	return append(parts, tokens[start:])
}

// after returns what follows the given words or symbols, if tokens start with them.
func after(tokens []token, words ...string) (rest []token, ok bool) {
	for i, w := range words {
		if i >= len(tokens) || !tokens[i].is(w) {
			return tokens, false
		}
	}
	return tokens[len(words):], true
}

func startsWithAny(tokens []token, words ...string) bool {
	return len(tokens) > 0 && slices.ContainsFunc(words, tokens[0].is)
}

// dottedName reads a name such as app.tenant, in lower case.
func dottedName(tokens []token) string {
	var parts []string
	for ok := true; ok && len(tokens) > 0 && tokens[0].isName(); {
		parts = append(parts, strings.ToLower(tokens[0].text))
		tokens, ok = after(tokens[1:], ".")
	}
	return strings.Join(parts, ".")
}
