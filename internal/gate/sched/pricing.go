package sched

// Pricing: a request is judged at its first call by what such requests go on to
// need. Most begin with a cheap lookup. If nearly all that begin at a site go on
// to slow work, the lookup counts as slow work too. So it is there that they wait or
// are shed, before they have done anything. A call that begins a request is also passed over when too little time
// is left for the whole of it.

// Request links a request's later calls to those before.
type Request struct {
	first *site
	last  *flow
	began Time
}

// Progress returns the Request for the calls that follow a running ticket.
func (t *Ticket) Progress() Request {
	if r := t.Request; r.first != nil {
		return Request{r.first, t.flow, r.began}
	}
	return Request{t.flow.site, t.flow, t.Granted}
}

// pricing is what the requests that begin at a site go on to do.
type pricing struct {
	next            *flow // the slowest work among their later calls
	begun, followed int   // recent requests, and those that came to it
	span            Time  // about the longest that they have taken
}

func (t *Ticket) followRequest() {
	first := t.Request.first
	switch {
	case !t.Unsheddable:
		t.Op.first = t.flow.site
	case first == nil || !t.Started || t.flow == t.Request.last:
	case t.flow == first.next:
		first.followed++
	case first.next == nil || !first.next.active || t.flow.mean > 2*first.next.mean:
		first.next, first.begun, first.followed = t.flow, 0, 0
	}
}

func (t *Ticket) endRequest(now Time) {
	if first := t.Request.first; first != nil && t.Started {
		first.span = max(now-t.Request.began, first.span-first.span/(memory*memory/2))
	} else if p := &t.flow.site.pricing; !t.Unsheddable && p.next != nil {
		if p.begun++; p.begun > memory*memory {
			p.begun, p.followed = p.begun/2, p.followed/2
		}
	}
}

// leadsTo returns the work that nearly all requests from a site go on to, or nil.
func (s *Scheduler) leadsTo(at *site) *flow {
	if at.begun < memory || at.followed < at.begun-max(2, at.begun/(2*memory)) || !s.uses(Pricing) {
		return nil
	}
	return at.next
}

// price returns the connection time that came of letting t in.
func (s *Scheduler) price(t *Ticket, hold Time) Time {
	if next := s.leadsTo(t.flow.site); next != nil && !t.Unsheddable {
		return hold + next.mean
	}
	return hold
}

// Sheds reports whether a request, described by a ticket that will not arrive,
// would be shed at its first call, and if so counts it as lost. It goes by how
// the last request of its operation began, and lets an unknown one pass.
func (s *Scheduler) Sheds(now Time, t *Ticket) bool {
	at := t.Op.first
	if s.passive || at == nil || at.class != t.Class || at.lobby.lane == nil {
		return false
	}
	s.Tick(now)
	t.flow, t.band = at.lobby, at.lobby.lane.band
	l, a := t.wantedLane(), *t.Class.accountOf(t)
	if a.waiting++; s.hasRoom(l) || !s.sheds(now, l, t.flow, &a, t.Repeat) {
		return false
	}
	t.Why = s.why(t)
	t.flow.arrivals++
	l.arrive(now, 0)
	l.lose(now)
	return true
}
