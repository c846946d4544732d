// Package pgxgate stands in for the real one, so that the cases need not track
// the root module's dependencies.
package pgxgate

import (
	"database/sql"

	"github.com/jackc/pgx/v5/pgxpool"
)

type Pool struct{}

func (*Pool) Pgx() *pgxpool.Pool { return nil }
func (*Pool) DB() *sql.DB        { return nil }
