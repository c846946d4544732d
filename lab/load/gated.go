package load

import (
	"context"
	"log/slog"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/lab/scenario"
	"github.com/poolgate/poolgate/pgxgate"
	"github.com/poolgate/poolgate/sqlgate"
)

// GatedPgx is pgxgate through its *pgxpool.Pool.
var GatedPgx = Contender{"poolgate Pgx()", func(ctx context.Context, db *Database, s scenario.Scenario) (Pool, error) {
	pool, behind, err := openPgxgate(ctx, db, s)
	if err != nil {
		return nil, err
	}
	return &pgxPool{pool.Pgx(), pool.Pgx(), behind}, nil
}}

// GatedReads is pgxgate through its handle for short reads.
var GatedReads = Contender{"poolgate Reads()", func(ctx context.Context, db *Database, s scenario.Scenario) (Pool, error) {
	pool, behind, err := openPgxgate(ctx, db, s)
	if err != nil {
		return nil, err
	}
	return &pgxPool{pool.Pgx(), pool.Reads(), behind}, nil
}}

// GatedDB is poolgate through a *sql.DB: that of pgxgate on PostgreSQL, and
// that of sqlgate elsewhere.
var GatedDB = Contender{"poolgate DB()", func(ctx context.Context, db *Database, s scenario.Scenario) (Pool, error) {
	if db.Kind == PostgreSQL {
		pool, behind, err := openPgxgate(ctx, db, s)
		if err != nil {
			return nil, err
		}
		return &sqlPool{pool.DB(), behind}, nil
	}
	pool, err := sqlgate.New(db.connector, gateConfig(s))
	if err != nil {
		return nil, err
	}
	return &sqlPool{pool.DB(), owner{pool.Gate(), func() { _ = pool.Close() }}}, nil
}}

func openPgxgate(ctx context.Context, db *Database, s scenario.Scenario) (*pgxgate.Pool, owner, error) {
	config, err := db.pgxConfig(s.Pool)
	if err != nil {
		return nil, owner{}, err
	}
	pool, err := pgxgate.New(ctx, config, gateConfig(s))
	if err != nil {
		return nil, owner{}, err
	}
	return pool, owner{pool.Gate(), pool.Close}, nil
}

// gateConfig tunes nothing. The log would only break up the progress lines.
func gateConfig(s scenario.Scenario) poolgate.Config {
	return poolgate.Config{MaxConns: s.Pool, Logger: slog.New(slog.DiscardHandler)}
}
