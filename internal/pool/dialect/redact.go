package dialect

import (
	"regexp"
	"strings"
)

// Redact gives about this many bytes, and reads at most four times as many.
const longestRedacted = 300

// SET takes values without quotes, and PostgreSQL's also in double quotes.
var setValue = regexp.MustCompile(`(?i)^(set (?:session |local |global )?[\w.@"]+(?: ?= ?| to )).*`)

// Redact returns a statement on one line, with ? for each value and without
// comments. It stops where it could mistake a value for anything else.
func Redact(database Database, query string) string {
	d, more := &Dialect{Database: database}, ""
	if len(query) > 4*longestRedacted {
		query, more = query[:4*longestRedacted], "…"
	}
	var out strings.Builder
	for query != "" {
		shown, rest, sure := d.redactNext(query)
		if !sure || out.Len() > longestRedacted {
			more = "…"
			break
		}
		out.WriteString(shown)
		query = rest
	}
	line := strings.Join(strings.Fields(strings.ToValidUTF8(out.String(), "")+more), " ")
	return setValue.ReplaceAllString(line, "$1?")
}

// redactNext returns what to show for the start of s, unless it is not sure where that ends.
func (d *Dialect) redactNext(s string) (shown, rest string, sure bool) {
	if s[0] <= ' ' {
		return " ", s[1:], true
	}
	if rest, ok := d.skipComment(s); ok {
		// Servers differ on nested comments, and run some of their own kind.
		comment := s[:len(s)-len(rest)]
		return " ", rest, s[0] != '/' || strings.HasSuffix(comment[2:], "*/") && !strings.Contains(comment[1:], "/*")
	}
	t, rest := d.next(s)
	raw := s[:len(s)-len(rest)]
	switch {
	case s[0] == '$': // it may open a string, which MySQL 8.4 has too
		return raw, rest, t.kind == param && t.text != "" && strings.Trim(t.text, "0123456789") == ""
	case t.kind == text:
		// Where a string ends that has a backslash before a quote depends on the session's settings.
		opens := strings.IndexAny(raw, `'"`)
		quote, body := raw[opens:opens+1], strings.ReplaceAll(raw[opens:], `\\`, "")
		return raw[:opens] + "?", rest, strings.Count(body, quote)%2 == 0 && !strings.Contains(body, `\`+quote)
	case t.kind == quoted:
		return raw, rest, strings.Count(raw, raw[:1])%2 == 0
	case '0' <= s[0] && s[0] <= '9':
		for strings.HasPrefix(rest, ".") {
			rest = rest[1+wordLength(rest[1:]):]
		}
		return "?", rest, true
	}
	return raw, rest, true
}
