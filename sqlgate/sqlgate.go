// Package sqlgate puts a gate in front of any database/sql driver, and returns
// a real [*sql.DB].
//
// On PostgreSQL (pgx, lib/pq) and MySQL (go-sql-driver/mysql) it also stops
// abandoned statements and evicts dead, frozen and demoted connections. It
// imports no driver: import yours as usual.
package sqlgate

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/conns"
	"github.com/poolgate/poolgate/internal/pool/virtual"
)

// Pool is a gated pool. It is safe for concurrent use.
type Pool struct {
	conns *conns.Pool
	db    *virtual.DB
}

// Open is [sql.Open] behind a gate of its own. It does not connect. For MySQL,
// dsn may also be a mysql:// URL.
func Open(driverName, dsn string, cfg poolgate.Config) (*Pool, error) {
	connector, err := connectorFor(driverName, dsn)
	if err != nil {
		return nil, err
	}
	return New(connector, cfg)
}

// New is [sql.OpenDB] behind a gate of its own.
func New(connector driver.Connector, cfg poolgate.Config) (*Pool, error) {
	gate, err := poolgate.New(cfg)
	if err != nil {
		return nil, err
	}
	return start(gate, true, connector)
}

// OpenOn is [Open] behind an existing gate, whose cap the pool shares with the
// others on it. A gate that came with a pool closes with the last pool on it;
// one from [poolgate.New] is yours to close.
func OpenOn(gate *poolgate.Gate, driverName, dsn string) (*Pool, error) {
	connector, err := connectorFor(driverName, dsn)
	if err != nil {
		return nil, err
	}
	return NewOn(gate, connector)
}

// NewOn is [New] behind an existing gate, as with [OpenOn].
func NewOn(gate *poolgate.Gate, connector driver.Connector) (*Pool, error) {
	return start(gate, false, connector)
}

func start(gate *poolgate.Gate, ownGate bool, connector driver.Connector) (*Pool, error) {
	if gate == nil || connector == nil {
		return nil, errors.New("poolgate: sqlgate needs a gate and a connector; got nil")
	}
	control, err := controlFor(connector, gate.Config().Conns.ControlDSN)
	if err != nil {
		return nil, err
	}
	_, plain := connector.(guardedConnector)
	s := &source{connector: connector, hooked: !plain}
	s.pool = conns.New(conns.Options{Gate: gate, OwnGate: ownGate, Source: s, BindsDials: true, Control: control})
	closePool := func() error {
		s.pool.Release(false)
		return closeConnector(connector)
	}
	s.db = virtual.Open(virtual.Options{Pool: s.pool, Source: s, Driver: connector.Driver(), Owner: true, Sole: func() bool { return true }, OnClose: closePool})
	s.pool.Start()
	return &Pool{conns: s.pool, db: s.db}, nil
}

// DB returns the pool's handle. Closing it closes the pool.
func (p *Pool) DB() *sql.DB { return p.db.SQL }

// Gate returns the pool's gate, for stats and live control.
func (p *Pool) Gate() *poolgate.Gate { return p.conns.Gate() }

// Shutdown refuses new work, waits for the work that has started, and closes
// the pool. If ctx ends first, it takes the remaining connections from their
// holders and returns an error that names them.
func (p *Pool) Shutdown(ctx context.Context) error {
	return errors.Join(p.conns.Shutdown(ctx), p.db.SQL.Close())
}

// Close closes the pool within about a second. Holders get half of that to
// finish; then their connections are closed, and open transactions roll back.
// The error is that of the connector's own Close, if it has one.
func (p *Pool) Close() error {
	p.conns.Close()
	return p.db.SQL.Close()
}

// GateOf returns the gate behind an open handle from sqlgate or pgxgate, and
// nil for any other.
func GateOf(db *sql.DB) *poolgate.Gate { return virtual.GateOf(db) }

// Raw is [sql.Conn.Raw] for code that needs the driver's own connection type,
// which a gated handle hides. It works on a plain handle too. f must not keep
// the connection. It is not called if ctx has ended.
func Raw(ctx context.Context, conn *sql.Conn, f func(driver.Conn) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return conn.Raw(func(raw any) error {
		driverConn, _ := raw.(driver.Conn)
		if gated, err := virtual.Raw(driverConn, f); gated {
			return err
		}
		return f(driverConn)
	})
}
