package fleet

import (
	"cmp"
	"slices"
)

// claim is what one instance asks for above its floor.
type claim struct {
	service string
	weight  int
	// want is what its work needs now, and most is what its pool could use.
	want, most int
}

// allocate is the allocation rule. It divides total among the claims: first to
// meet their wants, and then, as room for bursts, up to the most they can use.
func allocate(total int, claims []claim) []int {
	shares := divide(total, claims, func(i int) int { return min(claims[i].want, claims[i].most) })
	room := divide(total-sum(shares), claims, func(i int) int { return claims[i].most - shares[i] })
	for i := range shares {
		shares[i] += room[i]
	}
	return shares
}

// divide is max-min fair among services by weight, and then equally among the
// instances of each, so that a service gains nothing by adding instances.
func divide(total int, claims []claim, asks func(i int) int) []int {
	var services []bid
	var members [][]int
	index := map[string]int{}
	for i, c := range claims {
		s, known := index[c.service]
		if !known {
			s = len(services)
			index[c.service] = s
			services, members = append(services, bid{}), append(members, nil)
		}
		services[s].weight = max(services[s].weight, c.weight)
		services[s].asks += asks(i)
		members[s] = append(members[s], i)
	}
	shares := make([]int, len(claims))
	for s, part := range fill(total, services) {
		bids := make([]bid, len(members[s]))
		for j, i := range members[s] {
			bids[j] = bid{asks: asks(i), weight: 1}
		}
		for j, share := range fill(part, bids) {
			shares[members[s][j]] = share
		}
	}
	return shares
}

type bid struct{ asks, weight int }

// fill grants in full the bids that ask for no more than their part, and divides
// the rest among the others by weight. What rounding leaves goes to the earliest
// of those, so that it stays put while their bids vary.
func fill(total int, bids []bid) []int {
	shares, order := make([]int, len(bids)), make([]int, len(bids))
	left, weights := int64(max(0, total)), int64(0)
	for i, b := range bids {
		order[i] = i
		weights += int64(b.weight)
	}
	slices.SortFunc(order, func(i, j int) int {
		return cmp.Compare(int64(bids[i].asks)*int64(bids[j].weight), int64(bids[j].asks)*int64(bids[i].weight))
	})
	for ; len(order) > 0; order = order[1:] {
		b := bids[order[0]]
		if int64(b.asks)*weights > left*int64(b.weight) {
			break
		}
		shares[order[0]] = b.asks
		left -= int64(b.asks)
		weights -= int64(b.weight)
	}
	slices.Sort(order)
	odd := left
	for _, i := range order {
		shares[i] = int(left * int64(bids[i].weight) / weights)
		odd -= int64(shares[i])
	}
	for _, i := range order[:min(odd, int64(len(order)))] {
		shares[i]++
	}
	return shares
}

func sum(counts []int) int {
	total := 0
	for _, n := range counts {
		total += n
	}
	return total
}
