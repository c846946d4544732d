package dsn

import (
	"fmt"
	"net/url"
	"regexp"
	"strings"
)

// Postgres reads a string for pgx: a URL, a list of key=value pairs, or a name
// from stdlib.RegisterConnConfig. With an empty one, pgx reads the PG* variables.
func Postgres(s string) (DSN, error) {
	if registered.MatchString(s) {
		return DSN{text: s}, nil
	}
	return ofPgx.read(s)
}

// Pq is [Postgres] for lib/pq.
func Pq(s string) (DSN, error) { return ofPq.read(s) }

var registered = regexp.MustCompile(`^registeredConnConfig\d+$`)

// grammar is where the two drivers' parsers differ.
type grammar struct {
	pair *regexp.Regexp // matches the first key=value pair
	// takes reports whether the driver reads a URL's user or password correctly
	// with no more escaping. delimiters are the characters that would end it early.
	takes func(typed, delimiters string) bool
}

var (
	ofPgx = grammar{pairWith(`\s\v`), func(typed, delimiters string) bool {
		_, err := url.PathUnescape(typed)
		return err == nil && !strings.ContainsAny(strings.Trim(typed, " "), " "+delimiters)
	}}
	// For lib/pq everything is escaped: it uses net/url, where that does no harm.
	ofPq = grammar{pairWith(`\s\v\x85\pZ`), func(string, string) bool { return false }}
)

// pairWith returns the pattern of a pair. Each _ in it stands for the driver's white space.
func pairWith(space string) *regexp.Regexp {
	const pair = `(?s)^[_]*([^_=]*)[_]*=[_]*('(?:[^'\\]|\\.)*'|(?:[^_'\\]|\\.?)(?:[^_\\]|\\.?)*|$)[_]*`
	return regexp.MustCompile(strings.ReplaceAll(pair, "_", space))
}

func (g grammar) read(s string) (DSN, error) {
	s, err := tidy(s)
	if err != nil {
		return DSN{}, err
	}
	if strings.ContainsRune(s, 0) {
		return DSN{}, problem("it holds a NUL byte; save it as UTF-8")
	}
	bare := trim(s)
	switch scheme := strings.ToLower(schemePrefix.FindString(bare)); scheme {
	case "":
		return g.pairs(s, "want a URL such as postgres://user@host:5432/database, or key=value pairs, with quotes around a value that has spaces")
	case "postgres://", "postgresql://":
		return g.url(scheme, parseLocation(bare[len(scheme):]))
	case "mysql://", "mariadb://":
		return g.pairs(s, `scheme: this is a MySQL URL; open it with sqlgate.Open("mysql", ...)`)
	}
	return g.pairs(s, "scheme: want postgres:// or postgresql://")
}

func (g grammar) url(scheme string, loc location) (DSN, error) {
	if loc.passwordInPath() {
		return DSN{}, problem("%s", hintEscape)
	}
	var d DSN
	d.hint, d.suspect = loc.doubt()
	d.malformed = loc.badPort() && loc.path != ""
	for i, typed := range loc.login {
		if !g.takes(typed, "@") {
			loc.login[i] = escape(unescape(typed))
		}
	}
	delimiters := "="
	if loc.login == nil && loc.path == "" {
		delimiters = "=@" // pgx looks for a login up to the first '/'
	}
	for i, pair := range loc.query {
		// With a bad port, the query may be part of a password, which pgx can read.
		if key, typed, ok := strings.Cut(pair, "="); ok && isSecret(unescape(key)) && !g.takes(typed, delimiters) && !loc.badPort() {
			loc.query[i] = key + "=" + escapeValue(typed)
		}
	}
	d.text = scheme + loc.String()
	return d, nil
}

// escapeValue leaves '+' as typed: the drivers differ on it.
func escapeValue(typed string) string {
	parts, escaped := strings.Split(typed, "+"), unescape(typed) != typed
	for i, part := range parts {
		if escaped {
			part = unescape(part)
		}
		parts[i] = escape(part)
	}
	return strings.Join(parts, "+")
}

// swallowed matches a value that has run into the password after it, as in
// "user= password=..." or "host=h;password=...".
var swallowed = regexp.MustCompile(`(?i)^([^'].*[;,&])?(ssl)?password=.`)

func (g grammar) pairs(s, hintForm string) (DSN, error) {
	d := DSN{text: s}
	secret := ""
	for rest, item := s, 1; strings.TrimSpace(rest) != ""; item++ {
		m := g.pair.FindStringSubmatch(rest)
		if secret == "" && (m != nil && isSecret(m[1]) || strings.HasPrefix(rest, "password")) {
			secret = rest
		}
		// A key with ':', '@' or '/' is a mistyped URL, which the server's error would quote.
		if m == nil || strings.ContainsAny(m[1], ":@/") {
			d.hint, d.malformed = hintForm, true
			if secret != "" {
				d.hint, d.suspect = `password: cannot tell where it ends; put it in single quotes, with \ before each ' and \`, secret
			} else if strings.Contains(rest, ":") || strings.Contains(strings.ToLower(rest), "pass") {
				d.suspect = rest
			}
			if m != nil {
				return DSN{}, d.Err()
			}
			break
		}
		if !isSecret(m[1]) && swallowed.MatchString(m[2]) {
			name := m[1]
			if secret != "" {
				name = fmt.Sprint("item ", item)
			}
			return DSN{}, problem("%s: it runs into the password; separate pairs with spaces, and write an empty value as ''", name)
		}
		rest = rest[len(m[0]):]
	}
	return d, nil
}
