package dialect

import (
	"math/rand/v2"
	"strings"
	"testing"

	. "github.com/poolgate/poolgate/internal/testkit/expect"
)

func TestStatementsLoseTheirValues(t *testing.T) {
	for _, c := range []struct {
		database    Database
		query, want string
	}{
		{PostgreSQL, "update t2 set a = 'it''s',\n\tb = -1.5e3 where \"c 1\" = $1", `update t2 set a = ?, b = -? where "c 1" = $1`},
		{PostgreSQL, "select 1 /* user=7 */ -- 'x\nfrom t", "select ? from t"},
		{PostgreSQL, `select 'C:\', 'secret'`, "select …"},
		{PostgreSQL, "select $a$secret$a$", "select …"},
		{PostgreSQL, "select /* a /* b */ secret */ 1", "select …"},
		{PostgreSQL, "alter role r password 'cut sho", "alter role r password …"},
		{MySQL, "select \"secret\", 0xBEEF, `a'b` # secret\nfrom t", "select ?, ?, `a'b` from t"},
		{MySQL, "select 1--'a\nsecret'", "select ?--?"},
		{MySQL, "select --\n'a\nsecret'", "select ?"},
		{MySQL, "select /**/ 'a*/secret', $$ secret $$", "select ?, …"},
		{PostgreSQL, `select 'a\_b', E'{\"c\": 1}\\' from t`, "select ?, E? from t"},
		{PostgreSQL, `SET LOCAL app.tenant TO secret`, "SET LOCAL app.tenant TO ?"},
		{PostgreSQL, `set app.token="secret"`, "set app.token=?"},
		{MySQL, "select /*! '*/ secret' */", "select …"},
		{PostgreSQL, "select 1 -- a\r'b\nsecret'", "select ? ?"},
		{PostgreSQL, "select 1 /* a /*/ b */ secret */", "select ? …"},
		{MySQL, "select 1e+5, .5, x'5ec', _utf8'secret'", "select ?+?, .?, x?, _utf8?"},
		{MySQL, "insert into t values ('" + strings.Repeat("secret", 1000) + "')", "insert into t values (…"},
	} {
		Equal(t, c.query, Redact(c.database, c.query), c.want)
	}
}

func TestNoValueSurvivesWhereverAStatementIsCut(t *testing.T) {
	common := []string{"a", ",", "'Z'", "'Z''Z'", "'/*Z'", "'-- Z\nZ'", `'Z"Z'`, "/* ' Z */", "-- ' Z\n", "77", "/**/", "'*/Z'", `'Z\\'`}
	for database, own := range map[Database][]string{
		PostgreSQL: {`'Z\'`, `E'Z\'Z'`, "$$Z'Z$$", "$q$Z$$Z$q$", `"a'b"`, "/* /* Z */ Z */", "-- Z\r"},
		MySQL:      {`'Z\'Z'`, `"Z'Z"`, `"Z\"Z"`, "`a'b`", "# ' Z\n", "--\n"},
	} {
		parts, random := append(own, common...), rand.New(rand.NewPCG(1, 2))
		for range 500 {
			query := ""
			for range 1 + random.IntN(8) {
				query += parts[random.IntN(len(parts))] + " "
			}
			for cut := range len(query) {
				if got := Redact(database, query[:cut]); strings.ContainsAny(got, "Z7") {
					t.Fatalf("%s: %q became %q", database, query[:cut], got)
				}
			}
		}
	}
}
