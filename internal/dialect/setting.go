package dialect

import (
	"regexp"
	"strings"
)

var (
	setStatement = regexp.MustCompile(`(?i)^\s*(?:(use)\b|(?:re)?set\s+(?:session\s+|@@session\.|@@)?([\w.]+))`)
	setConfig    = regexp.MustCompile(`(?i)set_config\(\s*(?:'([\w.]+)'|\$\d+)\s*,[^;]*?,\s*false\s*\)`)
)

// settingsWithin is how far into a statement set_config is looked for. Reading
// all of a long one would cost more than the rest of a lease.
const settingsWithin = 4096

// DatabaseSetting is the setting that MySQL's USE changes.
const DatabaseSetting = "database"

// Setting returns the session setting that a statement changes or resets, in
// lower case, or "" if its text shows none. It never returns the value.
func Setting(query string) string {
	var name string
	if startsLikeSet(query) {
		if m := setStatement.FindStringSubmatch(query); m != nil {
			name = m[1] + m[2]
		}
	} else if strings.Contains(query[:min(len(query), settingsWithin)], "set_config(") {
		if m := setConfig.FindStringSubmatch(query); m != nil {
			if name = m[1]; name == "" {
				name = "set_config"
			}
		}
	}
	switch name = strings.ToLower(name); name {
	case "local", "transaction", "constraints", "global", "persist", "statement", "password":
		return "" // these end with the transaction or statement, or are not the session's
	case "time":
		return "timezone"
	case "use":
		return DatabaseSetting
	}
	return name
}

// startsLikeSet spares ordinary statements the regular expression.
func startsLikeSet(query string) bool {
	for query != "" && query[0] <= ' ' {
		query = query[1:]
	}
	if len(query) < 4 {
		return false
	}
	switch [3]byte{query[0] | ' ', query[1] | ' ', query[2] | ' '} {
	case [3]byte{'s', 'e', 't'}, [3]byte{'u', 's', 'e'}, [3]byte{'r', 'e', 's'}:
		return true
	}
	return false
}
