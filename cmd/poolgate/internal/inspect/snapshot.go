// Package inspect samples the three places where a request can queue: poolgate
// instances, PgBouncer and the database. It is for the command only.
//
// Statements are redacted as they are read. Other text comes from the servers'
// users: print it through [Table] or adminclient.Printable.
package inspect

import (
	"errors"
	"slices"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/adminclient"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/activity"
)

// FormatVersion is that of the commands' JSON. Later releases only add keys.
const FormatVersion = 1

// Seconds is a duration in JSON.
type Seconds = adminapi.Seconds

// Snapshot is one look at every source. A source that gave no answer is left
// out, and named in Unseen.
type Snapshot struct {
	Instances []*Instance
	Poolers   []*Pooler
	Server    *Server
	// TurnedAway is true if the server had no slot for our own connection.
	TurnedAway bool
	// Silent counts the sources that gave no answer.
	Silent int
	// Unseen says what could not be seen, and how to change that.
	Unseen []string
}

// Empty reports whether nothing at all was learned.
func (s *Snapshot) Empty() bool {
	return s.Server == nil && len(s.Instances)+len(s.Poolers) == 0 && !s.TurnedAway
}

// Unanswered is not nil if a source gave no answer.
func (s *Snapshot) Unanswered() error {
	if s.Silent == 0 {
		return nil
	}
	return errors.New(Count(s.Silent, "source") + " gave no answer")
}

// Backends returns the server's client sessions, if it answered.
func (s *Snapshot) Backends() []*Backend {
	if s.Server == nil {
		return nil
	}
	return s.Server.Backends
}

// Locks returns the server's root blockers, if it answered.
func (s *Snapshot) Locks() []*Lock {
	if s.Server == nil {
		return nil
	}
	return s.Server.Locks
}

// Instance is a process that uses poolgate.
type Instance struct {
	Client *adminclient.Client
	adminapi.Status

	namesake bool
}

// Name is the instance's own name, and its address if another has that name too.
func (i *Instance) Name() string {
	if i.namesake {
		return i.Instance + "@" + i.Client.Name
	}
	return i.Instance
}

// Server is PostgreSQL, MySQL or MariaDB.
type Server struct {
	Product, Version, Addr string
	// Database is that of our own connection. On MySQL it may be empty.
	Database                            string
	MaxConnections, Reserved, UserLimit int
	// Connections and Backends leave out our own.
	Connections int
	Backends    []*Backend
	// Locks is the root blockers, worst first.
	Locks  []*Lock
	Totals Totals
	// UnreadWaits is how many of the Running backends wait for a row lock, where
	// there are too many to read.
	UnreadWaits int
	// MayCancel and MayUseReserved are our role's rights over other roles'
	// sessions and over the slots kept for administrators.
	MayCancel, MayUseReserved bool
	// Pooled is true if our connection passes through a pooler, and Prepared
	// then counts the statements that others have left on the backend we got.
	Pooled   bool
	Prepared int

	at     time.Time
	login  int // totals compare only within one login
	unseen []string
}

// IsPostgres tells PostgreSQL from MySQL and MariaDB.
func (s *Server) IsPostgres() bool { return s.Product == productPostgres }

// Slots is how many connections ordinary roles may have.
func (s *Server) Slots() int { return s.MaxConnections - s.Reserved }

// Count returns how many backends are in one of the states.
func (s *Server) Count(states ...State) (n int) {
	for _, b := range s.Backends {
		if b.Is(states...) {
			n++
		}
	}
	return n
}

// Waiting returns how many backends wait for a lock.
func (s *Server) Waiting() int { return s.Count(Locked) + s.UnreadWaits }

// Totals are a server's counters, without our own work.
type Totals struct {
	Connects float64
	// Completed is commits on PostgreSQL, and statements on MySQL.
	Completed          float64
	Commits, Rollbacks float64
	// Conflicts is deadlocks, and on MySQL also lock timeouts.
	Conflicts float64
	// Refused is connections over the limit. PostgreSQL does not count them.
	Refused float64
	// Spills is sorts and temporary tables that went to disk, and DiskReads
	// pages that were not in the server's cache.
	Spills, DiskReads float64
}

// State is what a backend is doing.
type State = activity.State

// The states of a backend.
const (
	Running  = activity.Running
	Locked   = activity.Locked
	IdleInTx = activity.IdleInTx
	Aborted  = activity.Aborted
	Idle     = activity.Idle
	Hidden   = activity.Hidden
)

// Backend is one session on the server.
type Backend struct {
	ID uint64 `json:"id"`
	// Ref names the session together with its statement, and its transaction or session lock.
	Ref         string `json:"ref,omitempty"`
	User        string `json:"user"`
	Database    string `json:"database"`
	Application string `json:"application,omitempty"`
	Client      string `json:"client"`
	// Pooled is true for PgBouncer's backends. Client is then PgBouncer's own
	// client, while it has one.
	Pooled    bool `json:"pooled,omitempty"`
	Superuser bool `json:"-"`
	// Internal names the server's own kind of worker, and is empty for a client.
	Internal string `json:"internal,omitempty"`

	State State `json:"state"`
	// Wait is the lock or event that it waits for.
	Wait    string  `json:"wait,omitempty"`
	InState Seconds `json:"state_seconds"`
	InTx    Seconds `json:"transaction_seconds"`
	// Query is the present or last statement, without its values.
	Query  string  `json:"query"`
	Holder *Holder `json:"holder,omitempty"`
	// Digest is equal for statements whose text is, values included. It is zero
	// where values are bound apart from the text.
	Digest uint64 `json:"-"`

	// Unseen is set on the stand-in for a holder that cannot be seen, and says why.
	Unseen string `json:"unseen,omitempty"`

	session, tx, statement string
	at                     time.Time

	// These are explained in activity.Session.
	blockers                      []uint64
	whyUnseen, wants              string
	holds                         []string
	barrier, keepsLocks, txUnread bool

	// contested is one of holds that another wants.
	contested string
}

func backendsOf(sessions []*activity.Session) []*Backend {
	backends := make([]*Backend, len(sessions))
	for i, s := range sessions {
		backends[i] = &Backend{
			ID: s.ID, User: s.User, Database: s.Database, Application: s.Application, Client: s.Client, Superuser: s.Superuser, Internal: s.Internal,
			State: s.State, Wait: s.Wait, InState: adminapi.SecondsOf(s.InState), InTx: adminapi.SecondsOf(s.InTx), Query: s.Query,
			session: s.Login, tx: s.Tx, statement: s.Statement, blockers: s.Blockers, whyUnseen: s.WhyUnseen, barrier: s.Barrier,
			wants: s.Wants, holds: s.Holds, keepsLocks: s.KeepsLocks, txUnread: s.TxUnread,
		}
	}
	return backends
}

// Is reports whether the backend is in one of the states.
func (b *Backend) Is(states ...State) bool { return slices.Contains(states, b.State) }

// WaitsForName reports whether the backend waits for an advisory or named lock,
// as a standby does for as long as its leader is well.
func (b *Backend) WaitsForName() bool { return b.State == Locked && gate.NamedLock(b.Wait) }

// Holder is the lease that has a backend.
type Holder struct {
	Instance string `json:"instance"`
	adminapi.Holder
	// Probable is true if only the session's id matches, as behind NAT. Another
	// server's session could have the same id.
	Probable bool `json:"probable,omitempty"`
}

// Memory is in bytes. Zero means unknown.
type Memory struct {
	Free uint64
	// PerBackend is what a session now takes on average, and PerStatement what
	// its settings let one sort or join add.
	PerBackend, PerStatement uint64
}
