package reads

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/peek"
)

// control is a statement of ours, around the callers'.
type control int

const (
	begin control = iota
	// Going back to a savepoint between the reads of a group undoes the settings and
	// frees the locks that a function or a view may have left, unseen in the text.
	mark
	undo
	// Nothing is ever committed. A read-only transaction could still notify, or write to a temporary table.
	rollback
	controls
)

var controlSQL = [controls]string{"begin read only", "savepoint poolgate", "rollback to poolgate", "rollback"}

// Session is what the package keeps for one connection. Only its holder uses it.
type Session struct {
	conn    *pgx.Conn
	builder pgx.ExtendedQueryBuilder
	types   *types
	out     []byte // see lendBuffer
	statements
}

// NewSession sends nothing.
func NewSession(conn *pgx.Conn) *Session {
	return &Session{conn: conn, statements: newStatements(conn)}
}

// lendBuffer gives pgx room for the messages of a group. It keeps no buffer of that
// size, and growing a new one for each group would make a fifth of all garbage.
func (s *Session) lendBuffer() {
	const size = 8 << 10
	if buffer, ok := peek.Field[[]byte](s.conn.PgConn().Frontend(), "wbuf"); ok && len(*buffer) == 0 {
		s.out = slices.Grow(s.out, size)
		*buffer = s.out
	}
}

// queueControl adds a statement of ours to p.
func (s *Session) queueControl(p *pgconn.Pipeline, c control) {
	if d := s.controls[c]; s.preparing {
		p.SendQueryStatement(&d.StatementDescription, nil, nil, nil)
	} else {
		p.SendQueryParams(controlSQL[c], nil, nil, nil, nil)
	}
}

// encode leaves the arguments of q in the builder, for queue. It runs the user's code.
func (s *Session) encode(q *query) {
	var sd *pgconn.StatementDescription
	if q.description != nil {
		if sd = &q.description.StatementDescription; len(sd.ParamOIDs) != len(q.params) {
			q.err = fmt.Errorf("expected %d arguments, got %d", len(sd.ParamOIDs), len(q.params))
			return
		}
	}
	if q.err = s.builder.Build(s.conn.TypeMap(), sd, q.params); q.err != nil {
		s.forget(q) // a column may have a new type
	}
}

// queue adds the query that was encoded last to p.
func (s *Session) queue(p *pgconn.Pipeline, q *query) {
	b, d := &s.builder, q.description
	switch {
	case d == nil:
		p.SendQueryParams(q.text, b.ParamValues, nil, b.ParamFormats, b.ResultFormats)
	case d.Name == "":
		p.SendQueryParams(d.SQL, b.ParamValues, d.ParamOIDs, b.ParamFormats, q.resultFormats(d.Fields, b.ResultFormats))
	default:
		if !slices.Equal(d.formats, b.ResultFormats) {
			d.formats = slices.Clone(b.ResultFormats)
		}
		p.SendQueryStatement(&d.StatementDescription, b.ParamValues, b.ParamFormats, q.resultFormats(d.Fields, d.formats))
	}
	_ = b.Build(s.conn.TypeMap(), nil, nil) // it lets go of the arguments, and cannot fail
}

// open queues the start of a transaction. If measure is set, the server answers that much at once.
func (s *Session) open(p *pgconn.Pipeline, measure bool) {
	if s.queueControl(p, begin); measure {
		p.SendFlushRequest()
	}
}

// send queues the end of the transaction, and sends all of it.
func (s *Session) send(p *pgconn.Pipeline) (sent time.Time, _ error) {
	s.queueControl(p, rollback)
	return time.Now(), p.Sync()
}

// settle ends a transaction whose own rollback the server skipped after an error.
// If it cannot, the pool closes the connection.
func (s *Session) settle(ctx context.Context, trip time.Duration) {
	if pg := s.conn.PgConn(); !pg.IsClosed() && !pg.IsBusy() && pg.TxStatus() != 'I' {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), conns.RollbackTimeout+2*trip)
		defer cancel()
		_ = pg.Exec(ctx, controlSQL[rollback]).Close()
	}
}

// nextResult returns the reader of the next statement in p.
func nextResult(p *pgconn.Pipeline) (*pgconn.ResultReader, error) {
	result, err := p.GetResults()
	if err != nil {
		return nil, err
	}
	reader, ok := result.(*pgconn.ResultReader)
	if !ok {
		return nil, fmt.Errorf("poolgate: expected the result of a read, got %T", result)
	}
	return reader, nil
}

// skipResult reads past the result of a statement of ours.
func skipResult(p *pgconn.Pipeline) error {
	reader, err := nextResult(p)
	if err == nil {
		_, err = reader.Close()
	}
	return err
}

// sqlState returns the code of a server's error, or "".
func sqlState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}
