package knee

import (
	"math"
	"time"
)

const (
	shortestSample = 100 * time.Millisecond
	// A sample ends early with the first relative error, and proves nothing past the second.
	sampleError, usableError = 0.04, 0.12
	fewestLeases             = 8
)

// Lease describes one that has ended.
type Lease struct {
	Start, Hold time.Duration
	// Usual is what such work takes when all is well. A lease counts for that much,
	// so that a change in the mix of work does not look like a change in speed.
	Usual    time.Duration
	Patience time.Duration
	Late     bool
}

// sample sums up the leases that ran under one limit. Its times are in seconds.
type sample struct {
	measuring            bool
	changed, start, seen time.Duration
	count, late          int
	overran              int // those that would have been late, or nearly, with no wait
	brisk                int // the latest in a row that took about their usual time
	hold, usual          float64
	work                 float64 // the usual holds of those on time
	done                 float64 // the same, with those that began under another limit
	spent                float64 // the shares of their patience that they were held for
	present              float64 // the time that any lease was held
	// Sums of squares, for the error of the ratio of work to hold.
	hold2, work2, both float64
}

// Record counts a lease that has ended.
func (sa *sample) Record(l Lease) {
	h, w := l.Hold.Seconds(), l.Usual.Seconds()
	if !l.Late {
		sa.done += w
	}
	if l.Start < sa.changed || l.Usual == 0 {
		return
	}
	sa.usual += w
	if l.Late {
		w = 0
		sa.late++
	}
	if l.Hold > l.Patience/10*9 {
		sa.overran++
	}
	if sa.brisk++; l.Hold > inflated*l.Usual {
		sa.brisk = 0
	}
	sa.count++
	sa.hold += h
	sa.work += w
	sa.spent += h / max(h, l.Patience.Seconds())
	sa.hold2 += h * h
	sa.work2 += w * w
	sa.both += h * w
}

func (sa *sample) observe(now time.Duration, running int) {
	sa.present += float64(running) * (now - sa.seen).Seconds()
	sa.seen = now
}

func (sa *sample) elapsed() float64     { return (sa.seen - sa.start).Seconds() }
func (sa *sample) meanHold() float64    { return sa.hold / float64(sa.count) }
func (sa *sample) meanRunning() float64 { return sa.present / sa.elapsed() }

// inflation is how many times longer than usual the leases took.
func (sa *sample) inflation() float64 { return sa.hold / sa.usual }

// wasted reports whether so much ran out of time that there is little to lose.
func (sa *sample) wasted() bool { return 5*sa.late > 4*sa.count }

// pressing reports whether holds use up most of the callers' time.
func (sa *sample) pressing() bool { return 2*sa.spent > float64(sa.count) || sa.wasted() }

// relieved reports whether the trouble has ended in mid-sample.
func (sa *sample) relieved() bool { return sa.brisk >= 2*fewestLeases && sa.inflation() > inflated }

// stalled reports whether nothing has ended for long, beside the given hold too.
func (sa *sample) stalled(hold float64) bool {
	return sa.count == 0 && sa.elapsed() > max(50*shortestSample.Seconds(), inflated*hold)
}

// little returns the throughput by Little's law, which waves of leases do not upset.
func (sa *sample) little(level int) float64 { return float64(level) * sa.work / sa.hold }

// measured bounds that by what did end, since the law flatters a limit whose long leases have yet to.
func (sa *sample) measured(level int) float64 {
	return min(sa.little(level), 1.25*sa.done/sa.elapsed())
}

// relativeError is the standard error of work per unit of hold.
func (sa *sample) relativeError() float64 {
	if sa.work == 0 {
		return 0
	}
	r := sa.work / sa.hold
	return math.Sqrt(max(0, sa.work2-2*r*sa.both+r*r*sa.hold2)) / sa.work
}

// complete reports whether the sample is enough to judge by.
func (sa *sample) complete() bool {
	if sa.count < fewestLeases/2 || sa.hold == 0 || sa.seen-sa.start < shortestSample {
		return false
	}
	elapsed, hold, err := sa.elapsed(), sa.meanHold(), sa.relativeError()
	long := max(4*shortestSample.Seconds(), 3*hold)
	plain := elapsed > hold && sa.brisk == 0 && sa.inflation() > inflated && sa.pressing()
	return sa.wasted() || sa.count >= fewestLeases &&
		(plain || elapsed >= 2*hold && sa.count >= 2*fewestLeases && err < sampleError || elapsed >= long && err < usableError || elapsed >= 4*long)
}
