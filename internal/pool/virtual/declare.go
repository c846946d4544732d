package virtual

import (
	"context"
	"database/sql/driver"
	"errors"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/fingerprint"
	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/stack"
)

// declareLocked shows the gate a statement before it is sent. A lone one may have
// to wait for another lease, and one in a transaction may be refused.
func (v *conn) declareLocked(ctx context.Context, query string, args []driver.NamedValue) error {
	if v.usableLocked() != nil {
		return v.lost
	}
	statement := fingerprint.Of(query)
	var values fingerprint.Values
	for i := range args {
		values.Add(args[i].Value)
	}
	values.Mark(&statement)
	recourse := sched.Run
	switch {
	case v.scripted, v.lease.Entry() == stack.Pin:
	case v.tx != nil:
		recourse = sched.Refuse
	case v.lone:
		recourse = sched.Wait
	}
	again, err := v.lease.Declare(ctx, statement, recourse)
	if again != nil {
		v.returnLocked()
		if err = v.reacquireLocked(again); err == nil {
			_, err = v.lease.Declare(ctx, statement, sched.Run)
		}
	} else if err != nil && v.tx != nil && v.tx.ended == nil {
		v.tx.ended = err
	}
	return err
}

func (v *conn) reacquireLocked(ctx context.Context) error {
	v.mu.Unlock()
	defer v.mu.Lock()
	v.lost = v.acquire(ctx)
	_, refused := errors.AsType[*poolgate.Refusal](v.lost)
	v.spent = v.lost != nil && !refused
	return v.lost
}
