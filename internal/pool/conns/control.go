package conns

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/gate/breaker"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/dsn"
)

const (
	controlIdleTime = time.Minute
	// One try at a kill. A control connection that has frozen is replaced by the next.
	killTimeout = time.Second
)

// control is the one connection outside the cap.
type control struct {
	connector *controlConnector
	way       rightOfWay

	mu     sync.Mutex
	db     *sql.DB
	closed bool
}

// paced keeps the users of the control connection from each dialing a database
// that is down. It also hides the connector's Close, which is its pool's to call.
type paced struct {
	driver.Connector

	mu      sync.Mutex
	breaker *breaker.Breaker
}

func (p *paced) Connect(ctx context.Context) (driver.Conn, error) {
	p.mu.Lock()
	round, pause := p.breaker.Round(), time.Until(p.breaker.RetryAt())
	p.mu.Unlock()
	if pause > 0 {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	var conn driver.Conn
	err := Guard(func() (err error) {
		conn, err = p.Connector.Connect(ctx)
		return err
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		p.breaker.Fail(time.Now(), round)
		return nil, dsn.Unquote(err)
	}
	p.breaker.Succeed(time.Now())
	return conn, nil
}

func (c *control) get() (*sql.DB, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, poolgate.ErrClosed
	}
	if c.db == nil {
		c.db = sql.OpenDB(c.connector)
		c.db.SetMaxOpenConns(1)
		c.db.SetConnMaxIdleTime(controlIdleTime)
	}
	return c.db, nil
}

func (c *control) open() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.db == nil {
		return 0
	}
	return c.db.Stats().OpenConnections
}

func (c *control) close() {
	c.mu.Lock()
	db := c.db
	c.closed = true
	c.mu.Unlock()
	if db != nil {
		_ = db.Close() // nobody is left to tell
	}
	c.connector.replace()
}

// Control returns the control connection of the oldest open pool on g, as a
// handle of one connection that bypasses the gate and runs the user's connect
// hooks. Kills share it, so statements on it must be short and have a
// deadline. It closes with its pool: ask for it at each use, and do not close it.
func Control(g *poolgate.Gate) (*sql.DB, error) {
	var oldest *Pool
	stateOf(g).eachPool(func(p *Pool) {
		if !p.closed && (oldest == nil || p.started < oldest.started) {
			oldest = p
		}
	})
	if oldest == nil {
		return nil, errors.New("poolgate: the gate has no open pool")
	}
	return oldest.control.get()
}

// Kill runs kill on the control connection once, or, if it is to insist, until
// it succeeds or ctx ends.
func (p *Pool) Kill(ctx context.Context, kill dialect.Killer, insist bool) {
	db, err := p.control.get()
	if err != nil {
		return
	}
	defer p.control.way.beginKill()()
	for timeout := killTimeout; ctx.Err() == nil; timeout = min(2*timeout, stopEffort) {
		try, cancel := context.WithTimeout(ctx, timeout)
		err := kill(try, db)
		cancel()
		if err == nil || ctx.Err() != nil || !insist {
			return
		}
		p.Warn("kill", "poolgate: cannot stop an abandoned statement through the control connection", slog.Any("error", err))
		select {
		case <-ctx.Done():
		case <-time.After(timeout / 10):
		}
	}
}
