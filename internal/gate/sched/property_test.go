package sched

import (
	"flag"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

// machine drives a scheduler at random and keeps its own account of it.
type machine struct {
	t         *rapid.T
	s         Scheduler
	now       Time
	policy    Policy
	classes   []*Class
	groups    []*Group
	ops       []*Op
	statement Statement // what every holder is taken to be running

	opened                    map[*key]bool // those that let all their waiters pass while passive
	waiting, running          []*Ticket
	arrived, granted, refused int
	released                  int
}

func newMachine(t *rapid.T) *machine {
	m := &machine{t: t, ops: []*Op{{}, {}, {}}, opened: map[*key]bool{}}
	pool := &Group{}
	m.groups = []*Group{pool, {Parent: pool}, {}}
	for _, name := range []string{"a", "b", "c"} {
		m.classes = append(m.classes, &Class{Name: name})
	}
	m.reconfigure(t)
	return m
}

func (m *machine) Decided(t *Ticket) {
	i := slices.Index(m.waiting, t)
	if i < 0 {
		m.t.Fatalf("a caller that had left or been answered was answered: %+v", t)
	}
	m.waiting = slices.Delete(m.waiting, i, i+1)
	if t.State == Refused {
		if m.policy.Passive && t.Reason != Expired {
			m.t.Fatalf("refused for reason %d while passive", t.Reason)
		}
		m.refused++
		return
	}
	m.granted++
	m.running = append(m.running, t)
	m.checkGrant(t)
}

func (m *machine) Statement() Statement { return m.statement }

func (m *machine) InSQL() bool { return m.statement.ID == 1 }

func (m *machine) count(match func(*Ticket) bool) (n int) {
	for _, t := range m.running {
		if match(t) {
			n++
		}
	}
	return n
}

func (m *machine) checkGrant(t *Ticket) {
	if len(m.running) > m.policy.Limit {
		m.t.Fatalf("granted lease %d under a limit of %d", len(m.running), m.policy.Limit)
	}
	for g := t.Group; g != nil; g = g.Parent {
		if n := m.count(func(o *Ticket) bool { return o.Group == g || o.Group.Parent == g }); g.limit > 0 && n > g.limit {
			m.t.Fatalf("granted lease %d in a group limited to %d", n, g.limit)
		}
	}
	if m.policy.Passive {
		return
	}
	c := m.policy.Classes[t.Class]
	if n := m.count(func(o *Ticket) bool { return o.Class == t.Class }); c.Paused || c.Cap > 0 && n > c.Cap {
		m.t.Fatalf("granted lease %d in class %+v", n, c)
	}
	if t.Deadline <= m.now {
		m.t.Fatalf("granted a lease %v after its deadline", m.now-t.Deadline)
	}
	if k := t.keys[1]; k != nil && !m.opened[k] && m.count(func(o *Ticket) bool { return o.keys[1] == k }) > t.Keys[1].Limit {
		m.t.Fatalf("granted a lease beyond key %+v", t.Keys[1])
	}
}

func pick[T *Ticket | *Class | *Group | *Op | Time | string | Outcome](t *rapid.T, from ...T) T {
	if len(from) == 0 {
		t.Skip("nothing to pick from")
	}
	return from[rapid.IntRange(0, len(from)-1).Draw(t, "pick")]
}

func oneIn(t *rapid.T, n int) bool { return rapid.IntRange(1, n).Draw(t, "chance") == n }

func (m *machine) reconfigure(t *rapid.T) {
	m.policy = Policy{
		Limit: rapid.IntRange(0, 12).Draw(t, "limit"), MaxQueue: rapid.IntRange(1, 60).Draw(t, "queue"),
		Passive: oneIn(t, 6), Classes: map[*Class]ClassPolicy{},
	}
	for _, c := range m.classes {
		p := ClassPolicy{Priority: rapid.IntRange(1, 3).Draw(t, "priority"), Paused: oneIn(t, 8)}
		if oneIn(t, 3) {
			p.Reserve = rapid.IntRange(1, 3).Draw(t, "reserve")
		}
		if oneIn(t, 3) {
			p.Cap = p.Reserve + rapid.IntRange(1, 4).Draw(t, "cap")
		}
		m.policy.Classes[c] = p
	}
	for _, k := range m.s.keys[1] {
		m.opened[k] = m.opened[k] || m.policy.Passive
	}
	m.s.SetPolicy(m.now, m.policy)
}

func (m *machine) arrive(t *rapid.T) {
	model := Ticket{
		Owner: m, Op: pick(t, m.ops...), Class: pick(t, m.classes...), Group: pick(t, m.groups...),
		Tenant: pick(t, "", "", "x", "y"), Cancellable: oneIn(t, 2), Started: oneIn(t, 8), Nested: oneIn(t, 12), Repeat: oneIn(t, 8),
	}
	for i := range model.Keys {
		if oneIn(t, 5) {
			model.Keys[i] = Key{Name: pick(t, "j", "k"), Limit: 2}
		}
	}
	patience := pick(t, 5*time.Millisecond, 200*time.Millisecond, 3*time.Second, Never)
	for range rapid.IntRange(1, 25).Draw(t, "callers") {
		ticket := model
		ticket.Deadline = min(m.now+patience, Never)
		m.arrived++
		m.waiting = append(m.waiting, &ticket)
		queued := m.s.Waiting()
		m.s.Arrive(m.now, &ticket)
		if !m.policy.Passive && m.s.Waiting() > max(queued, m.policy.MaxQueue) {
			t.Fatalf("the queue grew to %d past its bound of %d", m.s.Waiting(), m.policy.MaxQueue)
		}
	}
}

func (m *machine) declare(t *rapid.T) {
	ticket := pick(t, m.running...)
	m.statement = Statement{ID: rapid.Uint64Range(1, 3).Draw(t, "statement"), Tables: 1, Marks: Marks{Mark(rapid.Uint32Range(1, 3).Draw(t, "argument"))}}
	most := Recourse(rapid.Uint8Max(uint8(Wait)).Draw(t, "recourse"))
	verdict := m.s.Declare(m.now, ticket, &m.statement, most)
	if verdict > most || verdict != Run && m.policy.Passive {
		t.Fatalf("got recourse %d; want at most %d, and none while passive", verdict, most)
	}
	if verdict != Run {
		m.release(ticket, Unused)
	}
	m.s.dispatch(m.now)
}

func (m *machine) release(ticket *Ticket, outcome Outcome) {
	m.running = slices.DeleteFunc(m.running, func(o *Ticket) bool { return o == ticket })
	m.released++
	m.s.Release(m.now, ticket, outcome)
}

func (m *machine) check(t *rapid.T) {
	if m.s.Running() != len(m.running) || m.s.Waiting() != len(m.waiting) ||
		m.arrived != m.granted+m.refused+len(m.waiting) || m.granted != m.released+len(m.running) {
		t.Fatalf("scheduler has %d running and %d waiting; the account is %+v", m.s.Running(), m.s.Waiting(), m)
	}
	for _, w := range m.waiting {
		if w.queue != nil && m.s.hasRoom(w.queue.lane) {
			t.Fatalf("a caller waits beside a connection that it may use: %+v", w)
		}
	}
}

// drain checks that no slot was lost, and that nothing is left behind.
func (m *machine) drain(t *rapid.T) {
	m.policy = Policy{Limit: 1, MaxQueue: 1000, Classes: map[*Class]ClassPolicy{}}
	for _, c := range m.classes {
		m.policy.Classes[c] = ClassPolicy{}
	}
	m.s.SetPolicy(m.now, m.policy)
	for len(m.running) > 0 {
		m.release(m.running[0], Finished)
	}
	left := []int{len(m.waiting), m.s.running, m.s.waiting, m.s.beyondReserve, m.s.parked, len(m.s.keys[0]), len(m.s.keys[1])}
	for _, g := range m.groups {
		left = append(left, g.running)
		for _, l := range g.lanes {
			left = append(left, l.waiting)
		}
	}
	for _, c := range m.classes {
		left = append(left, c.running, c.slowRunning, c.waiters.len)
		for _, a := range c.tenants {
			left = append(left, a.running, a.waiting)
		}
	}
	for _, f := range m.s.flows {
		left = append(left, f.held, f.running.len, f.waiting, f.account.running, f.account.waiting, len(f.queues))
	}
	if slices.ContainsFunc(left, func(n int) bool { return n != 0 }) {
		t.Fatalf("counts after draining: %v", left)
	}
}

// TestMain fixes the seed, which -rapid.seed overrides, and lengthens the runs.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "200", "rapid.steps": "150", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	m.Run()
}

func TestInvariantsHoldOverRandomEvents(t *testing.T) { rapid.Check(t, play) }

func play(t *rapid.T) {
	m := newMachine(t)
	pass := func(t *rapid.T) {
		m.now += pick(t, time.Microsecond, 3*time.Millisecond, 40*time.Millisecond, 150*time.Millisecond, time.Second, 31*time.Second)
		m.s.Tick(m.now)
	}
	release := func(t *rapid.T) {
		m.release(pick(t, m.running...), pick(t, Finished, Finished, Outlived, Cut, Unused))
	}
	t.Repeat(map[string]func(*rapid.T){
		"": m.check, "arrive": m.arrive, "arrive again": m.arrive, "pass": pass, "pass again": pass,
		"release": release, "release again": release, "reconfigure": m.reconfigure,
		"cancel":  func(t *rapid.T) { m.s.Leave(m.now, pick(t, m.waiting...), Expired) },
		"restart": func(t *rapid.T) { m.s.Restart(m.now, pick(t, m.running...)) },
		"park": func(t *rapid.T) {
			m.s.SetParked(pick(t, m.running...), oneIn(t, 2))
			m.s.dispatch(m.now)
		},
		"declare": m.declare,
		"limit group": func(t *rapid.T) {
			m.s.SetGroupLimit(m.now, pick(t, m.groups...), rapid.IntRange(0, 5).Draw(t, "limit"))
		},
	})
	m.drain(t)
}
