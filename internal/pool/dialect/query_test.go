package dialect

import "testing"

func TestPlainQueries(t *testing.T) {
	for query, want := range map[string]bool{
		"-- name: Get :one\nSELECT n FROM items WHERE id = $1;\n":    true,
		"(select 1) union (select 2)":                                true,
		"with a as (select 1) table a":                               true,
		`select 'set_config; for update', "update", advisory from t`: true,
		"select substring(body from 1 for 2) from t":                 true,
		"":                     false,
		"commit":               false,
		"set local role other": false,
		"lock table t":         false,
		"select 1; commit":     false,
		"select pg_catalog.SET_CONFIG('app.tenant', $1, true)":        false,
		`select "set_config"('app.tenant', $1, true)`:                 false,
		"select pg_try_advisory_xact_lock(1)":                         false,
		"select * from t for no key update":                           false,
		"select * from t for /* only */ share":                        false,
		"select * into copied from t":                                 false,
		"with gone as (delete from t returning *) select * from gone": false,
	} {
		if got := IsPlainQuery(query); got != want {
			t.Errorf("IsPlainQuery(%q) = %v, want %v", query, got, want)
		}
	}
}
