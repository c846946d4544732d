package idempotent

import (
	"database/sql"
	"encoding/json"
	"math/big"
	"strings"
	"testing"
	"time"
)

func stores[R any](value R) error {
	_, _, err := roundTrip(value)
	return err
}

func TestResultThatJSONWouldCutShortIsAnError(t *testing.T) {
	type (
		hidden  struct{ cents int }
		order   struct{ ID int }
		payment struct{ ID int }
		both    struct {
			order
			payment
		}
		whole struct {
			order
			At      time.Time
			Sum     big.Int
			Note    sql.NullString
			Next    *order
			None    *order
			Raw     json.RawMessage
			Bytes   []byte
			Empty   []int `json:",omitempty"`
			ByDay   map[time.Time]order
			Any     any
			scratch int `json:"-"`
		}
	)
	now := time.Now()
	if err := stores(whole{
		order: order{1}, At: now, Sum: *big.NewInt(5), Note: sql.NullString{String: "é", Valid: true}, Next: &order{}, Raw: []byte("{}"),
		Bytes: []byte{0xff}, Empty: []int{}, ByDay: map[time.Time]order{now: {2}}, Any: []any{order{3}, nil, now}, scratch: 4,
	}); err != nil {
		t.Errorf("a result that is kept whole: %v", err)
	}
	for i, c := range []struct {
		err  error
		want string
	}{
		{stores(hidden{cents: 0}), "field cents"},
		{stores(map[string][]*hidden{"a": {{5}}}), "field cents"},
		{stores(whole{Any: hidden{5}}), "Any: field cents"},
		{stores(both{order{1}, payment{2}}), "order: ID: it does not come back"},
		{stores([]string{"\xff"}), "not UTF-8"},
		{stores(map[string]int{"\xff": 1}), "not UTF-8"},
	} {
		if c.err == nil || !strings.Contains(c.err.Error(), c.want) {
			t.Errorf("case %d: got %v, want %q in it", i, c.err, c.want)
		}
	}
}
