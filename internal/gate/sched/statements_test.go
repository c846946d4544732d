package sched

import (
	"testing"
	"time"
)

// restless is a holder that has sent another statement each time that it is asked.
type restless struct {
	lastGrant
	mark Mark
}

func (r *restless) Statement() Statement {
	r.mark++
	return Statement{Marks: Marks{r.mark, r.mark, r.mark}}
}

func TestOneLeaseMakesNoArgumentHot(t *testing.T) {
	var s Scheduler
	var now Time
	class, group, op, owner := &Class{Name: "default"}, &Group{}, &Op{}, &restless{}
	s.SetPolicy(now, Policy{Limit: 4, MaxQueue: 1, Classes: map[*Class]ClassPolicy{class: {}}})
	for i := range 23 {
		ticket := &Ticket{Owner: owner, Op: op, Class: class, Group: group, Deadline: Never}
		s.Arrive(now, ticket)
		if now += time.Millisecond; i < 20 {
			s.Release(now, ticket, Finished)
		}
	}
	if s.Tick(now + time.Second); len(s.flows) != 1 {
		t.Errorf("the three overdue leases made %d flows; want one", len(s.flows))
	}
}
