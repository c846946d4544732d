package pgxgate

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/multitracer"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/hook"
	"github.com/poolgate/poolgate/internal/virtual"
)

// reported lists the settings whose changes PostgreSQL announces, the likeliest
// first. search_path is among them from version 18.
var reported = [...]string{
	"TimeZone", "search_path", "application_name", "client_encoding", "DateStyle", "IntervalStyle",
	"default_transaction_read_only", "session_authorization", "standard_conforming_strings",
}

// link is one connection of the pgxpool. It implements conns.Link.
type link struct {
	virtual.Real
	engine  *engine
	tracers *multitracer.Tracer
	conn    *pgx.Conn
	once    sync.Once

	// Used during the dial.
	dialCtx      context.Context
	adopted      *conns.Attempt
	buildHandler func(*pgconn.PgConn) ctxwatch.Handler

	// Used by whoever has the connection out of the pgxpool.
	held      *pgxpool.Conn // set while that is the engine or its *sql.DB
	fresh     bool          // still held by the stdlib connection that dialed it
	storing   bool          // the engine is putting it back, which is no release
	skipHook  bool
	forSQL    bool
	passUntil time.Time  // set while it may go to the next caller directly
	lease     hook.Lease // of a holder that came through Pgx()
	statement statement
	abandoned bool
	settings  [len(reported)]string

	lent       atomic.Int64 // when it went to such a holder, by hijacks.clock; or 0
	inSQL      atomic.Bool  // that holder has a statement under way
	inTx       atomic.Bool
	socketGone atomic.Bool
}

func (l *link) Stale(ctx context.Context, idle time.Duration) bool {
	return l.engine.userShouldPing(ctx, pgxpool.ShouldPingParams{Conn: l.conn, IdleDuration: idle})
}

func (l *link) Ping(ctx context.Context) error { return l.conn.Ping(ctx) }

func (l *link) ReadOnly(ctx context.Context) (bool, error) {
	results, err := l.conn.PgConn().Exec(ctx, l.Dialect().ReadOnlyQuery).ReadAll()
	return err == nil && len(results) == 1 && len(results[0].Rows) == 1 && string(results[0].Rows[0][0]) == "1", err
}

// Store has nothing to do after a holder's release, which pgxpool completes itself.
func (l *link) Store() {
	if l.passUntil.IsZero() || !l.engine.passing.Push(l.Conn) {
		l.giveBack()
	}
}

// giveBack returns the connection to the pgxpool, unseen by the user's hooks.
func (l *link) giveBack() {
	if l.held != nil || l.fresh {
		l.storing = true
		l.release()
	}
}

// release returns the connection to the pgxpool as a holder does.
func (l *link) release() {
	if held := l.held; held != nil {
		l.held, l.passUntil = nil, time.Time{}
		held.Release()
	} else if l.fresh {
		l.fresh = false
		_ = l.Driver.Close() // only releases, and only this once
	}
}

// reusable is pgxpool's test of a connection that comes back.
func (l *link) reusable() bool {
	pg := l.conn.PgConn()
	return !pg.IsClosed() && !pg.IsBusy() && pg.TxStatus() == 'I'
}

func (l *link) Close(ctx context.Context) {
	if l.Seized() {
		l.CloseWith(ctx, nil)
		return
	}
	l.farewell()
	pg := l.conn.PgConn()
	if !pg.IsClosed() {
		if pg.IsBusy() {
			_ = pg.CancelRequest(ctx) // the close that follows ends it too, only later
		}
		l.CloseWith(ctx, func() { _ = l.conn.Close(context.Background()) })
	}
	// After a timeout pgx sends a cancel request, and reads until the backend is gone.
	select {
	case <-pg.CleanupDone():
	case <-ctx.Done():
		_ = pg.Conn().Close()
	}
	if l.held != nil && l.forSQL && l.Lease() != nil {
		l.engine.tracers.TraceRelease(l.engine.pool, pgxpool.TraceReleaseData{Conn: l.conn})
	}
	l.giveBack() // pgxpool destroys it
}

// farewell runs the user's BeforeClose, once.
func (l *link) farewell() { l.once.Do(func() { l.engine.userBeforeClose(l.conn) }) }

// compareSettings finds the changes that the server has announced. Unless a
// statement looked like one, it spends no more than two lookups on that.
func (l *link) compareSettings() {
	names := reported[:2]
	if l.SettingsNoted() {
		names = reported[:]
	}
	for i, name := range names {
		value := l.conn.PgConn().ParameterStatus(name)
		if changed := value != l.settings[i]; changed || value != "" && l.SettingsNoted() {
			l.ReportSetting(strings.ToLower(name), changed)
			l.settings[i] = value
		}
	}
}
