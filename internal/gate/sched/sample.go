package sched

import (
	"math"
	"time"
)

const (
	shortestSample, longestSample = 100 * time.Millisecond, 400 * time.Millisecond
	// A sample ends early with the first relative error, and a small difference
	// proves nothing past the second.
	sampleError, usableError = 0.04, 0.12
)

// sample sums up the leases that end while one limit is in force. Each counts
// as the time that its flow takes when all is well, so that a change in the mix
// of operations does not look like a change in speed. Times are in seconds.
type sample struct {
	start       Time
	count, late int
	hold        float64
	work        float64 // of the leases that finished in time
	usual       float64 // of all of them
	// present is the time that leases were held during the sample, up to seen.
	present float64
	seen    Time
	// Sums of squares, for the error of the ratio of work to hold.
	hold2, work2, both float64
}

func (sa *sample) record(hold, usual Time, late bool) {
	if usual == 0 && !late {
		return
	}
	h, w := hold.Seconds(), usual.Seconds()
	sa.usual += w
	if late {
		w = 0
		sa.late++
	}
	sa.count++
	sa.hold += h
	sa.work += w
	sa.hold2 += h * h
	sa.work2 += w * w
	sa.both += h * w
}

func (sa *sample) meanHold() float64 { return sa.hold / float64(sa.count) }

func (sa *sample) observe(now Time, running int) {
	sa.present += float64(running) * (now - sa.seen).Seconds()
	sa.seen = now
}

func (sa *sample) meanRunning() float64 { return sa.present / (sa.seen - sa.start).Seconds() }

// finished is the work that ended each second. It is upset by waves of leases
// that end together, but not by leases that never end.
func (sa *sample) finished() float64 { return sa.work / (sa.seen - sa.start).Seconds() }

// inflation is how many times longer than usual the leases took.
func (sa *sample) inflation() float64 {
	if sa.usual == 0 {
		return 1
	}
	return sa.hold / sa.usual
}

// wasted reports whether so much ran out of time that there is little to lose.
func (sa *sample) wasted() bool { return 5*sa.late > 4*sa.count }

// relativeError is the standard error of work per unit of hold.
func (sa *sample) relativeError() float64 {
	if sa.work == 0 {
		return 0
	}
	r := sa.work / sa.hold
	return math.Sqrt(max(0, sa.work2-2*r*sa.both+r*r*sa.hold2)) / sa.work
}

// complete reports whether the sample is enough to judge by. A rough one will
// do where a large difference is expected.
func (sa *sample) complete(now Time, rough bool) bool {
	elapsed := now - sa.start
	if sa.count < 4 || sa.hold == 0 || elapsed < shortestSample {
		return false
	}
	hold, err := Time(sa.meanHold()*float64(time.Second)), sa.relativeError()
	long := max(longestSample, 3*hold)
	return rough && (sa.count >= 16 || elapsed >= hold) || sa.count >= 8 &&
		(elapsed >= hold && sa.count >= 24 && err < sampleError || elapsed >= long && err < usableError || elapsed >= 4*long)
}
