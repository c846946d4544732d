// Package anydb reads a --dsn flag, which may name PostgreSQL or MySQL. It
// compiles both drivers, so the library must not import it.
package anydb

import (
	"database/sql"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/poolgate/poolgate/internal/pool/dsn"
)

// Config has exactly one of its fields set.
type Config struct {
	Postgres *pgxpool.Config
	MySQL    *mysql.Config
}

// Parse reads a connection string. Its error holds no password.
func Parse(text string) (c Config, err error) {
	if dsn.IsMySQL(text) {
		c.MySQL, err = parse(text, dsn.MySQL, mysql.ParseDSN)
	} else {
		c.Postgres, err = parse(text, dsn.Postgres, pgxpool.ParseConfig)
	}
	return c, err
}

func parse[C mysql.Config | pgxpool.Config](text string, read func(string) (dsn.DSN, error), driver func(string) (*C, error)) (*C, error) {
	d, err := read(text)
	if err != nil {
		return nil, err
	}
	return dsn.Parse(d, driver)
}

// Open returns a plain handle, which works through PgBouncer too. It connects
// at its first use.
func Open(text string) (*sql.DB, error) {
	c, err := Parse(text)
	if err != nil {
		return nil, err
	}
	if c.Postgres != nil {
		c.Postgres.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
		return stdlib.OpenDB(*c.Postgres.ConnConfig), nil
	}
	connector, err := mysql.NewConnector(c.MySQL)
	if err != nil {
		return nil, err
	}
	return sql.OpenDB(connector), nil
}
