package dialect

import "testing"

func TestSettingNamesWhatOutlastsTheLease(t *testing.T) {
	for query, want := range map[string]string{
		"SET search_path TO a, b":                         "search_path",
		"\n set session time zone 'UTC'":                  "timezone",
		"SET @@session.sql_mode = ''":                     "sql_mode",
		"RESET ALL":                                       "all",
		"use other":                                       "database",
		"select set_config('app.tenant', $1, false)":      "app.tenant",
		"select set_config($1, $2, false)":                "set_config",
		"select set_config('app.tenant', $1, true)":       "",
		"SET LOCAL statement_timeout = 5":                 "",
		"set transaction isolation level serializable":    "",
		"SET PASSWORD = 'secret'":                         "",
		"SET @counter = 1":                                "",
		"update t set n = 1":                              "",
		"select 1":                                        "",
		"set":                                             "",
		"SET STATEMENT max_statement_time=1 FOR SELECT 1": "",
	} {
		if got := Setting(query); got != want {
			t.Errorf("Setting(%q) = %q; want %q", query, got, want)
		}
	}
}
