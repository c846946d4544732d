package dsn

import (
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var schemePrefix = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+:.-]*://`)

// location is a URL taken apart. net/url will not do: it knows no list of
// hosts, and cuts a password at a '#'.
type location struct {
	user        *url.Userinfo
	hosts, path string
	query       []string // as typed: key=value
}

func errUnescaped() error {
	return problem("password: cannot tell where it ends; write '/' as %%2F, '?' as %%3F and '@' as %%40, in it and after the host")
}

func parseLocation(rest string) (location, error) {
	end := strings.IndexAny(rest, "/?")
	if end < 0 {
		end = len(rest)
	}
	var loc location
	authority := rest[:end]
	path, query, _ := strings.Cut(rest[end:], "?")
	at := strings.LastIndexByte(authority, '@')
	loc.hosts, loc.path = authority[at+1:], path
	// A later '@' could end a password with a '/' or '?' in it, unless nothing
	// before it could begin one.
	if later := strings.Contains(rest[end:], "@"); later && (strings.Contains(path, "@") || strings.Contains(authority, ":") && endsInHost(query)) {
		return loc, errUnescaped()
	}
	if at >= 0 {
		name, password, hasPassword := strings.Cut(authority[:at], ":")
		if loc.user = url.User(unescape(name)); hasPassword {
			loc.user = url.UserPassword(unescape(name), unescape(password))
		}
	}
	for host := range strings.SplitSeq(loc.hosts, ",") {
		if _, port, ok := strings.Cut(host[strings.LastIndexByte(host, ']')+1:], ":"); ok && !isPort(port) {
			return loc, problem("port: want a number from 1 to 65535; if that is the password, '@' and the host must follow it")
		}
	}
	secret := false
	for pair := range strings.SplitSeq(query, "&") {
		key, _, ok := strings.Cut(pair, "=")
		switch {
		case pair == "":
			continue
		case secret && (!ok || !isWord(key)):
			return loc, problem("password: cannot tell where it ends; write '&' as %%26")
		case !ok:
			return loc, problem("parameter %d has no '='", len(loc.query)+1)
		}
		secret = secret || isSecret(unescape(key))
		loc.query = append(loc.query, pair)
	}
	return loc, nil
}

// endsInHost reports whether an '@' in a query is other than part of the value
// of a parameter that often has one.
func endsInHost(query string) bool {
	for pair := range strings.SplitSeq(query, "&") {
		key, _, _ := strings.Cut(pair, "=")
		_, after, found := strings.Cut(pair, "@")
		if found && (strings.ContainsAny(after, ":/") && key != "password" || !slices.Contains([]string{"user", "password", "application_name", "options"}, key)) {
			return true
		}
	}
	return false
}

// unescape takes text with a stray '%' for text that was never escaped.
func unescape(s string) string {
	if plain, err := url.PathUnescape(s); err == nil {
		return plain
	}
	return s
}

func escape(s string) string { return strings.ReplaceAll(url.QueryEscape(s), "+", "%20") }

func isPort(s string) bool {
	n, err := strconv.ParseUint(s, 10, 16)
	return s == "" || err == nil && n > 0
}

var word = regexp.MustCompile(`^[A-Za-z_][\w.]*$`)

func isWord(s string) bool { return word.MatchString(s) }
