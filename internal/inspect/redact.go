package inspect

import (
	"hash/maphash"
	"regexp"
	"strings"
)

const longestQuery = 300

// A token is, by its group, kept, a value, a comment, or the start of something
// whose end is not certain. Where a string with a backslash ends depends on the
// session's settings, and a server cuts long statements short.
var (
	pgToken = regexp.MustCompile(`(?s)([\pL_][\pL\pN_$]*|\$\d+|"[^"]*")|('[^'\\]*'|\d[\w.]*)|(--[^\r\n]*|/\*.*?\*/)|(['"$]|/\*)`)
	myToken = regexp.MustCompile(`(?s)([\pL_][\pL\pN_$]*|` + "`[^`]*`" + `)|('[^'\\]*'|"[^"\\]*"|\d[\w.]*)|((?:--\s|#)[^\n]*|/\*[^!M].*?\*/)|(['"` + "`" + `]|/\*)`)
)

// redact returns a statement on one line, with ? for each value and without
// comments. It stops where it could mistake a value for anything else.
func redact(query string, postgres bool) string {
	token, more := myToken, ""
	if postgres {
		token = pgToken
	}
	if len(query) > 4*longestQuery {
		query, more = query[:4*longestQuery], "…"
	}
	var out strings.Builder
	for query != "" {
		m := token.FindStringSubmatchIndex(query)
		if m == nil {
			out.WriteString(query)
			break
		}
		text := query[m[0]:m[1]]
		out.WriteString(query[:m[0]])
		switch query = query[m[1]:]; {
		case out.Len() > longestQuery, m[8] >= 0, m[6] >= 0 && strings.Contains(text[1:], "/*"), strings.HasPrefix(text, "--\n"):
			query, more = "", "…"
		case m[2] >= 0:
			out.WriteString(text)
		case m[4] >= 0:
			out.WriteString("?")
		default:
			out.WriteString(" ")
		}
	}
	return strings.Join(strings.Fields(out.String()+more), " ")
}

var digestSeed = maphash.MakeSeed()

func digest(query string, postgres bool) uint64 {
	if query == "" || postgres && strings.Contains(query, "$1") || !postgres && strings.Contains(query, "?") {
		return 0
	}
	return maphash.String(digestSeed, query)
}
