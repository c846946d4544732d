package dsn_test

import (
	"fmt"
	"math/rand/v2"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/lib/pq"

	. "github.com/poolgate/poolgate/internal/pool/dsn"
	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

// maxLength is that of the longest string that may be read.
const maxLength = 64 << 10

// meaning is what a driver makes of a string. Nothing here connects.
type meaning struct{ password, rest string }

type parser struct {
	name string
	read func(string) (DSN, error)
	bare func(string) (meaning, error)
	// slips matches the strings that the driver may accept and misread.
	slips *regexp.Regexp
}

func (p parser) gated(text string) (meaning, error) {
	d, err := p.read(text)
	if err != nil {
		return meaning{}, err
	}
	return Parse(d, p.bare)
}

const (
	wrapped = `(?s)^\x{feff}|^[\s\v\pZ\x85]*(".*"|'.*')[\s\v\pZ\x85]*$`
	// In order: a NUL, space around a URL, a URL taken for a key, a swallowed
	// password, and a password that ends in the path.
	postgresSlips = wrapped + `|\x00|^[\s\v\pZ\x85].*://|://.*[\s\v]$` +
		`|^(?:[^p]|p[^o]|postgres(?:ql)?[^:q]|postgres(?:ql)?:[^/]).*[:@/][^\s]*[\s\v\pZ]*=|^[:@/]` +
		`|^[^:]*=.*password=|^postgres(?:ql)?://[^/?]*(:/[^?]*@|:[^/?]*/[^?]*@[^?]*/)`
)

var (
	pgxParser = parser{"pgx", Postgres, func(s string) (meaning, error) {
		pool, err := pgxpool.ParseConfig(s)
		if err != nil {
			return meaning{}, err
		}
		c := pool.ConnConfig
		rest := fmt.Sprintf("%q %q %d %q %q %v %d %t", c.User, c.Host, c.Port, c.Database, c.RuntimeParams, c.ConnectTimeout, pool.MaxConns, c.TLSConfig == nil)
		for _, f := range c.Fallbacks {
			rest += fmt.Sprintf(" %q %d %t", f.Host, f.Port, f.TLSConfig == nil)
		}
		return meaning{c.Password, rest}, nil
	}, regexp.MustCompile(postgresSlips + `|://[^/?]*@[^/?]*@|://[^/@]*\?[^/@]*password=[^/@]*@|://[^/?@]*\?.*password=[^&]*@`)}

	pqParser = parser{"lib/pq", Pq, func(s string) (meaning, error) {
		c, err := pq.NewConfig(s)
		return meaning{c.Password, fmt.Sprintf("%q %q %d %q %q %v %q %q %q %v", c.User, c.Host, c.Port, c.Database, c.Runtime, c.ConnectTimeout, c.SSLMode, c.Options, c.ApplicationName, c.Multi)}, err
	}, regexp.MustCompile(postgresSlips + `|://[^/?]*#[^/?]*@|[?&]password=[^&]*([#;]|%([^[:xdigit:]]|.[^[:xdigit:]]|.?$))`)}

	mysqlParser = parser{"mysql", MySQL, func(s string) (meaning, error) {
		c, err := mysql.ParseDSN(s)
		if err != nil {
			return meaning{}, err
		}
		return meaning{c.Passwd, fmt.Sprintf("%q %q %q %q %s", c.User, c.Net, c.Addr, c.DBName, c.FormatDSN())}, nil
	}, regexp.MustCompile(wrapped + `|^[\s\v\pZ\x85]|[\s\v]$|(?i)^(mysql|mariadb)://|^[^@(/]*:[^@(/]*\(([^@]*|[^@]*/[^/]*)$`)}
)

// agrees reports whether the driver accepts text, and fails the test if it then
// gets another meaning from us.
func (p parser) agrees(t *testing.T, text string) bool {
	t.Helper()
	want, err := p.bare(text)
	if err != nil {
		return false
	}
	if got, err := p.gated(text); err != nil || got != want {
		t.Errorf("%s, %q: got %v, %v; want %v", p.name, text, got, err, want)
	}
	return true
}

func TestWhatADriverAcceptsKeepsItsMeaning(t *testing.T) {
	home := t.TempDir()
	services := filepath.Join(home, ".pg_service.conf")
	Must(t, os.WriteFile(services, []byte("[shop]\nhost=db\nuser=app\n"), 0o600))
	t.Setenv("HOME", home)
	t.Setenv("PGSERVICEFILE", services)
	both := []string{
		"", " ", "service=shop", "postgres://", "postgres:///?service=shop", "postgres:///d?host=/run/postgresql",
		"postgres://u:pw@h:5/a@b", "postgres://u:pw@h:5/d?sslrootcert=&search_path=a@b/c:d", "postgres://h/d?password=a+b%2Bc&",
		"host=a,b port=1,2", "host=/run/postgresql", `host=h password=a\ `, `host = 'h'user='a \' b'`, "host=h password=",
		"host=h options='-c password_encryption=md5'", "host=h my-key=1 app.token=x", "host=h password=a@tcp(b)/c", "host=h pool_max_conns=3",
	}
	for _, c := range []struct {
		parser
		texts []string
	}{
		{pgxParser, slices.Concat(both, []string{
			"postgresql://u:pw@h1:1,[::1]:2/d?target_session_attrs=any", "postgres://%2Frun%2Fpostgresql/d", "postgres://u:a?b@h/d",
			"postgres://u:a?password=b@h/d", "postgres://u: pw @h: 5/d", "host=/run sslmode=on", `password=a\`, "password=a\u00a0",
		})},
		{pqParser, slices.Concat(both, []string{"postgres://h/d?flag", "postgres://h/d#note", "host=@abstract", "host=h\u00a0user=u", "postgres://u:a@b@h/d"})},
		{mysqlParser, []string{
			"", "/", "u:pw@/d", "u:p/w@x@tcp(h:1)/d?allowNativePasswords=true", "u:pw@unix(/run/my.sock)/", "u:pw@tcp(h)/a@b",
			"u@cloud.sql(project:region:db)/d", "u:pw@ssh+tcp:1(h)/d", "u:pw@(h)/d", "u:a\x00b@tcp(h)/d", "postgres://pw@tcp(h)/d",
			"u:pw@tcp(h)/d?sql_mode='ANSI'&x=@tcp(y)&flag",
		}},
	} {
		for _, text := range c.texts {
			if !c.agrees(t, text) {
				t.Errorf("%s does not accept %q", c.name, text)
			}
		}
	}
}

var slots = regexp.MustCompile(`[_HK]`)

// generate fills one of the drivers' forms with values full of delimiters.
func generate(r *rand.Rand) string {
	pick := func(from ...string) string { return from[r.IntN(len(from))] }
	form := pick(
		"postgres://_:_@H/_", "postgresql://_@H/_?K=_&K=_", "postgres://H?K=_", "postgres://_:_@H?K=_", "postgres:///_?host=/_&K=_",
		"K=_", "host=_ K=_ K=_", "K = '_'\tK=_", "K='_' K='_'",
		"_:_@tcp(H)/_", "_@_(_)/_?K=_&K=_", "_:_@unix(/_)/_", "_:_@/_?K=_", "_(H)/_",
	)
	return slots.ReplaceAllStringFunc(form, func(slot string) string {
		switch slot {
		case "H":
			return pick("", "h", "h:5", "[::1]:5", "a:1,b:2", "a,b", "%2Frun")
		case "K":
			return pick("user", "password", "dbname", "options", "application_name", "x.y", "a-b")
		}
		value := ""
		for range r.IntN(4) {
			value += pick("a", "bc", "12", "a", "bc", "12", "@", ":", "/", "?", "#", "&", "=", "%", "%41", "+", " ", "'", `"`, `\`, `\'`, `\ `, "(", ")", ",", ";", "é", "\u00a0", "\n", "\xff")
		}
		if r.IntN(4) == 0 {
			return url.PathEscape(value)
		}
		return value
	})
}

func TestGeneratedStringsKeepTheirMeaning(t *testing.T) {
	for _, p := range []parser{pgxParser, pqParser, mysqlParser} {
		r, compared := rand.New(rand.NewPCG(1, 2)), 0
		for range 20_000 {
			if text := generate(r); !p.slips.MatchString(text) && p.agrees(t, text) {
				compared++
			}
		}
		if t.Logf("%s: %d compared", p.name, compared); compared < 3000 {
			t.Errorf("%s: too few strings were compared", p.name)
		}
	}
}

func FuzzGeneratedStringsKeepTheirMeaning(f *testing.F) {
	f.Add(uint64(0), "a@b")
	f.Fuzz(func(t *testing.T, seed uint64, value string) {
		text := strings.ReplaceAll(generate(rand.New(rand.NewPCG(seed, 0))), "bc", value)
		for _, p := range []parser{pgxParser, pqParser, mysqlParser} {
			if len(text) <= maxLength && !p.slips.MatchString(text) {
				p.agrees(t, text)
			}
		}
	})
}
