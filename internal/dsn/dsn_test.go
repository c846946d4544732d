package dsn

import (
	"fmt"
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
		"postgres:///d?host=/run/postgresql":                        "postgres:///d?host=/run/postgresql",
		`host=h password = 'a \' b' options='-c a=b' passfile=/p`:   `host=h password=xxxxx options='-c a=b' passfile=/p`,
		"host=h password=": "host=h password=xxxxx",
		"u:p/w@x@tcp(h:1)/d?allowNativePasswords=true": "u:xxxxx@tcp(h:1)/d?allowNativePasswords=true",
		"u:pw@unix(/run/my.sock)/":                     "u:xxxxx@unix(/run/my.sock)/",
		"u:pw@/d":                                      "u:xxxxx@/d",
	} {
		if got := Redact(text); got != want {
			t.Errorf("Redact(%q) = %q; want %q", text, got, want)
		}
		parse := Postgres
		if strings.HasPrefix(text, "u:") {
			parse = MySQL
		}
		if d, err := parse(text); err != nil || d.Text() != text {
			t.Errorf("%q became %q, %v", text, d.Text(), err)
		}
	}
}

// outcome returns all that would be printed about a string.
func outcome(isMySQL bool, text string) string {
	parse, driver := Postgres, func(s string) error { _, err := pgconn.ParseConfig(s); return err }
	if isMySQL {
		parse, driver = MySQL, func(s string) error { _, err := mysql.ParseDSN(s); return err }
	}
	d, err := parse(text)
	if err == nil && driver(d.Text()) != nil {
		err = d.Explain(driver)
	}
	if err != nil {
		return err.Error()
	}
	return d.String()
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
		{false, "password=SECRET" + strings.Repeat(" ", MaxLength), "at most"},
		{true, "u:SECRET@localhost/d", "tcp(host:port)"},
		{true, "u:SEC/RET@tcp(h)", "/database"},
		{true, "u:SECRET/d", "tcp(host:port)"},
		{true, "u:SECRET@tcp(h)/d?timeout=soon", "soon"},
		{true, "mysql://u:SECRET@h/d?ssl-mode=REQUIRED", "tls"},
		{true, "postgres://u:SECRET@h/d", "pgxgate"},
	} {
		got := outcome(c.mysql, c.text)
		if !strings.HasPrefix(got, "poolgate: DSN: ") || !strings.Contains(got, c.want) || strings.Contains(got, "SEC") || strings.Contains(got, "RET") {
			t.Errorf("%.60q: %s; want an error with %q and no password", c.text, got, c.want)
		}
	}
}

// The password is whatever the fuzzer makes, between two markers.
func FuzzNoPartOfAPasswordIsPrinted(f *testing.F) {
	for _, seed := range []string{"", "@", "/", "?", "#", "%", "%zz", ":", "'", `\`, " ", "@h/", "@h:1/d?", "@tcp(x)/", "?user=", "@/?host=", "(/)", "@/?a="} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, middle string) {
		password := "Qzx" + middle + "Jvk"
		quoted := strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(password)
		for text, isMySQL := range map[string]bool{
			"postgres://u:" + password + "@h/d":                      false,
			"postgres://u:" + password + "@h:5/d?connect_timeout=no": false,
			"host=h password='" + quoted + "' connect_timeout=no":    false,
			"mysql://u:" + password + "@h/d?timeout=no":              true,
			"u:" + password + "@tcp(h)/d?timeout=no":                 true,
		} {
			if got := outcome(isMySQL, text); strings.Contains(got, "Qzx") || strings.Contains(got, "Jvk") {
				t.Errorf("%q: %s", text, got)
			}
		}
	})
}
