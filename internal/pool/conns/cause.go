package conns

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/activity"
	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// This file turns the server's list of sessions into the causes of stuck leases.

const (
	unseenPooled   = "which session runs it: a pooler or proxy hides that"
	unseenSession  = "its session: the server that the control connection reaches does not show it"
	unseenTxRights = "whether it waits for a row lock, and whose: that needs the PROCESS privilege"
	unseenStale    = "whether it waits for a row lock: InnoDB's list of transactions is out of date"

	// The server's times are rounded, and its clock is not ours.
	clockSlack = 2 * time.Second
)

// identifiable reports whether the session's id is the server's own.
func (c *Conn) identifiable() bool {
	return c.backend.ID != 0 && !c.pooled() && !c.pool.policy.Load().multiplexed
}

// survey is one look at the server.
type survey struct {
	*activity.Listing
	pool         *Pool
	byID         map[uint64]*activity.Session
	began, ended time.Duration
	// held is the leases that lasted throughout.
	held        map[*Conn]*gate.Lease
	application func(*activity.Session) string
	blockers    map[uint64]*gate.Blocker
}

// findCauses leaves out the suspects that have moved on, of which the server may be describing other work.
func (p *Pool) findCauses(ctx context.Context, suspects []suspect) map[gate.Stuck]gate.Cause {
	var look *survey
	var err error
	if slices.ContainsFunc(suspects, func(s suspect) bool { return s.conn.identifiable() }) {
		look, err = p.survey(ctx, suspects[0].conn.Dialect().Database)
	}
	causes, held := map[gate.Stuck]gate.Cause{}, p.held()
	for _, s := range suspects {
		cause := gate.Cause{Statement: s.conn.statementOf(s.Lease)}
		if held[s.conn] != s.Lease || !s.Still() {
			continue
		}
		switch {
		case !s.conn.identifiable():
			cause.Unseen = unseenPooled
		case look == nil:
			cause.Unseen = "the server's sessions: " + activity.Explain(err)
		default:
			look.explain(s, &cause)
		}
		cause.Statement = dialect.Redact(s.conn.Dialect().Database, cause.Statement)
		causes[s.Stuck] = cause
	}
	return causes
}

// postgresPrelude sets aside what connect hooks may have set. Under another role, our own sessions would be hidden.
const postgresPrelude = `select pg_catalog.set_config('search_path', 'pg_catalog', true), pg_catalog.set_config('role', 'none', true)`

func (p *Pool) survey(ctx context.Context, database dialect.Database) (_ *survey, err error) {
	look := &survey{pool: p, began: p.now(), held: p.held(), blockers: map[uint64]*gate.Blocker{}}
	if database == dialect.PostgreSQL {
		var rows []activity.Row
		rows, err = p.control.ask(ctx, postgresPrelude, activity.PostgresQuery)
		look.Listing, look.application = activity.OfPostgres(rows), func(s *activity.Session) string { return s.Application }
	} else {
		server := activity.MySQL{Unasked: true, Query: func(ctx context.Context, query string) ([]activity.Row, error) {
			return p.control.ask(ctx, "", query)
		}}
		if err = server.Identify(ctx); err == nil {
			look.Listing, err = server.Read(ctx)
		}
		look.application = func(s *activity.Session) string { return server.Application(ctx, s.ID) }
	}
	if err != nil {
		return nil, err
	}
	look.byID, look.ended = look.ByID(), p.now()
	after := p.held()
	maps.DeleteFunc(look.held, func(c *Conn, lease *gate.Lease) bool { return after[c] != lease })
	return look, nil
}

// sessionOf returns nil unless more than the id matches: that alone could be a
// stranger's, on another server or behind a pooler that was not recognised.
func (look *survey) sessionOf(c *Conn) *activity.Session {
	s := look.byID[c.backend.ID]
	switch {
	case s == nil || !c.identifiable():
	case s.Client != "" && (s.Client == c.backend.ClientAddr || s.Client == c.traits.Client):
		return s
	case s.Age > 0 && look.ended-s.Age >= c.dialed-clockSlack && look.began-s.Age <= c.born+clockSlack:
		return s // it logged in when c did
	}
	return nil
}

func (look *survey) explain(s suspect, cause *gate.Cause) {
	session := look.sessionOf(s.conn)
	switch {
	case session == nil:
		cause.Unseen = unseenSession
		return
	case session.State == activity.Hidden:
		cause.Unseen = activity.OtherRoles
		return
	case session.State != activity.Running && session.State != activity.Locked:
		cause.Unseen = "why no answer has come: the server shows the session as " + string(session.State)
		return
	}
	cause.Statement = cmp.Or(session.Query, cause.Statement)
	switch {
	case session.State == activity.Running && look.TxDenied:
		cause.Unseen = unseenTxRights
	case session.State == activity.Running:
		cause.Unseen = look.TxUnseen
	case session.InRowWait > session.InState+look.ended-look.began+clockSlack:
		cause.Unseen = unseenStale
	default:
		cause.Lock = session.Wait
		root, why := activity.Root(session, look.byID)
		if root == nil {
			cause.Unseen = "who holds the lock: " + why
			return
		}
		if cause.Blocker = look.blocker(root); root.State == activity.Hidden {
			cause.Unseen = activity.OtherRoles
		} else if root.TxUnread {
			cause.Unseen = look.TxUnseen
		}
	}
}

func (look *survey) blocker(root *activity.Session) *gate.Blocker {
	if b := look.blockers[root.ID]; b != nil {
		return b
	}
	b := &gate.Blocker{ID: root.ID, User: root.User, Application: cmp.Or(look.application(root), root.Internal), State: string(root.State), TxAge: root.InTx}
	for c, lease := range look.held {
		if look.sessionOf(c) == root {
			b.Operation, b.Site = lease.Operation(), lease.Site()
		}
	}
	look.blockers[root.ID] = b
	return b
}
