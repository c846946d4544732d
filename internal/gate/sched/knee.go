package sched

// Knee: while a lane is overloaded, a finder looks for the concurrency beyond
// which the database does no more work. Overload in slow work that is held to a
// limit goes to its class's finder, which finds a hot row and leaves quick work
// alone. Any other goes to the pool's.
func (s *Scheduler) reviseFinders(now Time) {
	usable := !s.passive && s.uses(Knee)
	pool, protecting := false, false
	s.pressed = false
	for _, c := range s.classes {
		capped := c.slowCap > 0 && s.finder.Cap(s.limit) == s.limit && 10*(s.limit-c.slowCap) >= s.limit
		own := false
		for _, l := range c.lanes {
			if now < l.pressedUntil || l.standing && l.band > bandLongest && !c.givesWay { // a trial could fail those who are overdue
				own, pool = own || capped && l.tier != quick, pool || !capped || l.tier == quick
			}
		}
		// Flows come and go from the slow work, which misleads a trial, so it needs more cause.
		own = own && c.contended(now)
		c.finder.Revise(now, usable && own, c.slowRunning, c.slowCap)
		s.pressed = s.pressed || own
		// Stuck leases, or slow ones from before the limit, explain a full pool well enough.
		protecting = protecting || capped && (s.alarm.on || c.slowRunning > c.slowCap+s.limit/10)
	}
	s.finder.Revise(now, usable && pool && !protecting, s.running, s.limit)
	s.pressed = usable && (s.pressed || pool)
}

// contended reports whether the slow work of c gets in its own way in the database, as on a
// hot row. Its holds then follow its limit, so its demand does not show whether it would fit.
func (c *Class) contended(now Time) bool {
	return now < c.lateUntil || c.finder.Cap(c.slowCap) < c.slowCap
}
