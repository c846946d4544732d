package reads

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	// A group has stalled once a round takes this much longer than its round trips. The
	// server answers for all at once, so nothing shows which read is at fault: each runs
	// again alone. With much less, a busy machine would break up sound groups.
	stallAfter = 25 * time.Millisecond
	// A stalled group gets this long to end by itself, which saves its connection.
	stallLinger = 100 * time.Millisecond
	// An error makes the server skip the reads after it, which takes another round. They
	// are handed back after this many, since the gate may have a quicker way by then.
	mostRounds = 4
)

// group sends the reads of several callers as one transaction, on a goroutine of
// its own, so that any of them can leave.
type group struct {
	sender  *Sender
	conn    Conn
	session *Session
	tracer  tracer
	seats   []*seat // it never changes, since the watchdog reads it
}

func (g *group) run() {
	ctx, cut := context.WithCancel(context.Background())
	defer cut()
	defer g.sender.groups.Add(-1)
	var err error
	defer func() {
		for _, s := range g.seats {
			s.finish(nil)
		}
		if err = cmp.Or(err, ctx.Err()); err != nil {
			g.conn.Failed(err, ctx.Err() != nil)
		}
		g.conn.Release()
	}()
	watchdog := time.AfterFunc(g.patience(), func() {
		g.breakUp()
		time.AfterFunc(stallLinger, cut)
	})
	defer watchdog.Stop()

	waiting := g.board()
	for round := 0; round < mostRounds && len(waiting) > 0 && err == nil; round++ {
		if round > 0 && watchdog.Stop() {
			watchdog.Reset(g.patience())
		}
		err = g.round(ctx, waiting)
		g.session.settle(ctx, g.sender.trip.get())
		waiting = slices.DeleteFunc(waiting, func(s *seat) bool { return s.answered.Load() })
	}
	if sqlState(err) == noSuchStatement {
		g.session.forgetAll()
	}
}

// patience allows for describing statements, for sending them, and for a rollback after an error.
func (g *group) patience() time.Duration { return stallAfter + 3*g.sender.trip.get() }

// breakUp hands back every read that still waits.
func (g *group) breakUp() {
	for _, s := range g.seats {
		s.query.profile.suspect()
	}
	for _, s := range g.seats {
		s.answer(outcome{})
	}
}

// board returns the reads that are to be sent.
func (g *group) board() (waiting []*seat) {
	admitAll := func() {
		waiting = slices.DeleteFunc(slices.Clone(g.seats), func(s *seat) bool { return !s.visit(func() { g.admit(s) }) })
	}
	if g.tracer.user, g.tracer.conn = g.conn.Tracer(), g.session.conn; g.tracer.user == nil {
		admitAll()
	} else if g.sender.Trace(g.session.conn, admitAll); !g.sender.grouping.Load() {
		return nil
	}
	return waiting
}

func (g *group) admit(s *seat) {
	ctx := s.Context
	if g.tracer.user != nil {
		s.trace = g.tracer.start(ctx, &s.query.read)
		ctx = s.trace.ctx
	}
	s.query.rewrite(ctx, g.session.conn)
}

// fail ends a read with an error, unless that may be the doing of a neighbour or of the connection.
func (g *group) fail(s *seat, err error) {
	// The classes are: connection, feature not supported (as a changed table gives), prepared
	// statement, transaction rollback, insufficient resources, and operator intervention.
	code := sqlState(err)
	shared := slices.ContainsFunc([]string{"08", "0A", "26", "40", "53", "57"}, func(class string) bool { return strings.HasPrefix(code, class) })
	if shared || g.session.conn.IsClosed() {
		s.finish(nil)
	} else {
		s.finish(failedRows(err))
	}
}

// round sends the reads, and answers them up to the first that the server rejects.
// After an error of its own, the group can go no further.
func (g *group) round(ctx context.Context, waiting []*seat) error {
	session, trip := g.session, &g.sender.trip
	queries := make([]*query, len(waiting))
	for i, s := range waiting {
		queries[i] = &s.query
		s.query.description = nil // that of an earlier round may have been closed since
	}
	if err := session.describe(ctx, trip.get(), queries...); err != nil {
		return err
	}

	measure := trip.wanted(time.Now())
	session.lendBuffer()
	p := session.conn.PgConn().StartPipeline(ctx)
	defer p.Close() // an error here comes after every answer, and the pool sees what state it leaves
	session.open(p, measure)
	session.queueControl(p, mark)
	queued := g.queue(p, waiting)
	sent, err := session.send(p)
	if err == nil {
		err = skipResult(p)
	}
	if err != nil {
		return err
	}
	if measure {
		trip.measured(sent)
	}
	for _, s := range queued {
		if err := skipResult(p); err != nil { // the savepoint, or the return to it
			return err
		}
		if err := g.receive(p, s); err != nil {
			session.forget(&s.query)
			g.fail(s, err)
			if sqlState(err) == "" || sqlState(err) == noSuchStatement || session.conn.IsClosed() {
				return err
			}
			return nil
		}
	}
	each := (time.Since(sent) - trip.get()) / time.Duration(max(1, len(queued)))
	for i, s := range queued {
		if i == 0 || s.query.profile != queued[i-1].query.profile {
			s.query.profile.took(each)
		}
	}
	return nil
}

// queue adds to p the reads that can be sent, and returns them in that order.
func (g *group) queue(p *pgconn.Pipeline, waiting []*seat) []*seat {
	queued := make([]*seat, 0, len(waiting))
	for _, s := range waiting {
		q := &s.query
		present := s.visit(func() {
			if q.err == nil {
				g.session.encode(q)
			}
			if q.err != nil {
				return
			}
			// No text shows that this is needless: any name may be a view, or have a policy.
			if len(queued) > 0 {
				g.session.queueControl(p, undo)
			}
			g.session.queue(p, q)
			queued = append(queued, s)
		})
		if !present {
			s.finish(nil)
		} else if q.err != nil {
			g.fail(s, q.err)
		}
	}
	return queued
}

// receive answers one read with its rows, or returns its error.
func (g *group) receive(p *pgconn.Pipeline, s *seat) error {
	reader, err := nextResult(p)
	if err != nil {
		return err
	}
	rows, fits := fill(reader, g.session.types)
	if !fits {
		s.query.profile.proved()
		s.finish(nil)
	}
	if rows.tag, err = reader.Close(); err == nil && fits {
		s.finish(rows)
	}
	return err
}
