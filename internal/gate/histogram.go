package gate

import (
	"math"
	"math/bits"
	"time"
)

// Buckets are a microsecond wide at first and then four to each doubling, up
// to an hour. The engine imports no histogram library, since it would
// become a dependency of every user.
const (
	bucketUnitBits = 10
	bucketCount    = 124
)

// Histogram holds what becomes a poolgate.Distribution.
type Histogram struct {
	Count   uint64
	Sum     time.Duration
	Buckets Buckets
}

// Buckets counts durations by their [BucketOf].
type Buckets [bucketCount]uint64

// BucketOf returns the index of the bucket for d.
func BucketOf(d time.Duration) int {
	units := uint64(max(d, 0)) >> bucketUnitBits
	shift := max(bits.Len64(units)-3, 0)
	return min(shift*4+int(units>>shift), bucketCount-1)
}

// BucketStart returns the shortest duration in bucket i.
func BucketStart(i int) time.Duration {
	shift := max(i/4-1, 0)
	return time.Duration(i-shift*4) << shift << bucketUnitBits
}

func (d *Histogram) record(v time.Duration) {
	d.Count++
	d.Sum = saturatingAdd(d.Sum, v)
	d.Buckets[BucketOf(v)]++
}

func (d *Histogram) add(other *Histogram) {
	d.Count += other.Count
	d.Sum = saturatingAdd(d.Sum, other.Sum)
	for i, n := range &other.Buckets {
		d.Buckets[i] += n
	}
}

// A full queue of 10,000 waiters fills a time.Duration in eleven days.
func saturatingAdd(a, b time.Duration) time.Duration {
	return a + min(b, math.MaxInt64-a)
}
