package dsn

import (
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

var schemePrefix = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+:.-]*://`)

const (
	hintEscape = "password: cannot tell where it ends; write '/' as %2F, '?' as %3F and '@' as %40, in it and after the host"
	hintPort   = "port: want a number from 1 to 65535; if that is the password, '@' and the host must follow it"
)

// location is a URL after its scheme, cut into parts that are as typed. net/url
// will not do: it knows no list of hosts, and cuts a password at a '#'.
type location struct {
	login       []string // nothing, the user, or the user and the password
	hosts, path string
	query       []string // nil without a '?'
}

func parseLocation(rest string) location {
	var loc location
	rest, query, ok := strings.Cut(rest, "?")
	if ok {
		loc.query = strings.Split(query, "&")
	}
	if slash := strings.IndexByte(rest, '/'); slash >= 0 {
		rest, loc.path = rest[:slash], rest[slash:]
	}
	if at := strings.LastIndexByte(rest, '@'); at >= 0 {
		loc.login, rest = strings.SplitN(rest[:at], ":", 2), rest[at+1:]
	}
	loc.hosts = rest
	return loc
}

func (loc location) String() string {
	s := loc.hosts + loc.path
	if loc.login != nil {
		s = strings.Join(loc.login, ":") + "@" + s
	}
	if loc.query != nil {
		s += "?" + strings.Join(loc.query, "&")
	}
	return s
}

func (loc location) badPort() bool {
	for host := range strings.SplitSeq(loc.hosts, ",") {
		_, port, _ := strings.Cut(host[strings.LastIndexByte(host, ']')+1:], ":")
		if _, err := strconv.ParseUint(port, 10, 16); port != "" && err != nil {
			return true
		}
	}
	return false
}

// passwordInPath reports whether the database's name is plainly the end of a
// password with a '/' in it, and the rest of the URL, as in u:12/ab@host/database.
func (loc location) passwordInPath() bool {
	_, after, found := strings.Cut(loc.path, "@")
	return found && (strings.HasSuffix(loc.hosts, ":") && loc.login == nil ||
		strings.Contains(after, "/") && (len(loc.login) == 2 || strings.Contains(loc.hosts, ":")))
}

// doubt looks for signs that a password has spilled into another part of the URL.
// It returns the likely fix, and the text that could belong to the password.
func (loc location) doubt() (hint, suspect string) {
	s := loc.String()
	colon, at := strings.IndexByte(s, ':'), strings.LastIndexByte(s, '@')
	if end := strings.IndexAny(s, "/?"); 0 <= colon && colon < end && end < at {
		return hintEscape, s[colon:at]
	}
	if loc.badPort() && len(loc.login) == 2 {
		return hintPort, ""
	}
	if loc.badPort() {
		return hintPort, loc.hosts
	}
	secret := false
	for i, pair := range loc.query {
		key, _, ok := strings.Cut(pair, "=")
		if secret && pair != "" && (!ok || !word.MatchString(key)) {
			return "password: cannot tell where it ends; write '&' as %26", strings.Join(loc.query[i:], "&")
		}
		secret = secret || isSecret(unescape(key))
	}
	return "", ""
}

var word = regexp.MustCompile(`^[A-Za-z_][\w.]*$`)

// unescape decodes s. If s has a stray '%', it was never escaped, and is returned as it is.
func unescape(s string) string {
	if plain, err := url.PathUnescape(s); err == nil {
		return plain
	}
	return s
}

func escape(s string) string { return strings.ReplaceAll(url.QueryEscape(s), "+", "%20") }
