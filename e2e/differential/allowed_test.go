package differential

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/poolgate/poolgate"
)

// This file holds every way in which a gated pool may differ from a bare one.
// Two more need no code: programs never read the counters of Stats and Stat,
// and they look at Conn.Raw's argument only through sqlgate.Raw.

// allowRefusal turns the refusal of a wait for a full pool into the error that
// a bare pool gives. It may come early, but must match the context's error,
// unless the caller itself holds every connection.
func allowRefusal(err, ofContext error, holdsAll bool) error {
	r, ok := errors.AsType[*poolgate.Refusal](err)
	if ok && (errors.Is(err, ofContext) || holdsAll && r.Reason == poolgate.ReasonDeadlock) {
		return ofContext
	}
	return err
}

// allowGrace is for a ROLLBACK whose context has ended. In enforce mode it is
// still sent, so it succeeds and keeps its session. The other half of the
// grace, a statement that ends just after its context, is a race on a bare pool
// too.
func (s *side) allowGrace() {
	if s.mode == poolgate.Enforce {
		s.unpredictable()
	}
}

// allowedSetting is what the next holder finds of a session setting that the
// last one changed. A bare pool leaks it. A gated pool undoes it, except in a
// pool of one, where programs count on having a single session.
func (s *side) allowedSetting(changed, original string) string {
	if s.gate != nil && s.size > 1 && (s.limit > 1 || s.kind == pgxDB) {
		return original
	}
	return changed
}

// allowCapture reports whether a lone BEGIN or "set autocommit = 0" may swallow
// another caller's write. A bare pool loses that write.
func (s *side) allowCapture() bool { return s.gate == nil }

// allowRerun reports whether a statement may be sent again after its reply was
// lost. Bare lib/pq does that, and so can double a write.
func (s *side) allowRerun() bool { return s.gate == nil && s.kind == libpq }

// allowAfterDeadlock reports whether a MySQL transaction may go on after a
// deadlock has rolled it back. A bare one commits each later statement alone.
func (s *side) allowAfterDeadlock() bool { return s.gate == nil }

// allowKill is for a MySQL statement whose caller has left. A bare pool lets it
// run on, and perhaps commit, so the test kills it. A gated pool must do that
// itself, for which it may open one more session.
func (s *side) allowKill() {
	if s.dialect != mariadb {
		return
	}
	if s.gate == nil {
		s.db.kill(mariadb.stalled)
	}
}

// spare counts that session, which the gate declares.
func (s *side) spare() int {
	if s.gate == nil || s.dialect != mariadb {
		return 0
	}
	return s.gate.Stats().Conns.Control
}

// allowControlDial reports whether a hook was called to open that one session,
// which belongs to no caller.
func (s *side) allowControlDial(ctx context.Context) bool {
	return s.dialect == mariadb && ctx.Value(callKey{}) == nil
}

// allowFreeing is for a connection that the bare pool has leaked in a panic.
// The gated pool may free it, so the program ends here.
func (s *side) allowFreeing() {
	s.leaked = true
	s.end()
}

// allowIdleDefault hides that a gated *sql.DB keeps MaxConns idle sessions by
// default, where a bare one keeps two.
func (s *side) allowIdleDefault() { s.sql.SetMaxIdleConns(s.size) }

// allowedIdle keeps a handle on a pgxpool from holding idle connections. A bare
// one would take them from every other user of the pool, which is why
// OpenDBFromPool sets none.
func (s *side) allowedIdle(n int) int {
	if s.kind == pgxDB {
		return min(n, 0)
	}
	return n
}

// allowSetterDelay is for a SetMaxIdleConns above the limit of SetMaxOpenConns.
// The gated pool reads setters ten times a second, and must see this one before
// the limit changes again.
func (s *side) allowSetterDelay(needed bool) {
	if needed && s.gate != nil {
		time.Sleep(250 * time.Millisecond)
	}
}

// allowShrinking is for SetMaxOpenConns while connections are in use. A bare
// pool stays above the new limit until they come back. A gated one keeps to it
// as far as it can, by closing idle ones.
func (c *call) allowShrinking() {
	c.releaseAll()
	c.shrinking()
}

// allowDiscard is for a connection that was called bad on pgxgate's DB. That
// closes it, as sql.Open's handle does, where OpenDBFromPool's would keep it.
// The Stmt of a Conn tries again, and so reports only that its Conn has closed.
func (c *call) allowDiscard() {
	got := func(err error) bool { return strings.Contains(strings.Join(c.results, ""), err.Error()) }
	if c.onlyDB() && (got(driver.ErrBadConn) || got(sql.ErrConnDone) && c.h.holder() != nil && !c.h.holder().closed) {
		c.unpredictable()
	}
}

// allowEitherFault is for a call with an odd argument or a trap, that is also in
// a failed transaction or out of time. pgx sees its arguments first only if the
// session has prepared the statement. That is a race once pgxpool has shuffled
// its sessions, and see allowKeptStmt.
func (c *call) allowEitherFault() {
	unknown := c.execMode == pgx.QueryExecModeCacheStatement && (c.shuffled && c.size > 1 || c.keptStmt)
	odd := len(c.args) == 1 || len(c.args) == 2 && c.args[1] != "plain" || c.fate == "trapped"
	if unknown && odd && (c.h.holder() != nil || c.ctx.Err() != nil) && strings.Contains(strings.Join(c.results, ""), "error=true") {
		c.results = []string{"an error"}
	}
}

// allowKeptStmt is for pgxgate's DB, which keeps a Stmt prepared, as sql.Open's
// handle does, where OpenDBFromPool's would not. Only preparing it again meets a
// context that has already ended, or a transaction that has failed. The kind
// "stdlib" compares these calls with sql.Open's.
func (c *call) allowKeptStmt(holder *handle) {
	_, prepared := c.h.v.(*sql.Stmt)
	switch {
	case !c.keptStmt || holder == nil:
	case holder.closed && prepared && strings.Contains(strings.Join(c.results, ""), "error=true"):
		c.results = []string{"an error"}
	case !holder.closed && (c.fate == "cancelled" || c.fate == "expired" || c.prepares):
		c.unpredictable()
	}
}
