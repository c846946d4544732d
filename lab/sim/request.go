package sim

import (
	"cmp"
	"time"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/lab/scenario"
)

const (
	// A statement may finish for this long after its caller has left. Then it is
	// stopped, which costs its connection.
	grace = 5 * time.Millisecond
	// The call site and the hold of a request's lookup.
	lookupSite, lookupHold = -1, 50 * time.Microsecond
)

// request is a scenario's request through all its attempts.
type request struct {
	scenario.Request
	*instance
	run        *run
	stream     *scenario.Stream
	statements int // issued so far
	retries    int
	ended      func(scenario.Result)
}

// attempt is one try at a request, under one context.
type attempt struct {
	*request
	start    time.Duration
	ticket   *sched.Ticket
	progress sched.Request
	sql      sched.Statement
	running  *statement
	finished int
	busy     time.Duration
	left     bool // its context has ended
	over     bool
}

func (r *run) begin(drawn scenario.Request, ended func(scenario.Result)) {
	req := &request{Request: drawn, instance: r.instances[drawn.Instance], run: r, stream: &r.scenario.Streams[drawn.Stream], ended: ended}
	r.open[req] = true
	req.try(drawn.At)
}

func (req *request) try(start time.Duration) {
	a := &attempt{request: req, start: start}
	for _, limit := range []time.Duration{req.stream.ContextTimeout(), req.stream.CancelAfter} {
		if limit > 0 {
			req.run.at(start+limit, a.leave)
		}
	}
	a.acquire(nil)
}

func (a *attempt) lookingUp() bool { return a.stream.Lookup && a.finished == 0 }

func (a *attempt) acquire(known *sched.Statement) {
	site := a.Site
	a.sql = sched.Statement{ID: 1 + uint64(a.stream.Work)<<32 + uint64(a.stream.SQL), Tables: 1 << a.stream.Work, Marks: sched.Marks{sched.Mark(a.Key)}}
	if a.run.opts.Joins {
		a.sql.Tables |= 1 << scenario.Sleep
	}
	if a.lookingUp() {
		site, a.sql = lookupSite, sched.Statement{ID: 1}
	}
	if a.ops[site] == nil {
		a.ops[site] = new(sched.Op)
	}
	started := a.finished > 0 && !a.stream.NoContext
	a.ticket = &sched.Ticket{
		Owner: a, Op: a.ops[site], Class: a.classes[cmp.Or(a.stream.Class, "default")], Group: &a.group,
		Statement: known, Tenant: a.stream.Tenant, Deadline: sched.Never, Cancellable: a.stream.CancelAfter > 0,
		Started: started, Unsheddable: started, Request: a.progress,
	}
	if timeout := a.stream.ContextTimeout(); timeout > 0 {
		a.ticket.Deadline = a.start + timeout
	}
	a.Arrive(a.run.now, a.ticket)
	a.run.tick(a.instance)
}

// Statement implements sched.Owner.
func (a *attempt) Statement() sched.Statement { return a.sql }

// InSQL implements sched.Owner.
func (*attempt) InSQL() bool { return true }

// Decided implements sched.Owner.
func (a *attempt) Decided(t *sched.Ticket) {
	r := a.run
	switch {
	case t.State == sched.Running && t.Expects() == a.sql.ID:
		a.send()
	case t.State == sched.Running:
		r.after(0, a.declare)
	case a.left:
		r.after(0, func() { a.end(scenario.TimedOut) })
	default:
		r.after(0, func() { a.end(scenario.Refused) })
	}
}

func (a *attempt) declare() {
	r, most := a.run, sched.Wait
	if r.opts.Pgx || a.stream.InTx {
		most = sched.Refuse
	}
	verdict := a.Declare(r.now, a.ticket, &a.sql, most)
	if verdict == sched.Run {
		a.send()
		return
	}
	if a.Release(r.now, a.ticket, sched.Unused); verdict == sched.Wait && !a.left {
		a.acquire(&a.sql)
	} else {
		a.end(scenario.Refused)
	}
}

func (a *attempt) send() {
	r, running := a.run, 0
	for _, in := range r.instances {
		running += in.Running()
	}
	r.peak = max(r.peak, running)
	if a.lookingUp() {
		a.running = r.db.start(scenario.Sleep, 0, lookupHold, a.completed)
		return
	}
	a.running = r.db.start(a.stream.Work, a.Key, a.stream.HoldOf(a.Request, a.statements, r.now), a.completed)
	a.statements++
}

func (a *attempt) completed() {
	r, calls := a.run, max(1, a.stream.Statements)
	if a.stream.Lookup {
		calls++
	}
	a.busy += r.now - a.ticket.Granted
	a.finished++
	outcome := sched.Finished
	if a.stream.AcquireOnly {
		outcome = sched.Outlived
	}
	if !a.stream.NoContext {
		a.progress = a.ticket.Progress()
	}
	a.Release(r.now, a.ticket, outcome)
	switch {
	case a.left:
		a.end(scenario.TimedOut)
	case a.finished >= calls:
		a.end(scenario.Served)
	default:
		a.acquire(nil)
	}
}

func (a *attempt) leave() {
	r := a.run
	switch {
	case a.over || a.left:
	case a.ticket.State == sched.Waiting:
		a.left = true
		a.Leave(r.now, a.ticket, sched.Expired)
	case a.ticket.State == sched.Running && !a.stream.AcquireOnly:
		a.left = true
		r.after(grace, func() {
			if a.ticket.State == sched.Running {
				r.dials++
				r.db.stop(a.running)
				a.Release(r.now, a.ticket, sched.Cut)
				a.end(scenario.TimedOut)
			}
		})
	}
}

func (a *attempt) end(result scenario.Result) {
	r := a.run
	a.over = true
	if result != scenario.Served && a.retries < a.stream.Retries {
		a.retries++
		a.try(r.now)
		return
	}
	delete(r.open, a.request)
	r.result.Record(scenario.Outcome{
		Stream: a.Stream, At: a.At, End: r.now, Busy: a.busy, Result: result, Started: a.finished > 0, Failed: result != scenario.Served,
	})
	a.ended(result)
}
