package gate

import (
	"context"
	"sync/atomic"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

// declared is what a holder has said of its statements. It writes this without the gate's lock.
type declared struct {
	// These are set with the grant. Under the lock, expects is later corrected to first.
	expects uint64
	watched bool

	first     uint64
	withdrawn bool  // it goes back to wait, or was refused
	refused   error // of this statement and of all that follow on the lease

	tables atomic.Uint64
	marks  [len(sched.Marks{}) / 2]atomic.Uint64
}

// Statement is called by the scheduler, under mu.
func (l *Lease) Statement() (st sched.Statement) {
	d := &l.declared
	st.Tables = d.tables.Load()
	for i := range d.marks {
		pair := d.marks[i].Load()
		st.Marks[2*i], st.Marks[2*i+1] = sched.Mark(pair), sched.Mark(pair>>32)
	}
	return st
}

// Declare names a statement that the holder is about to send. If it returns a
// context, the holder must release the lease and acquire another with that one. If it
// returns a refusal, neither this statement nor a later one may be sent, but a rollback.
func (l *Lease) Declare(ctx context.Context, st sched.Statement, recourse sched.Recourse) (again context.Context, _ error) {
	d := &l.declared
	if recourse == sched.Wait && d.first != 0 { // a lone statement again, which its driver had to prepare
		return nil, nil
	}
	if tables := d.tables.Load(); tables|st.Tables != tables {
		d.tables.Store(tables | st.Tables)
	}
	for i := range d.marks {
		if pair := uint64(st.Marks[2*i]) | uint64(st.Marks[2*i+1])<<32; pair != d.marks[i].Load() {
			d.marks[i].Store(pair)
		}
	}
	news := d.watched
	if d.first == 0 {
		d.first, news = st.ID, st.ID != d.expects
	}
	if !news || d.withdrawn {
		return nil, d.refused
	}
	st.ID = d.first
	return l.judge(ctx, st, recourse)
}

func (l *Lease) judge(ctx context.Context, st sched.Statement, recourse sched.Recourse) (context.Context, error) {
	g, d, verdict := l.gate, &l.declared, sched.Run
	if request := l.tags.Request; recourse == sched.Refuse && request != nil && request.Committed.Load() {
		recourse = sched.Run
	}
	g.mu.Lock()
	if d.expects = st.ID; l.ticket.State == sched.Running {
		verdict = g.sched.Declare(g.now(), &l.ticket, &st, recourse)
	}
	if d.withdrawn = verdict != sched.Run; verdict == sched.Refuse {
		g.refuseLocked(l, sched.Shed)
	}
	g.unlock()
	if verdict == sched.Wait {
		if request := l.tags.Request; request != nil {
			request.UncountLease()
		}
		return tags.With(ctx, func(t *tags.Tags) { t.Statement = &st }), nil
	}
	if verdict == sched.Refuse {
		d.refused = l.answer(ctx)
	}
	return nil, d.refused
}

// Refused returns the refusal of an earlier statement on the lease, or nil.
func (l *Lease) Refused() error { return l.declared.refused }
