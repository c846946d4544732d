package sqlgate

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"

	"github.com/poolgate/poolgate/internal/pool/dialect"
	"github.com/poolgate/poolgate/internal/pool/dsn"
	"github.com/poolgate/poolgate/internal/pool/peek"
)

// connectorFor fails where sql.Open does. It opens a second connector only for
// a string that needs repair.
func connectorFor(driverName, text string) (driver.Connector, error) {
	// Swapped arguments put a DSN here, and sql.Open would quote it.
	if strings.ContainsAny(driverName, ":=@") && !slices.Contains(sql.Drivers(), driverName) {
		return nil, fmt.Errorf("poolgate: no driver of that name; import it, or use one of %q", sql.Drivers())
	}
	connector, err := registeredConnector(driverName, text)
	if err != nil {
		return repairedMySQL(driverName, text, err)
	}
	known := dialectOf(connector.Driver())
	if known.Database != dialect.PostgreSQL && known.Database != dialect.MySQL {
		return connector, nil
	}
	parsed, err := read(known, text)
	if err != nil || parsed.Text() != text {
		if err := closeConnector(connector); err != nil {
			return nil, err
		}
	}
	switch {
	case errors.Is(err, dsn.ErrTooLong):
		return nil, err
	case err != nil:
		return refusedConnector{connector.Driver(), err}, nil
	case parsed.Text() != text:
		connector, err = dsn.Parse(parsed, func(text string) (driver.Connector, error) { return registeredConnector(driverName, text) })
	}
	return guard(known, connector, parsed), err
}

// repairedMySQL follows a failure of sql.Open, which leaves the driver unknown.
// Of those whose strings we read, only MySQL's parses that early.
func repairedMySQL(driverName, text string, failure error) (driver.Connector, error) {
	likely := driverName == "mysql" || dsn.IsMySQL(text) || strings.HasPrefix(failure.Error(), "default addr for network")
	if !likely || !slices.Contains(sql.Drivers(), driverName) {
		return nil, failure
	}
	parsed, err := dsn.MySQL(text)
	if err != nil {
		return nil, err
	}
	if parsed.Text() == text {
		return nil, parsed.Rejected(failure)
	}
	return dsn.Parse(parsed, func(text string) (driver.Connector, error) { return registeredConnector(driverName, text) })
}

// registeredConnector takes the connector out of a handle from sql.Open, since
// database/sql has no other way to a registered driver.
func registeredConnector(driverName, text string) (driver.Connector, error) {
	db, err := sql.Open(driverName, text)
	if err != nil {
		return nil, err
	}
	slot, ok := peek.Field[driver.Connector](db, "connector")
	if !ok {
		if err := db.Close(); err != nil {
			return nil, err
		}
		return open(db.Driver(), text)
	}
	connector := *slot
	*slot = nil // or closing the handle would close it
	return connector, db.Close()
}

// controlFor reports a bad string at once: its first use may be in an incident.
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
	known := dialectOf(d)
	if known.Database != dialect.PostgreSQL && known.Database != dialect.MySQL {
		return open(d, text)
	}
	parsed, err := read(known, text)
	if err := errors.Join(err, parsed.Err()); err != nil {
		return nil, err
	}
	connector, err := dsn.Parse(parsed, func(text string) (driver.Connector, error) { return open(d, text) })
	return guard(known, connector, parsed), err
}

func dialectOf(d driver.Driver) *dialect.Dialect {
	t := reflect.TypeOf(d)
	if t == nil {
		return dialect.Of()
	}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return dialect.Of(t.PkgPath())
}

func read(known *dialect.Dialect, text string) (dsn.DSN, error) {
	switch {
	case known.Database == dialect.MySQL:
		return dsn.MySQL(text)
	case known == dialect.Pq:
		return dsn.Pq(text)
	}
	return dsn.Postgres(text)
}

func open(d driver.Driver, text string) (driver.Connector, error) {
	if opener, ok := d.(driver.DriverContext); ok {
		return opener.OpenConnector(text)
	}
	return plainConnector{d, text}, nil
}

func closeConnector(connector driver.Connector) error {
	if closer, ok := connector.(io.Closer); ok {
		return closer.Close()
	}
	return nil
}

type plainConnector struct {
	driver driver.Driver
	text   string
}

func (c plainConnector) Connect(context.Context) (driver.Conn, error) { return c.driver.Open(c.text) }
func (c plainConnector) Driver() driver.Driver                        { return c.driver }

// refusedConnector fails where the driver, had it misread the string, would have.
type refusedConnector struct {
	driver driver.Driver
	err    error
}

func (c refusedConnector) Connect(context.Context) (driver.Conn, error) { return nil, c.err }
func (c refusedConnector) Driver() driver.Driver                        { return c.driver }

// guard keeps the password out of the errors of PostgreSQL's drivers, which
// parse their string at each dial.
func guard(known *dialect.Dialect, connector driver.Connector, parsed dsn.DSN) driver.Connector {
	if known.Database != dialect.PostgreSQL || connector == nil {
		return connector
	}
	return guardedConnector{connector, parsed}
}

type guardedConnector struct {
	driver.Connector
	parsed dsn.DSN
}

func (c guardedConnector) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, c.parsed.DialFailed(err)
	}
	return conn, nil
}

func (c guardedConnector) Close() error { return closeConnector(c.Connector) }
