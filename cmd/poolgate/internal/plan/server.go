package plan

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/poolgate/poolgate/internal/pool/dialect"
)

// ReadLimits asks a PostgreSQL or MySQL server for the limits that bind the
// connected user. It needs no privilege, and leaves Direct zero.
func ReadLimits(ctx context.Context, db *sql.DB) (Database, error) {
	query := func(ctx context.Context, query string, dest ...any) error {
		return db.QueryRowContext(ctx, query).Scan(dest...)
	}
	var d Database
	flavor, err := dialect.DetectFlavor(ctx, query)
	if err == nil {
		err = query(ctx, flavor.ConnectionLimits(), &d.MaxConnections, &d.Reserved, &d.UserLimit)
	}
	if err != nil {
		return d, fmt.Errorf("reading the server's limits: %w", err)
	}
	return d, nil
}
