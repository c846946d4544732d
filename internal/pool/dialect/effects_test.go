package dialect

import (
	"strings"
	"testing"
)

func TestEffectsNameWhatOutlastsTheStatement(t *testing.T) {
	args := []any{"an option of pgx", "app.tenant", "7"}
	for d, cases := range map[*Dialect]map[string]string{
		Pgx: {
			"SET search_path TO a, b":                       "search_path",
			"\n set session time zone 'UTC'":                "timezone",
			`/* a /* b */ ; */ SET "App"."Tenant" = 1`:      "app.tenant",
			"select ';--'; set a.b = 1; reset c":            "a.b c",
			"select $x$ ; set a = 1 $x$":                    "",
			`select E'\'; set a = 1'`:                       "",
			"set session session authorization bob":         "session_authorization role",
			"set session.id = 1":                            "session.id",
			"select SET_CONFIG('app.tenant', $1, false)":    "app.tenant",
			"select set_config($1::text, $2, false)":        "app.tenant",
			"select set_config('a' || 'b', f(1, 2), false)": Unnamed,
			"select set_config('app.tenant', $1, true)":     "",
			"do $$ begin execute 'set a.b = 1'; end $$":     "a.b",
			"do $$ begin update t set n = 1; end $$":        "",
			"SET LOCAL statement_timeout = 5":               "",
			"set transaction isolation level serializable":  "",
			"update t set n = 1":                            "",
			"set":                                           "",
			"select '":                                      "",
		},
		mysql: {
			"SET @@session.sql_mode = '', @n := (1, 2), a = 1": "sql_mode @n a",
			"SET GLOBAL a = 1, b = 2, SESSION c = 3, @@d = 4":  "c d",
			"SET @@global.a = 1":                               "",
			"/*!40101 SET NAMES utf8 */":                       "character_set_client character_set_results collation_connection",
			"# x\nuse other":                                   "database",
			"select 1, 2 into @a, @B":                          "@a @b",
			"select @a := @b":                                  "@a",
			"insert into t values ('a@b.c', @d)":               "",
			"SET PASSWORD = 'secret'":                          "",
			"SET STATEMENT max_statement_time=1 FOR SELECT 1":  "",
			"SET TRANSACTION READ ONLY":                        "",
		},
	} {
		for query, want := range cases {
			if got := strings.Join(d.EffectsOf(query, args).Sets, " "); got != want || want != "" && !d.MayAffect(query) {
				t.Errorf("%s: got %q, and MayAffect is %t; want %q", query, got, d.MayAffect(query), want)
			}
		}
	}
}

func FuzzMayAffectMissesNoEffect(f *testing.F) {
	for _, seed := range []string{"/* x */ set a = 1", "select set_config($1, 'b', false)", "select 1 into @a", "into@a", "; begin", "do $$ set a $$", "-- \nuse a"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, query string) {
		for _, d := range []*Dialect{Pgx, mysql, sqlite} {
			e := d.EffectsOf(query, []any{"a"})
			if (len(e.Sets)+len(e.SetsLocally) > 0 || e.ResetsAll || e.Streams || e.Transacts) && !d.MayAffect(query) {
				t.Errorf("%s: %q has the effects %+v", d.Database, query, e)
			}
		}
	})
}
