package dialect

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Effects is what the text of a statement shows that it does to its session.
// It holds names, and never a value.
type Effects struct {
	// Sets names the settings that it changes for the rest of the session, and
	// SetsLocally those that it changes until the transaction ends.
	Sets, SetsLocally []string
	// ResetsAll means that it resets every setting, those of connect hooks too.
	ResetsAll bool
	// ReadsLast means that it asks about the statement before it, as ROW_COUNT() does.
	ReadsLast bool
	// Streams means that it reads data from the caller while it runs, as LOAD DATA does.
	Streams bool
	// Transacts means that it may begin or end a transaction. It is for SQLite,
	// whose drivers do not say.
	Transacts bool
}

// Unnamed stands in Effects for a setting whose name the text does not show.
const Unnamed = "(unnamed)"

// MayAffect is a quick test: if it is false, the statement has no Effects.
func (d *Dialect) MayAffect(query string) bool {
	if d.Database == "" {
		return false
	}
	for rest, more := query, true; more; _, rest, more = strings.Cut(rest, ";") {
		start := d.skipBlank(rest[:min(len(rest), longestLead)])
		if n := wordLength(start); n == len(start) && len(rest) > longestLead || d.opensEffect(start[:n]) {
			return true
		}
	}
	switch d.Database {
	case PostgreSQL:
		return containsFold(query, '_', "config")
	case MySQL:
		return hasVariable(query)
	}
	return false
}

// IsCompound reports whether a text may run more than one statement.
func (d *Dialect) IsCompound(query string) bool {
	start := d.skipBlank(query)
	plain := []string{"", "select", "insert", "update", "delete", "replace", "with"}
	return strings.Contains(strings.TrimRight(query, "; \t\r\n"), ";") || !slices.Contains(plain, strings.ToLower(start[:wordLength(start)]))
}

// hasVariable looks for an @ that is no part of a mail address.
func hasVariable(query string) bool {
	for {
		i := strings.IndexByte(query, '@')
		if i <= 0 || wordLength(query[i-1:i]) == 0 || strings.EqualFold(query[max(0, i-4):i], "into") {
			return i >= 0
		}
		query = query[i+1:]
	}
}

// longestLead bounds the comments that MayAffect reads before a statement.
const longestLead = 4096

func (d *Dialect) opensEffect(first string) bool {
	words := []string{"set", "reset", "discard", "do"}
	switch d.Database {
	case MySQL:
		words = []string{"set", "use", "load"}
	case SQLite:
		words = []string{"begin", "savepoint", "commit", "end", "rollback", "release"}
	}
	return slices.ContainsFunc(words, func(w string) bool { return len(w) == len(first) && strings.EqualFold(w, first) })
}

// containsFold reports whether s has the byte lead followed by rest, ignoring case.
func containsFold(s string, lead byte, rest string) bool {
	for {
		i := strings.IndexByte(s, lead)
		if i < 0 || len(s)-i <= len(rest) {
			return false
		}
		if s = s[i+1:]; s[0]|' ' == rest[0] && strings.EqualFold(s[:len(rest)], rest) {
			return true
		}
	}
}

// EffectsOf reads a statement, or several.
func (d *Dialect) EffectsOf(query string, args []any) Effects {
	var e Effects
	tokens := d.tokens(query)
	for _, statement := range split(tokens, ";") {
		switch {
		case len(statement) == 0:
		case d.Database == PostgreSQL:
			e.readPostgres(statement)
		case d.Database == MySQL:
			e.readMySQL(statement)
		default:
			e.Transacts = e.Transacts || statement[0].kind == word && d.opensEffect(statement[0].text)
		}
	}
	if d.Database == PostgreSQL {
		e.readSetConfigs(tokens, args)
	}
	return e
}

func (e *Effects) set(local bool, names ...string) {
	list := &e.Sets
	if local {
		list = &e.SetsLocally
	}
	for _, name := range names {
		if name != "" && !slices.Contains(*list, name) {
			*list = append(*list, name)
		}
	}
}

// postgresForms has the forms of SET that do not spell out a setting's name.
var postgresForms = []struct{ words, names []string }{
	{[]string{"time", "zone"}, []string{"timezone"}},
	{[]string{"session", "authorization"}, []string{"session_authorization", "role"}},
	{[]string{"session", "characteristics"}, []string{"default_transaction_isolation", "default_transaction_read_only", "default_transaction_deferrable"}},
	{[]string{"schema"}, []string{"search_path"}},
	{[]string{"names"}, []string{"client_encoding"}},
	{[]string{"xml", "option"}, []string{"xmloption"}},
	// These end with the transaction, or leave nothing of the holder's behind.
	{[]string{"transaction"}, nil}, {[]string{"constraints"}, nil}, {[]string{"all"}, nil},
	{[]string{"transaction_isolation"}, nil}, {[]string{"transaction_read_only"}, nil}, {[]string{"transaction_deferrable"}, nil},
}

func (e *Effects) readPostgres(statement []token) {
	if statement[0].is("do") {
		e.readBlock(statement)
	}
	if startsWithAny(statement, "reset", "discard") && startsWithAny(statement[1:], "all") {
		e.ResetsAll = true
	}
	if !startsWithAny(statement, "set", "reset") {
		return
	}
	rest, local := after(statement[1:], "local")
	for range 2 { // with and without a leading SESSION
		for _, form := range postgresForms {
			if tail, ok := after(rest, form.words...); ok && !startsWithAny(tail, ".") {
				e.set(local, form.names...)
				return
			}
		}
		if tail, ok := after(rest, "session"); ok && !startsWithAny(tail, ".") {
			rest = tail
		}
	}
	e.set(local, dottedName(rest))
}

// readBlock reads the code in the strings of a DO statement.
func (e *Effects) readBlock(statement []token) {
	for _, t := range statement {
		if t.kind != text {
			continue
		}
		body := Pgx.tokens(t.text)
		for i := range body {
			if i == 0 || startsWithAny(body[i-1:], ";", "begin", "then", "else", "loop") {
				e.readPostgres(body[i:min(len(body), i+8)])
			}
		}
		e.readSetConfigs(body, nil)
		e.readBlock(body) // EXECUTE takes a string
	}
}

func (e *Effects) readSetConfigs(tokens []token, args []any) {
	// pgx takes options before the arguments proper, so they are counted from the end.
	last := 0
	for _, t := range tokens {
		if n, _ := strconv.Atoi(t.text); t.kind == param {
			last = max(last, n)
		}
	}
	value := func(arg []token) string {
		if len(arg) == 0 || len(arg) > 1 && (len(arg) != 4 || !arg[1].is(":")) { // a cast changes nothing
			return ""
		}
		switch t := arg[0]; {
		case t.kind == text, t.is("true"):
			return strings.ToLower(t.text)
		case t.kind == param && last <= len(args):
			if n, _ := strconv.Atoi(t.text); n > 0 {
				switch arg := args[len(args)-last+n-1].(type) {
				case string, bool:
					return strings.ToLower(fmt.Sprint(arg))
				}
			}
		}
		return ""
	}
	for i, t := range tokens {
		if !t.isName() || !strings.EqualFold(t.text, "set_config") || !startsWithAny(tokens[i+1:], "(") {
			continue
		}
		if call := split(tokens[i+2:], ","); len(call) == 3 {
			name := value(call[0])
			if name == "" {
				name = Unnamed
			}
			e.set(slices.Contains([]string{"true", "t", "on"}, value(call[2])), name)
		}
	}
}

// The names that Effects gives to what MySQL's USE and SET ROLE change. That of
// a user variable starts with @.
const (
	databaseSetting = "database"
	roleSetting     = "role"
)

func (e *Effects) readMySQL(statement []token) {
	switch {
	case statement[0].is("use"):
		e.set(false, databaseSetting)
	case statement[0].is("load"):
		e.Streams = true
	case statement[0].is("set") && !startsWithAny(statement[1:], "transaction", "statement", "password", "default", "resource"):
		e.readAssignments(statement[1:])
	}
	if startsWithAny(statement, "create", "alter") { // a routine's body does not run now
		return
	}
	into := false
	for i, t := range statement {
		into = t.is("into") || into && (t.is("@") || t.is(",") || statement[i-1].is("@"))
		if t.is("@") && i+1 < len(statement) {
			if _, assigned := after(statement[i+2:], ":", "="); assigned || into {
				e.set(false, "@"+strings.ToLower(statement[i+1].text))
			}
		}
		e.ReadsLast = e.ReadsLast || startsWithAny(statement[i:], "row_count", "found_rows", "warning_count", "error_count")
	}
}

func (e *Effects) readAssignments(list []token) {
	global := false // the latest scope holds for the assignments that name none
	for _, a := range split(list, ",") {
		if startsWithAny(a, "global", "persist", "persist_only", "session", "local") {
			global, a = !startsWithAny(a, "session", "local"), a[1:]
		}
		switch name, system := after(a, "@", "@"); {
		case len(name) < 2:
		case system && name[1].is(".") && startsWithAny(name, "session", "local"):
			e.set(false, dottedName(name[2:]))
		case system && !startsWithAny(name, "global", "persist", "persist_only"):
			e.set(false, dottedName(name))
		case system:
		case a[0].is("@") && a[1].kind == word:
			e.set(false, "@"+dottedName(a[1:]))
		case a[0].is("@"):
			e.set(false, "@"+strings.ToLower(a[1].text))
		case startsWithAny(a, "names", "character", "charset"):
			e.set(false, "character_set_client", "character_set_results", "collation_connection")
		case global:
		case a[0].is("transaction"): // each server has one of the two spellings
			e.set(false, "transaction_isolation", "transaction_read_only", "tx_isolation", "tx_read_only")
			return
		case a[0].is("role"):
			e.set(false, roleSetting)
			return
		default:
			e.set(false, dottedName(a))
		}
	}
}
