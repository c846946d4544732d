package sqlgate

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/poolgate/poolgate/internal/dialect"
	"github.com/poolgate/poolgate/internal/dsn"
)

func connectorFor(driverName, text string) (driver.Connector, error) {
	if !slices.Contains(sql.Drivers(), driverName) {
		// The name is not quoted: swapped arguments would put a DSN here.
		return nil, fmt.Errorf("poolgate: no driver of that name; import it, or use one of %q", sql.Drivers())
	}
	// database/sql shows a registered driver only through a handle, for which
	// some drivers want a DSN that they can parse. All that we know take "".
	db, err := sql.Open(driverName, "")
	if err != nil {
		if db, err = sql.Open(driverName, text); err != nil {
			return nil, err
		}
	}
	d := db.Driver()
	if err := db.Close(); err != nil {
		return nil, err
	}
	return connectorOf(d, text)
}

func controlFor(own driver.Connector, text string) (driver.Connector, error) {
	if text == "" {
		return own, nil
	}
	connector, err := connectorOf(own.Driver(), text)
	if err != nil {
		return nil, fmt.Errorf("poolgate: Config.Conns.ControlDSN: %w", err)
	}
	return connector, nil
}

func connectorOf(d driver.Driver, text string) (driver.Connector, error) {
	var parsed dsn.DSN
	var err error
	switch known := dialect.Of(reflect.Indirect(reflect.ValueOf(d)).Type().PkgPath()); known.Database {
	case dialect.PostgreSQL:
		parsed, err = postgresDSN(known, text)
	case dialect.MySQL:
		parsed, err = dsn.MySQL(text)
	default:
		return open(d, text)
	}
	if err != nil {
		return nil, err
	}
	return dsn.Parse(parsed, func(text string) (driver.Connector, error) { return open(d, text) })
}

func postgresDSN(known *dialect.Dialect, text string) (dsn.DSN, error) {
	parsed, err := dsn.Postgres(text)
	if err != nil {
		return parsed, err
	}
	for _, key := range strings.Fields(`pool_max_conns pool_min_conns pool_min_idle_conns pool_max_conn_lifetime
		pool_max_conn_lifetime_jitter pool_max_conn_idle_time pool_health_check_period pool_ping_timeout`) {
		if _, ok := parsed.Param(key); ok {
			return parsed, fmt.Errorf("poolgate: DSN: %s: only pgxgate reads it; remove it, and set Config.MaxConns or Config.Conns", key)
		}
	}
	// lib/pq's handshake watches no context, and would outlive a dial given up.
	if _, ok := parsed.Param("connect_timeout"); !ok && known == dialect.Pq && os.Getenv("PGCONNECT_TIMEOUT") == "" {
		parsed = parsed.With("connect_timeout", "120")
	}
	return parsed, nil
}

func open(d driver.Driver, text string) (driver.Connector, error) {
	if opener, ok := d.(driver.DriverContext); ok {
		return opener.OpenConnector(text)
	}
	return plainConnector{d, text}, nil
}

type plainConnector struct {
	driver driver.Driver
	text   string
}

func (c plainConnector) Connect(context.Context) (driver.Conn, error) { return c.driver.Open(c.text) }
func (c plainConnector) Driver() driver.Driver                        { return c.driver }
