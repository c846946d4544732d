package poolgate

import (
	"math"
	"time"

	"github.com/poolgate/poolgate/internal/gate"
)

// Distribution summarises durations. Count and Sum are exact; quantiles are
// within an eighth of the true value, or a microsecond.
type Distribution struct {
	Count uint64
	Sum   time.Duration

	buckets gate.Buckets
}

// Quantile returns the duration that the share q, from 0 to 1, did not exceed.
func (d Distribution) Quantile(q float64) time.Duration {
	if d.Sum == 0 {
		return 0
	}
	rank := min(max(uint64(math.Ceil(max(q, 0)*float64(d.Count))), 1), d.Count)
	var seen uint64
	for i, n := range &d.buckets {
		if seen += n; seen >= rank {
			return (gate.BucketStart(i) + gate.BucketStart(i+1)) / 2
		}
	}
	return 0
}

// AtMost estimates how many of the durations did not exceed limit.
func (d Distribution) AtMost(limit time.Duration) uint64 {
	last := gate.BucketOf(limit)
	var seen uint64
	for _, n := range d.buckets[:last] {
		seen += n
	}
	part := float64(limit-gate.BucketStart(last)) / float64(gate.BucketStart(last+1)-gate.BucketStart(last))
	return seen + uint64(math.Round(min(max(part, 0), 1)*float64(d.buckets[last])))
}

// Since returns the durations recorded after an earlier snapshot.
func (d Distribution) Since(earlier Distribution) Distribution {
	d.Count -= earlier.Count
	d.Sum -= earlier.Sum
	for i, n := range &earlier.buckets {
		d.buckets[i] -= n
	}
	return d
}
