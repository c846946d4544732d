package reads

import (
	"context"
	"errors"
	"sync"

	"github.com/jackc/pgx/v5"
)

// errHandedBack ends the trace of a read that a group did not finish.
var errHandedBack = errors.New("poolgate: the read left its group unfinished; if its caller still waits, it runs again alone")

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
