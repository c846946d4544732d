package dsn_test

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestPasswordsAsTypedReachTheDriver(t *testing.T) {
	for typed, want := range map[string]string{
		"plain": "plain", "a#b": "a#b", "a@b@c": "a@b@c", "100%": "100%", "a%40b": "a@b", "a b+c": "a b+c", "a:b": "a:b", "pä[ß]": "pä[ß]",
	} {
		escaped := strings.ReplaceAll(url.QueryEscape(want), "+", "%20")
		postgres := "postgres://u:%s@h:5/d?sslmode=disable"
		for _, c := range []struct {
			parser
			typed, proper string
		}{
			{pgxParser, postgres, fmt.Sprintf(postgres, escaped)},
			{pqParser, postgres, fmt.Sprintf(postgres, escaped)},
			{mysqlParser, "mysql://u:%s@h:5/d?loc=Etc/UTC", "u:" + want + "@tcp(h:5)/d?loc=Etc%2FUTC"},
		} {
			for _, form := range []string{"%s", "\ufeff%s\r\n", `"%s"`} {
				got, err := c.gated(fmt.Sprintf(form, fmt.Sprintf(c.typed, typed)))
				OK(t, err)
				Equal(t, c.name+", "+typed, got, meaning{want, Got(c.bare(c.proper)).rest})
			}
		}
	}
}

func TestPasswordsAsTypedInAQueryReachTheDriver(t *testing.T) {
	for _, typed := range []string{"a#b", "a@b", "100%", "a b", "a=b", "a;b"} {
		for _, d := range []parser{pgxParser, pqParser} {
			for _, text := range []string{"postgres://h/d?password=", "postgres://h?password="} {
				if got, err := d.gated(text + typed); err != nil || got.password != typed {
					t.Errorf("%s, %s%s: got %q, %v", d.name, text, typed, got.password, err)
				}
			}
		}
	}
}

func TestErrorsNameTheField(t *testing.T) {
	for _, c := range []struct {
		mysql      bool
		text, want string
	}{
		{false, "postgres://u:SEC/RET@h/d", "%2F"},
		{false, "postgres://u:12/SECRET@h/d", "%2F"},
		{false, "postgres://u:/SECRET@h", "%2F"},
		{false, "postgres://u:SEC?R ET@h/d", "%3F"},
		{false, "postgres://u:SECRET@h/100%", "percent|escape"},
		{false, "postgres://u:SECRET/d", "port"},
		{false, "postgres://u:SECRET@h:99999/d", "port"},
		{false, "postgres://u:SECRET@h/d?sslmode=on", "sslmode"},
		{false, "postgres://u:SECRET@h/d?connect_timeout=soon", "connect_timeout"},
		{false, "postgres://h/d?sslmode=on&password=SEC&RET", "%26"},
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
		{true, "u:SECRET@localhost/d", "host:port"},
		{true, "u:SEC/RET@tcp(h)", "/database"},
		{true, "u:SECRETtcp(h)/d", "host:port"},
		{true, "mysql://u:SEC/RET@h/d", "%2F"},
		{true, "mysql://u:12?SEC=RET@h/d", "%3F"},
		{true, "u:SECRET/d", "host:port"},
		{true, "u:SECRET@tcp(h)/d?timeout=soon", "soon"},
		{true, "mysql://u:SECRET@h/d?ssl-mode=REQUIRED", "tls"},
		{true, "postgres://u:SECRET@h/d", "pgxgate"},
	} {
		parsers := []parser{pgxParser, pqParser}
		if c.mysql {
			parsers = []parser{mysqlParser}
		}
		for _, d := range parsers {
			_, err := d.gated(c.text)
			if got := printed(err); !regexp.MustCompile("^poolgate: DSN: .*("+c.want+")").MatchString(got) || strings.Contains(got, "SEC") || strings.Contains(got, "RET") {
				t.Errorf("%s, %.60q: %s; want an error with %q and no password", d.name, c.text, got, c.want)
			}
		}
	}
}

// printed is all that can be got out of err, the fields of its causes included.
func printed(err error) (all string) {
	for ; err != nil; err = errors.Unwrap(err) {
		all += fmt.Sprintf("%v\n%#v\n", err, err)
	}
	return all
}

// The password is whatever the fuzzer makes, between two markers. No error shows
// either end, and where its end is clear the driver gets all of it.
func FuzzAPasswordArrivesWholeAndIsInNoError(f *testing.F) {
	for _, seed := range []string{"", "@", "/", "?", "#", "%", "%zz", "%41", ":", "'", `\`, " ", "@h/", "@h:1/d?", "@tcp(x)/", "?user=", "@/?host=", "(/)", "@/?a=", "@h/d?user=", "@tcp(", "\xff"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, middle string) {
		typed := "Qzx" + middle + "Jvk"
		decoded, err := url.PathUnescape(typed)
		if err != nil {
			decoded = typed
		}
		quoted := strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(typed)
		postgres, my := []parser{pgxParser, pqParser}, []parser{mysqlParser}
		for _, c := range []struct {
			parsers         []parser
			text, bad, want string
			unambiguous     bool
		}{
			{postgres, "postgres://u:" + typed + "@h/d", "?connect_timeout=no", decoded, !strings.ContainsAny(typed, "/?")},
			{postgres, "postgres://u:" + url.PathEscape(typed) + "@h:5/d", "?connect_timeout=no", typed, true},
			{postgres, "host=h password='" + quoted + "'", " connect_timeout=no", typed, true},
			{my, "mysql://u:" + typed + "@h/d", "?timeout=no", decoded, !strings.ContainsAny(typed, "/?(")},
			{my, "u:" + typed + "@tcp(h)/d", "?timeout=no", typed, true},
		} {
			for _, d := range c.parsers {
				got, err := d.gated(c.text)
				_, refusal := d.gated(c.text + c.bad)
				if all := printed(err) + printed(refusal); strings.Contains(all, "Qzx") || strings.Contains(all, "Jvk") {
					t.Errorf("%s, %q: printed %s", d.name, c.text, all)
				}
				// lib/pq reads runes, not bytes.
				sendable := !strings.Contains(c.want, "\x00") && len(c.text) <= maxLength && (d.name != pqParser.name || utf8.ValidString(c.want))
				if c.unambiguous && sendable && (err != nil || got.password != c.want) {
					t.Errorf("%s, %q: the driver got %q, %v", d.name, c.text, got.password, err)
				}
			}
		}
	})
}
