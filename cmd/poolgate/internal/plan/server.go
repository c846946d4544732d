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
	var l dialect.Limits
	flavor, err := dialect.DetectFlavor(ctx, query)
	if err == nil {
		l, err = flavor.ReadLimits(ctx, query)
	}
	if err != nil {
		return Database{}, fmt.Errorf("reading the server's limits: %w", err)
	}
	return Database{MaxConnections: l.Max, Reserved: l.Reserved, UserLimit: l.User}, nil
}
