package dsn

import (
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/lib/pq"
)

func TestPasswordsAsTypedReachTheDriver(t *testing.T) {
	for typed, want := range map[string]string{
		"plain": "plain", "a#b": "a#b", "a@b@c": "a@b@c", "100%": "100%", "a%40b": "a@b", "a b+c": "a b+c", "a:b": "a:b", "pä[ß]": "pä[ß]",
	} {
		for _, form := range []string{"%s", "\ufeff%s\r\n", `"%s"`} {
			d, err := Postgres(fmt.Sprintf(form, "postgres://u:"+typed+"@h:5/d?sslmode=disable"))
			if err != nil {
				t.Fatalf("%q: %v", typed, err)
			}
			if c, err := pgconn.ParseConfig(d.Text()); err != nil || c.Password != want || c.Host != "h" || c.Database != "d" {
				t.Errorf("pgx, %q: %+v, %v", typed, c, err)
			}
			if c, err := pq.NewConfig(d.With("connect_timeout", "9").Text()); err != nil || c.Password != want || c.Host != "h" || c.ConnectTimeout == 0 {
				t.Errorf("lib/pq, %q: %+v, %v", typed, c, err)
			}
			if d, err = MySQL(fmt.Sprintf(form, "mysql://u:"+typed+"@h:5/d?loc=Etc/UTC")); err != nil {
				t.Fatalf("%q: %v", typed, err)
			}
			if c, err := mysql.ParseDSN(d.Text()); err != nil || c.Passwd != want || c.Addr != "h:5" || c.DBName != "d" {
				t.Errorf("mysql, %q: %+v, %v", typed, c, err)
			}
		}
	}
}

func TestValidStringsAreKeptAndMasked(t *testing.T) {
	for text, want := range map[string]string{
		"": "",
		"postgresql://u:pw@h1:1,[::1]:2/d?target_session_attrs=any": "postgresql://u:xxxxx@h1:1,[::1]:2/d?target_session_attrs=any",
		"postgres://h:5/d?user=a@b&password=pw":                     "postgres://h:5/d?user=a@b&password=xxxxx",
		"postgres://h/d?password=a+b%2Bc":                           "postgres://h/d?password=xxxxx",
		"host=h password=a@tcp(b)/c":                                "host=h password=xxxxx",
		"postgres:///d?host=/run/postgresql":                        "postgres:///d?host=/run/postgresql",
		`host=h password = 'a \' b' options='-c a=b' passfile=/p`:   `host=h password=xxxxx options='-c a=b' passfile=/p`,
		"host=h password=":                                          "host=h password=xxxxx",
		"u:p/w@x@tcp(h:1)/d?allowNativePasswords=true":              "u:xxxxx@tcp(h:1)/d?allowNativePasswords=true",
		"u:pw@unix(/run/my.sock)/":                                  "u:xxxxx@unix(/run/my.sock)/",
		"u:pw@/d":                                                   "u:xxxxx@/d",
	} {
		if d, err := reader(IsMySQL(text))(text); err != nil || d.Text() != text || d.String() != want {
			t.Errorf("%q became %q, shown as %q, %v; want %q", text, d.Text(), d, err, want)
		}
	}
}

func reader(isMySQL bool) func(string) (DSN, error) {
	if isMySQL {
		return MySQL
	}
	return Postgres
}

// outcome returns all that could be printed about a string, and the password
// that its driver would send. Errors of a connection name its user and place.
func outcome(isMySQL bool, text string) (printed, password string, err error) {
	d, err := reader(isMySQL)(text)
	if err != nil {
		return err.Error(), "", err
	}
	if isMySQL {
		c, err := Parse(d, mysql.ParseDSN)
		if err != nil {
			return err.Error(), "", err
		}
		return fmt.Sprint(d, c.User, c.Net, c.Addr, c.DBName, c.Params), c.Passwd, nil
	}
	c, err := Parse(d, pgconn.ParseConfig)
	if err != nil {
		return err.Error(), "", err
	}
	return fmt.Sprint(d, c.User, c.Host, c.Database, c.RuntimeParams), c.Password, nil
}

func TestErrorsNameTheField(t *testing.T) {
	for _, c := range []struct {
		mysql      bool
		text, want string
	}{
		{false, "postgres://u:SEC/RET@h/d", "%2F"},
		{false, "postgres://u:12?SEC=RET@h/d", "%3F"},
		{false, "postgres://u:SECRET/d", "port"},
		{false, "postgres://u:SECRET@h:99999/d", "port"},
		{false, "postgres://u:SECRET@h/d?sslmode=on", "sslmode"},
		{false, "postgres://u:SECRET@h/d?connect_timeout=soon", "connect_timeout"},
		{false, "postgres://h/d?password=SEC&RET", "%26"},
		{false, "jdbc:postgresql://h/d?password=SECRET", "scheme"},
		{false, "mysql://u:SECRET@h/d", "sqlgate"},
		{false, "u:SECRET@h/d", "key=value"},
		{false, "host=h password=SEC RET", "quotes"},
		{false, "host=h password='SECRET", "quotes"},
		{false, "user= password=SECRET", "user"},
		{false, "host=h;password=SECRET", "spaces"},
		{false, "password = 'SEC \\' RET' target_session_attrs=x", "target_session_attrs"},
		{false, "h\x00o\x00", "UTF-8"},
		{false, "password=SECRET" + strings.Repeat(" ", maxLength), "at most"},
		{true, "u:SECRET@localhost/d", "tcp(host:port)"},
		{true, "u:SEC/RET@tcp(h)", "/database"},
		{true, "u:SECRET/d", "tcp(host:port)"},
		{true, "u:SECRET@tcp(h)/d?timeout=soon", "soon"},
		{true, "mysql://u:SECRET@h/d?ssl-mode=REQUIRED", "tls"},
		{true, "postgres://u:SECRET@h/d", "pgxgate"},
	} {
		got, _, _ := outcome(c.mysql, c.text)
		if !strings.HasPrefix(got, "poolgate: DSN: ") || !strings.Contains(got, c.want) || strings.Contains(got, "SEC") || strings.Contains(got, "RET") {
			t.Errorf("%.60q: %s; want an error with %q and no password", c.text, got, c.want)
		}
	}
}

// The password is whatever the fuzzer makes, between two markers. The driver gets
// all of it or the string is refused, and neither end is ever printed.
func FuzzAPasswordArrivesWholeAndIsNeverPrinted(f *testing.F) {
	for _, seed := range []string{"", "@", "/", "?", "#", "%", "%zz", "%41", ":", "'", `\`, " ", "@h/", "@h:1/d?", "@tcp(x)/", "?user=", "@/?host=", "(/)", "@/?a=", "@h/d?user=", "@tcp(", "\xff"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, middle string) {
		typed := "Qzx" + middle + "Jvk"
		quoted := strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(typed)
		for _, c := range []struct {
			text, bad, want string
			unambiguous     bool
		}{
			{"postgres://u:" + typed + "@h/d", "?connect_timeout=no", unescape(typed), !strings.ContainsAny(typed, "/?")},
			{"postgres://u:" + url.PathEscape(typed) + "@h:5/d", "?connect_timeout=no", typed, true},
			{"host=h password='" + quoted + "'", " connect_timeout=no", typed, true},
			{"mysql://u:" + typed + "@h/d", "?timeout=no", unescape(typed), !strings.ContainsAny(typed, "/?(")},
			{"u:" + typed + "@tcp(h)/d", "?timeout=no", typed, !strings.Contains(typed, "//")},
		} {
			printed, password, err := outcome(IsMySQL(c.text), c.text)
			refusal, _, _ := outcome(IsMySQL(c.text+c.bad), c.text+c.bad)
			if all := printed + refusal; strings.Contains(all, "Qzx") || strings.Contains(all, "Jvk") {
				t.Errorf("%q: printed %s", c.text, all)
			}
			mustWork := c.unambiguous && !strings.Contains(c.want, "\x00") && len(c.text) <= maxLength
			if err == nil && password != c.want || err != nil && mustWork {
				t.Errorf("%q: the driver got %q, %v", c.text, password, err)
			}
		}
	})
}
