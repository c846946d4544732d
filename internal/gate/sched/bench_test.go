package sched

import (
	"fmt"
	"testing"
	"time"
)

type lastGrant struct{ ticket *Ticket }

func (g *lastGrant) Decided(t *Ticket) { g.ticket = t }

func (*lastGrant) Statement() Statement { return Statement{} }

func (*lastGrant) InSQL() bool { return true }

// BenchmarkDecision is the scheduler's own cost for one lease that waits its
// turn, in fake time that passes as it would at 100,000 leases a second.
func BenchmarkDecision(b *testing.B) {
	for _, size := range []struct{ waiters, operations int }{{10, 1}, {1000, 1}, {10_000, 1}, {10, 1000}, {10_000, 1000}} {
		b.Run(fmt.Sprintf("waiters=%d/operations=%d", size.waiters, size.operations), func(b *testing.B) {
			var s Scheduler
			var now Time
			var granted lastGrant
			class, group, ops := &Class{Name: "default"}, &Group{}, make([]Op, size.operations)
			s.SetPolicy(now, Policy{Limit: 1, MaxQueue: 10_000, Classes: map[*Class]ClassPolicy{class: {}}})
			arrive := func(t *Ticket, i int) {
				*t = Ticket{Owner: &granted, Op: &ops[i%len(ops)], Class: class, Group: group, Deadline: Never}
				s.Arrive(now, t)
			}
			for i := range size.waiters + 1 {
				arrive(new(Ticket), i)
			}
			for i := 0; b.Loop(); i++ {
				now += 10 * time.Microsecond
				t := granted.ticket
				s.Release(now, t, Finished)
				arrive(t, i)
			}
			if s.Waiting() != size.waiters {
				b.Fatalf("%d wait; want %d", s.Waiting(), size.waiters)
			}
		})
	}
}
