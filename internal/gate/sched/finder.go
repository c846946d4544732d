package sched

import (
	"math"
	"time"
)

const (
	// A finder acts only while callers are being lost, and lets go this long
	// after the last, or two holds.
	pressureLasts = 1500 * time.Millisecond
	// A pool that returns nothing for this long, or four holds, has stalled.
	finderStall = 500 * time.Millisecond

	lowestLevel = 2
	// A level is what holds the work back only if this share of it is in use.
	saturated = 0.9
	// Holds this many times longer than usual suggest where the knee is, and the
	// search leaps there. Otherwise its first step is small, since it costs
	// throughput if the database was not the bottleneck.
	inflated             = 3.0
	firstStep, laterStep = 2.0 / 3, 1.0 / 3
	// A step down is kept if throughput fell by less than this power of it. A
	// shared pooler gives each client a share that falls with a higher power.
	keptPower, leapPower = 0.4, 0.5
	// The limit rests this far above the knee, where throughput is flat.
	headroom = 1.6

	// A higher level is tried this often, and less often well past the knee.
	riseEvery, riseEveryPastKnee = 700 * time.Millisecond, 2200 * time.Millisecond
	// A search that finds nothing takes at most this share of the time.
	searchShare = 1.0 / 40
	// One that found something is soon repeated, in case noise misled it.
	searchAgain = 3 * time.Second
	// A change in holds by this factor calls for a trial at once.
	slowdown = 1.7
	// Holds this many times shorter than a lower level explains mean that the
	// trouble ended in mid-search. A database that thrashes looks the same, so
	// that is not believed again for a while.
	relief, reliefEvery = 2.5, 30 * time.Second
)

// finder looks for the knee: the concurrency beyond which the database does no
// more work. Longer holds alone prove nothing, since the network or the queries
// may have changed, so it tries a level and keeps it only if throughput holds.
type finder struct {
	level int // the limit in force, or zero for none
	kept  int // the level to return to, during a trial
	trial trial
	steps int // that the present trial has kept

	sample
	measuring bool
	changed   Time // when the level last did
	settleBy  Time
	peak      int // the most leases seen in this sample

	reference struct {
		throughput, finished, err, hold float64
		late                            bool
	}
	leapt, doubted, fruitless        bool
	restingHold                      float64 // the mean hold of late, where it rests
	trialStart, lastRise, nextSearch Time
	nextRescue                       Time // the next search while most work ends too late

	// explained is the least inflation that the search's last step accounts for.
	explained  float64
	nextRelief Time
}

type trial uint8

const (
	resting trial = iota
	lowering
	raising
)

func (f *finder) cap(limit int) int {
	if f.level > 0 {
		return min(f.level, limit)
	}
	return limit
}

// wants reports whether the present sample takes in a lease that has ended.
func (f *finder) wants(t *Ticket) bool { return f.measuring && t.Granted >= f.changed }

// reviseFinders gives overload in a class's capped lanes to that class's
// finder, and any other to the pool's.
func (s *Scheduler) reviseFinders(now Time) {
	// A learned limit may be what a stalled pool is waiting for.
	usable := !s.passive && (s.waiting == 0 || now-s.released <= max(finderStall, 4*s.meanHold))
	poolPressed, anyPressed, overrun := false, false, false
	for _, c := range s.classes {
		capped := s.finder.level == 0 && c.room*10 >= s.limit
		classPressed, hold := false, Time(0)
		for _, l := range c.lanes {
			switch {
			case now >= l.pressedUntil:
			case !l.shedding && s.finder.level == 0 && c.finder.level == 0:
			case capped && !l.quick:
				classPressed, hold = true, max(hold, l.meanHold)
			default:
				poolPressed = true
			}
		}
		c.finder.revise(now, usable && classPressed, c.mainRunning, c.mainCap, hold)
		anyPressed = anyPressed || classPressed
		// Slow leases from before the cap explain a full pool well enough.
		overrun = overrun || capped && c.mainRunning > c.mainCap+s.Limit()/10
	}
	s.finder.revise(now, usable && poolPressed && !overrun, s.running, s.limit, s.meanHold)
	if !anyPressed && !poolPressed {
		s.epoch++
	}
}

func (f *finder) revise(now Time, pressed bool, running, ceiling int, hold Time) {
	if !pressed {
		// A search that found nothing is not repeated at each surge.
		if f.level > 0 {
			*f = finder{}
		}
		f.measuring, f.settleBy, f.trial = false, 0, resting
		return
	}
	level := f.cap(ceiling)
	if !f.measuring {
		f.settle(now, running, level, hold)
		return
	}
	f.observe(now, running)
	if f.count >= 8 && f.inflation()*relief < f.explained && now >= f.nextRelief {
		*f = finder{changed: now, nextRelief: now + reliefEvery}
		return
	}
	leaping := f.wasted() || f.trial == resting && f.mayLeap(now, level)
	if !f.complete(now, leaping || f.leapt) {
		return
	}
	f.measuring, f.settleBy, f.explained = false, now, 0
	if leaping || f.leapt {
		level = min(level, max(f.peak, 1))
	}
	if !leaping && !f.leapt && f.meanRunning() < saturated*float64(level) {
		// Something else holds the work back, so the level explains nothing,
		// unless a higher one has just made room for everything.
		switch f.trial {
		case lowering:
			f.rest(f.kept, ceiling)
		case raising:
			f.rest(f.level, ceiling)
		}
		return
	}
	// By Little's law. Counting completions would be upset by waves of them.
	throughput := float64(level) * f.work / f.hold
	switch f.trial {
	case resting:
		f.considerTrial(now, throughput, level, ceiling)
	case lowering:
		if f.judgeLowering(now, throughput, ceiling); f.level > 0 {
			f.explained = f.inflation() * min(1, float64(f.level)/float64(level))
		}
	case raising:
		// While holds are still growing, the law flatters the higher level.
		f.judgeRaising(now, min(throughput, 1.1*f.finished()), ceiling)
	}
	if next := f.cap(ceiling); next != level {
		f.changed = now
		f.settleBy = now + Time(f.meanHold()*float64(next)/float64(level)*float64(time.Second))
	}
}

// settle starts a sample once the leases that began under another level are gone.
func (f *finder) settle(now Time, running, level int, hold Time) {
	if f.level > 0 && running > f.level {
		f.settleBy = now + scale(hold, float64(level)/float64(max(f.kept, level)))
	}
	if now >= f.settleBy {
		f.measuring, f.sample, f.peak = true, sample{start: now, seen: now}, running
	}
}

func (f *finder) slower() bool {
	return f.restingHold > 0 && f.meanHold() > slowdown*(1+2*f.relativeError())*f.restingHold
}

func (f *finder) mayLeap(now Time, level int) bool {
	return f.count > 0 && f.inflation() > inflated && f.leap(level) <= level/2 &&
		(f.slower() || !f.fruitless && now >= f.nextSearch)
}

// leap returns where the limit would rest if all of the inflation were queueing.
func (f *finder) leap(level int) int {
	return max(stepDown(level, headroom/f.inflation())+1, stepDown(level, laterStep*laterStep/2))
}

func stepDown(level int, step float64) int {
	return max(lowestLevel, int(math.Round(float64(level)*step)))
}

func (f *finder) considerTrial(now Time, throughput float64, level, ceiling int) {
	faster := f.meanHold()*slowdown < f.restingHold
	pause := riseEvery
	if f.inflation() > headroom {
		pause = riseEveryPastKnee
	}
	f.reference.throughput, f.reference.err, f.reference.late = throughput, f.relativeError(), f.late > 0
	f.reference.finished = f.finished()
	// Just after a rise in concurrency, only the quickest leases have ended.
	f.reference.throughput = min(throughput, 1.25*f.finished())
	f.kept, f.trialStart, f.steps = level, now, 0
	switch {
	case f.mayLeap(now, level):
		f.trial, f.level, f.leapt = lowering, f.leap(level), true
	case level > lowestLevel && f.wasted() && now >= f.nextRescue:
		f.trial, f.level, f.leapt = lowering, stepDown(level, laterStep), true
	case level < ceiling && (now >= f.lastRise+pause || faster):
		f.trial, f.level, f.lastRise = raising, min(ceiling, level+(level+1)/2), now
	case level > lowestLevel && f.reference.err < usableError && (f.slower() || now >= f.nextSearch):
		f.trial, f.level = lowering, stepDown(level, firstStep)
	}
	if f.restingHold == 0 {
		f.restingHold = f.meanHold()
	}
	f.restingHold += (f.meanHold() - f.restingHold) / 8
	f.reference.hold = f.restingHold
}

func (f *finder) judgeLowering(now Time, throughput float64, ceiling int) {
	ratio := 1.0 // nothing finished before, so nothing was lost
	if f.reference.throughput > 0 {
		ratio = min(throughput/f.reference.throughput, 1.25*f.finished()/f.reference.finished)
	}
	step, leapt := float64(f.level)/float64(f.kept), f.leapt
	// What may be chance counts against the lower level.
	held := ratio*math.Exp(-math.Hypot(f.reference.err, f.relativeError())) >= math.Pow(step, keptPower)
	if leapt || f.steps > 0 {
		held = ratio >= math.Pow(step, leapPower) || leapt && f.wasted() && f.reference.late
	}
	f.leapt = false
	// A jump in throughput more likely means that the trouble has passed.
	if f.doubted = f.steps == 0 && ratio > 1.3 && !leapt && !f.reference.late && !f.doubted; f.doubted {
		f.rest(f.kept, ceiling)
		return
	}
	// Holds that are about as short as usual mean that the knee is near.
	nearKnee := leapt && f.inflation() < inflated
	if held && (ratio > 0.75 || leapt || f.inflation() > inflated) && !nearKnee && f.level > lowestLevel {
		f.steps++
		f.leapt = f.wasted()
		// The mean, since the best of several noisy samples is too high.
		if f.reference.throughput = max(throughput, (f.reference.throughput+throughput)/2); leapt {
			f.reference.throughput = min(throughput, 1.25*f.finished())
		}
		f.reference.err, f.reference.finished = f.relativeError(), f.finished()
		f.kept, f.level = f.level, stepDown(f.level, laterStep)
		return
	}

	f.lastRise = now
	if !held && f.steps == 0 {
		f.fruitless, f.nextSearch = true, now+scale(now-f.trialStart, 1/searchShare)
		f.nextRescue = now + 4*(now-f.trialStart)
		f.rest(f.kept, ceiling)
		return
	}
	// Below the knee throughput is in proportion to the level, which shows where
	// the knee is. Above it, holds are.
	knee := min(float64(f.level)/min(1, max(ratio, 0.01)), float64(f.kept))
	if nearKnee && f.inflation() > 1.2 {
		knee = float64(f.level) / f.inflation()
	}
	level := int(math.Ceil(headroom * knee))
	f.fruitless, f.nextSearch = false, now+searchAgain
	if f.inflation() < headroom && f.inflation() > 0.8 || level >= f.kept {
		f.nextSearch = now + scale(now-f.trialStart, 1/searchShare)
	}
	if f.inflation() > inflated && level < f.kept {
		f.nextSearch = now + riseEvery
	}
	if f.inflation() < 1.2 {
		f.lastRise = now - riseEvery // the trouble may have passed during the search
	}
	f.rest(level, ceiling)
}

func (f *finder) judgeRaising(now Time, throughput float64, ceiling int) {
	step := float64(f.level) / float64(f.kept)
	if throughput <= f.reference.throughput*(1+(step-1)/2) {
		// A first small step may have passed by chance.
		if f.steps == 1 && throughput < 1.15*f.reference.throughput {
			f.nextSearch = now
		}
		f.rest(f.kept, ceiling)
		return
	}
	f.fruitless, f.nextSearch = false, min(f.nextSearch, now+searchAgain)
	if f.level >= ceiling {
		f.rest(ceiling, ceiling)
		return
	}
	f.steps++
	f.reference.throughput, f.kept, f.level = throughput, f.level, min(ceiling, (f.steps+1)*f.level)
}

func (f *finder) rest(level, ceiling int) {
	f.restingHold = 0
	if level == f.kept && f.steps == 0 && f.trial == raising {
		f.restingHold = f.reference.hold
	}
	f.trial, f.level, f.leapt = resting, level, false
	if level >= ceiling {
		f.level = 0
	}
}
