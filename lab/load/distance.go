package load

import (
	"context"
	"fmt"
	"net"
	"net/netip"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/lab/relay"
	"github.com/poolgate/poolgate/lab/scenario"
)

// checkDistance says why the scenario's round trip cannot be added, or returns nil.
func (db *Database) checkDistance(s scenario.Scenario) error {
	if addr, err := netip.ParseAddrPort(db.hostPort); s.RoundTrip > 0 && (err != nil || !addr.Addr().IsLoopback()) {
		return fmt.Errorf("%s needs PostgreSQL at a loopback address such as 127.0.0.1, to add its round trip", s.Name)
	}
	return nil
}

// addDistance sends new connections through a relay that adds the scenario's round trip, until remove is called.
func (db *Database) addDistance(s scenario.Scenario) (remove func(), err error) {
	if err := db.checkDistance(s); err != nil || s.RoundTrip == 0 {
		return func() {}, err
	}
	r, err := relay.Start(db.hostPort)
	if err != nil {
		return nil, err
	}
	r.RoundTrip(s.RoundTrip)
	db.relay.Store(r)
	return func() {
		db.relay.Store(nil)
		r.Close()
	}, nil
}

// relayed wraps the dialer of the pools under test.
func (db *Database) relayed(dial pgconn.DialFunc) pgconn.DialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		if r := db.relay.Load(); r != nil && addr == db.hostPort {
			addr = r.Addr()
		}
		return dial(ctx, network, addr)
	}
}
