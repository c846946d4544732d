package conns

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/peek"
)

// succession has each control connection end the sessions of those before it,
// where the dialect can. One that was given up behind a dead network would
// otherwise stay on the server for hours. It connects one at a time.
type succession struct {
	driver.Connector

	mu       sync.Mutex
	sessions []session // oldest first
}

type session struct {
	kill     dialect.Killer
	replaced time.Time // zero until the next dial begins
}

func (s *succession) Connect(ctx context.Context) (driver.Conn, error) {
	s.mu.Lock()
	if last := len(s.sessions) - 1; last >= 0 && s.sessions[last].replaced.IsZero() {
		s.sessions[last].replaced = time.Now()
	}
	earlier := slices.Clone(s.sessions)
	s.mu.Unlock()

	conn, err := s.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	_, packages := peek.Conn(conn)
	execer, ok := conn.(driver.ExecerContext)
	mark := dialect.Of(packages...).Mark
	if !ok || mark == nil {
		return conn, nil
	}
	// A server that refuses either step still gets its control connection.
	var left []session
	if kill, err := mark(ctx, execer); err == nil {
		left = append(left, session{kill: kill})
	}
	for _, old := range earlier {
		if old.kill(ctx, direct{execer}) != nil && ctx.Err() != nil {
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
func (s *succession) writtenOff() (n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, old := range s.sessions {
		if !old.replaced.IsZero() && time.Since(old.replaced) < overtime {
			n++
		}
	}
	return n
}

// direct is a dialect.Execer on a connection that database/sql does not have yet.
type direct struct{ conn driver.ExecerContext }

func (d direct) ExecContext(ctx context.Context, query string, _ ...any) (sql.Result, error) {
	return d.conn.ExecContext(ctx, query, nil)
}
