package reads

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// lone is a read that has a connection to itself, and its rows. They come from
// the socket, as a plain pool's do, so the connection is held until they are closed.
type lone struct {
	pgx.Rows
	query
	sender   *Sender
	conn     Conn // nil once it is released
	session  *Session
	tracer   pgx.QueryTracer
	traced   context.Context // the caller's, after the tracer
	limited  context.Context // the same under the pool's limits
	pipeline *pgconn.Pipeline

	size    int
	failure error // of a scan
}

func (s *Sender) runAlone(conn Conn, r *read) pgx.Rows {
	l := &lone{query: query{read: *r}, sender: s, conn: conn, session: conn.Session(), tracer: conn.Tracer(), traced: r.ctx}
	returned := false
	defer func() {
		if !returned { // the user's code has panicked
			l.release()
		}
	}()
	if l.tracer != nil {
		l.traced = l.tracer.TraceQueryStart(r.ctx, l.session.conn, pgx.TraceQueryStartData{SQL: r.sql, Args: r.args})
	}
	l.rewrite(l.traced, l.session.conn)
	l.limited = conn.Begin(l.traced, r.sql, r.args)
	reader, err := l.start()
	if sqlState(err) == noSuchStatement {
		l.endTransaction()
		l.session.forgetAll()
		l.description = nil
		reader, err = l.start()
	}
	if err != nil {
		l.Rows = failedRows(err)
		l.Close()
	} else {
		l.Rows = pgx.RowsFromResultReader(l.session.conn.TypeMap(), reader)
	}
	returned = true
	return l
}

// start sends the read, and waits for the start of its result.
func (l *lone) start() (*pgconn.ResultReader, error) {
	s, q, trip := l.session, &l.query, &l.sender.trip
	if err := cmp.Or(q.err, l.limited.Err()); err != nil {
		return nil, err
	}
	if err := s.describe(l.limited, trip.get(), q); err != nil || q.err != nil {
		return nil, cmp.Or(q.err, err)
	}
	if s.encode(q); q.err != nil {
		return nil, q.err
	}
	measure := trip.wanted(time.Now())
	l.pipeline = s.conn.PgConn().StartPipeline(l.limited)
	s.open(l.pipeline, measure)
	s.queue(l.pipeline, q)
	sent, err := s.send(l.pipeline)
	if err != nil {
		return nil, err
	}
	watched := l.profile.watch(sent)
	defer func() { l.profile.ranAlone(time.Since(sent)-trip.get(), watched) }()
	// A nearby server may have answered already. A caller that never had to park would then keep
	// its core for read after read, while others wait for that core and so join no group.
	if l.sender.groups.Load() > 0 {
		runtime.Gosched()
	}
	if err := skipResult(l.pipeline); err != nil {
		return nil, err
	}
	if measure {
		trip.measured(sent)
	}
	return nextResult(l.pipeline)
}

// endTransaction ignores errors: the read has its answer, and the pool closes a connection that is left unfit.
func (l *lone) endTransaction() {
	if l.pipeline != nil {
		_ = l.pipeline.Close()
		l.pipeline = nil
		l.session.settle(l.traced, l.sender.trip.get())
	}
}

func (l *lone) release() {
	if conn := l.conn; conn != nil {
		l.conn = nil
		conn.Release()
	}
}

func (l *lone) Close() {
	if l.conn == nil {
		return
	}
	defer l.release()
	l.Rows.Close()
	err := cmp.Or(l.failure, l.Err())
	// pgx's rows point into the connection, which will be another's.
	l.Rows = &buffer{fields: slices.Clone(l.FieldDescriptions()), tag: l.CommandTag(), err: err, closed: true}
	l.endTransaction()
	if max(l.size, int(l.CommandTag().RowsAffected())*valueOverhead) > largeAfter { // Exec looks at no row
		l.profile.proved()
	}
	if sqlState(err) != "" {
		l.session.forget(&l.query)
	}
	if cut := l.limited.Err() != nil; err != nil || cut && l.session.conn.IsClosed() {
		l.conn.Failed(cmp.Or(err, l.limited.Err()), cut)
	}
	if l.tracer != nil {
		l.tracer.TraceQueryEnd(l.traced, l.session.conn, pgx.TraceQueryEndData{CommandTag: l.CommandTag(), Err: err})
	}
}

func (l *lone) Next() bool {
	if !l.Rows.Next() {
		l.Close()
		return false
	}
	l.size += sizeOf(l.RawValues())
	return true
}

func (l *lone) Scan(dest ...any) (err error) {
	if scanner, ok := rowScanner(dest); ok && l.conn != nil {
		err = scanner.ScanRow(l)
	} else {
		err = l.Rows.Scan(dest...)
	}
	return l.fail(err)
}

func (l *lone) Values() ([]any, error) {
	values, err := l.Rows.Values()
	return values, l.fail(err)
}

func (l *lone) fail(err error) error {
	if err != nil && l.conn != nil {
		l.failure = err
		l.Close()
	}
	return err
}

func (l *lone) Conn() *pgx.Conn { return l.session.conn }
