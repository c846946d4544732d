package sqlgate

import (
	"context"
	"database/sql/driver"
	"errors"
	"log/slog"
	"reflect"
	"strconv"
	"time"

	"github.com/poolgate/poolgate/internal/conns"
	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/dsn"
	"github.com/poolgate/poolgate/internal/hook"
	"github.com/poolgate/poolgate/internal/peek"
	"github.com/poolgate/poolgate/internal/virtual"
)

// source dials a driver's connections and keeps the idle ones.
type source struct {
	connector driver.Connector
	pool      *conns.Pool
	db        *virtual.DB
	idle      conns.Stack
}

// link is one real connection.
type link struct {
	virtual.Real
	source *source
	kill   dialect.Killer
	used   bool
}

func (s *source) Dial(ctx context.Context, c *conns.Conn) error {
	driverConn, err := s.connector.Connect(ctx)
	if err != nil {
		return dsn.Unquote(err)
	}
	socket, packages := peek.Conn(driverConn)
	d := dialect.Of(packages...)
	l := &link{source: s}
	l.Conn, l.Driver, l.Alive = c, driverConn, liveness(driverConn)
	if execer, ok := driverConn.(driver.ExecerContext); ok {
		if err := l.mark(ctx, d, execer); err != nil {
			return errors.Join(err, driverConn.Close())
		}
	}
	if err := l.identify(ctx, d); err != nil {
		return errors.Join(err, driverConn.Close())
	}
	c.Attach(l, d, socket)
	return nil
}

// identify finds the session's id. A server that will not say is no reason to
// fail the dial.
func (l *link) identify(ctx context.Context, d *dialect.Dialect) error {
	if d.IDQuery == "" {
		l.Identify(peek.PID(l.Driver))
		l.SetCancelKey(peek.SecretKey(l.Driver))
		return nil
	}
	text, err := virtual.Ask(ctx, l.Driver, d.IDQuery)
	if err != nil && (ctx.Err() != nil || !l.Alive()) {
		return err
	}
	if id, err := strconv.ParseUint(text, 10, 64); err == nil {
		l.Identify(id)
	}
	return nil
}

// mark makes a new session recognisable on the server.
func (l *link) mark(ctx context.Context, d *dialect.Dialect, execer driver.ExecerContext) (err error) {
	if d.Mark != nil {
		if l.kill, err = d.Mark(ctx, execer); err != nil && (ctx.Err() != nil || !l.Alive()) {
			return err
		} else if err != nil {
			l.Pool().Warn("mark", "poolgate: the server refused GET_LOCK, so abandoned statements cannot be stopped", slog.Any("error", err))
		}
	}
	return l.Label(d, func(statement string) error {
		_, err := execer.ExecContext(ctx, statement, nil)
		return err
	})
}

// liveness finds the driver's way to say whether a connection works.
func liveness(c driver.Conn) func() bool {
	if validator, ok := c.(driver.Validator); ok {
		return validator.IsValid
	}
	// pgx's has no IsValid, but shows its *pgx.Conn.
	if get := reflect.ValueOf(c).MethodByName("Conn"); get.IsValid() && get.Type().NumIn() == 0 && get.Type().NumOut() == 1 {
		if inner, ok := get.Call(nil)[0].Interface().(interface{ IsClosed() bool }); ok {
			return func() bool { return !inner.IsClosed() }
		}
	}
	return func() bool { return true }
}

func (s *source) Get(ctx context.Context, lease hook.Lease) (*virtual.Real, error) {
	ticket := conns.Ticket{Lease: lease}
	for {
		c, err := s.idle.Take(ctx, s.pool, &ticket)
		if err != nil {
			return nil, err
		}
		if l, _ := c.Link().(*link); l.reset(ctx) {
			l.Lend(&ticket, hook.InSQL)
			return &l.Real, nil
		}
	}
}

// reset runs the driver's own check before reuse, which may be a user's hook.
func (l *link) reset(ctx context.Context) bool {
	resetter, ok := l.Driver.(driver.SessionResetter)
	if !ok {
		return true
	}
	if !l.used {
		l.used = true
		return true
	}
	if !errors.Is(resetter.ResetSession(ctx), driver.ErrBadConn) {
		return true
	}
	l.Lost()
	return false
}

func (s *source) Put(r *virtual.Real) {
	if !r.Put() && r.Seized() {
		s.Dispose(r)
	}
}

func (*source) Dispose(r *virtual.Real) { _ = r.Driver.Close() } // its socket is closed

func (s *source) Withdraw(pick func(*conns.Conn) bool) { s.idle.Withdraw(pick) }

func (s *source) Tend() { s.db.Tend() }

func (s *source) Close() {
	for _, c := range s.idle.Close() {
		c.Dismiss()
	}
}

func (l *link) Store() {
	if !l.source.idle.Push(l.Conn) {
		l.Dismiss()
	}
}

func (l *link) Stale(_ context.Context, idle time.Duration) bool {
	return idle > conns.StaleAfter && l.Dialect().Remote
}

func (l *link) Ping(ctx context.Context) error {
	if pinger, ok := l.Driver.(driver.Pinger); ok {
		return pinger.Ping(ctx)
	}
	return nil
}

func (l *link) ReadOnly(ctx context.Context) (bool, error) {
	answer, err := virtual.Ask(ctx, l.Driver, l.Dialect().ReadOnlyQuery)
	return answer == "1", err
}

func (l *link) Close(ctx context.Context) {
	if l.kill != nil && l.source.pool.Enforcing() && (l.Cause() != nil || l.Lease() != nil && !l.Alive()) {
		// A session that lost its socket in use may still be running its
		// statement, though more likely the server is down.
		killed := make(chan struct{})
		go func() {
			defer close(killed)
			l.source.pool.Kill(ctx, l.kill, l.Cause() != nil)
		}()
		defer func() { <-killed }()
	}
	l.CloseWith(ctx, func() { _ = l.Driver.Close() }) // it is closed, error or not
}
