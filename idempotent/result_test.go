package idempotent

import (
	"database/sql"
	"encoding/json"
	"errors"
	"math/big"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
)

// writeOnly has no UnmarshalJSON.
type writeOnly struct{ Cents int }

func (w writeOnly) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]int{"amount": w.Cents})
}

// money keeps its fields to itself, and its JSON leaves out the currency.
type money struct {
	cents    int64
	at       time.Time
	currency string
	self     *money
}

func (m money) MarshalJSON() ([]byte, error) { return json.Marshal([]any{m.cents, m.at}) }

func (m *money) UnmarshalJSON(text []byte) error {
	m.self = m
	return json.Unmarshal(text, &[]any{&m.cents, &m.at})
}

func newMoney(currency string) *money {
	m := &money{cents: 5, at: time.Now(), currency: currency}
	m.self = m
	return m
}

// instant is a time with a format of its own.
type instant time.Time

func (i instant) MarshalText() ([]byte, error)     { return time.Time(i).UTC().MarshalText() }
func (i *instant) UnmarshalText(text []byte) error { return (*time.Time)(i).UnmarshalText(text) }

// shouting is changed by being read.
type shouting string

func (s *shouting) UnmarshalText(text []byte) error {
	*s = shouting(strings.ToUpper(string(text)))
	return nil
}

func stores[R any](value R) error {
	_, _, err := roundTrip(value)
	return err
}

func TestResultIsStoredOnlyIfItComesBackEqual(t *testing.T) {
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
	type stamped struct {
		time.Time
		Cents int
	}
	for i, err := range []error{
		stores(newMoney("")),
		stores(instant(now)),
		stores(stamped{Time: now}),
		stores(big.NewRat(6, 3)),
		stores(net.IP{10, 0, 0, 1}),
		stores(map[netip.Addr]*time.Time{netip.IPv6Loopback(): &now, {}: nil}),
		stores(map[time.Time]int{now: 1, {}: 2}),
		stores(pgtype.Numeric{Int: big.NewInt(1500), Valid: true}),
		stores(pgtype.Numeric{Int: big.NewInt(15), Exp: 2, Valid: true}),
		stores(pgtype.Timestamptz{Time: now, Valid: true}),
		stores([]json.RawMessage{nil, []byte(`{"a": "<b>"}`)}),
		stores(map[string]any{"n": 5, "f": 0.1, "list": []int{1}, "none": (*order)(nil), "money": newMoney("")}),
		stores([2]byte{1, 2}),
	} {
		if err != nil {
			t.Errorf("equal result %d: %v", i, err)
		}
	}
	for i, c := range []struct {
		err  error
		want string
	}{
		{stores(hidden{cents: 0}), "field cents"},
		{stores(map[string][]*hidden{"a": {{5}}}), "field cents"},
		{stores(whole{Any: hidden{5}}), "Any: field cents"},
		{stores(both{order{1}, payment{2}}), "order: ID: it does not come back"},
		{stores(writeOnly{5}), "Cents: it does not come back"},
		{stores([]any{&writeOnly{5}}), "Cents: it does not come back"},
		{stores(stamped{now, 5}), "Cents: it does not come back"},
		{stores(map[int]stamped{1: {now, 5}}), "Cents: it does not come back"},
		{stores(newMoney("EUR")), "currency: it does not come back"},
		{stores(shouting("a")), "does not come back"},
		{stores(struct{ Err error }{errors.New("declined")}), "cannot unmarshal"},
		{stores[any](errors.New("declined")), "unexported"},
		{stores([]string{"\xff"}), "not UTF-8"},
		{stores(map[string]int{"\xff": 1}), "not UTF-8"},
	} {
		if c.err == nil || !strings.Contains(c.err.Error(), c.want) {
			t.Errorf("case %d: got %v, want %q in it", i, c.err, c.want)
		}
	}
}
