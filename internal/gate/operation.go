package gate

import (
	"strings"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/stack"
)

// The tables are bounded, since names and call stacks are the user's to make.
const (
	maxSites      = 8192
	maxOperations = 2000
	maxNameLength = 200
	// In a full table, an operation gives up its place after this long unused.
	operationIdle = 5 * time.Minute

	otherOperations = "other"
)

// clip cuts a name to maxNameLength, between characters.
func clip(name string) string {
	if len(name) <= maxNameLength {
		return name
	}
	return strings.ToValidUTF8(name[:maxNameLength], "")
}

// site is one call stack, and what the current policy makes of it.
type site struct {
	stack.Site
	policy *policy
	class  *Class
	limits limits
	recent *operation // the last one seen here
	warned bool       // of a class that is not defined
	// overflow schedules the site's calls while the table of operations is full.
	overflow sched.Op
}

type operationKey struct{ name, class string }

// operation holds the totals of one operation in one class.
type operation struct {
	operationKey
	site     string
	sched    sched.Op
	retired  bool
	used     sched.Time
	symptoms symptoms
	Totals
	history
}

// Totals holds what becomes a poolgate.Usage, which explains the fields.
type Totals struct {
	Times                                    *Times
	Running, Waiting                         int
	Admitted, Abandoned, RolledBack, Repeats uint64
	Refused, WouldRefuse                     [CodeCount]uint64
	WaitedInVain                             time.Duration
}

// Times describes finished leases.
type Times struct{ Wait, Hold, SQL Histogram }

type operations struct {
	sites     map[uint64]*site
	byKey     map[operationKey]*operation
	nextPurge sched.Time

	// Leases are added to the totals in batches. One at a time, each would pull
	// seven cache lines over from the core that ended the last.
	batched int
	batch   [64]finished
}

type finished struct {
	op              *operation
	wait, hold, sql time.Duration
}

func (o *operations) record(f finished) {
	o.batch[o.batched] = f
	if o.batched++; o.batched == len(o.batch) {
		o.flush()
	}
}

// flush must come before any reading of the totals.
func (o *operations) flush() {
	for _, f := range o.batch[:o.batched] {
		f.op.Admitted++
		f.op.Times.Wait.record(f.wait)
		f.op.Times.Hold.record(f.hold)
		f.op.Times.SQL.record(f.sql)
	}
	o.batched = 0
}

func (o *operations) addSite(fingerprint uint64, resolved stack.Site) *site {
	if len(o.sites) >= maxSites || o.sites == nil {
		o.sites = map[uint64]*site{}
	}
	o.sites[fingerprint] = &site{Site: resolved}
	return o.sites[fingerprint]
}

func (s *site) classUnder(p *policy) *Class {
	if s.policy != p {
		s.policy, s.class = p, p.classOfStack(s.Functions)
	}
	return s.class
}

// find returns the totals and the scheduler's memory for a call from s.
func (o *operations) find(now sched.Time, s *site, key operationKey) (*operation, *sched.Op) {
	op := s.recent
	if op == nil || op.operationKey != key || op.retired {
		if op = o.byKey[key]; op == nil {
			if o.full(now) {
				return o.get(operationKey{otherOperations, key.class}, ""), &s.overflow
			}
			op = o.get(key, s.Long)
		}
		s.recent = op
	}
	op.used = now
	return op, &op.sched
}

func (o *operations) get(key operationKey, site string) *operation {
	if o.byKey[key] == nil {
		key.name = strings.Clone(key.name) // it may be a piece of something large
		o.byKey[key] = &operation{operationKey: key, site: site, Totals: Totals{Times: new(Times)}}
	}
	return o.byKey[key]
}

// full makes room if it can, by adding idle operations to "other".
func (o *operations) full(now sched.Time) bool {
	if len(o.byKey) >= maxOperations && now >= o.nextPurge {
		o.nextPurge = now + operationIdle/5
		o.flush()
		for key, op := range o.byKey {
			if key.name != otherOperations && op.Running+op.Waiting == 0 && now-op.used > operationIdle {
				o.get(operationKey{otherOperations, key.class}, "").absorb(op)
				*op = operation{retired: true}
				delete(o.byKey, key)
			}
		}
	}
	return len(o.byKey) >= maxOperations
}

// Add adds other to c.
func (c *Totals) Add(other *Totals) {
	c.Running += other.Running
	c.Waiting += other.Waiting
	c.Admitted += other.Admitted
	c.Abandoned += other.Abandoned
	c.RolledBack += other.RolledBack
	c.Repeats += other.Repeats
	c.WaitedInVain = saturatingAdd(c.WaitedInVain, other.WaitedInVain)
	for i := range c.Refused {
		c.Refused[i] += other.Refused[i]
		c.WouldRefuse[i] += other.WouldRefuse[i]
	}
	c.Times.Wait.add(&other.Times.Wait)
	c.Times.Hold.add(&other.Times.Hold)
	c.Times.SQL.add(&other.Times.SQL)
}
