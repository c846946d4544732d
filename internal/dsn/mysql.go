package dsn

import (
	"regexp"
	"strings"
)

// The part of go-sql-driver/mysql's form that follows the credentials.
var mysqlPlace = regexp.MustCompile(`^(?:[\w-]+\(.*\)|tcp[46]?|unix|)/[^/@?]*(?:\?[^/]*)?$`)

var (
	mysqlForm = regexp.MustCompile(`(?i)^\W*((mysql|mariadb)://|[^=/]*@/)|(^|@)(tcp[46]?|unix)\(`)
	// A password may hold anything, so how a string begins counts first.
	postgresForm = regexp.MustCompile(`(?i)^\W*(postgres(ql)?://|\w+\s*=)`)
)

// IsMySQL tells MySQL's strings from PostgreSQL's.
func IsMySQL(s string) bool {
	s, _ = tidy(s) // either reader reports what is wrong
	return !postgresForm.MatchString(s) && mysqlForm.MatchString(s)
}

// MySQL reads the driver's own form, user:password@tcp(host:port)/database, or
// a mysql:// URL, which it turns into that.
func MySQL(s string) (DSN, error) {
	s, err := tidy(s)
	if err != nil || s == "" {
		return DSN{}, err
	}
	switch scheme := schemePrefix.FindString(s); strings.ToLower(scheme) {
	case "mysql://", "mariadb://":
		if !strings.Contains(s, "@tcp(") && !strings.Contains(s, "@unix(") {
			return mysqlURL(s[len(scheme):])
		}
		s = s[len(scheme):] // golang-migrate's mixture of the two
	case "postgres://", "postgresql://":
		return DSN{}, problem("scheme: this is a PostgreSQL URL; open it with pgxgate.Open")
	}
	// The driver splits at the last '/', and then at the last '@' before it.
	at := strings.LastIndexByte(s[:max(0, strings.LastIndexByte(s, '/'))], '@')
	place := s[at+1:]
	if _, query, _ := strings.Cut(place, "?"); !mysqlPlace.MatchString(place) || strings.Contains(query, "@tcp(") {
		return DSN{}, problem("address or database: want user:password@tcp(host:port)/database, with '/' as %%2F in a parameter, or a mysql:// URL")
	}
	var d DSN
	if user, password, ok := strings.Cut(s[:max(0, at)], ":"); ok {
		d.addSecret(user+":", password)
		d.add(s[at:])
	} else {
		d.add(s)
	}
	return d, nil
}

func mysqlURL(rest string) (DSN, error) {
	loc, err := parseLocation(rest)
	if err != nil {
		return DSN{}, err
	}
	var d DSN
	if loc.user != nil {
		if strings.Contains(loc.user.Username(), ":") {
			return DSN{}, problem("user: the driver takes no ':' in it")
		}
		d.add(loc.user.Username())
		if password, ok := loc.user.Password(); ok {
			d.addSecret(":", password)
		}
		d.add("@")
	}
	database := strings.TrimPrefix(loc.path, "/")
	d.add("tcp(" + loc.hosts + ")/" + strings.ReplaceAll(database, "/", "%2F"))
	separator := "?"
	for _, pair := range loc.query {
		switch key, _, _ := strings.Cut(pair, "="); {
		case isSecret(unescape(key)):
			return DSN{}, problem("password: it belongs before the host, as in mysql://user:password@host/database")
		case key == "ssl-mode" || key == "sslmode":
			return DSN{}, problem("%s: the driver calls it tls; want tls=true, skip-verify, preferred or false", key)
		}
		d.add(separator + strings.ReplaceAll(pair, "/", "%2F"))
		separator = "&"
	}
	return d, nil
}
