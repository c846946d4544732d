package virtual

import (
	"context"
	"database/sql/driver"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/dialect"
)

// Closing a statement is a round trip that takes no context.
const unbindTimeout = 5 * time.Second

// text is the SQL of the open statements that share it. Real connections keep
// it prepared until the last of them is closed, so they hold no more than they
// would under database/sql alone.
type text struct {
	query  string
	open   int         // guarded by texts.mu
	bound  atomic.Bool // some connection has had it prepared
	closed atomic.Bool
}

type texts struct {
	mu      sync.Mutex
	byQuery map[string]*text
	closed  atomic.Uint64 // how many have been
}

func (ts *texts) open(query string) *text {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t := ts.byQuery[query]
	if t == nil {
		if ts.byQuery == nil {
			ts.byQuery = map[string]*text{}
		}
		t = &text{query: query}
		ts.byQuery[query] = t
	}
	t.open++
	return t
}

func (ts *texts) close(t *text) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if t.open--; t.open == 0 {
		ts.unshareLocked(t)
		t.closed.Store(true)
		if t.bound.Load() {
			ts.closed.Add(1)
		}
	}
}

func (ts *texts) unshareLocked(t *text) {
	if ts.byQuery[t.query] == t {
		delete(ts.byQuery, t.query)
	}
}

// unshare has the next Prepare of each text start afresh. MySQL runs a statement
// in the database that was in use when it was prepared.
func (ts *texts) unshare(bound map[*text]*binding) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	for t := range bound {
		ts.unshareLocked(t)
	}
}

// note has the next Prepare start afresh if err says that the schema has changed under t.
func (ts *texts) note(t *text, err error) {
	if err != nil && dialect.KindOf(err) == dialect.StalePlan {
		ts.mu.Lock()
		defer ts.mu.Unlock()
		ts.unshareLocked(t)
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
	// own was prepared inside a transaction, and is shared with nobody: it may
	// have state, as lib/pq's COPY does. It ends with the lease.
	own driver.Stmt
}

// Prepare implements driver.Conn.
func (v *conn) Prepare(query string) (driver.Stmt, error) {
	return v.PrepareContext(context.Background(), query)
}

// PrepareContext implements driver.ConnPrepareContext.
func (v *conn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	c, err := v.beginLocked(ctx)
	if err != nil {
		return nil, err
	}
	s := &stmt{conn: v, text: v.db.texts.open(query)}
	if v.tx == nil || v.real.bound[s.text] != nil {
		_, err = s.bindLocked(c.ctx)
	} else if s.own, err = prepare(c.ctx, v.real.Driver, query); err == nil {
		v.private = append(v.private, s)
	}
	if err = v.endLocked(c, err); err != nil {
		v.db.texts.close(s.text)
		return nil, err
	}
	return s, nil
}

func (s *stmt) bindLocked(ctx context.Context) (*binding, error) {
	r := s.conn.real
	if s.own != nil {
		return &binding{real: s.own}, nil
	}
	if b := r.bound[s.text]; b != nil {
		return b, nil
	}
	real, err := prepare(ctx, r.Driver, s.text.query)
	if err != nil {
		return nil, err
	}
	if r.bound == nil {
		r.bound = map[*text]*binding{}
	}
	s.text.bound.Store(true)
	r.bound[s.text] = &binding{real: real}
	return r.bound[s.text], nil
}

// unbindLocked closes what the real connection has prepared for statements
// that are closed, and for this lease alone.
func (v *conn) unbindLocked() {
	r := v.real
	var unused []driver.Stmt
	for _, s := range v.private {
		unused = append(unused, s.own)
	}
	r.swept = v.db.texts.closed.Load()
	for t, b := range r.bound {
		if t.closed.Load() {
			delete(r.bound, t)
			unused = append(unused, b.real)
		}
	}
	if len(unused) == 0 {
		return
	}
	_, w := r.Watch(context.Background(), time.Now().Add(unbindTimeout))
	defer w.End()
	for _, real := range unused {
		_ = real.Close() // a failure that matters shows in Alive
	}
}

// Close does no I/O without a lease: it may then run under database/sql's
// global lock.
func (s *stmt) Close() error {
	v := s.conn
	v.mu.Lock()
	defer v.mu.Unlock()
	v.db.texts.close(s.text)
	if v.real == nil || v.usableLocked() != nil {
		return nil
	}
	real := s.own
	if real != nil {
		s.own = nil
		v.private = slices.DeleteFunc(v.private, func(other *stmt) bool { return other == s })
	} else if b := v.real.bound[s.text]; b != nil && !b.busy && s.text.closed.Load() {
		real = b.real
		delete(v.real.bound, s.text)
	} else {
		return nil
	}
	ctx, by := context.Background(), time.Now().Add(unbindTimeout)
	if v.tx != nil && v.tx.ctx.Err() == nil {
		ctx, by = v.tx.ctx, time.Time{} // the end of a COPY may take long
	}
	c := v.watchLocked(ctx, by)
	return v.endLocked(c, real.Close())
}

// NumInput leaves the count to be checked against the real statement.
func (*stmt) NumInput() int { return -1 }

var errNoContext = errors.New("poolgate: use ExecContext or QueryContext on a driver.Stmt")

func (*stmt) Exec([]driver.Value) (driver.Result, error) { return nil, errNoContext }
func (*stmt) Query([]driver.Value) (driver.Rows, error)  { return nil, errNoContext }

func (s *stmt) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	v := s.conn
	v.mu.Lock()
	defer v.mu.Unlock()
	c, err := v.beginLocked(ctx)
	if err != nil {
		return nil, err
	}
	b, err := s.bindLocked(c.ctx)
	if err != nil {
		return nil, v.endLocked(c, err)
	}
	var result driver.Result
	if b.busy {
		result, err = exec(c.ctx, v.real.Driver, s.text.query, args)
	} else {
		result, err = execStmt(c.ctx, v.real.Driver, b.real, args)
	}
	v.noteSettingLocked(s.text.query, err)
	v.db.texts.note(s.text, err)
	return result, v.endWriteLocked(c, err)
}

func (s *stmt) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	v := s.conn
	v.mu.Lock()
	defer v.mu.Unlock()
	c, err := v.beginLocked(ctx)
	if err != nil {
		return nil, err
	}
	b, err := s.bindLocked(c.ctx)
	if err != nil {
		return nil, v.endLocked(c, err)
	}
	rs := &rows{call: c}
	if b.busy {
		rs.real, rs.temporary, err = Query(c.ctx, v.real.Driver, s.text.query, args)
	} else if rs.real, err = queryStmt(c.ctx, v.real.Driver, b.real, args); err == nil {
		rs.binding, b.busy = b, true
	}
	v.noteSettingLocked(s.text.query, err)
	v.db.texts.note(s.text, err)
	if err != nil {
		return nil, v.endWriteLocked(c, err)
	}
	return v.openLocked(rs), nil
}
