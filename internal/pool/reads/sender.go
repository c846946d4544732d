// Package reads sends short reads through pgx, each in a read-only transaction.
//
// Every read asks the gate for a lease. One that gets it at once runs alone, on its
// caller's goroutine (lone.go). One that gets it after a wait takes other waiters
// along (seat.go), and a goroutine sends them all in one round trip (group.go). The
// gate's queue is the only queue, and the package has no lock that all reads share.
package reads

import (
	"context"
	"runtime"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"github.com/poolgate/poolgate/internal/gate"
)

// Source is the pool that the reads use.
type Source interface {
	// Admit waits at the gate, on the caller's goroutine.
	Admit(ctx context.Context, sql string, args []any) (*gate.Lease, error)
	// AdmitRider does the same for a read that may be grouped.
	AdmitRider(ctx context.Context) (*gate.Lease, error)
	// Connect gets the connection of a lease. On an error the lease is released.
	Connect(ctx context.Context, lease *gate.Lease) (Conn, error)
}

// Conn is a connection, from Connect until Release.
type Conn interface {
	Session() *Session
	// Tracer returns the user's, or nil.
	Tracer() pgx.QueryTracer
	// Begin returns the context for a read that has the connection to itself.
	Begin(ctx context.Context, sql string, args []any) context.Context
	// Failed tells the pool of an error. cut means that the work's context had ended.
	Failed(err error, cut bool)
	Release()
}

// Sender sends the reads of one pool. It is safe for concurrent use.
type Sender struct {
	source   Source
	grouping atomic.Bool
	profiles profiles
	trip     roundTrip
	groups   atomic.Int32 // under way
}

// NewSender returns a sender, which runs every read alone unless grouping is set.
func NewSender(source Source, grouping bool) *Sender {
	s := &Sender{source: source}
	s.grouping.Store(grouping)
	return s
}

// Query runs a read. Any error is that of the rows.
func (s *Sender) Query(ctx context.Context, sql string, args []any) pgx.Rows {
	r := newRead(ctx, sql, args)
	r.profile = s.profiles.of(sql)
	if s.grouping.Load() && r.keepsItsText() && r.profile.mayRide() && !r.profile.overdue(s.trip.get()) {
		if rows := s.ride(&r); rows != nil {
			return rows
		}
		r.profile.again.Add(1)
		defer r.profile.again.Add(-1)
	}
	lease, err := s.source.Admit(ctx, sql, args)
	if err != nil {
		return failedRows(err)
	}
	conn, err := s.source.Connect(ctx, lease)
	if err != nil {
		return failedRows(err)
	}
	return s.runAlone(conn, &r)
}

// ride runs a read that may be grouped. It returns nil if a group has handed it back.
func (s *Sender) ride(r *read) pgx.Rows {
	own := newSeat(r)
	lease, err := s.source.AdmitRider(own)
	if err != nil {
		return failedRows(err)
	}
	if lease.Carried() {
		return own.await(lease)
	}
	conn, err := s.source.Connect(r.ctx, lease)
	if err != nil {
		return failedRows(err)
	}
	if !lease.Waited() || !s.grouping.Load() {
		return s.runAlone(conn, r)
	}
	// Callers that a group has just answered may be ready to ask again. If the cores are full, they get
	// their turn first, which makes groups a third larger. With a core to spare this takes no time.
	if s.groups.Load() > 0 {
		runtime.Gosched()
	}
	seats := own.gather(lease, conn.Session())
	if seats == nil {
		return s.runAlone(conn, r)
	}
	g := &group{sender: s, conn: conn, session: conn.Session(), seats: seats}
	s.groups.Add(1)
	go g.run()
	return own.await(lease)
}
