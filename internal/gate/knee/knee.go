// Package knee finds the concurrency beyond which a database does no more work.
// It is handed the time, as the scheduler is.
//
// Longer holds alone prove nothing, since the network or the queries may have
// changed. So the finder tries another limit, and keeps the higher of the two only
// if it gives more throughput. That cannot work where many instances share a
// server, since each that goes lower alone loses share. So it also goes lower,
// with no trial, on a sign that all of them see: holds far above the usual that
// use up much of the callers' time, and that vary as limits do.
package knee

import (
	"cmp"
	"math"
	"time"
)

const (
	lowest = 2
	// Holds within this factor of the usual show that the server has time to spare.
	relaxed = 1.3
	// From this factor they show a queue in the server, and the search takes long steps.
	inflated = 3.0
	// The steps down. The short one costs little if the server was not the bottleneck.
	shortStep, longStep = 2.0 / 3, 1.0 / 3
	// A higher limit pays if throughput rises by more than this power of the step.
	// A shared pooler gives each client a share that rises with a higher power.
	paysPower = 0.3
	// Holds that use less than the first share of the callers' time are left alone. The
	// second is for that share times the factor by which holds have been seen to vary.
	spentToMind, spentToCut = 0.25, 0.75
	// A higher limit is tried this often.
	riseEvery = time.Second
	// Searches that find nothing take at most this share of the time.
	searchShare = 1.0 / 40
)

// Finder is ready as its zero value.
type Finder struct {
	level   int // the limit in force, or zero for none
	ceiling int // when the level first fell below it
	sample

	// These describe the limit that a trial is compared with. kept is zero outside one.
	kept       int
	throughput float64
	hold       float64
	noise      float64

	base              float64 // the least inflation seen, if below one
	shortest, longest float64 // of the mean holds seen
	cuts              int     // steps down in a row that had no trial
	searched          float64 // the inflation from which the latest step down was tried

	began, nextSearch, nextRise time.Duration
}

// Cap returns the limit in force, which is at most the given one.
func (f *Finder) Cap(limit int) int {
	if f.level > 0 {
		return min(f.level, limit)
	}
	return limit
}

// Revise lets time pass. The finder acts only while pressed, and lets go at once after.
func (f *Finder) Revise(now time.Duration, pressed bool, running, ceiling int) {
	// A ceiling that has doubled is for other work than the limit was found for.
	if !pressed || f.level > 0 && ceiling >= 2*f.ceiling {
		if f.level > 0 || f.measuring {
			*f = Finder{nextSearch: f.nextSearch, searched: f.searched}
		}
		return
	}
	level := f.Cap(ceiling)
	if f.relieved() {
		f.measuring, f.kept = false, 0
	}
	if !f.measuring || f.level > 0 && running > f.level { // the leases of a higher limit have yet to end
		f.sample = sample{measuring: true, changed: f.changed, start: now, seen: now}
		return
	}
	f.observe(now, running)
	if !f.complete() && !f.hopeless(level) && !f.easy(level) {
		if f.level > 0 && f.stalled(f.longest) { // the limit may be what the holders are waiting for
			f.level, f.kept = 0, 0
		}
		return
	}
	next := min(max(f.decide(now, level, ceiling), lowest), ceiling)
	if f.sample = (sample{changed: f.changed}); next != level {
		f.changed = now
	} else {
		f.kept = 0
	}
	if f.level == 0 {
		f.ceiling = ceiling
	}
	if f.level = next; next == ceiling {
		f.level = 0
	}
}

// decide returns the limit for the next sample.
func (f *Finder) decide(now time.Duration, level, ceiling int) int {
	if f.base = cmp.Or(f.base, 1); f.kept > level && f.relativeError() < sampleError {
		f.base = min(f.base, f.inflation())
	}
	inflation, used := f.inflation()/f.base, min(level, int(math.Ceil(f.meanRunning())))
	crowded, roomy := f.crowding(inflation, level)
	step := shortStep
	if inflation > inflated && (!crowded || f.wasted()) {
		step = longStep
	}
	switch {
	case crowded:
		f.kept, f.nextRise, f.searched = 0, now+riseEvery, 0
		return lower(used, step)
	case 10*used < 9*level: // something else holds the work back
		return f.endTrial(max(level, f.kept))
	case f.kept > level && f.shortened(level) && !pays(f.throughput, f.measured(level), f.kept, level, math.Hypot(f.noise, f.relativeError())):
		f.searched = inflation
		return f.try(level, lower(level, step))
	case f.kept > level:
		f.nextRise = now + riseEvery
		f.nextSearch = now + time.Duration(float64(now-f.began)/searchShare)
		if f.kept < ceiling && inflation > relaxed { // the knee is lower still, so noise may have misled it
			f.nextSearch = min(f.nextSearch, f.nextRise)
		}
		return f.endTrial(f.kept)
	case f.kept > 0 && f.proportional(level) && roomy:
		return f.try(level, 2*level)
	case f.kept > 0 && (f.proportional(level) || inflation < inflated && pays(f.measured(level), f.throughput, level, f.kept, 0)):
		f.nextSearch = min(f.nextSearch, now+riseEvery)
		return f.endTrial(level)
	case f.kept > 0:
		f.nextRise = now + riseEvery
		return f.endTrial(f.kept)
	case level < ceiling && (inflation < relaxed || now >= f.nextRise && 20*f.overran < f.count):
		return f.try(level, level+(level+1)/2)
	case f.relativeError() < usableError && (now >= f.nextSearch || inflation > max(inflated, 2*f.searched)):
		f.began, f.searched = now, inflation
		return f.try(level, lower(level, step))
	}
	return level
}

// crowding reads the sign that all instances see. The server is crowded if it is time
// to go lower with no trial, and roomy if all of them could double their limits.
func (f *Finder) crowding(inflation float64, level int) (crowded, roomy bool) {
	hold, spent := f.meanHold(), f.spent/float64(f.count)
	f.shortest, f.longest = min(hold, cmp.Or(f.shortest, hold)), max(hold, f.longest)
	swing := f.longest / f.shortest
	roomy = inflation < inflated || swing < relaxed
	if crowded = inflation > inflated && f.wasted() || !roomy && spent > spentToMind && swing*spent > spentToCut; crowded {
		f.cuts++
	} else {
		f.cuts = 0
	}
	if f.cuts >= 3 || level == lowest { // others fill the server, and do not go lower
		f.shortest, f.longest = hold, hold
	}
	return crowded, roomy && !f.pressing()
}

// hopeless reports whether a lower limit has already cost more than chance explains.
func (f *Finder) hopeless(level int) bool {
	return f.kept > level && f.count >= 2*fewestLeases && f.elapsed() > shortestSample.Seconds()/2 &&
		pays(f.throughput, f.little(level), f.kept, level, -math.Hypot(f.noise, f.relativeError()))
}

// shortened reports whether holds fell with the limit, as they must if throughput held.
// Throughput alone can mislead, since it weighs each lease by a usual hold that may be wrong.
func (f *Finder) shortened(level int) bool {
	return f.meanHold() < f.hold*math.Pow(float64(level)/float64(f.kept), paysPower)
}

// easy reports whether a limit is plainly below the knee.
func (f *Finder) easy(level int) bool {
	return f.level > 0 && f.kept < level && f.brisk >= 2*fewestLeases && f.inflation() < relaxed && f.elapsed() > shortestSample.Seconds()
}

// proportional reports whether throughput rose nearly as much as the limit. Where the
// server has a queue, that is a larger share of it, and anything less is noise.
func (f *Finder) proportional(level int) bool {
	return f.measured(level)*math.Exp(math.Hypot(f.noise, f.relativeError())) > f.throughput*math.Pow(float64(level)/float64(f.kept), 1-paysPower)
}

func (f *Finder) try(level, next int) int {
	f.kept, f.throughput, f.hold, f.noise = level, f.measured(level), f.meanHold(), f.relativeError()
	return next
}

func (f *Finder) endTrial(level int) int {
	f.kept = 0
	return level
}

// pays reports whether the higher of two limits is worth it, with doubt counting for it.
func pays(highThroughput, lowThroughput float64, high, low int, doubt float64) bool {
	return highThroughput*math.Exp(doubt) > lowThroughput*math.Pow(float64(high)/float64(low), paysPower)
}

func lower(level int, step float64) int { return int(math.Round(float64(level) * step)) }
