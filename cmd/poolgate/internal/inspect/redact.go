package inspect

import (
	"hash/maphash"
	"regexp"
	"strings"
)

const longestQuery = 300

// quoted matches a string. Where one ends that has a backslash before a quote
// depends on the session's settings, so that is no match.
func quoted(q string) string { return `(?:` + q + `(?:[^` + q + `\\]|\\[^` + q + `])*` + q + `)+` }

// A token is, by its group, kept, a value, a comment, or the start of something
// whose end is not certain, such as a string that the server has cut short.
var (
	pgToken = regexp.MustCompile(`(?s)([\pL_][\pL\pN_$]*|\$\d+|"[^"]*")|(` + quoted(`'`) + `|\d[\w.]*)|(--[^\r\n]*|/\*.*?\*/)|(['"$]|/\*)`)
	myToken = regexp.MustCompile(`(?s)([\pL_][\pL\pN_$]*|` + "`[^`]*`" + `)|(` + quoted(`'`) + `|` + quoted(`"`) + `|\d[\w.]*)` +
		`|((?:--\s|#)[^\n]*|/\*\*/|/\*[^!M].*?\*/)|(['"$` + "`" + `]|/\*)`)
	// SET takes values without quotes, and PostgreSQL's also in double quotes.
	setValue = regexp.MustCompile(`(?i)^(set (?:session |local |global )?[\w.@"]+(?: ?= ?| to )).*`)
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
	return setValue.ReplaceAllString(strings.Join(strings.Fields(out.String()+more), " "), "$1?")
}

var digestSeed = maphash.MakeSeed()

func digest(query string, postgres bool) uint64 {
	if query == "" || postgres && strings.Contains(query, "$1") || !postgres && strings.Contains(query, "?") {
		return 0
	}
	return maphash.String(digestSeed, query)
}
