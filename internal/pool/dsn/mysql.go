package dsn

import (
	"regexp"
	"strings"
)

var (
	mysqlForm = regexp.MustCompile(`(?i)^\W*((mysql|mariadb)://|[^=/]*@/)|(^|@)(tcp[46]?|unix)\(|@[\w.-]+\(.*\)/`)
	// IsMySQL tests this first, since a PostgreSQL password could match mysqlForm.
	postgresForm = regexp.MustCompile(`(?i)^\W*(postgres(ql)?://|\w+\s*=)`)
	// What usually follows the credentials in go-sql-driver/mysql's form.
	mysqlPlace = regexp.MustCompile(`^(?:[\w.-]+\(.*\)|tcp[46]?|unix|)/[^/@?]*(?:\?[^/@]*)?$`)
	// A network with an address, which no URL has.
	mysqlNetwork = regexp.MustCompile(`^[\w.-]+\([^@]*\)/`)
)

const hintMySQL = "address or database: want user:password@tcp(host:port)/database, with '/' as %2F in a parameter, or a mysql:// URL"

// IsMySQL tells MySQL's strings from PostgreSQL's.
func IsMySQL(s string) bool {
	s, _ = tidy(s) // either reader reports what is wrong
	return !postgresForm.MatchString(s) && mysqlForm.MatchString(s)
}

// MySQL reads the driver's own form, user:password@tcp(host:port)/database, or
// a mysql:// URL, which it turns into that.
func MySQL(s string) (DSN, error) {
	s, err := tidy(s)
	if s = trim(s); err != nil || s == "" {
		return DSN{}, err
	}
	hint := hintMySQL
	switch scheme := schemePrefix.FindString(s); strings.ToLower(scheme) {
	case "mysql://", "mariadb://":
		// golang-migrate puts the scheme before the driver's own form.
		s = s[len(scheme):]
		if _, place := cutLogin(s); !mysqlNetwork.MatchString(place) && !strings.Contains(s, "@tcp(") {
			return mysqlURL(parseLocation(s))
		}
	case "postgres://", "postgresql://":
		hint = "scheme: this is a PostgreSQL URL; open it with pgxgate.Open"
	}
	login, place := cutLogin(s)
	// Without its '@', the login would be dialled as the name of a network.
	if network, rest, _ := strings.Cut(place, "("); strings.Contains(rest, ")/") && login == "" && strings.Contains(network, ":") && !strings.Contains(network, "/") {
		return DSN{}, problem("%s", hint)
	}
	d := DSN{text: s}
	if !mysqlPlace.MatchString(place) {
		_, d.suspect, _ = strings.Cut(s, ":")
		if at := strings.LastIndexByte(d.suspect, '@'); at >= 0 {
			d.suspect = d.suspect[:at]
		}
		d.hint = hint
	}
	return d, nil
}

// cutLogin cuts as the driver does: after the last '@' before the last '/'.
func cutLogin(s string) (login, place string) {
	at := strings.LastIndexByte(s[:max(0, strings.LastIndexByte(s, '/'))], '@')
	return s[:at+1], s[at+1:]
}

func mysqlURL(loc location) (DSN, error) {
	var d DSN
	if d.hint, d.suspect = loc.doubt(); loc.passwordInPath() || loc.badPort() {
		return DSN{}, problem("%s", d.hint)
	}
	if loc.login != nil {
		for i, typed := range loc.login {
			loc.login[i] = unescape(typed)
		}
		if strings.Contains(loc.login[0], ":") {
			return DSN{}, problem("user: the driver takes no ':' in it")
		}
		d.text = strings.Join(loc.login, ":") + "@"
	}
	rest := strings.TrimPrefix(loc.path, "/")
	separator := "?"
	for _, pair := range loc.query {
		switch key, _, ok := strings.Cut(pair, "="); {
		case pair == "":
			continue
		case d.hint != "" && (!ok || !word.MatchString(key) || loc.path == "" && strings.Contains(pair, "/")):
			return DSN{}, problem("%s", d.hint)
		case !ok:
			return DSN{}, problem("a parameter has no '='")
		case isSecret(unescape(key)):
			return DSN{}, problem("password: it belongs before the host, as in mysql://user:password@host/database")
		case key == "ssl-mode" || key == "sslmode":
			return DSN{}, problem("%s: the driver calls it tls; want tls=true, skip-verify, preferred or false", key)
		}
		rest += separator + pair
		separator = "&"
	}
	d.text += "tcp(" + loc.hosts + ")/" + strings.ReplaceAll(rest, "/", "%2F")
	return d, nil
}
