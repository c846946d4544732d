package conns

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/peek"
	"github.com/poolgate/poolgate/internal/pool/sqlcall"
)

// controlConnector has each control connection end the sessions of those before it.
// One that was given up behind a dead network would otherwise stay on the server
// for hours. A pooler's clients cannot be ended, so it waits for those instead.
// It connects one at a time.
type controlConnector struct {
	driver.Connector
	pool *Pool

	queued atomic.Int32 // replaced clients that a pooler has not let go

	mu       sync.Mutex
	sessions []predecessor // oldest first
	pooler   tap           // of the latest connection, if that is a pooler's client
}

type predecessor struct {
	kill     dialect.Killer
	replaced time.Time // zero until the next dial begins
}

// replace notes that the latest connection is given up, and returns the
// sessions that may be left.
func (s *controlConnector) replace() []predecessor {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := len(s.sessions) - 1; last >= 0 && s.sessions[last].replaced.IsZero() {
		s.sessions[last].replaced = time.Now()
	}
	if pooler := s.pooler; pooler.file != nil {
		s.pooler = tap{}
		s.queued.Add(1)
		go func() {
			defer s.queued.Add(-1)
			pooler.awaitPooler(s.pool.stopCtx)
		}()
	}
	return slices.Clone(s.sessions)
}

func (s *controlConnector) Connect(ctx context.Context) (driver.Conn, error) {
	earlier := s.replace()
	// One such client may be behind a dead network. Two mean that the pooler has a queue: see Conn.writeOff.
	for s.queued.Load() > 1 {
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(tick):
		}
	}
	conn, err := s.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	inside := peek.Conn(conn)
	d, own := dialect.Of(inside.Packages...), sqlcall.Session{Conn: conn}
	if d.Pooled(inside.PID()) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.pool.stopCtx.Err() == nil {
			s.pooler.open(inside.Socket)
		}
		return conn, nil
	}
	if !d.Remote {
		return conn, nil
	}
	// A server that refuses either step still gets its control connection.
	var left []predecessor
	if kill, err := d.MarkControl(ctx, own, s.pool.Peer(inside)); err == nil && kill != nil {
		left = append(left, predecessor{kill: kill})
	}
	for _, old := range earlier {
		if old.kill(ctx, direct{own}) != nil && ctx.Err() != nil {
			left = slices.Insert(left, 0, old)
		}
	}
	s.mu.Lock()
	s.sessions = left
	s.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// writtenOff counts the replaced sessions that may be alive, for as long as a
// pool counts its own.
func (s *controlConnector) writtenOff() (n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, old := range s.sessions {
		if !old.replaced.IsZero() && time.Since(old.replaced) < stopEffort {
			n++
		}
	}
	return n + int(s.queued.Load())
}

// direct is a dialect.Execer on a connection that database/sql does not have yet.
type direct struct{ session dialect.Session }

func (d direct) ExecContext(ctx context.Context, query string, _ ...any) (sql.Result, error) {
	return driver.ResultNoRows, d.session.Exec(ctx, query)
}

// Peer describes a new connection to its dialect.
func (p *Pool) Peer(inside peek.Inside) dialect.Peer {
	peer := dialect.Peer{PID: inside.PID(), Server: inside.Server(), Multiplexed: p.policy.Load().multiplexed}
	if inside.Socket != nil {
		peer.Local = fmt.Sprint(inside.Socket.LocalAddr())
	}
	return peer
}
