package gate

import (
	"hash/maphash"
	"strings"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
)

const (
	// Clients choose their paths, so the table is bounded. Once it has run out of
	// room it starts afresh, but no more often than this.
	maxRoutes, routesLast = 4096, 10 * time.Minute
	// Past this many values, a segment of a path is taken for an id. No API has that many words in one place.
	segmentValues = 64
	segmentsRead  = 8

	// A route's means have settled after this many requests.
	routeSettled = 16

	// A route's patience is believed once this many more clients have left than have
	// outstayed it. Fewer are users who went to another page.
	leaversToBelieve, mostVotes = 4, 16
	// A client that leaves sooner than this never meant to wait, so it has no vote.
	leastPatience = 100 * time.Millisecond
	// Patience is forgotten once no client has left for this long, and for this many times itself. Refusals
	// do not renew it: they keep waits too short to show that it is wrong. Learning it again takes about two times itself.
	patienceLasts, patiencesLast = time.Minute, 30
)

// route is what requests of one kind cost, and how long their clients wait.
type route struct {
	id       uint32
	finished int
	cost     sched.Time // the connection time that one needs
	span     sched.Time // how long one takes with no queue
	first    *sched.Op  // of the first call of the latest

	patience            sched.Time
	votes               int
	believed, forgotten sched.Time
	answered            bool // some client has stayed for its answer, as that of a beacon never does

	children int // routes whose path has one more segment
}

// learn notes that a request has ended, and whether its client was still there.
func (r *route) learn(now sched.Time, s *stay, answered bool) {
	if answered {
		r.answered = true
		r.watch(now, s, false)
	}
	took := now - s.began
	if r.finished++; took < requestLasts { // or it is a stream, which says nothing of the next request
		r.cost, r.span = sched.Average(r.cost, s.used), sched.Average(r.span, max(0, took-s.inGate)+s.used)
	}
}

// watch notes that the client of a request has left at this age, or is still there.
func (r *route) watch(now sched.Time, s *stay, left bool) {
	switch age := now - s.began; {
	case s.voted:
	case left && age < leastPatience:
		s.voted = true
	case left:
		if r.votes == 0 || now > r.forgotten {
			r.patience, r.votes = 0, 0
		}
		r.patience, s.voted = sched.Average(r.patience, age), true
		r.forgotten = now + max(patienceLasts, patiencesLast*r.patience)
		if r.votes = min(r.votes+1, mostVotes); r.votes == leaversToBelieve {
			r.believed = now + r.patience/4 // by then, those who came with them have had their say
		}
	case r.votes > 0 && age > r.patience+r.patience/5:
		r.votes, s.voted = r.votes-1, true
	}
}

// due returns when the client of v wants its answer by.
func (r *route) due(now sched.Time, v *Visit) sched.Time {
	if r.votes < leaversToBelieve || !r.answered || now < r.believed || now > r.forgotten {
		return v.due
	}
	return min(v.due, v.stay.began+r.patience)
}

// routes knows a route by its name. Under a mount it goes by the method and the path too,
// with the ids left out. It keeps only hashes.
type routes struct {
	byKey    map[routeKey]*route
	started  sched.Time
	overflow bool
}

type routeKey struct {
	parent *route
	hash   uint64
}

var routeSeed = maphash.MakeSeed()

// of returns the route of s, and adds it if it is new. It is nil for a request with neither a name nor a path.
func (t *routes) of(s *stay, now sched.Time) *route {
	if s.route == nil {
		if t.byKey == nil || t.overflow && now-t.started > routesLast {
			*t = routes{byKey: map[routeKey]*route{}, started: now}
		}
		s.route = t.find(s.first, true)
	}
	return s.route
}

func (t *routes) find(v *Visit, add bool) *route {
	if v.Mount == nil && v.Tags.Operation == "" {
		return nil
	}
	r := t.child(nil, v.Tags.Operation, add)
	if r == nil || v.Mount == nil {
		return r
	}
	segment, rest := v.Mount.Method, strings.TrimPrefix(v.Mount.Path, "/")
	for range segmentsRead {
		if r = t.child(r, segment, add); r == nil || rest == "" {
			break
		}
		if segment, rest, _ = strings.Cut(rest, "/"); looksLikeID(segment) {
			segment = ""
		}
	}
	return r
}

func (t *routes) child(parent *route, name string, add bool) *route {
	key := routeKey{parent, maphash.String(routeSeed, name)}
	switch r := t.byKey[key]; {
	case r != nil:
		return r
	case parent != nil && parent.children >= segmentValues && name != "":
		t.overflow = true
		return t.child(parent, "", add)
	case len(t.byKey) >= maxRoutes:
		t.overflow = true
		return parent
	case !add:
		return nil
	case parent != nil:
		parent.children++
	}
	t.byKey[key] = &route{id: uint32(len(t.byKey) + 1)}
	return t.byKey[key]
}

// looksLikeID tells "42" and a UUID from "v1" and "oauth2".
func looksLikeID(segment string) bool {
	digits := 0
	for _, c := range []byte(segment) {
		if '0' <= c && c <= '9' {
			digits++
		}
	}
	return digits == len(segment) || digits > 2
}
