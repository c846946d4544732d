package fingerprint

import (
	"database/sql"
	"slices"
	"strings"
	"testing"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

func TestSQLIsKnownWithoutItsValues(t *testing.T) {
	groups := [][]string{
		{"select a from t where id = 1", "SELECT a\n\tFROM t WHERE id=$1", "select a from t where id = 'it''s' /* trace=7 */", "-- why\nselect a from t where id = ?"},
		{"select a from t where id in (1)", "select a from t where id in (1, 2.5, 3e4)", "select a from t where id in ($1,$2)"},
		{"select b from t where id = 1"},
		{"select a from t2 where id = 1"},
		{"", "'unclosed\\", "/* unclosed"},
	}
	seen := map[uint64]bool{0: true}
	for _, group := range groups {
		id := Of(group[0]).ID
		if seen[id] {
			t.Errorf("%q is taken for other SQL", group[0])
		}
		seen[id] = true
		for _, sql := range group {
			if Of(sql).ID != id {
				t.Errorf("%q is not taken for %q", sql, group[0])
			}
		}
	}
}

func TestStatementsThatDoTheSameToATableShareItsBit(t *testing.T) {
	want := Of("select a from orders").Tables
	for _, sql := range []string{`SELECT b FROM "public"."orders" WHERE c = 1`, "select * from `orders` o", "select 1 from users u join shop.orders on true", "select a, b from f(1, x) s, orders"} {
		if got := Of(sql).Tables; want == 0 || got&want == 0 {
			t.Errorf("%q has tables %x; want %x among them", sql, got, want)
		}
	}
	for _, sql := range []string{"select 1", "select a, b from pg_sleep(x, y) order by a, b", "select a from (select b, c) s"} {
		if got := Of(sql).Tables; got != 0 {
			t.Errorf("%q has tables %x", sql, got)
		}
	}
}

func marked[T any](sql string, args ...T) sched.Marks {
	st := Of(sql)
	var values Values
	for _, arg := range args {
		values.Add(arg)
	}
	values.Mark(&st)
	return st.Marks
}

func TestAKeyHasOneMarkHoweverItIsPassed(t *testing.T) {
	const update = "update t set a = $1 where id = $2"
	type id uint16
	seven := int32(7)
	want := marked(update, int64(7))
	for i, got := range []sched.Marks{marked(update, 7), marked(update, id(7)), marked(update, &seven), marked(update, sql.NullInt64{Int64: 7, Valid: true})} {
		if got != want {
			t.Errorf("form %d has marks %v; want %v", i, got, want)
		}
	}
	uuid := [16]byte{15: 1}
	if a := marked(update, uuid); a != marked(update, uuid[:]) || a == marked(update, [16]byte{}) || want == marked(update, 8) {
		t.Error("the marks do not follow the value")
	}
	if got := marked(update, (*int)(nil)); got != (sched.Marks{}) {
		t.Errorf("nil has marks %v", got)
	}
	if many := marked(update, 1, 2, 3, 4, 5, 6, 8, 9, 10, 7); !slices.Contains(many[:], want[0]) {
		t.Error("the last of many arguments has no mark")
	}
	inline := func(key string) sched.Marks { return Of("update t set a = a + 1 where id = " + key).Marks }
	if inline("7") == inline("8") || inline("7")[0] != inline("8")[0] || inline("'" + strings.Repeat("x", 1<<20))[1] == 0 {
		t.Error("the marks do not follow the literals")
	}
}
