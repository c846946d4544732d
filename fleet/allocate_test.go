package fleet

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestAllocate(t *testing.T) {
	for name, c := range map[string]struct {
		total  int
		claims []claim
		want   []int
	}{
		"modest wants are met first":   {30, []claim{{"a", 1, 4, 99}, {"a", 1, 50, 99}, {"a", 1, 90, 99}}, []int{4, 13, 13}},
		"busy services go by weight":   {40, []claim{{"a", 3, 99, 99}, {"b", 1, 99, 99}}, []int{30, 10}},
		"more instances gain nothing":  {40, []claim{{"a", 1, 99, 99}, {"b", 1, 99, 99}, {"b", 1, 99, 99}}, []int{20, 10, 10}},
		"weight does not beat demand":  {40, []claim{{"a", 9, 2, 99}, {"b", 1, 99, 99}}, []int{2, 38}},
		"the rest is room for bursts":  {30, []claim{{"a", 1, 10, 99}, {"a", 1, 0, 99}}, []int{20, 10}},
		"no more than a pool can use":  {30, []claim{{"a", 1, 10, 5}, {"a", 1, 0, 8}}, []int{5, 8}},
		"an overdrawn budget has none": {-3, []claim{{"a", 1, 10, 99}}, []int{0}},
	} {
		if got := allocate(c.total, c.claims); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestFillIsMaxMinFair(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		bids := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) bid {
			return bid{rapid.IntRange(0, 200).Draw(t, "asks"), rapid.IntRange(1, 9).Draw(t, "weight")}
		}), 0, 12).Draw(t, "bids")
		total, asked := rapid.IntRange(0, 600).Draw(t, "total"), 0
		shares := fill(total, bids)
		for i, b := range bids {
			if asked += b.asks; shares[i] < 0 || shares[i] > b.asks {
				t.Fatalf("bid %d gets %d", i, shares[i])
			}
			for j, other := range bids {
				// Rounding may cost the one a connection and give the other one.
				if shares[i] < b.asks && (shares[j]-1)*b.weight > (shares[i]+1)*other.weight {
					t.Fatalf("shares %v: bid %d is short while %d has more for its weight", shares, i, j)
				}
			}
		}
		if sum(shares) != min(total, asked) {
			t.Fatalf("shares %v add up to %d; want %d", shares, sum(shares), min(total, asked))
		}
	})
}
