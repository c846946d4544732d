package pgxgate

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/pool/reads"
)

// readSource makes the bridge a reads.Source.
type readSource struct {
	*bridge
	riders *gate.Group // keeps the reads that may be grouped apart from all other waiters
}

func (b *bridge) newReads() *Reads {
	source := readSource{b, (*gate.Gate)(b.conns.Gate()).NewGroup(b.conns.Group())}
	// Such a hook may prepare the session for one caller, or clean up after one.
	beforeAcquire := b.user.BeforeAcquire //nolint:staticcheck // deprecated, but users still set it
	hooked := b.user.PrepareConn != nil || beforeAcquire != nil || b.user.AfterRelease != nil
	return &Reads{reads.NewSender(source, !hooked)}
}

func (s readSource) AdmitRider(ctx context.Context) (*gate.Lease, error) {
	return s.acquire(ctx, s.riders)
}

// Admit shows the gate the statement before there is a connection to give back, so slow work over its limit waits again.
func (s readSource) Admit(ctx context.Context, sql string, args []any) (*gate.Lease, error) {
	lease, err := s.acquire(ctx, s.conns.Group())
	if err != nil {
		return nil, err
	}
	statement := statementOf(sql, args)
	if again, _ := lease.Declare(ctx, statement, sched.Wait); again != nil { // this recourse refuses nothing
		lease.Release()
		if lease, err = s.acquire(again, s.conns.Group()); err == nil {
			_, _ = lease.Declare(ctx, statement, sched.Run)
		}
	}
	return lease, err
}

func (s readSource) acquire(ctx context.Context, group *gate.Group) (*gate.Lease, error) {
	s.hijacks.lookIfFull(s.bridge)
	lease, err := group.Acquire(ctx)
	if err != nil {
		return nil, s.plainError(err)
	}
	return lease, nil
}

func (s readSource) Connect(ctx context.Context, lease *gate.Lease) (reads.Conn, error) {
	c := &readConn{call: sqlCall{acquisition{Context: ctx, bridge: s.bridge, forSQL: true, forReads: true}}}
	c.call.ticket.Lease = lease
	lent, err := s.getShelved(&c.call)
	if err != nil {
		return nil, s.plainError(err)
	}
	c.link, _ = lent.Link().(*link)
	if c.link.reads == nil {
		c.link.reads = reads.NewSession(c.link.conn)
	}
	return c, nil
}

// readConn is one lease of a link, as a reads.Conn.
type readConn struct {
	call      sqlCall
	link      *link
	statement *statement // that of a lone read
}

func (c *readConn) Session() *reads.Session { return c.link.reads }

func (c *readConn) Tracer() pgx.QueryTracer {
	if len(c.link.tracers.QueryTracers) == 0 {
		return nil
	}
	return c.link.tracers
}

func (c *readConn) Begin(ctx context.Context, sql string, args []any) context.Context {
	l := c.link
	l.holder.Store(&c.call.acquisition)
	l.declare(ctx, sql, args, sched.Refuse)
	// The text is left out, or "rollback" would be given the leeway of a real one.
	c.statement, _ = l.begin(ctx, "", quiet, nil).(*statement)
	return c.statement
}

func (c *readConn) Failed(err error, cut bool) {
	l := c.link
	l.Observe(err, true)
	if cut {
		c.call.ticket.Lease.Abandon()
	}
	if l.conn.IsClosed() {
		l.DropAfter(err, cut)
	} else if cut && l.cancels { // a cancel request may be on its way
		l.Discard()
	}
}

func (c *readConn) Release() {
	c.statement.end(pgconn.CommandTag{}, nil)
	c.link.holder.Store(nil)
	c.link.bridge.Put(&c.link.Real, c.call.ticket.Lease, false)
}
