package shim

import (
	"context"
	"database/sql"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/pgxgate"
)

var pools sync.Map // *pgxpool.Pool to *pgxgate.Pool

func handleOf(pool *pgxgate.Pool, err error) (*pgxpool.Pool, error) {
	if err != nil {
		return nil, err
	}
	report()
	pools.Store(pool.Pgx(), pool)
	return pool.Pgx(), nil
}

// New replaces [pgxpool.New].
func New(ctx context.Context, dsn string) (*pgxpool.Pool, error) {
	return handleOf(pgxgate.Open(ctx, dsn, poolgate.Config{}))
}

// NewWithConfig replaces [pgxpool.NewWithConfig].
func NewWithConfig(ctx context.Context, config *pgxpool.Config) (*pgxpool.Pool, error) {
	return handleOf(pgxgate.New(ctx, config, poolgate.Config{}))
}

// OpenDBFromPool replaces [stdlib.OpenDBFromPool].
func OpenDBFromPool(handle *pgxpool.Pool) *sql.DB {
	pool, _ := pools.Load(handle)
	return pool.(*pgxgate.Pool).DB()
}

// OpenPgxDB replaces [stdlib.OpenDB].
func OpenPgxDB(config pgx.ConnConfig, opts ...stdlib.OptionOpenDB) *sql.DB {
	return OpenDB(stdlib.GetConnector(config, opts...))
}
