package conns

import (
	"context"
	"database/sql"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/peek"
)

// Capacity is what a gate's server has to give.
type Capacity struct {
	dialect.Limits
	// Others counts the server's connections that are not the gate's.
	Others int
}

// CapacityOf asks g's server, on the control connection. It returns nil if there
// is no limit to learn: g has no pool, the database is of a kind that tells none, or
// the connections end at a pooler or proxy, which needs no backend for each.
func CapacityOf(ctx context.Context, g *poolgate.Gate) (*Capacity, error) {
	db, noPool := Control(g)
	if noPool != nil || g.Config().Conns.Multiplexed || stateOf(g).sawPooler.Load() {
		return nil, nil
	}
	var c Capacity
	var reached bool
	err := onConn(ctx, db, func(conn *sql.Conn, inside peek.Inside) error {
		if reached = true; dialect.Of(inside.Packages...).Pooled(inside.PID()) {
			return nil
		}
		query := func(ctx context.Context, query string, dest ...any) error {
			return conn.QueryRowContext(ctx, query).Scan(dest...)
		}
		flavor, err := dialect.DetectFlavor(ctx, query)
		if err == nil {
			c.Limits, err = flavor.ReadLimits(ctx, query)
		}
		if err == nil {
			c.Others, err = flavor.CountConnections(ctx, query)
		}
		return err
	})
	switch {
	case err != nil && (!reached || ctx.Err() != nil || dialect.FailureOf(err) != dialect.FailurePermanent):
		return nil, err
	case err != nil || c.Max <= 0:
		return nil, nil
	}
	if g.Config().Conns.ControlDSN != "" {
		c.User = 0 // it may be another user's than the pool's
	}
	c.Others = max(0, c.Others-g.Stats().Conns.Open-1) // the one is the control connection
	return &c, nil
}
