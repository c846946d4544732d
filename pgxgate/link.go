package pgxgate

import (
	"context"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/multitracer"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/reads"
	"github.com/poolgate/poolgate/internal/pool/virtual"
)

// reported lists the settings whose changes PostgreSQL announces. search_path
// is among them from version 18.
var reported = []string{
	"TimeZone", "search_path", "application_name", "client_encoding", "DateStyle", "IntervalStyle",
	"default_transaction_read_only", "session_authorization", "standard_conforming_strings",
}

// link is one connection of the pgxpool. It implements conns.Link.
type link struct {
	virtual.Real
	bridge  *bridge
	tracers *multitracer.Tracer
	conn    *pgx.Conn
	cancels bool // the user's context handler may send a cancel request

	// Used during the dial.
	dialCtx      context.Context
	adopted      func(error)
	buildHandler func(*pgconn.PgConn) ctxwatch.Handler

	// Used by whoever has the connection out of the pgxpool.
	held     *pgxpool.Conn // set while that is the bridge or its *sql.DB
	fresh    bool          // still held by the stdlib connection that dialed it
	storing  bool          // the bridge is putting it back, which is no release
	skipHook bool
	pinned   bool // it is among hijacks.pinned
	forSQL   bool
	began    string            // the statement that began the transaction, while inTx
	settings []string          // the values of reported when it was lent
	named    map[string]string // prepared statements that have effects
	reads    *reads.Session    // nil until Reads has used it

	attached   atomic.Pointer[pgx.Conn]    // conn, once the dial is over
	holder     atomic.Pointer[acquisition] // one that came through Pgx()
	statement  atomic.Pointer[statement]
	ping       atomic.Pointer[ping]
	inTx       atomic.Bool
	socketGone atomic.Bool
}

const customDataKey = "poolgate"

// linkOf returns nil for a connection that is not, or not yet, in this pool.
func (b *bridge) linkOf(conn *pgx.Conn) *link {
	if l, ok := conn.PgConn().CustomData()[customDataKey].(*link); ok && l.bridge == b {
		return l
	}
	return nil
}

func (l *link) Ping(ctx context.Context) error { return l.conn.Ping(ctx) }

func (l *link) Exec(ctx context.Context, statement string) error {
	return l.conn.PgConn().Exec(ctx, statement).Close()
}

func (l *link) Ask(ctx context.Context, query string) (row []string, err error) {
	results, err := l.conn.PgConn().Exec(ctx, query).ReadAll()
	if err == nil && len(results) > 0 && len(results[0].Rows) > 0 {
		for _, value := range results[0].Rows[0] {
			row = append(row, string(value))
		}
	}
	return row, err
}

// Store keeps the connection out of the pgxpool for as long as only the *sql.DB
// can want it and no hook would notice.
func (l *link) Store() {
	if l.bridge.shared.Load() || l.held == nil && !l.fresh {
		l.Put(l.giveBack)
	} else {
		l.Put(nil)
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
		l.held = nil
		held.Release()
	} else if l.fresh {
		l.fresh = false
		_ = l.Driver.Close() // only releases, and only this once
	}
}

func (l *link) Close() {
	l.stopPing()
	if hook := l.bridge.user.BeforeClose; hook != nil {
		hook(l.conn)
	}
	l.closeConn()
	l.giveBack() // pgxpool destroys it
}

func (l *link) closeConn() { _ = l.conn.Close(context.Background()) } // it is closed, error or not

// noteSettings and tidy find the changes that only the server's announcements
// show, if such a connection is to be closed.
func (l *link) noteSettings() {
	l.settings = l.settings[:0]
	if l.Pool().DiscardsChanged() {
		for _, name := range reported {
			l.settings = append(l.settings, l.conn.PgConn().ParameterStatus(name))
		}
	}
}

func (l *link) tidy(lease *gate.Lease) {
	for i, value := range l.settings {
		if l.conn.PgConn().ParameterStatus(reported[i]) != value {
			l.Changed(strings.ToLower(reported[i]))
		}
	}
	l.settings = l.settings[:0]
	l.Tidy(lease)
}
