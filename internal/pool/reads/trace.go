package reads

import (
	"context"
	"errors"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/poolgate/poolgate/internal/pool/peek"
)

// errHandedBack ends the trace of a read that a group did not finish.
var errHandedBack = errors.New("poolgate: the read left its group unfinished; if its caller still waits, it runs again alone")

// Trace runs f, which calls a tracer of the user's. One that sends a statement may be
// setting the session up for its caller, so no more groups are made.
func (s *Sender) Trace(conn *pgx.Conn, f func()) {
	// pgx decodes the end of each exchange into this field, and reads only its own copy.
	ready, ok := peek.Field[pgproto3.ReadyForQuery](conn.PgConn().Frontend(), "readyForQuery")
	if ok {
		ready.TxStatus = 0
	}
	if f(); !ok || ready.TxStatus != 0 {
		s.grouping.Store(false)
	}
}

// tracer calls the user's for the reads of one group. Like pgx, it makes one call
// at a time for a connection, though a caller that leaves ends its own trace.
type tracer struct {
	mu   sync.Mutex
	user pgx.QueryTracer
	conn *pgx.Conn
}

// trace is a read whose end the tracer awaits. The zero value is none.
type trace struct {
	tracer *tracer
	ctx    context.Context
}

func (t *tracer) start(ctx context.Context, r *read) trace {
	t.mu.Lock()
	defer t.mu.Unlock()
	return trace{t, t.user.TraceQueryStart(ctx, t.conn, pgx.TraceQueryStartData{SQL: r.sql, Args: r.args})}
}

// end does nothing when it is called again.
func (tr *trace) end(data pgx.TraceQueryEndData) {
	if t := tr.tracer; t != nil {
		tr.tracer = nil
		t.mu.Lock()
		defer t.mu.Unlock()
		t.user.TraceQueryEnd(tr.ctx, t.conn, data)
	}
}
