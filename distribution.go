package poolgate

import (
	"math"
	"math/bits"
	"time"
)

// Buckets are a microsecond wide at first and then four to each doubling, up
// to an hour. The root package imports no histogram library, since it would
// become a dependency of every user.
const (
	bucketUnitBits = 10
	bucketCount    = 124
)

// Distribution summarises durations. Count and Sum are exact; quantiles are
// within an eighth of the true value, or a microsecond.
type Distribution struct {
	Count uint64
	Sum   time.Duration

	buckets [bucketCount]uint64
}

func bucketOf(d time.Duration) int {
	units := uint64(max(d, 0)) >> bucketUnitBits
	shift := max(bits.Len64(units)-3, 0)
	return min(shift*4+int(units>>shift), bucketCount-1)
}

func bucketStart(i int) time.Duration {
	shift := max(i/4-1, 0)
	return time.Duration(i-shift*4) << shift << bucketUnitBits
}

func (d *Distribution) record(v time.Duration) {
	d.Count++
	d.Sum = saturatingAdd(d.Sum, v)
	d.buckets[bucketOf(v)]++
}

func (d *Distribution) add(other *Distribution) {
	d.Count += other.Count
	d.Sum = saturatingAdd(d.Sum, other.Sum)
	for i, n := range &other.buckets {
		d.buckets[i] += n
	}
}

// A full queue of 10,000 waiters fills a time.Duration in eleven days.
func saturatingAdd(a, b time.Duration) time.Duration {
	return a + min(b, math.MaxInt64-a)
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
			return (bucketStart(i) + bucketStart(i+1)) / 2
		}
	}
	return 0
}

// AtMost estimates how many of the durations did not exceed limit.
func (d Distribution) AtMost(limit time.Duration) uint64 {
	last := bucketOf(limit)
	var seen uint64
	for _, n := range d.buckets[:last] {
		seen += n
	}
	part := float64(limit-bucketStart(last)) / float64(bucketStart(last+1)-bucketStart(last))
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
