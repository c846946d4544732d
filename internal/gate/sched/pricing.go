package sched

// Pricing: a request is judged at its first call by what such requests go on to
// need. Most begin with a cheap lookup. If nearly all that begin at a site go on
// to slow work, the lookup counts as slow work too, and what they hold counts against
// its share. So it is there that they wait or are shed, before they have done anything.
// A call that begins a request is also passed over when too little time is left for
// the whole of it.

// Request links a request's later calls to those before.
type Request struct {
	first   *site
	counted bool // as one that went on to slow work
}

// Progress returns the Request for the calls that follow a running ticket.
func (t *Ticket) Progress() Request {
	if t.Request.first != nil {
		return t.Request
	}
	return Request{first: t.flow.site}
}

// pricing is what the requests that begin at a site go on to do.
type pricing struct {
	next            *flow // the slowest work among their later calls
	begun, followed int   // recent requests, and those that came to such work
	span            Time  // the mean of what one request's later calls hold in all
}

func (s *Scheduler) followRequest(t *Ticket) {
	first, f := t.Request.first, t.flow
	switch {
	case !t.Unsheddable:
		t.Op.first = f.site
	case first == nil || !t.Started || f.site == first:
	case first.next == nil || !first.next.active || f.mean > 2*first.next.mean:
		first.next, first.begun, first.followed = f, 0, 0
	case !t.Request.counted && (f == first.next || first.next.tier == slow && !s.deservesRoom(f)):
		first.followed++
		t.Request.counted = true
	}
	if first != nil && f.site != first && t.Tenant == "" && s.leadsTo(first) != nil {
		t.payer = &first.lobby.account
	}
}

func (t *Ticket) endRequest(hold Time) {
	const requests = 4 * memory
	if first := t.Request.first; first != nil && t.Started {
		first.span += hold / requests
	} else if p := &t.flow.site.pricing; !t.Unsheddable {
		p.span -= p.span / requests
		if p.begun++; p.begun > memory*memory {
			p.begun, p.followed = p.begun/2, p.followed/2
		}
	}
}

// leadsTo returns the slowest of the work that nearly all requests from a site go on to, or nil.
func (s *Scheduler) leadsTo(at *site) *flow {
	if at.begun < memory || at.followed < at.begun-max(2, at.begun/(2*memory)) || !s.uses(Pricing) {
		return nil
	}
	return at.next
}

// price returns the connection time that came of letting t in.
func (s *Scheduler) price(t *Ticket, hold Time) Time {
	if at := t.flow.site; s.leadsTo(at) != nil && !t.Unsheddable {
		return hold + at.span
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
