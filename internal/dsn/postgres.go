package dsn

import (
	"regexp"
	"slices"
	"strings"
)

// Postgres reads a URL or a list of key=value pairs. An empty string is valid:
// the driver then reads the PG* variables.
func Postgres(s string) (DSN, error) {
	s, err := tidy(s)
	if err != nil {
		return DSN{}, err
	}
	var d DSN
	switch scheme := schemePrefix.FindString(s); strings.ToLower(scheme) {
	case "":
		d, err = postgresPairs(s)
	case "postgres://", "postgresql://":
		d, err = postgresURL(strings.ToLower(scheme), s[len(scheme):])
	case "mysql://", "mariadb://":
		err = problem(`scheme: this is a MySQL URL; open it with sqlgate.Open("mysql", ...)`)
	default:
		err = problem("scheme: want postgres:// or postgresql://")
	}
	if err != nil {
		return DSN{}, err
	}
	if ports, ok := d.params["port"]; ok && slices.ContainsFunc(strings.Split(ports, ","), func(p string) bool { return !isPort(p) }) {
		return DSN{}, problem("port: want a number from 1 to 65535")
	}
	if mode := d.params["sslmode"]; !slices.Contains(sslModes, mode) && !strings.HasPrefix(mode, "pqgo-") {
		return DSN{}, problem("sslmode: want one of%s", strings.Join(sslModes, " "))
	}
	return d, nil
}

var sslModes = []string{"", "disable", "allow", "prefer", "require", "verify-ca", "verify-full"}

func postgresURL(scheme, rest string) (DSN, error) {
	loc, err := parseLocation(rest)
	if err != nil {
		return DSN{}, err
	}
	d := DSN{text: scheme, redacted: scheme, params: map[string]string{}}
	if loc.user != nil {
		d.add(escape(loc.user.Username()))
		if password, ok := loc.user.Password(); ok {
			d.addSecret(":", escape(password))
		}
		d.add("@")
	}
	d.add(loc.hosts + loc.path)
	separator := "?"
	for _, pair := range loc.query {
		key, value, _ := strings.Cut(pair, "=")
		if isSecret(unescape(key)) {
			// '+' is left as typed: the drivers differ on it.
			parts, escaped := strings.Split(value, "+"), unescape(value) != value
			for i, part := range parts {
				if escaped {
					part = unescape(part)
				}
				parts[i] = escape(part)
			}
			d.addSecret(separator+key+"=", strings.Join(parts, "+"))
		} else {
			d.add(separator + pair)
			d.params[unescape(key)] = unescape(value)
		}
		separator = "&"
	}
	return d, nil
}

func (d *DSN) add(s string) {
	d.text += s
	d.redacted += s
}

func (d *DSN) addSecret(prefix, secret string) {
	d.text += prefix + secret
	d.redacted += prefix + mask
}

var pairPrefix = regexp.MustCompile(`(?s)^([A-Za-z_][\w.]*)\s*=\s*('(?:[^'\\]|\\.)*'|(?:[^\s'\\]|\\.)(?:[^\s\\]|\\.)*|$)\s*`)

func postgresPairs(s string) (DSN, error) {
	d := DSN{text: s, params: map[string]string{}}
	var redacted []string
	afterSecret := false
	for rest := s; rest != ""; {
		m := pairPrefix.FindStringSubmatch(rest)
		switch {
		case m != nil:
		case afterSecret || strings.HasPrefix(rest, "password"):
			return DSN{}, problem(`password: cannot tell where it ends; put it in single quotes, with \ before each ' and \`)
		default:
			return DSN{}, problem("item %d is not key=value; want a URL such as postgres://user@host:5432/database, or such pairs, with quotes around a value that has spaces", len(redacted)+1)
		}
		key, value := m[1], m[2]
		// An empty value swallows the next pair, as in "user= password=...".
		if inner, _, ok := strings.Cut(value, "="); ok && !isSecret(key) && isSecret(inner) {
			return DSN{}, problem("%s: it runs into the password; separate pairs with spaces, and write an empty value as ''", key)
		}
		if isSecret(key) {
			value, afterSecret = mask, true
		} else {
			d.params[key] = strings.Trim(value, "'")
		}
		redacted = append(redacted, key+"="+value)
		rest = rest[len(m[0]):]
	}
	d.redacted = strings.Join(redacted, " ")
	return d, nil
}

// With returns a PostgreSQL string with one more parameter, whose key and
// value need no quoting.
func (d DSN) With(key, value string) DSN {
	pair := key + "=" + value
	switch {
	case !schemePrefix.MatchString(d.text):
		d.text, d.redacted = pair+" "+d.text, pair+" "+d.redacted
	case strings.Contains(d.redacted, "?"):
		d.add("&" + pair)
	default:
		d.add("?" + pair)
	}
	return d
}
