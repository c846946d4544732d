package drill

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/poolgate/poolgate/lab/scenario"
)

// Two runs of one pool can differ by this much, so less is no lead.
const (
	leadShare    = 0.05 // of the requests finished on time
	leadRequests = 5
	leadP99Ratio = 2
	leadP99      = 50 // ms
)

// lead is positive if a has clearly more than b, negative if b has, and otherwise zero.
func lead(a, b int) int {
	if math.Abs(float64(a-b)) <= max(leadRequests, leadShare*float64(max(a, b))) {
		return 0
	}
	return cmp.Compare(a, b)
}

// edge is something that one pool did better for one stream.
type edge struct {
	side int // positive for poolgate
	text string
}

// edgeOf compares what was finished on time, and if that is level, the latency of it.
func edgeOf(plain, gated Stream) edge {
	if side := lead(gated.OnTime, plain.OnTime); side != 0 {
		return edge{side, fmt.Sprintf("finished more of %s on time, %s a second against %s",
			plain.Name, scenario.Number(max(plain.Goodput, gated.Goodput)), scenario.Number(min(plain.Goodput, gated.Goodput)))}
	}
	if plain.P99 == nil || gated.P99 == nil {
		return edge{}
	}
	low, high := min(*plain.P99, *gated.P99), max(*plain.P99, *gated.P99)
	if high < leadP99Ratio*low || high-low < leadP99 {
		return edge{}
	}
	return edge{cmp.Compare(*plain.P99, *gated.P99), fmt.Sprintf("answered %s sooner, with a p99 of %s ms against %s",
		plain.Name, scenario.Number(low), scenario.Number(high))}
}

func (s Side) onTime() (requests int, perSecond float64) {
	for _, stream := range s.Streams {
		requests, perSecond = requests+stream.OnTime, perSecond+stream.Goodput
	}
	return requests, perSecond
}

// verdict says which pool did better, and then whatever the totals hide. The
// one that finished more on time is better; if they are level, the one that has
// an edge in some stream and is behind in none.
func (c Comparison) verdict() string {
	var edges []edge
	for i, plain := range c.Plain.Streams {
		if e := edgeOf(plain, c.Poolgate.Streams[i]); e.side != 0 {
			edges = append(edges, e)
		}
	}
	plain, plainRate := c.Plain.onTime()
	gated, gatedRate := c.Poolgate.onTime()
	winner := lead(gated, plain)
	if winner != 0 {
		edges = slices.DeleteFunc(edges, func(e edge) bool { return e.side == winner })
	} else if len(edges) > 0 && !slices.ContainsFunc(edges, func(e edge) bool { return e.side != edges[0].side }) {
		winner = edges[0].side
	}
	name := map[int]string{-1: c.Plain.Pool, 1: c.Poolgate.Pool}
	sentences := []string{
		cmp.Or(name[winner], "Neither pool") + " did better.",
		fmt.Sprintf("%s finished %s requests a second on time, against %s for %s.", c.Poolgate.Pool, scenario.Number(gatedRate), scenario.Number(plainRate), c.Plain.Pool),
	}
	for _, e := range edges {
		sentences = append(sentences, name[e.side]+" "+e.text+".")
	}
	return strings.Join(sentences, " ")
}
