package sqlgate

import (
	"context"
	"database/sql/driver"
	"errors"
	"log/slog"

	"github.com/poolgate/poolgate/internal/gate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/dsn"
	"github.com/poolgate/poolgate/internal/pool/peek"
	"github.com/poolgate/poolgate/internal/pool/sqlcall"
	"github.com/poolgate/poolgate/internal/pool/virtual"
)

// source dials a driver's connections. The pool keeps the idle ones.
type source struct {
	connector driver.Connector
	hooked    bool // the connector is the user's own
	pool      *conns.Pool
	db        *virtual.DB
}

// link is one real connection.
type link struct {
	virtual.Real
	dialect.Session
}

func (s *source) Dial(ctx context.Context, c *conns.Conn) error {
	driverConn, err := s.connector.Connect(ctx)
	if err != nil {
		return dsn.Unquote(err)
	}
	ctx, stop := s.pool.Outlasting(ctx)
	defer stop()
	_, validates := driverConn.(driver.Validator)
	l := &link{virtual.Real{Conn: c, Driver: driverConn, Lingers: !validates, Alive: func() bool { return true }}, sqlcall.Session{Conn: driverConn}}
	inside := peek.Conn(driverConn)
	if untraced, ok := inside.Pgx(); ok {
		l.Session = untraced
	}
	traits := conns.Traits{Dialect: dialect.Of(inside.Packages...), Socket: inside.Socket, Hooked: s.hooked}
	if traits.Dialect.Remote {
		traits.ID, traits.Cancel, traits.Uncommitted = inside.PID(), inside.Canceller(), inside.Uncommitted()
		if alive := inside.Alive(); alive != nil {
			l.Alive = alive
		}
	}
	if traits.Dialect.Database == dialect.MySQL {
		var own dialect.Identity
		own, err = dialect.IdentifyMySQL(ctx, l, s.pool.Peer(inside))
		traits.ID, traits.Client, traits.Kill = own.ID, own.Client, own.Kill
		if dialect.Refused(err) {
			s.pool.Warn("mark", "poolgate: the server refused GET_LOCK, so abandoned statements cannot be stopped", slog.Any("error", err))
			err = nil
		}
	}
	if err == nil {
		err = c.Label(ctx, traits.Dialect, l)
	}
	if err != nil {
		_ = driverConn.Close() // err says more
		return err
	}
	c.Attach(l, traits)
	return nil
}

// database/sql asks for a new connection after this many that it could not reuse.
const reuseTries = 2

func (s *source) Get(ctx context.Context, group *gate.Group, tried int) (*virtual.Real, *gate.Lease, error) {
	lease, err := group.Acquire(ctx)
	if err != nil {
		return nil, nil, err
	}
	ticket := conns.Ticket{Lease: lease}
	for ; ; tried++ {
		ticket.WantsNew = tried >= reuseTries
		c, err := s.pool.Obtain(ctx, &ticket, nil)
		if err != nil {
			return nil, nil, err
		}
		if l, _ := c.Link().(*link); ticket.New || c.Vet(ctx, &ticket) && l.reset(ctx) {
			c.Lend(&ticket)
			return &l.Real, lease, nil
		}
		if err := ctx.Err(); err != nil {
			lease.Discard()
			return nil, nil, err
		}
	}
}

// reset runs the driver's own step before reuse, which may be a user's hook. It
// runs for every caller but the one whose context the dial had.
func (l *link) reset(ctx context.Context) bool {
	resetter, ok := l.Driver.(driver.SessionResetter)
	if !ok {
		return true
	}
	returned := false
	defer func() {
		if !returned {
			l.Dismiss()
		}
	}()
	err := resetter.ResetSession(ctx)
	if returned = true; !errors.Is(err, driver.ErrBadConn) {
		return true
	}
	l.Reject()
	return false
}

func (*source) Put(r *virtual.Real, lease *gate.Lease, bad bool) {
	if bad {
		r.Discard()
	}
	r.Tidy(lease)
	r.Put(nil)
}

func (*source) Withdraw(func(*conns.Conn) bool) {}
func (s *source) Tend()                         { s.db.Tend() }
func (*source) Close()                          {}

func (l *link) Store() { l.Put(nil) }
func (l *link) Close() { l.CloseDriver() }

func (l *link) Ping(ctx context.Context) error {
	if pinger, ok := l.Driver.(driver.Pinger); ok {
		return pinger.Ping(ctx)
	}
	return nil
}
