package virtual

import (
	"context"
	"database/sql/driver"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/gate/stack"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/sqlcall"
)

// Closing a statement is a round trip that takes no context.
const unbindTimeout = 5 * time.Second

// text stands for one call of Prepare. Real connections keep it prepared until
// it is closed, so they hold no more than they would under database/sql alone.
type text struct {
	query  string
	open   int          // its stmts; guarded by texts.mu
	bound  atomic.Int32 // the connections that have it
	closed atomic.Bool
}

// texts lets a sql.Stmt find its text on each virtual connection that it meets.
// database/sql shows only the SQL then, so it gets the latest with that SQL,
// which is no older than its own.
type texts struct {
	mu     sync.Mutex
	latest map[string]*text
}

// closedTexts counts those that were closed while some connection had them. A
// connection can serve several handles.
var closedTexts atomic.Uint64

func (ts *texts) open(query string, entry stack.Entry) *text {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t := ts.latest[query]
	if t == nil || entry != stack.Stmt {
		t = &text{query: query}
	}
	// One of a transaction or a pinned connection may have state, as lib/pq's COPY does.
	if entry == stack.Prepare || entry == stack.Stmt {
		if ts.latest == nil {
			ts.latest = map[string]*text{}
		}
		ts.latest[query] = t
	}
	t.open++
	return t
}

func (ts *texts) close(t *text) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if t.open--; t.open == 0 {
		t.closed.Store(true)
		if ts.latest[t.query] == t {
			delete(ts.latest, t.query)
		}
	}
}

// binding is a text prepared on one real connection.
type binding struct {
	real driver.Stmt
	busy bool // it has a result open
}

// stmt outlives the lease under which it was prepared.
type stmt struct {
	conn *conn
	text *text
}

// Prepare implements driver.Conn.
func (v *conn) Prepare(query string) (driver.Stmt, error) {
	return v.PrepareContext(context.Background(), query)
}

// PrepareContext implements driver.ConnPrepareContext.
func (v *conn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	c, err := v.beginLocked(ctx, query)
	if err != nil {
		return nil, err
	}
	defer c.grace.End() // in case of a panic
	entry := stack.Entered()
	v.prepared = v.prepared || entry != stack.Call
	s := &stmt{conn: v, text: v.db.texts.open(query, entry)}
	_, err = s.bindLocked(c.ctx)
	if err = v.endTryLocked(c, err); err != nil {
		v.db.texts.close(s.text)
		return nil, err
	}
	return s, nil
}

func (s *stmt) bindLocked(ctx context.Context) (*binding, error) {
	r := s.conn.real
	if b := r.bound[s.text]; b != nil {
		return b, nil
	}
	real, err := sqlcall.Prepare(ctx, r.Driver, s.text.query)
	if err != nil {
		return nil, err
	}
	if r.bound == nil {
		r.bound = map[*text]*binding{}
	}
	// MySQL runs a statement in the database, and under the modes, that it was prepared in.
	s.conn.forgets = s.conn.forgets || r.Dialect().Database == dialect.MySQL && r.WillUndo()
	s.text.bound.Add(1)
	r.bound[s.text] = &binding{real: real}
	return r.bound[s.text], nil
}

// Self lets realOf find r inside a source's link.
func (r *Real) Self() *Real { return r }

func realOf(c *conns.Conn) *Real { return c.Link().(interface{ Self() *Real }).Self() }

// sweep closes what the real connection has prepared for closed and dropped texts, or for all.
func (r *Real) sweep(all bool, dropped ...*text) {
	closed := closedTexts.Load()
	if r.swept == closed && !all && len(dropped) == 0 {
		return
	}
	r.swept = closed
	defer r.CutAfter(unbindTimeout)()
	for t, b := range r.bound {
		if all || t.closed.Load() || slices.Contains(dropped, t) {
			delete(r.bound, t)
			t.bound.Add(-1)
			_ = b.real.Close() // a failure that matters shows at the next call
		}
	}
}

// CloseDriver closes the driver's connection. A server forgets its statements,
// but SQLite would stay open for them.
func (r *Real) CloseDriver() {
	for _, b := range r.bound {
		if r.Dialect().Database == "" || r.Dialect().Database == dialect.SQLite {
			_ = b.real.Close() // as database/sql does
		}
	}
	_ = r.Driver.Close() // it is closed, error or not
}

// Close closes the real statement on this connection and on the idle ones, as
// database/sql does. Those in use close it when they come back.
func (s *stmt) Close() (err error) {
	v, t := s.conn, s.text
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.db.texts.close(t); !t.closed.Load() {
		// Either its sql.Stmt is closing or v is. Only another use of v will show which.
		v.dropped = append(v.dropped, t)
		return nil
	}
	if r := v.real; r != nil && v.usableLocked() == nil && r.bound[t] != nil && !r.bound[t].busy {
		real := r.bound[t].real
		delete(r.bound, t)
		t.bound.Add(-1)
		err = v.endLocked(v.sendLocked(context.Background(), time.Time{}), real.Close())
	}
	if t.bound.Load() > 0 {
		closedTexts.Add(1)
		v.db.opts.Pool.Visit(func(c *conns.Conn) bool { return realOf(c).bound[t] != nil }, func(c *conns.Conn) { realOf(c).sweep(false) })
	}
	return err
}

// NumInput and CheckNamedValue leave the arguments to the real statement, which
// may have yet to be prepared, under the context of the call.
func (*stmt) NumInput() int                            { return -1 }
func (*stmt) CheckNamedValue(*driver.NamedValue) error { return nil }

var errNoContext = errors.New("poolgate: use ExecContext or QueryContext on a driver.Stmt")

func (*stmt) Exec([]driver.Value) (driver.Result, error) { return nil, errNoContext }
func (*stmt) Query([]driver.Value) (driver.Rows, error)  { return nil, errNoContext }

// beginLocked starts a call, and returns the real statement for it. If that is
// in use, the binding is nil and the statement is the caller's to close.
func (s *stmt) beginLocked(ctx context.Context, args []driver.NamedValue) (c call, real driver.Stmt, b *binding, err error) {
	v := s.conn
	if err = v.declareLocked(ctx, s.text.query, args); err != nil {
		return c, nil, nil, err
	}
	if c, err = v.beginLocked(ctx, s.text.query); err != nil {
		return c, nil, nil, err
	}
	if b, err = s.bindLocked(c.ctx); err == nil {
		if real = b.real; b.busy {
			b = nil
			real, err = sqlcall.Prepare(c.ctx, v.real.Driver, s.text.query)
		}
	}
	if err != nil {
		return c, nil, nil, v.endTryLocked(c, err)
	}
	v.beforeLocked(&c, s.text.query, args)
	return c, real, b, nil
}

func (s *stmt) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	v := s.conn
	v.mu.Lock()
	defer v.mu.Unlock()
	c, real, b, err := s.beginLocked(ctx, args)
	if err != nil {
		return nil, err
	}
	returned := false
	defer func() {
		// If it prepared the statement for one Exec, database/sql gets over a panic.
		if c.grace.End(); !returned && v.lease.Entry() == stack.Stmt {
			v.rescueLocked(&returned)
		}
	}()
	result, err := sqlcall.ExecStmt(c.ctx, v.real.Driver, real, args)
	if returned = true; b == nil {
		_ = real.Close() // as database/sql does
	}
	if err = v.endWriteLocked(c, err); err == nil {
		err = v.checkLoneLocked()
	}
	return result, err
}

func (s *stmt) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	v := s.conn
	v.mu.Lock()
	defer v.mu.Unlock()
	c, real, b, err := s.beginLocked(ctx, args)
	if err != nil {
		return nil, err
	}
	returned := false
	defer v.rescueLocked(&returned)
	rs := &rows{call: c, binding: b}
	rs.real, err = sqlcall.QueryStmt(c.ctx, v.real.Driver, real, args)
	switch returned = true; {
	case b != nil:
		b.busy = err == nil
	case err == nil:
		rs.temporary = real
	default:
		_ = real.Close() // as database/sql does
	}
	return v.openLocked(rs, err)
}
